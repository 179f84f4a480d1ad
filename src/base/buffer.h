// Arrays of bytes and ids that are filled in bulk: room is reserved once, then written unchecked.
#pragma once

#include "base/pool.h"

#include <string.h>

typedef ARRAY(char) Bytes;
typedef ARRAY(int32_t) Ids;

// Returns the items with room for `needed` in all, or unchanged (capacity too) on failure.
static inline void *array_reserve(Pool *pool, void *items, int64_t needed, int32_t *capacity,
                                  size_t size) {
    if (needed <= *capacity)
        return items;
    int64_t generous = needed + needed / 2 + 16;
    void *grown = pool_resize(pool, items, generous > INT32_MAX ? -1 : generous, size);
    if (!grown)
        return items;
    *capacity = (int32_t)generous;
    return grown;
}

// Makes room for `extra` more items. On failure it yields false and leaves the array as it was.
#define ARRAY_RESERVE(pool, array, extra)                                                          \
    ((array)->items = array_reserve(pool, (array)->items, (int64_t)(array)->count + (extra),       \
                                    &(array)->capacity, sizeof(__typeof__(*(array)->items))),      \
     (array)->items && (int64_t)(array)->count + (extra) <= (array)->capacity)

// Returns false if memory ran out.
static inline bool bytes_append(Pool *pool, Bytes *out, const void *bytes, int64_t size) {
    if (!ARRAY_RESERVE(pool, out, size + 1))
        return false;
    memcpy(out->items + out->count, bytes, (size_t)size);
    out->count += (int32_t)size;
    return true;
}
