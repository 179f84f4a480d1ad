// Which of a model's parameters are trained: all but those that --freeze names, or LoRA's adapters.
#pragma once

#include "graph/objective.h"
#include "model/token_rows.h"

#define ALL_LINEAR "all-linear"
#define ADAPTER_A "lora_A"
#define ADAPTER_B "lora_B"

// A zeroed Tuning trains everything. The strings and the ids are borrowed.
typedef struct Tuning {
    const char *const *freeze; // globs of parameters' names
    int32_t freeze_count;
    int64_t rank; // of the adapters; 0 for none
    double alpha, dropout;
    const char *targets; // ends of modules' names with commas between, or ALL_LINEAR
    TokenRows rows;      // only with adapters
    // The blocks' frozen matrices are NF4. If nothing else freezes any, the model is only for
    // reading, and all are frozen.
    bool quantizes;
    Objective objective;
    int32_t classes; // the outputs of a head that scores; 1 for a reward
    double beta;     // DPO's
} Tuning;

bool tuning_freezes(const Tuning *tuning, const char *parameter);

// Says whether the linear layer with this weight gets an adapter. One that --freeze names does not.
bool tuning_adapts(const Tuning *tuning, const char *parameter);

// Marks a finished graph's frozen parameters. Refuses a glob or a target that matches nothing.
Status tuning_apply(const Tuning *tuning, Graph *graph, Error *error);
