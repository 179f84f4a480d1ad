// Collectives over one group of ranks, in host memory. They are made of messages between pairs,
// because MPI's own reductions choose their order of summation by size and rank count.
#pragma once

#include "base/size.h"
#include "comm/communicator.h"
#include "comm/link.h"

typedef Link Team; // a team of one rank has no transport

// An array is divided into one part for each rank: divide_up(count, size) elements, or what is
// left.
Range team_part(const Team *team, int32_t rank, int64_t count);

// Fills the other ranks' parts of `whole`, and gives them this rank's.
Status team_gather(const Team *team, void *whole, int64_t count, int64_t element_bytes,
                   Error *error);

// As Communicator.send_receive.
Status team_send_receive(const Team *team, Transfer out, Transfer in, Error *error);

// Sums this rank's part of every rank's `whole`, in rank order. `shard` may be that part.
typedef struct {
    float *shard;
    const float *whole;
    int64_t count;
    bool accumulate;
    DataType reduce_dtype;
    Scratch scratch;
} Reduction;

Status team_reduce(const Team *team, const Reduction *reduction, Error *error);
