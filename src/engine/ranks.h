// Keeping ranks in step during set-up. Every function is collective, and all ranks get the same
// status and message.
#pragma once

#include "comm/world.h"
#include "data/crew.h"
#include "options/options.h"

// Runs `stage` on rank 0, then on the first rank of each other host, then on the rest. Only the
// first two `lead`: they may download and fill caches, which the rest then read.
typedef Status (*Stage)(void *context, bool lead, Error *error);
Status ranks_take_turns(const World *world, Stage stage, void *context, Error *error);

// Makes a crew of all ranks, in which each has its part of its host's cores.
Status ranks_form_crew(const World *world, Crew *crew, Error *error);

// Refuses ranks whose values differ. `what` is plural: "plans".
Status ranks_compare(const World *world, uint64_t value, const char *what, Error *error);

// `caller` is any number that tells commands apart.
Status ranks_compare_options(const World *world, uint8_t caller, const Options *options,
                             Error *error);

// Evaluates `call` on rank 0 alone, and gives every rank its status and message.
#define ON_RANK_0(world, call, error)                                                              \
    world_agree(world, (world)->rank == 0 ? (call) : STATUS_OK, error)
