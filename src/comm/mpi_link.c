// The transport over MPI, made of non-blocking calls and one way to wait for them.
#include "comm/mpi_link.h"

#include "base/progress.h"
#include "base/pulse.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

Status mpi_link_check(int result, const char *action, Error *error) {
    if (result == MPI_SUCCESS)
        return STATUS_OK;
    char cause[MPI_MAX_ERROR_STRING] = "unknown MPI error";
    int length = 0;
    MPI_Error_string(result, cause, &length);
    return FAIL(error, STATUS_FAILED, "cannot %s: %s", action, cause);
}

// MPI moves data only inside its calls, so a transfer needs quick polls while a wait for a late
// rank needs none. After a request completes, polling goes on briefly; then each sleep is a
// fraction of the quiet so far, which bounds the delay that sleeping adds.
static const double SPIN_SECONDS = 20e-6;
static const double SLEEP_FRACTION = 0.125;
static const double LONGEST_SLEEP_SECONDS = 1e-3;

int mpi_link_wait(MPI_Request *requests, int count) {
    double last_activity = clock_seconds();
    for (int next = 0; next < count;) {
        int done = 0;
        int result = MPI_Test(&requests[next], &done, MPI_STATUS_IGNORE);
        if (result != MPI_SUCCESS)
            return result;
        double now = clock_seconds();
        next += done;
        if (done) {
            last_activity = now;
            pulse_beat();
        }
        double quiet = now - last_activity;
        if (quiet > SPIN_SECONDS) {
            pulse_wait();
            double seconds = fmin(quiet * SLEEP_FRACTION, LONGEST_SLEEP_SECONDS);
            nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
        }
    }
    return MPI_SUCCESS;
}

// Waits for the request of a non-blocking call that returned `result`.
static Status finish(int result, MPI_Request *request, const char *action, Error *error) {
    return mpi_link_check(result == MPI_SUCCESS ? mpi_link_wait(request, 1) : result, action,
                          error);
}

Status mpi_link_meet(MPI_Comm ranks, Error *error) {
    MPI_Request request;
    return finish(MPI_Ibarrier(ranks, &request), &request, "meet the other ranks", error);
}

bool mpi_link_has_ended(void) {
    int ended = 0;
    MPI_Finalized(&ended);
    return ended;
}

static Status exchange(const Link *link, const Message *messages, int32_t count, Error *error) {
    const char *action = "exchange data with the other ranks";
    MPI_Request requests[LINK_MOST_MESSAGES];
    for (int32_t i = 0; i < count; i++) {
        Message message = messages[i];
        int result = message.outgoing ? MPI_Isend(message.data, message.bytes, MPI_BYTE,
                                                  message.peer, 0, link->ranks, &requests[i])
                                      : MPI_Irecv(message.data, message.bytes, MPI_BYTE,
                                                  message.peer, 0, link->ranks, &requests[i]);
        TRY(mpi_link_check(result, action, error));
    }
    return mpi_link_check(mpi_link_wait(requests, count), action, error);
}

static Status broadcast(const Link *link, int32_t root, void *data, int32_t bytes, Error *error) {
    MPI_Request request;
    int result = MPI_Ibcast(data, bytes, MPI_BYTE, root, link->ranks, &request);
    return finish(result, &request, "broadcast to the ranks", error);
}

static Status combine(const Link *link, Combine how, int64_t *values, int32_t count, Error *error) {
    MPI_Op operations[] = {
        [COMBINE_SUM] = MPI_SUM, [COMBINE_MIN] = MPI_MIN, [COMBINE_MAX] = MPI_MAX};
    MPI_Request request;
    int result = MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, operations[how],
                                link->ranks, &request);
    return finish(result, &request, "combine the ranks' values", error);
}

static Status split(const Link *link, int32_t first, int32_t stride, Link *part, Error *error) {
    (void)stride; // `first` tells the parts apart
    const char *action = "group the ranks";
    if (part->size == link->size) {
        MPI_Request request;
        return finish(MPI_Comm_idup(link->ranks, &part->ranks, &request), &request, action, error);
    }
    TRY(mpi_link_meet(link->ranks, error));
    return mpi_link_check(MPI_Comm_split(link->ranks, first, part->rank, &part->ranks), action,
                          error);
}

static void close_link(Link *link) {
    if (!mpi_link_has_ended())
        MPI_Comm_free(&link->ranks);
}

const Transport mpi_transport = {exchange, broadcast, combine, split, close_link};

static Status start_mpi(Link *link, Error *error) {
    int started = 0;
    MPI_Initialized(&started);
    if (mpi_link_has_ended())
        return FAIL(error, STATUS_FAILED, "cannot join a job twice: MPI has been shut down");

    int threading = MPI_THREAD_SINGLE;
    int result = started ? MPI_Query_thread(&threading)
                         : MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threading);
    TRY(mpi_link_check(result, "start MPI", error));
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
    TRY(finish(MPI_Comm_idup(members, ranks, &request), &request, action, error));
    TRY(mpi_link_check(MPI_Comm_set_errhandler(*ranks, MPI_ERRORS_RETURN), action, error));
    MPI_Comm_rank(*ranks, &world->rank);
    MPI_Comm_size(*ranks, &world->size);
    world->link->rank = world->rank;
    world->link->size = world->size;

    MPI_Comm host;
    TRY(mpi_link_check(MPI_Comm_split_type(*ranks, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host),
                       action, error));
    MPI_Comm_rank(host, &world->local_rank);
    MPI_Comm_size(host, &world->local_size);
    return mpi_link_check(MPI_Comm_free(&host), action, error);
}

Status mpi_link_join(World *world, MPI_Comm members, Error *error) {
    *world = world_alone();
    world->link = malloc(sizeof *world->link);
    if (!world->link)
        return FAIL_NO_MEMORY(error);
    *world->link = (Link){.transport = &mpi_transport, .ranks = MPI_COMM_NULL};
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
