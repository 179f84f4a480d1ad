// Turns a caller's padded arrays into the micro-batches of a step.
#pragma once

#include "data/batch.h"
#include "engine/engine.h"

// One rank's rows, as sl_trainer_step takes them.
typedef struct {
    const int64_t *tokens, *labels, *mask;
    int64_t count, length;
    const float *weights; // or NULL
} Rows;

typedef struct {
    Pool pool;
    Engine *engine;
    int64_t max_rows, max_length, micro_batch, vocabulary;
    BatchBuilder batch;
    int32_t *tokens, *labels; // of one row
    int64_t *counts;          // each rank's rows, each one's micro-batches, and then all targets

    Rows rows; // the latest to be checked; borrowed
    int64_t targets;
    int64_t packed_rows;   // of all micro-batches
    int64_t *row_starts;   // the first of `rows` in each of those, and then their count
    float *logprobs;       // where feeder_take_values puts them; borrowed
    int64_t first_example; // this rank's first row's place among all ranks' rows
} Feeder;

// Nothing is allocated after this. Call feeder_close whatever the status.
Status feeder_open(Feeder *feeder, Engine *engine, Error *error);
void feeder_close(Feeder *feeder); // also of a zeroed one

// Refuses rows that the plan or the model cannot take, and otherwise holds them for feeder_divide.
Status feeder_check(Feeder *feeder, Rows rows, Error *error);

Status feeder_divide(Feeder *feeder, MicroBatches *micro_batches, Error *error); // collective

// Puts each of a micro-batch's values where its target is in the caller's arrays.
TakeValues feeder_take_values;
