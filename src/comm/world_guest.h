// A world inside someone else's process, which may make many of them and may use MPI itself.
#pragma once

#include "comm/world.h"

// All ranks must call this, and end the world with world_drop. `communicator` points to an
// MPI_Comm. If it is NULL, the ranks are the launcher's, or this process alone. If MPI has to be
// started, it runs until the process exits.
Status world_join_as_guest(World *world, const void *communicator, Error *error);

// All ranks must call this, and end the world with world_drop. sockets[r] is connected to rank r,
// and MPI is never started.
Status world_join_over_sockets(World *world, int32_t rank, int32_t size, const int *sockets,
                               Error *error);

bool world_uses_mpi(const World *world);
bool world_is_cut_off(const World *world); // the process has shut MPI down under it

// Call this when other ranks may be waiting for this one in vain. Under MPI, its exit will then not
// wait for them. Over sockets, their waits fail at once.
void world_mark_stranded(const World *world);
