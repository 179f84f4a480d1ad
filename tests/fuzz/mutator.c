// Most changes to JSON's bytes only test Jansson. So half of the mutations change one value of a
// part that opens with JSON, and leave it well formed.
#include "fuzzing.h"

#include "base/size.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);

static const char extremes[] =
    "[null, true, false, \"\", \"\\u0000\", \"../x\", [], {}, -1, 0, 1, 2, 3, 0.5, 1e-320, 1e39, "
    "1e308, 16385, 65535, 65536, 4194304, 16777216, 16777217, 2147483646, 2147483647, 2147483648, "
    "4294967296, 4611686018427387904, 9223372036854775807, -9223372036854775808]";

typedef struct {
    json_t *holder;
    const char *key; // NULL in an array
    size_t index;
    json_t *value;
} Place;

static size_t draw(unsigned *seed, size_t count) {
    return (size_t)rand_r(seed) % count;
}

// Reservoir sampling: each value below `holder` is as likely to end up in `chosen`.
static void choose(json_t *holder, unsigned *seed, size_t *seen, Place *chosen) {
    Place place = {.holder = holder};
    json_array_foreach(holder, place.index, place.value) {
        if (draw(seed, ++*seen) == 0)
            *chosen = place;
        choose(place.value, seed, seen, chosen);
    }
    json_object_foreach(holder, place.key, place.value) {
        if (draw(seed, ++*seen) == 0)
            *chosen = place;
        choose(place.value, seed, seen, chosen);
    }
}

static Place any_place(json_t *root, unsigned *seed) {
    Place chosen = {0};
    choose(root, seed, &(size_t){0}, &chosen);
    return chosen;
}

// NULL if the result is not UTF-8.
static json_t *mutate_text(const json_t *value) {
    uint8_t text[512];
    size_t size = (size_t)size_min((int64_t)json_string_length(value), sizeof text);
    memcpy(text, json_string_value(value), size);
    return json_stringn((const char *)text, LLVMFuzzerMutate(text, size, sizeof text));
}

// Something near the value, from elsewhere in the tree, or extreme. NULL stands for removing it.
static json_t *replacement(json_t *root, const json_t *value, unsigned *seed) {
    size_t way = draw(seed, 8);
    if (way < 3 && json_is_string(value))
        return mutate_text(value);
    if (way < 3 && json_is_integer(value))
        return json_integer(json_integer_value(value) ^ (json_int_t)1 << draw(seed, 6));
    if (way < 3 && json_is_boolean(value))
        return json_boolean(json_is_false(value));
    if (way == 3)
        return NULL;
    json_t *list = way == 4 ? json_incref(root) : json_loads(extremes, JSON_ALLOW_NUL, NULL);
    json_t *copy = json_deep_copy(any_place(list, seed).value);
    json_decref(list);
    return copy;
}

static void mutate_tree(json_t *root, unsigned *seed) {
    Place place = any_place(root, seed);
    if (!place.value)
        return;
    json_t *value = replacement(root, place.value, seed);
    if (place.key && value)
        json_object_set_new(place.holder, place.key, value);
    else if (place.key)
        json_object_del(place.holder, place.key);
    else if (value && draw(seed, 4) == 0)
        json_array_insert_new(place.holder, place.index, value);
    else if (value)
        json_array_set_new(place.holder, place.index, value);
    else
        json_array_remove(place.holder, place.index);
}

// Returns the input's new size, or 0 if it is left as it was.
static size_t mutate_json(uint8_t *data, size_t size, size_t room, unsigned *seed) {
    size_t begin = draw(seed, size + 1);
    while (begin > 0 && data[begin - 1] != PART_END)
        begin--;
    json_error_t parsed;
    json_t *root = json_loadb((const char *)data + begin, size - begin,
                              JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &parsed);
    if (!root)
        return 0;
    mutate_tree(root, seed);
    size_t length = json_dumpb(root, NULL, 0, JSON_COMPACT);
    size_t rest = size - begin - (size_t)parsed.position;
    bool fits = length > 0 && begin + length + rest <= room;
    if (fits) {
        memmove(data + begin + length, data + size - rest, rest);
        json_dumpb(root, (char *)data + begin, length, JSON_COMPACT);
    }
    json_decref(root);
    return fits ? begin + length + rest : 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    size_t mutated = draw(&seed, 2) ? mutate_json(data, size, room, &seed) : 0;
    return mutated ? mutated : LLVMFuzzerMutate(data, size, room);
}
