// The devices to test: the CPU with each of its kernel sets, on 1 and 3 threads; or, with
// SHARDLINE_TEST_DEVICE=cuda, the first GPU of the CUDA module, be it real or the harness's.
#pragma once

#include "support/rig.h"

typedef struct {
    Rig rigs[8];
    int32_t count;
} Rigs;

// A cmocka group's setup and teardown. The state is a Rigs.
int rigs_open(void **state);
int rigs_close(void **state);
