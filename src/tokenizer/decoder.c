// Reads the decoders that work one token at a time: ByteLevel, Metaspace, and Llama 2's sequence of
// Replace, ByteFallback, Fuse and Strip. What they strip from the start of a text is kept.
#include "tokenizer/decoder.h"

#include "tokenizer/byte_alphabet.h"

#include <stdlib.h>
#include <string.h>

// The steps are listed in the order in which they may come.
typedef enum { BYTE_LEVEL, METASPACE, REPLACE, BYTE_FALLBACK, FUSE, STRIP, STEP_KINDS } StepKind;
static const char *const step_names[STEP_KINDS] = {"ByteLevel",    "Metaspace", "Replace",
                                                   "ByteFallback", "Fuse",      "Strip"};

typedef struct {
    bool has[STEP_KINDS];
    int32_t next_kind;
    const char *mark; // stands for a space; NULL if nothing does
} Steps;

static void read_settings(Steps *steps, StepKind kind, Fields *fields) {
    bool writes_space = strcmp(field_text(fields, "content", ""), " ") == 0;
    if (kind == METASPACE)
        steps->mark = field_text(fields, "replacement", "");
    if (kind == REPLACE)
        steps->mark = json_text(field_find(fields, "pattern"), "String");
    if ((kind == METASPACE || kind == REPLACE) &&
        (!steps->mark || !*steps->mark || (kind == REPLACE && !writes_space)))
        field_refuse(fields, "type", "it is supported only to turn a String into a space");
    if (kind == STRIP && !(steps->has[FUSE] && writes_space &&
                           field_integer(fields, "start", 0, 0, INT32_MAX) == 1 &&
                           field_integer(fields, "stop", 0, 0, INT32_MAX) == 0))
        field_refuse(fields, "type", "it is supported only after Fuse, for one leading space");
}

static Status read_step(Steps *steps, const json_t *step, const Fields *root) {
    Fields fields = {step, root->file, "decoder", .error = root->error};
    const char *type = field_text(&fields, "type", "");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *list = field_find(&fields, "decoders");
        for (size_t i = 0; i < json_array_size(list); i++)
            TRY(read_step(steps, json_array_get(list, i), root));
        return fields.status;
    }
    int32_t kind = steps->next_kind;
    while (kind < STEP_KINDS && strcmp(type, step_names[kind]) != 0)
        kind++;
    if (kind == STEP_KINDS) {
        field_refuse(&fields, "type",
                     "only ByteLevel, Metaspace, or Replace, ByteFallback, Fuse and Strip in that "
                     "order are supported");
        return fields.status;
    }
    steps->has[kind] = true;
    steps->next_kind = kind <= METASPACE ? STEP_KINDS : kind + 1;
    read_settings(steps, (StepKind)kind, &fields);
    return fields.status;
}

// Writes at *out, and moves it on. The result is never longer than the token.
static TokenText spell(const Steps *steps, const char *token, char **out) {
    char *begin = *out;
    if (steps->has[BYTE_LEVEL])
        *out += byte_alphabet_read(token, begin);
    else if (steps->has[BYTE_FALLBACK] && fallback_byte(token) >= 0)
        *(*out)++ = (char)fallback_byte(token);
    if (*out > begin)
        return (TokenText){begin, (int32_t)(*out - begin)};

    size_t mark_size = steps->mark ? strlen(steps->mark) : 0;
    while (*token) {
        bool is_mark = mark_size > 0 && strncmp(token, steps->mark, mark_size) == 0;
        *(*out)++ = (char)(is_mark ? ' ' : *token);
        token += is_mark ? mark_size : 1;
    }
    return (TokenText){begin, (int32_t)(*out - begin)};
}

// Each spelling comes in holding its token as the file has it, and leaves with the token's bytes.
static Status spell_all(Pool *pool, Spellings *spellings, const Steps *steps, Error *error) {
    int64_t size = 0;
    for (int32_t i = 0; i < spellings->count; i++)
        size += (int64_t)strlen(spellings->items[i].text.bytes);
    char *out = POOL_NEW(pool, char, size);
    if (!out)
        return FAIL_NO_MEMORY(error);
    for (int32_t i = 0; i < spellings->count; i++)
        spellings->items[i].text = spell(steps, spellings->items[i].text.bytes, &out);
    return STATUS_OK;
}

// An added token goes before a token of the vocabulary with the same id, and so hides it.
static int compare_spellings(const void *first, const void *second) {
    const Spelling *a = first, *b = second;
    return a->id != b->id ? (a->id > b->id) - (a->id < b->id) : b->added - a->added;
}

Status decoder_load(Pool *pool, Spellings *spellings, Fields *root, json_t *vocabulary,
                    const AddedTokens *added, bool byte_level) {
    const json_t *step = field_find(root, "decoder");
    Steps steps = {.has[BYTE_LEVEL] = !step && byte_level};
    if (step)
        TRY(read_step(&steps, step, root));

    if (!ARRAY_RESERVE(pool, spellings,
                       (int64_t)json_object_size(vocabulary) + added->sets[ADDED_RAW].count +
                           added->sets[ADDED_NORMALIZED].count))
        return FAIL_NO_MEMORY(root->error);
    const char *text = NULL;
    json_t *id = NULL;
    json_object_foreach(vocabulary, text, id) {
        spellings->items[spellings->count++] = (Spelling){json_id(id), .text.bytes = text};
    }
    for (int stage = 0; stage < ADDED_STAGES; stage++)
        for (int32_t i = 0; i < added->sets[stage].count; i++) {
            const AddedToken *token = &added->sets[stage].items[i];
            spellings->items[spellings->count++] =
                (Spelling){token->id, true, .text.bytes = token->content};
        }
    qsort(spellings->items, (size_t)spellings->count, sizeof(Spelling), compare_spellings);
    for (const Spelling *at = spellings->items + 1; at < spellings->items + spellings->count; at++)
        if (at[-1].id == at->id && !at[-1].added)
            return FAIL(root->error, STATUS_BAD_INPUT,
                        "%s: the tokens \"%s\" and \"%s\" have one id", root->file,
                        at[-1].text.bytes, at->text.bytes);
    return spell_all(pool, spellings, &steps, root->error);
}

Status decoder_load_plain_bytes(Pool *pool, Spellings *spellings, Error *error) {
    char *bytes = POOL_NEW(pool, char, 256);
    if (!bytes || !ARRAY_RESERVE(pool, spellings, 257))
        return FAIL_NO_MEMORY(error);
    for (int32_t id = 0; id < 256; id++) {
        bytes[id] = (char)id;
        spellings->items[spellings->count++] = (Spelling){id, .text = {bytes + id, 1}};
    }
    spellings->items[spellings->count++] = (Spelling){256, true, {"<end>", 5}};
    return STATUS_OK;
}

TokenText decoder_find(const Spellings *spellings, int32_t id) {
    Range range = {0, spellings->count};
    while (range.begin < range.end) {
        int64_t middle = range.begin + range_size(range) / 2;
        if (spellings->items[middle].id < id)
            range.begin = middle + 1;
        else
            range.end = middle;
    }
    const Spelling *found = spellings->items + range.begin;
    return range.begin < spellings->count && found->id == id ? found->text : (TokenText){"", 0};
}
