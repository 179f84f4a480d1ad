// Gives each of a program's buffers the lowest offset that is free for all of its life.
//
// A segment tree over time holds the bytes already taken. Neighbouring ranges merge, so the saved
// activations of a thousand layers are one range, and a search costs about log² of the program.
#include "plan/passes.h"

#include <stdlib.h>

typedef ARRAY(Range) RangeSet; // sorted, and neither overlapping nor touching

typedef struct {
    RangeSet throughout; // taken for this node's whole span of time
    RangeSet sometime;   // taken for any part of it, by buffers that this node or one below holds
} Node;

typedef struct {
    int32_t buffer;
    Range time; // counted in births of buffers, as only those can cause a clash
    int64_t bytes;
    int64_t offset;
    double urgency;
} Item;

typedef struct {
    Pool pool;
    Node *nodes;
    const RangeSet *obstacles[4 * 32]; // a search meets at most four nodes on a level
    int32_t obstacle_count;
} Tree;

// Finds the first range that ends after `offset`.
static int32_t find_range(const RangeSet *set, int64_t offset) {
    int32_t low = 0;
    for (int32_t high = set->count; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (set->items[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void add_range(Pool *pool, RangeSet *set, Range range) {
    int32_t first = find_range(set, range.begin - 1);
    int32_t count = set->count;
    int32_t end = first;
    for (; end < count && set->items[end].begin <= range.end; end++)
        range = (Range){size_min(range.begin, set->items[end].begin),
                        size_max(range.end, set->items[end].end)};
    if (end == first && !ARRAY_PUSH(pool, set, range))
        return;
    memmove(&set->items[first + 1], &set->items[end], (size_t)(count - end) * sizeof(Range));
    set->items[first] = range;
    set->count = first + 1 + count - end;
}

// Collects the sets that an item must avoid or, once it has its offset, enters it.
static void visit(Tree *tree, int64_t index, Range span, const Item *item, bool enter) {
    Range shared = range_intersect(span, item->time);
    if (range_size(shared) == 0)
        return;
    Node *node = &tree->nodes[index];
    bool covered = range_size(shared) == range_size(span);
    if (enter) {
        Range bytes = {item->offset, item->offset + item->bytes};
        add_range(&tree->pool, &node->sometime, bytes);
        if (covered && range_size(span) > 1)
            add_range(&tree->pool, &node->throughout, bytes);
    } else {
        const RangeSet *set = covered ? &node->sometime : &node->throughout;
        if (set->count)
            tree->obstacles[tree->obstacle_count++] = set;
    }
    if (covered)
        return;
    int64_t middle = span.begin + range_size(span) / 2;
    visit(tree, 2 * index, (Range){span.begin, middle}, item, enter);
    visit(tree, 2 * index + 1, (Range){middle, span.end}, item, enter);
}

static int64_t lowest_gap(const Tree *tree, int64_t bytes) {
    int64_t offset = 0;
    for (int32_t i = 0, passed = 0; passed < tree->obstacle_count; passed++) {
        const RangeSet *set = tree->obstacles[i];
        for (int32_t at = find_range(set, offset);
             at < set->count && set->items[at].begin < offset + bytes; at++) {
            offset = set->items[at].end;
            passed = 0;
        }
        i = (i + 1) % tree->obstacle_count;
    }
    return offset;
}

static int compare_items(const void *left, const void *right) {
    const Item *a = left;
    const Item *b = right;
    if (a->urgency != b->urgency)
        return a->urgency > b->urgency ? -1 : 1;
    return a->buffer - b->buffer;
}

// Places the most urgent first, and gives the bytes that they span.
static Status place_items(Item *items, int32_t count, int64_t *extent, Error *error) {
    qsort(items, (size_t)count, sizeof(Item), compare_items);
    Tree tree = {0};
    tree.nodes = POOL_NEW(&tree.pool, Node, 4 * (int64_t)count);
    *extent = 0;
    for (Item *item = items; item < items + count && !tree.pool.failed; item++) {
        tree.obstacle_count = 0;
        visit(&tree, 1, (Range){0, count}, item, false);
        item->offset = lowest_gap(&tree, item->bytes);
        visit(&tree, 1, (Range){0, count}, item, true);
        *extent = size_max(*extent, item->offset + item->bytes);
    }
    Status status = POOL_STATUS(&tree.pool, error);
    pool_free(&tree.pool);
    return status;
}

// Fills the space from the bottom up: the next item is the one that can lie lowest on those before
// it, or of several the longest-lived. This takes quadratic time, so it is a last resort.
static int64_t stack_items(Item *items, int32_t count) {
    int64_t extent = 0;
    for (Item *item = items; item < items + count; item++)
        item->offset = 0;
    for (Item *next = items; next < items + count; next++) {
        Item *lowest = next;
        for (Item *item = next; item < items + count; item++)
            if (item->offset < lowest->offset ||
                (item->offset == lowest->offset &&
                 range_size(item->time) > range_size(lowest->time)))
                lowest = item;
        Item placed = *lowest;
        *lowest = *next;
        *next = placed;
        int64_t top = placed.offset + placed.bytes;
        for (Item *item = next + 1; item < items + count; item++)
            if (range_size(range_intersect(item->time, placed.time)) > 0)
                item->offset = size_max(item->offset, top);
        extent = size_max(extent, top);
    }
    return extent;
}

// No one order is best for all programs. A round tries three, and then the last again and again
// with more urgency for the items that stuck out above the least possible extent. Each round ends
// on another of the three.
enum { FIXED_ORDERS = 3, MOST_STACKED = 2048 };

static double urgency(const Item *item, int32_t round, int32_t attempt, int64_t peak) {
    double bytes = (double)item->bytes;
    double life = (double)range_size(item->time);
    if (attempt >= FIXED_ORDERS)
        return item->urgency * (item->offset + item->bytes > peak ? 2 : 1);
    const double orders[FIXED_ORDERS] = {life, bytes, bytes * life};
    return orders[(round + attempt) % FIXED_ORDERS];
}

typedef struct {
    Item *items;
    int32_t count;
    int64_t peak; // the most bytes that are live at once
} Items;

// Lists a space's transient buffers in the order of their births.
static Status list_items(Pass *pass, Space space, Items *list, Error *error) {
    const Plan *plan = pass->plan;
    const Program *program = pass->program;
    Lifetime *lifetimes = find_lifetimes(plan, program, &pass->pool);
    bool *listed = POOL_NEW(&pass->pool, bool, plan->buffers.count);
    int32_t *births =
        POOL_NEW(&pass->pool, int32_t, program->count);              // up to each instruction's end
    int64_t *freed = POOL_NEW(&pass->pool, int64_t, program->count); // after each instruction
    *list = (Items){.items = POOL_NEW(&pass->pool, Item, plan->buffers.count)};
    TRY(POOL_STATUS(&pass->pool, error));
    int64_t live = 0;
    for (int32_t at = 0; at < program->count; at++) {
        for (int32_t index = 0; index < OPERAND_COUNT; index++) {
            Operand operand = program->items[at].operands[index];
            const Buffer *buffer = &plan->buffers.items[operand.buffer];
            if (!operand.bytes || buffer->persistent || buffer->space != space ||
                listed[operand.buffer])
                continue;
            listed[operand.buffer] = true;
            int64_t bytes = round_up(buffer->bytes, BUFFER_ALIGNMENT);
            list->items[list->count] = (Item){operand.buffer, {list->count, 0}, .bytes = bytes};
            list->count++;
            live += bytes;
            freed[lifetimes[operand.buffer].last] += bytes;
        }
        births[at] = list->count;
        list->peak = size_max(list->peak, live);
        live -= freed[at];
    }
    for (Item *item = list->items; item < list->items + list->count; item++)
        item->time.end = births[lifetimes[item->buffer].last];
    return STATUS_OK;
}

static Status place_space(Plan *plan, Space space, Item *items, int32_t count, int64_t peak,
                          Error *error) {
    int64_t base = plan->persistent_bytes[space];
    // An extent is good enough if it is close to the least, or another program needs it anyway.
    int64_t good_enough = size_max(peak + peak / 100, plan->space_bytes[space] - base);
    int64_t best = INT64_MAX;
    int32_t attempts = FIXED_ORDERS + (int32_t)size_min(40, 10000 / (count + 1));
    int32_t last = FIXED_ORDERS * attempts - (count > MOST_STACKED);
    for (int32_t turn = 0; turn <= last && best > good_enough; turn++) {
        if (turn >= attempts && 20 * (best - peak) <= base + peak)
            break; // further rounds are only for gaps of more than 5% of the space
        for (int32_t i = 0; i < count; i++)
            items[i].urgency = urgency(&items[i], turn / attempts, turn % attempts, peak);
        int64_t extent = 0;
        if (turn < FIXED_ORDERS * attempts)
            TRY(place_items(items, count, &extent, error));
        else
            extent = stack_items(items, count);
        if (extent >= best)
            continue;
        best = extent;
        for (int32_t i = 0; i < count; i++)
            plan->buffers.items[items[i].buffer].offset = items[i].offset;
    }
    base = unsplit_offset(plan, space, base, best);
    for (int32_t i = 0; i < count; i++)
        plan->buffers.items[items[i].buffer].offset += base;
    plan->space_bytes[space] = size_max(plan->space_bytes[space], base + best);
    return STATUS_OK;
}

Status place_buffers(Pass *pass, Error *error) {
    for (Space space = 0; space < SPACE_COUNT; space++) {
        Items list;
        TRY(list_items(pass, space, &list, error));
        TRY(place_space(pass->plan, space, list.items, list.count, list.peak, error));
    }
    return STATUS_OK;
}
