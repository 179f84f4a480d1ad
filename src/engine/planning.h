// From options to a verified plan that fits this machine.
#pragma once

#include "engine/hardware.h"
#include "engine/model_files.h"
#include "plan/plan.h"

typedef enum {
    PURPOSE_TRAIN,
    PURPOSE_EVALUATE,
    PURPOSE_GENERATE,
    // A plan for training that is never started, and may be meant for another machine. Its ranks
    // all share one host like this, or each has a GPU.
    PURPOSE_PLAN,
} Purpose;

typedef struct {
    Purpose purpose;
    const Options *options;
    const World *world;
    const Hardware *hardware;
    const Graph *graph;
    int64_t length; // of a row
} PlanRequest;

typedef struct {
    Plan plan;
    int64_t threads;               // of a rank
    int64_t memory_limit;          // --memory-limit, or a rank's part of the machine or of its GPU
    int64_t host_memory;           // a rank's part of the machine
    bool exceeds_limit;            // only for PURPOSE_PLAN, and only without --memory-limit
    char offload_folder[PATH_MAX]; // empty if there are no files to offload to
    char recomputed_blocks[16];    // the plan's choice, as --recompute-modules takes it
} Planning;

// Collective. Free planning->plan afterwards, even on failure.
Status planning_choose(Planning *planning, const PlanRequest *request, Error *error);

// A copy of the options, with the plan's choices and the defaults in place of each AUTO.
Options planning_chosen_options(const Planning *planning, const Options *options);
