// What the files of this layer share of MPI: checked calls, and waiting that leaves the core free.
#pragma once

#include "comm/world.h"

#include <mpi.h>

struct WorldLink {
    MPI_Comm ranks; // our own copy, which returns errors
    bool owns_mpi;  // false if the application had started it
};

// Turns the result of an MPI call into a status. `action` completes "cannot ...".
Status link_check(int result, const char *action, Error *error);

// Returns an MPI result. Every wait of this layer goes through here.
int link_wait(MPI_Request *requests, int count);

// Waits for the request of a non-blocking call that returned `result`.
Status link_finish(int result, MPI_Request *request, const char *action, Error *error);

// MPI's blocking calls spin, so ranks meet here before they make one.
Status link_meet(MPI_Comm ranks, Error *error);

// Makes a world of a copy of `members`, starting MPI if need be.
Status link_join(World *world, MPI_Comm members, Error *error);

bool link_mpi_has_ended(void);
void link_free(MPI_Comm *ranks); // does nothing if the application has shut MPI down
