// From options to a verified plan, and from the planner's choices back to options.
#pragma once

#include "base/file.h"
#include "comm/world.h"
#include "engine/hardware.h"
#include "model/model.h"
#include "plan/plan.h"

typedef struct {
    Plan plan;
    int64_t memory_limit;          // --memory-limit, or a rank's share of the machine or of its GPU
    int64_t host_memory;           // a rank's share of the machine
    bool exceeds_limit;            // only `plan` allows this, and only without --memory-limit
    char offload_folder[PATH_MAX]; // empty if there are no files to offload to
} Planning;

// Collective. Replaces each AUTO among the options with the value chosen, but for those that need
// the data or the weights. options->ranks must be set; for `plan`, they all share this host,
// or each has a GPU.
// Free planning->plan afterwards, even on failure.
Status planning_choose(Planning *planning, Options *options, const World *world,
                       const Hardware *hardware, const Graph *graph, const ModelFacts *facts,
                       Error *error);

// Part of that: gives --seq-len a stream's default, and refuses more than the model allows.
Status planning_settle_seq_len(Options *options, const ModelFacts *facts, Error *error);

// --from-scratch, or a --model that is a lone config.
bool planning_starts_at_random(const Options *options);
