// The verifier's model of memory: which value each byte holds, and who touched it last.
#pragma once

#include "plan/plan.h"

typedef enum {
    VALUE_NOTHING,
    VALUE_RELEASED, // id: the instruction that released it
    VALUE_TENSOR,   // id: the tensor; version: the micro-batch, counted over the whole walk
    VALUE_STATE,    // id: the unit; state; version: the updates that it has had
    VALUE_TERMS,    // id: the parameter group; version: the step; terms: those that this rank has
    VALUE_REDUCED,  // id: the unit; version: the step; terms: micro-batches; joined: over replicas
    VALUE_SETTINGS, // version: the step, here and below
    VALUE_LOSS,     // terms: micro-batches; joined: over all ranks
    VALUE_SQUARES,  // terms: elements; joined: over the shard group
    VALUE_CLIPPING,
    VALUE_DIRECTION, // id: the unit; joined: orthogonalised
    VALUE_MATRICES,  // id: the round; joined: orthogonalised
} ValueKind;

typedef struct {
    ValueKind kind;
    int32_t id;
    StateKind state;
    int32_t version;
    bool joined;
    bool rounded; // a gradient that is in bf16
    Range terms;
    int64_t origin; // the address of its first element (its unit's, for state and gradients)
} Value;

// A clock names one instruction on each stream. Instructions are numbered from 1 over the whole
// walk.
typedef struct {
    int64_t latest[STREAM_COUNT];
} Clock;

typedef struct {
    Space space;
    Range bytes;
} Place;

typedef struct {
    Range bytes;
    Value value;
    Clock writes, reads;
    int32_t owner; // the buffer that it was written as, counted from 1; 0 if not recorded
} Cell;

// Cells tile each space. A zeroed Memory has none.
typedef struct {
    void *trees[SPACE_COUNT];
} Memory;

bool memory_start(Memory *memory); // false when out of memory
void memory_free(Memory *memory);

Cell *memory_cell_at(const Memory *memory, Space space, int64_t address);

// Gives the cell that begins at `address` and ends no later than `place`, or NULL if out of memory.
Cell *memory_cut(Memory *memory, Place place, int64_t address);

// Makes `place` one cell, with no history. Gives NULL when out of memory.
Cell *memory_replace(Memory *memory, Place place, Value value);

bool values_equal(const Value *a, const Value *b);
