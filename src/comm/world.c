// The job's processes over MPI. A world without a link is one process, and never calls it.
#include "comm/world.h"

#include "base/size.h"
#include "comm/link.h"

#include <stdlib.h>

// MPI counts in ints, and only a finished message is a sign of life.
#define LARGEST_MESSAGE (4 * MIB)

World world_alone(void) {
    return (World){.size = 1, .local_size = 1};
}

static Status start_mpi(WorldLink *link, Error *error) {
    int started = 0;
    MPI_Initialized(&started);
    if (link_mpi_has_ended())
        return FAIL(error, STATUS_FAILED, "cannot join a job twice: MPI has been shut down");

    int threading = MPI_THREAD_SINGLE;
    int result = started ? MPI_Query_thread(&threading)
                         : MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threading);
    TRY(link_check(result, "start MPI", error));
    link->owns_mpi = !started;
    if (threading < MPI_THREAD_SERIALIZED)
        return FAIL(error, STATUS_FAILED,
                    "this MPI allows calls from one thread only; use one that provides "
                    "MPI_THREAD_SERIALIZED");
    return STATUS_OK;
}

static Status find_place(World *world, MPI_Comm members, Error *error) {
    const char *action = "find the other ranks";
    MPI_Comm *ranks = &world->link->ranks;
    MPI_Request request;
    TRY(link_finish(MPI_Comm_idup(members, ranks, &request), &request, action, error));
    TRY(link_check(MPI_Comm_set_errhandler(*ranks, MPI_ERRORS_RETURN), action, error));
    MPI_Comm_rank(*ranks, &world->rank);
    MPI_Comm_size(*ranks, &world->size);

    MPI_Comm host;
    TRY(link_check(MPI_Comm_split_type(*ranks, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
                   action, error));
    MPI_Comm_rank(host, &world->local_rank);
    MPI_Comm_size(host, &world->local_size);
    return link_check(MPI_Comm_free(&host), action, error);
}

Status link_join(World *world, MPI_Comm members, Error *error) {
    *world = world_alone();
    world->link = malloc(sizeof *world->link);
    if (!world->link)
        return FAIL_NO_MEMORY(error);
    *world->link = (WorldLink){.ranks = MPI_COMM_NULL};
    Status status = start_mpi(world->link, error);
    if (status == STATUS_OK)
        status = find_place(world, members, error);
    if (status != STATUS_OK) {
        // Shutting MPI down would wait for ranks that may never come.
        free(world->link);
        *world = world_alone();
    }
    return status;
}

Status world_join(World *world, Error *error) {
    return link_join(world, MPI_COMM_WORLD, error);
}

void world_drop(World *world) {
    if (world->link)
        link_free(&world->link->ranks);
    free(world->link);
    *world = world_alone();
}

void world_leave(World *world) {
    Error ignored;
    bool owns_mpi = world->link && world->link->owns_mpi;
    if (world->link)
        link_meet(world->link->ranks, &ignored);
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
    for (int64_t done = 0; world->link && done < bytes; done += LARGEST_MESSAGE) {
        int size = (int)size_min(bytes - done, LARGEST_MESSAGE);
        MPI_Request request;
        int result =
            MPI_Ibcast((char *)data + done, size, MPI_BYTE, root, world->link->ranks, &request);
        TRY(link_finish(result, &request, "broadcast to the ranks", error));
    }
    return STATUS_OK;
}

Status world_combine(const World *world, Combine how, int64_t *values, int32_t count,
                     Error *error) {
    if (!world->link || count == 0)
        return STATUS_OK;
    MPI_Op operations[] = {
        [COMBINE_SUM] = MPI_SUM, [COMBINE_MIN] = MPI_MIN, [COMBINE_MAX] = MPI_MAX};
    MPI_Request request;
    int result = MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, operations[how],
                                world->link->ranks, &request);
    return link_finish(result, &request, "combine the ranks' values", error);
}

static Status check_peer(const World *world, int32_t peer, Error *error) {
    if (peer < 0 || peer >= world->size || peer == world->rank)
        return FAIL(error, STATUS_FAILED, "rank %d of %d cannot exchange a message with rank %d",
                    world->rank, world->size, peer);
    return STATUS_OK;
}

Status world_send(const World *world, int32_t to, const void *data, int64_t bytes, Error *error) {
    TRY(check_peer(world, to, error));
    for (int64_t done = 0; done < bytes; done += LARGEST_MESSAGE) {
        int size = (int)size_min(bytes - done, LARGEST_MESSAGE);
        MPI_Request request;
        int result = MPI_Isend((const char *)data + done, size, MPI_BYTE, to, 0, world->link->ranks,
                               &request);
        TRY(link_finish(result, &request, "send to another rank", error));
    }
    return STATUS_OK;
}

Status world_receive(const World *world, int32_t from, void *data, int64_t bytes, Error *error) {
    TRY(check_peer(world, from, error));
    for (int64_t done = 0; done < bytes; done += LARGEST_MESSAGE) {
        int size = (int)size_min(bytes - done, LARGEST_MESSAGE);
        MPI_Request request;
        int result =
            MPI_Irecv((char *)data + done, size, MPI_BYTE, from, 0, world->link->ranks, &request);
        TRY(link_finish(result, &request, "receive from another rank", error));
    }
    return STATUS_OK;
}
