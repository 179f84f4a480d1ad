// The job's processes, and small messages between them in host memory. Calls are collective unless
// they say otherwise, must not overlap a running program, and sleep rather than spin while waiting.
#pragma once

#include "base/error.h"
#include "base/pulse.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct Link Link;

typedef struct {
    int32_t rank, size;
    int32_t local_rank, local_size; // on this host
    Link *link;                     // NULL for a lone process, which never starts MPI
    Activity *activity;             // where this rank says what it is doing; may be NULL
} World;

World world_alone(void);
void world_drop(World *world); // leaves MPI running, and waits for no rank; not collective

// These three serve a job that an MPI launcher started.
Status world_join(World *world, Error *error);
void world_leave(World *world);
void world_abort(const World *world, int exit_status); // ends every rank; not collective

// Gives every rank the status and message of the lowest rank that failed, or STATUS_OK.
Status world_agree(const World *world, Status status, Error *error);

Status world_broadcast(const World *world, int32_t root, void *data, int64_t bytes, Error *error);

typedef enum { COMBINE_SUM, COMBINE_MIN, COMBINE_MAX } Combine;

Status world_combine(const World *world, Combine how, int64_t *values, int32_t count, Error *error);

// These two involve only the sender and the receiver.
Status world_send(const World *world, int32_t to, const void *data, int64_t bytes, Error *error);
Status world_receive(const World *world, int32_t from, void *data, int64_t bytes, Error *error);
