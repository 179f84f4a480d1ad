// Turns a caller's padded arrays into the passes of a step.
#pragma once

#include "engine/trainer.h"

// One rank's, as sl_trainer_step takes them.
typedef struct {
    const int64_t *tokens, *labels, *mask;
    int64_t count, length;
} Rows;

typedef struct {
    Pool pool;
    const World *world;
    int64_t max_rows, max_length, micro_batch, vocabulary;
    Slot *slots;     // of one pass
    int64_t *counts; // each rank's rows, and then all their targets

    Rows rows; // the latest to be checked; borrowed
    int64_t targets;
    int64_t first_example; // this rank's first row's place among all ranks' rows
} Feeder;

// Nothing is allocated after this. Call feeder_close whatever the status.
Status feeder_open(Feeder *feeder, const World *world, const Plan *plan, int64_t vocabulary,
                   Error *error);
void feeder_close(Feeder *feeder); // also of a zeroed one

// Refuses rows that the plan or the model cannot take, and otherwise holds them for feeder_divide.
Status feeder_check(Feeder *feeder, Rows rows, Error *error);

Status feeder_divide(Feeder *feeder, MicroBatches *micro_batches, Error *error); // collective
