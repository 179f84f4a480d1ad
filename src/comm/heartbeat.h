// Tells a rank whether its neighbours are alive, and whether any rank of the job is working.
//
// The ranks form a tree, and a thread of each sends its neighbours a byte at every tick, which says
// whether there has been work on the sender's side of that edge. A tree has no cycles, so news of
// work reaches every rank once and then dies out.
#pragma once

#include "comm/world.h"

// With this many children, 33,825 ranks are at most six edges apart.
enum { HEARTBEAT_CHILDREN = 32 };

typedef struct Heartbeat Heartbeat;

// Collective, for a world of several ranks. `seconds` is the length of a tick. Call
// heartbeat_stop whatever the status.
Status heartbeat_start(const World *world, double seconds, Heartbeat **heartbeat, Error *error);

typedef struct {
    bool worked;           // another rank has, since the last call
    int32_t quietest;      // the neighbour that has gone unheard for longest
    int64_t unheard_calls; // for how many calls in a row
} HeartbeatNews;

// Passes on whether this rank has worked since the last call. It never blocks or calls MPI. For
// one thread at a time.
HeartbeatNews heartbeat_trade(Heartbeat *heartbeat, bool worked);

// Collective. Call it once every rank is known to be done, since it ends the signs of life, and
// never during heartbeat_trade. NULL is allowed.
void heartbeat_stop(Heartbeat *heartbeat);
