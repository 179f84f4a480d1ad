// The job's processes. A world without a link is one process, and never calls MPI.
#include "comm/world.h"

#include "base/size.h"
#include "comm/mpi_link.h"

#include <stdlib.h>

// MPI counts in ints, and only a finished message is a sign of life.
#define LARGEST_MESSAGE (4 * MIB)

World world_alone(void) {
    return (World){.size = 1, .local_size = 1};
}

Status world_join(World *world, Error *error) {
    return mpi_link_join(world, MPI_COMM_WORLD, error);
}

void world_drop(World *world) {
    if (world->link)
        world->link->transport->close(world->link);
    free(world->link);
    *world = world_alone();
}

void world_leave(World *world) {
    Error ignored;
    bool owns_mpi = world->link && world->link->owns_mpi;
    if (world->link)
        mpi_link_meet(world->link->ranks, &ignored);
    world_drop(world);
    if (owns_mpi)
        MPI_Finalize();
}

void world_abort(const World *world, int exit_status) {
    if (world->activity)
        world->activity->aborting = true;
    if (world->link)
        MPI_Abort(MPI_COMM_WORLD, exit_status);
}

Status world_agree(const World *world, Status status, Error *error) {
    int64_t first_failure = status == STATUS_OK ? world->size : world->rank;
    TRY(world_combine(world, COMBINE_MIN, &first_failure, 1, error));
    if (first_failure == world->size)
        return STATUS_OK;

    struct {
        Status status;
        Error error;
    } verdict = {.status = status};
    if (status != STATUS_OK)
        verdict.error = *error;
    TRY(world_broadcast(world, (int32_t)first_failure, &verdict, sizeof verdict, error));
    *error = verdict.error;
    return verdict.status;
}

Status world_broadcast(const World *world, int32_t root, void *data, int64_t bytes, Error *error) {
    const Link *link = world->link;
    for (int64_t done = 0; link && done < bytes; done += LARGEST_MESSAGE) {
        int32_t size = (int32_t)size_min(bytes - done, LARGEST_MESSAGE);
        TRY(link->transport->broadcast(link, root, (char *)data + done, size, error));
    }
    return STATUS_OK;
}

Status world_combine(const World *world, Combine how, int64_t *values, int32_t count,
                     Error *error) {
    const Link *link = world->link;
    return link && count > 0 ? link->transport->combine(link, how, values, count, error)
                             : STATUS_OK;
}

static Status move(const World *world, int32_t peer, bool outgoing, char *data, int64_t bytes,
                   Error *error) {
    if (peer < 0 || peer >= world->size || peer == world->rank)
        return FAIL(error, STATUS_FAILED, "rank %d of %d cannot exchange a message with rank %d",
                    world->rank, world->size, peer);
    for (int64_t done = 0; done < bytes; done += LARGEST_MESSAGE) {
        Message message = {data + done, (int32_t)size_min(bytes - done, LARGEST_MESSAGE), peer,
                           outgoing};
        TRY(world->link->transport->exchange(world->link, &message, 1, error));
    }
    return STATUS_OK;
}

Status world_send(const World *world, int32_t to, const void *data, int64_t bytes, Error *error) {
    return move(world, to, true, (char *)data, bytes, error);
}

Status world_receive(const World *world, int32_t from, void *data, int64_t bytes, Error *error) {
    return move(world, from, false, data, bytes, error);
}
