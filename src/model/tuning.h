// Which of a model's parameters are trained: all but those that --freeze names, or LoRA's adapters.
#pragma once

#include "graph/objective.h"
#include "model/token_rows.h"

#define ALL_LINEAR "all-linear"
#define ADAPTER_A "lora_A"
#define ADAPTER_B "lora_B"

// PEFT wraps the experts' module once for each stack that it adapts, the first stack innermost.
#define EXPERTS "experts"
#define GATE_UP_STACK "gate_up_proj"
#define DOWN_STACK "down_proj"
#define INNER_ADAPTER "base_layer"

// A zeroed Tuning trains everything. The strings and the ids are borrowed.
typedef struct Tuning {
    const char *const *freeze; // globs of parameters' names
    int32_t freeze_count;
    int64_t rank; // of the adapters; 0 for none
    double alpha, dropout;
    const char *targets;    // ends of modules' names with commas between, or ALL_LINEAR
    bool has_usual_targets; // they are the family's, of which a model may lack some
    TokenRows rows;         // only with adapters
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

// Says the same of a stack of experts, which a target may also name by all its parts, as in
// Parameter. Refuses what such an adapter cannot do.
Status tuning_adapts_stack(const Tuning *tuning, const char *parameter, const char *const *parts,
                           bool *adapts, Error *error);

// Marks a finished graph's frozen parameters. Refuses a glob or a target that matches nothing.
Status tuning_apply(const Tuning *tuning, Graph *graph, Error *error);
