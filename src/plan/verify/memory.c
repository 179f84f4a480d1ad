// Keeps the verifier's cells in the C library's balanced trees.
#include "plan/verify/memory.h"

#include <search.h>
#include <stdlib.h>

// Cells that overlap are equal, so a one-byte key finds the cell around it.
static int compare_cells(const void *left, const void *right) {
    const Range *a = left;
    const Range *b = right;
    return a->end <= b->begin ? -1 : a->begin >= b->end;
}

_Static_assert(offsetof(Cell, bytes) == 0, "a Range serves as a cell's key");

static Cell *add_cell(Memory *memory, Space space, Cell cell) {
    Cell *added = malloc(sizeof *added);
    if (!added)
        return NULL;
    *added = cell;
    if (tsearch(added, &memory->trees[space], compare_cells))
        return added;
    free(added);
    return NULL;
}

bool memory_start(Memory *memory) {
    *memory = (Memory){0};
    Cell all = {.bytes = {0, INT64_MAX}};
    return add_cell(memory, SPACE_DEVICE, all) && add_cell(memory, SPACE_OFFLOAD, all);
}

void memory_free(Memory *memory) {
    for (Space space = 0; space < SPACE_COUNT; space++)
        tdestroy(memory->trees[space], free);
    *memory = (Memory){0};
}

Cell *memory_cell_at(const Memory *memory, Space space, int64_t address) {
    Range key = {address, address + 1};
    return *(Cell **)tfind(&key, &memory->trees[space], compare_cells);
}

// Splits a cell at an address, and returns the upper part.
static Cell *split(Memory *memory, Space space, Cell *cell, int64_t address) {
    Cell upper = *cell;
    upper.bytes.begin = address;
    cell->bytes.end = address;
    return add_cell(memory, space, upper);
}

Cell *memory_cut(Memory *memory, Place place, int64_t address) {
    Cell *cell = memory_cell_at(memory, place.space, address);
    if (cell->bytes.begin < address)
        cell = split(memory, place.space, cell, address);
    if (cell && cell->bytes.end > place.bytes.end &&
        !split(memory, place.space, cell, place.bytes.end))
        return NULL;
    return cell;
}

Cell *memory_replace(Memory *memory, Place place, Value value) {
    Cell *first = memory_cut(memory, place, place.bytes.begin);
    while (first && first->bytes.end < place.bytes.end) {
        Cell *next = memory_cut(memory, place, first->bytes.end);
        if (!next)
            return NULL;
        tdelete(next, &memory->trees[place.space], compare_cells);
        first->bytes.end = next->bytes.end;
        free(next);
    }
    if (first)
        *first = (Cell){.bytes = place.bytes, .value = value};
    return first;
}

bool values_equal(const Value *a, const Value *b) {
    return a->kind == b->kind && a->id == b->id && a->state == b->state &&
           a->version == b->version && a->joined == b->joined && a->rounded == b->rounded &&
           a->origin == b->origin && a->terms.begin == b->terms.begin &&
           a->terms.end == b->terms.end;
}
