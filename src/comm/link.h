// How a group of ranks moves bytes in host memory, behind one table of functions: through MPI, or
// over sockets. Every call sleeps rather than spins while it waits.
#pragma once

#include "comm/world.h"

#include <mpi.h>

enum { LINK_MOST_MESSAGES = 64 }; // in one exchange

// Messages from one rank to another are received in order, with the sizes that they were sent with.
typedef struct {
    void *data;
    int32_t bytes;
    int32_t peer;
    bool outgoing;
} Message;

typedef struct {
    // Returns when all the messages are done. It is not collective.
    Status (*exchange)(const Link *link, const Message *messages, int32_t count, Error *error);

    Status (*broadcast)(const Link *link, int32_t root, void *data, int32_t bytes, Error *error);
    Status (*combine)(const Link *link, Combine how, int64_t *values, int32_t count, Error *error);

    // Splits a world's link. `part`, whose rank and size the caller has filled in, joins the ranks
    // `first`, `first + stride` and so on. All ranks' parts have one size, and are closed before
    // the whole.
    Status (*split)(const Link *link, int32_t first, int32_t stride, Link *part, Error *error);

    void (*close)(Link *link); // waits for no rank
} Transport;

struct Link {
    const Transport *transport;
    int32_t rank, size;
    union {
        struct {
            MPI_Comm ranks; // our own copy, which returns errors
            bool owns_mpi;  // false if the application had started it
        };
        struct {
            int *sockets; // the whole world's; rank r's is at first + r · stride
            int32_t socket_count, first, stride;
            bool is_part;
        };
    };
};
