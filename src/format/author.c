// Compares stamps, and writes them as JSON.
#include "format/author.h"

bool author_may_delete(const Author *author, Stamp work) {
    bool succeeds = false;
    for (int32_t index = 0; index <= author->earlier.count; index++) {
        Stamp own = index < author->earlier.count ? author->earlier.items[index] : author->stamp;
        succeeds |= work.run != 0 && work.run == own.run && work.step <= own.step;
    }
    return succeeds || author->overwrite;
}

json_t *stamp_to_json(Stamp stamp) {
    return json_pack("{so sI}", "run", json_hash(stamp.run), "step", (json_int_t)stamp.step);
}

Stamp stamp_from_json(const json_t *value) {
    return (Stamp){json_hash_value(json_object_get(value, "run")),
                   json_integer_value(json_object_get(value, "step"))};
}
