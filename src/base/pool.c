// A pool is a list of separate heap blocks, so sanitizers still see each one's bounds.
#include "base/pool.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct PoolBlock {
    alignas(max_align_t) PoolBlock *older;
    PoolBlock *newer;
};

static bool block_size(int64_t count, size_t size, size_t *bytes) {
    return count >= 0 && !__builtin_mul_overflow((size_t)count, size, bytes) &&
           !__builtin_add_overflow(*bytes, sizeof(PoolBlock), bytes);
}

// Points a block's neighbours at it.
static void *link_block(Pool *pool, PoolBlock *block) {
    if (block->older)
        block->older->newer = block;
    *(block->newer ? &block->newer->older : &pool->newest) = block;
    return block + 1;
}

void *pool_allocate(Pool *pool, int64_t count, size_t size) {
    size_t bytes = 0;
    PoolBlock *block = block_size(count, size, &bytes) ? calloc(1, bytes) : NULL;
    if (!block) {
        pool->failed = true;
        return NULL;
    }
    block->older = pool->newest;
    return link_block(pool, block);
}

void *pool_resize(Pool *pool, void *old, int64_t count, size_t size) {
    if (!old)
        return pool_allocate(pool, count, size);
    size_t bytes = 0;
    PoolBlock *block =
        block_size(count, size, &bytes) ? realloc((PoolBlock *)old - 1, bytes) : NULL;
    if (!block) {
        pool->failed = true;
        return NULL;
    }
    return link_block(pool, block);
}

char *pool_copy_text(Pool *pool, const char *text) {
    return pool_format(pool, "%s", text);
}

char *pool_format(Pool *pool, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = pool_allocate(pool, length < 0 ? -1 : (int64_t)length + 1, 1);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
    return text;
}

void pool_release(Pool *pool, void *allocation) {
    if (!allocation)
        return;
    PoolBlock *block = (PoolBlock *)allocation - 1;
    if (block->older)
        block->older->newer = block->newer;
    *(block->newer ? &block->newer->older : &pool->newest) = block->older;
    free(block);
}

void pool_free(Pool *pool) {
    PoolBlock *block = pool->newest;
    *pool = (Pool){0}; // first, as the pool may lie in one of its own blocks
    while (block) {
        PoolBlock *older = block->older;
        free(block);
        block = older;
    }
}

void *array_grow(Pool *pool, void *items, int64_t needed, int32_t *capacity, size_t size) {
    int64_t generous = needed + needed / 2 + 3;
    void *grown = pool_resize(pool, items, generous > INT32_MAX ? -1 : generous, size);
    if (!grown)
        return items;
    *capacity = (int32_t)generous;
    return grown;
}

bool bytes_append(Pool *pool, Bytes *out, const void *bytes, int64_t size) {
    if (!ARRAY_RESERVE(pool, out, size))
        return false;
    if (size > 0)
        memcpy(out->items + out->count, bytes, (size_t)size);
    out->count += (int32_t)size;
    return true;
}

bool ids_append(Pool *pool, Ids *out, const int32_t *ids, int64_t count) {
    if (!ARRAY_RESERVE(pool, out, count))
        return false;
    if (count > 0)
        memcpy(out->items + out->count, ids, (size_t)count * sizeof *ids);
    out->count += (int32_t)count;
    return true;
}

static int compare_names(const void *first, const void *second) {
    return strcmp(*(const char *const *)first, *(const char *const *)second);
}

void names_sort(Names names) {
    if (names.count > 1)
        qsort((void *)names.items, (size_t)names.count, sizeof *names.items, compare_names);
}

int32_t names_find(Names names, const char *name) {
    for (int32_t index = 0; index < names.count; index++)
        if (strcmp(names.items[index], name) == 0)
            return index;
    return -1;
}
