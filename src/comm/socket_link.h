// Ranks joined by stream sockets, one for each pair, which the application has connected. It is
// for launchers that MPI cannot work with, such as torchrun, and never starts MPI.
#pragma once

#include "comm/link.h"

extern const Transport socket_transport;

// All ranks must call this. sockets[r] leads to rank r. The sockets are borrowed, and are shut down
// when the world ends.
Status socket_link_join(World *world, int32_t rank, int32_t size, const int *sockets, Error *error);

// Makes every wait for this rank fail, now and later. It is not collective.
void socket_link_sever(const Link *link);
