// Packs the longest example that is left into the shortest row. A micro-batch costs its rows times
// the longest of them, and ranks wait for each other, so even rows matter more than full ones.
#include "data/packing.h"

#include "base/size.h"

#include <stdlib.h>

// An item is an example in the queue, or a row in the heap.
struct PackingItem {
    int32_t length, number;
};

Status packing_init(Packing *packing, Pool *pool, int64_t examples, int32_t ranks, Error *error) {
    *packing = (Packing){.ranks = ranks};
    packing->examples = POOL_NEW(pool, PackedExample, examples);
    packing->queue = POOL_NEW(pool, PackingItem, examples);
    packing->rows = POOL_NEW(pool, PackedRow, round_up(examples, ranks));
    packing->heap = POOL_NEW(pool, PackingItem, round_up(examples, ranks));
    return POOL_STATUS(pool, error);
}

void packing_keep_apart(Packing *packing, int32_t count) {
    packing->row_count = count;
    for (int32_t place = 0; place < count; place++) {
        packing->rows[place] = (PackedRow){packing->examples[place].length, place};
        packing->examples[place].next = NO_EXAMPLE;
    }
}

static int longest_first(const void *left, const void *right) {
    const PackingItem *a = left;
    const PackingItem *b = right;
    return a->length != b->length ? b->length - a->length : a->number - b->number;
}

static bool is_shorter(PackingItem a, PackingItem b) {
    return a.length != b.length ? a.length < b.length : a.number < b.number;
}

// Restores a heap with the shortest on top, after that one has grown.
static void sink_top(PackingItem *heap, int64_t count) {
    PackingItem item = heap[0];
    int64_t at = 0;
    for (int64_t child = 1; child < count; child = 2 * at + 1) {
        child += child + 1 < count && is_shorter(heap[child + 1], heap[child]);
        if (!is_shorter(heap[child], item))
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = item;
}

// Rows are opened for one rank after another, so that the longest examples share a micro-batch.
static bool fits(Packing *packing, int32_t count, int64_t rows_a_rank, int32_t row_length) {
    int32_t ranks = packing->ranks;
    packing->row_count = rows_a_rank * ranks;
    for (int32_t number = 0; number < packing->row_count; number++) {
        packing->rows[number] = (PackedRow){0, NO_EXAMPLE};
        packing->heap[number] = (PackingItem){0, number};
    }
    for (int32_t i = 0; i < count && packing->queue[i].length > 0; i++) {
        PackingItem example = packing->queue[i];
        PackingItem *shortest = &packing->heap[0];
        if (example.length > row_length - shortest->length)
            return false;
        shortest->length += example.length;
        PackedRow *row =
            &packing->rows[shortest->number % ranks * rows_a_rank + shortest->number / ranks];
        packing->examples[example.number].next = row->first;
        *row = (PackedRow){shortest->length, example.number};
        sink_top(packing->heap, packing->row_count);
    }
    return true;
}

void packing_pack(Packing *packing, int32_t count, int32_t row_length) {
    int64_t total = 0;
    for (int32_t place = 0; place < count; place++) {
        packing->queue[place] = (PackingItem){packing->examples[place].length, place};
        total += packing->examples[place].length;
    }
    qsort(packing->queue, (size_t)count, sizeof *packing->queue, longest_first);

    // With `most` rows, each example has its own. Growing by a fraction keeps the tries few.
    int64_t most = divide_up(count, packing->ranks);
    int64_t rows_a_rank = size_max(1, divide_up(total, (int64_t)row_length * packing->ranks));
    while (!fits(packing, count, rows_a_rank, row_length) && rows_a_rank < most)
        rows_a_rank = size_min(most, rows_a_rank + 1 + rows_a_rank / 32);
}
