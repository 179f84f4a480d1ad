// Ranks joined by MPI: checked calls, and waiting that leaves the core free.
#pragma once

#include "comm/link.h"

extern const Transport mpi_transport;

// Makes a world of a copy of `members`, starting MPI if need be.
Status mpi_link_join(World *world, MPI_Comm members, Error *error);

// Turns the result of an MPI call into a status. `action` completes "cannot ...".
Status mpi_link_check(int result, const char *action, Error *error);

// Waits for all the requests, and returns an MPI result. Every wait for MPI goes through here.
int mpi_link_wait(MPI_Request *requests, int count);

// MPI's blocking calls spin, so ranks meet here before they make one.
Status mpi_link_meet(MPI_Comm ranks, Error *error);

bool mpi_link_has_ended(void); // the process has shut MPI down
