// An owner for allocations that share one lifetime, and arrays that grow inside one.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct PoolBlock PoolBlock;

// A zeroed pool is ready for use. It may be moved, and serves one thread at a time.
typedef struct {
    PoolBlock *newest;
    bool failed; // some allocation has failed; lets a run of pushes be checked once
} Pool;

// All return NULL when memory runs out or the size overflows.
void *pool_allocate(Pool *pool, int64_t count, size_t size);          // zeroed
void *pool_resize(Pool *pool, void *old, int64_t count, size_t size); // keeps `old` on failure
char *pool_copy_text(Pool *pool, const char *text);
char *pool_format(Pool *pool, const char *format, ...) PRINTF_LIKE(2);

void pool_release(Pool *pool, void *allocation); // one allocation, early; NULL is allowed
void pool_free(Pool *pool);                      // all of them; the pool is then as new

#define POOL_NEW(pool, Type, count) ((Type *)pool_allocate(pool, count, sizeof(Type)))
#define POOL_STATUS(pool, error) ((pool)->failed ? FAIL_NO_MEMORY(error) : STATUS_OK)

#define ARRAY(Type)                                                                                \
    struct {                                                                                       \
        Type *items;                                                                               \
        int32_t count, capacity;                                                                   \
    }

typedef ARRAY(char) Bytes;
typedef ARRAY(int32_t) Ids;
typedef ARRAY(const char *) Names;

// Returns the items with room for `needed` in all, or unchanged (capacity too) on failure.
void *array_grow(Pool *pool, void *items, int64_t needed, int32_t *capacity, size_t size);

#define ARRAY_HAS_ROOM(array, extra)                                                               \
    ((array)->items && (int64_t)(array)->count + (extra) <= (array)->capacity)

// Makes room for `extra` more items. On failure it yields false and leaves the array as it was.
#define ARRAY_RESERVE(pool, array, extra)                                                          \
    (ARRAY_HAS_ROOM(array, extra) ||                                                               \
     ((array)->items = array_grow(pool, (array)->items, (int64_t)(array)->count + (extra),         \
                                  &(array)->capacity, sizeof(__typeof__(*(array)->items))),        \
      ARRAY_HAS_ROOM(array, extra)))

// These append one value, or several. On failure they yield false and leave the array as it was.
#define ARRAY_PUSH(pool, array, ...)                                                               \
    (ARRAY_RESERVE(pool, array, 1)                                                                 \
         ? ((array)->items[(array)->count] = (__VA_ARGS__), (array)->count++, true)                \
         : false)
bool bytes_append(Pool *pool, Bytes *out, const void *bytes, int64_t size);
bool ids_append(Pool *pool, Ids *out, const int32_t *ids, int64_t count);

int32_t names_find(Names names, const char *name); // its first place, or -1
void names_sort(Names names);                      // in byte order, whatever the locale
