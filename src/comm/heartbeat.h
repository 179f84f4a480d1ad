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

// All ranks of a world of several must call this. `seconds` is the length of a tick. Call
// heartbeat_stop whatever the status.
Status heartbeat_start(const World *world, double seconds, Heartbeat **heartbeat, Error *error);

typedef struct {
    bool worked;           // another rank has worked since the last call
    int32_t quietest;      // the neighbour that has gone unheard for longest
    int64_t unheard_calls; // the calls in a row that have not heard from it
} HeartbeatNews;

// Passes on whether this rank has worked since the last call. It never blocks or calls MPI. Only
// one thread at a time may call it.
HeartbeatNews heartbeat_trade(Heartbeat *heartbeat, bool worked);

// All ranks must call this. It ends the signs of life, so call it only once every rank is known to
// be done, and never during heartbeat_trade. NULL is allowed.
void heartbeat_stop(Heartbeat *heartbeat);
