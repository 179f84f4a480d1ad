// A copy of a rank's part of a checkpoint in host memory, from which it can be written while
// training changes the state. Nothing here is collective.
#pragma once

#include "checkpoint/checkpoint.h"

// Empty when zeroed.
typedef struct {
    ShardedState live;
    Pool pool;
    int64_t *starts; // by parameter: where its piece of the weights is, with its moments' after it
    char *values;    // in the types that are saved
    float *chunk;    // for those on their way to 16 bits
    int64_t bytes;
} StateCopy;

int64_t state_copy_bytes(const Plan *plan); // of the rank that needs most

// Takes all the memory at once. Call state_copy_close whatever the status.
Status state_copy_open(StateCopy *copy, ShardedState live, Error *error);
void state_copy_close(StateCopy *copy);

// Copies the state as it is now. The result reads the copy, on any thread, and cannot write.
Status state_copy_take(StateCopy *copy, ShardedState *state, Error *error);
