// What a rank computes on: the CPU or one of its host's GPUs, and how such ranks communicate.
#pragma once

#include "comm/communicator.h"
#include "device/cuda/module.h"
#include "engine/cards.h"
#include "options/options.h"
#include "plan/plan.h"

// The CPU when zeroed.
typedef struct {
    DeviceKind device;
    const CudaModule *module; // NULL on the CPU, and where a plan only assumes a GPU
    GpuSetup setup;
    GpuFacts facts;
    const Card *card; // whose rates plans use: --gpu, the ranks' own if it is listed, or an A100
    // Its part of the GPU's total less a margin, or of what is free; 0 on the CPU.
    int64_t rank_memory;
    bool shared; // some GPU of the job has several ranks
} Hardware;

// How many ranks to start if --ranks does not say: one for each GPU, or 1. It asks in a child
// process, so call it before starting any thread; CUDA is not started in this one.
int32_t hardware_default_ranks(const Options *options);

// Collective. Settles --device, and gives a rank its GPU without allocating on it. With
// `plan_only`, a GPU that --gpu names, or that is asked for but absent, is assumed. `progress` may
// be NULL, and must outlive the device.
Status hardware_choose(Hardware *hardware, const Options *options, bool plan_only,
                       const World *world, const Progress *progress, Error *error);

Target hardware_target(const Hardware *hardware, int32_t threads);

// Estimates what a rank with this plan takes of its host's memory.
int64_t hardware_host_bytes(const Hardware *hardware, const Plan *plan, bool offloads_to_files);

// Collective, with the same status on all ranks. A lone rank gets no communicator. Destroy what
// is not NULL, whatever the status.
Status hardware_open(const Hardware *hardware, const World *world, int32_t threads,
                     int32_t shard_group, Device **device, Communicator **communicator,
                     Error *error);
