// A world inside someone else's process, which may make many of them and may use MPI itself.
#pragma once

#include "comm/world.h"

// Collective. `communicator` points to an MPI_Comm. With NULL, the ranks are the launcher's, or
// this process alone. If MPI has to be started, it runs until the process exits. End with
// world_drop.
Status world_join_as_guest(World *world, const void *communicator, Error *error);

// Collective, and without MPI. sockets[r] is connected to rank r. End with world_drop.
Status world_join_over_sockets(World *world, int32_t rank, int32_t size, const int *sockets,
                               Error *error);

bool world_uses_mpi(const World *world);
bool world_is_cut_off(const World *world); // the process has shut MPI down under it

// Other ranks may be waiting for this one, so its exit must not wait for them. Over sockets,
// their waits fail.
void world_mark_stranded(const World *world);
