// Heartbeats over MPI. Its errors are ignored, because a broken edge goes quiet, and that is what
// the watchdog looks for.
#include "comm/heartbeat.h"

#include "base/size.h"
#include "base/ticker.h"
#include "comm/mpi_link.h"

#include <stdlib.h>

enum { HEARTBEAT_TAG = 1 }; // the world's own messages have tag 0

enum { BEAT_IDLE, BEAT_WORKED, BEAT_LAST };

typedef struct {
    int32_t rank;
    MPI_Request sending, receiving;
    uint8_t sent, received;
    bool owed_news; // of work on our side of the edge
    bool left;      // it has sent BEAT_LAST
    atomic_bool heard;
    int64_t unheard_calls; // belongs to heartbeat_trade
} Neighbour;

struct Heartbeat {
    MPI_Comm ranks;
    Ticker ticker;
    atomic_bool worked_here, worked_elsewhere;
    int32_t count;
    Neighbour neighbours[HEARTBEAT_CHILDREN + 1];
};

// `source` is NULL for this rank's own work.
static void spread_news(Heartbeat *heartbeat, const Neighbour *source) {
    for (int32_t i = 0; i < heartbeat->count; i++)
        if (&heartbeat->neighbours[i] != source)
            heartbeat->neighbours[i].owed_news = true;
}

static bool is_done(MPI_Request *request) {
    int done = 0;
    return MPI_Test(request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done;
}

static bool start_receiving(const Heartbeat *heartbeat, Neighbour *neighbour) {
    return MPI_Irecv(&neighbour->received, 1, MPI_BYTE, neighbour->rank, HEARTBEAT_TAG,
                     heartbeat->ranks, &neighbour->receiving) == MPI_SUCCESS;
}

static void start_sending(const Heartbeat *heartbeat, Neighbour *neighbour, uint8_t beat) {
    neighbour->sent = beat;
    MPI_Isend(&neighbour->sent, 1, MPI_BYTE, neighbour->rank, HEARTBEAT_TAG, heartbeat->ranks,
              &neighbour->sending);
}

static void listen_to(Heartbeat *heartbeat, Neighbour *neighbour) {
    while (!neighbour->left) {
        if (neighbour->receiving == MPI_REQUEST_NULL && !start_receiving(heartbeat, neighbour))
            return;
        if (!is_done(&neighbour->receiving))
            return;
        neighbour->heard = true;
        neighbour->left = neighbour->received == BEAT_LAST;
        if (neighbour->received == BEAT_WORKED) {
            heartbeat->worked_elsewhere = true;
            spread_news(heartbeat, neighbour);
        }
    }
}

static void beat(void *context) {
    Heartbeat *heartbeat = context;
    if (atomic_exchange(&heartbeat->worked_here, false))
        spread_news(heartbeat, NULL);
    for (int32_t i = 0; i < heartbeat->count; i++)
        listen_to(heartbeat, &heartbeat->neighbours[i]);
    for (int32_t i = 0; i < heartbeat->count; i++) {
        Neighbour *neighbour = &heartbeat->neighbours[i];
        if (!is_done(&neighbour->sending))
            continue;
        start_sending(heartbeat, neighbour, neighbour->owed_news ? BEAT_WORKED : BEAT_IDLE);
        neighbour->owed_news = false;
    }
}

static void add_neighbour(Heartbeat *heartbeat, int64_t rank) {
    Neighbour *neighbour = &heartbeat->neighbours[heartbeat->count++];
    neighbour->rank = (int32_t)rank;
    neighbour->sending = neighbour->receiving = MPI_REQUEST_NULL;
}

static Status start(const World *world, double seconds, Heartbeat *heartbeat, Error *error) {
    heartbeat->ranks = world->link->ranks;
    if (world->rank > 0)
        add_neighbour(heartbeat, (world->rank - 1) / HEARTBEAT_CHILDREN);
    int64_t first = (int64_t)world->rank * HEARTBEAT_CHILDREN + 1;
    for (int64_t child = first; child < size_min(first + HEARTBEAT_CHILDREN, world->size); child++)
        add_neighbour(heartbeat, child);

    int threading = MPI_THREAD_SINGLE;
    MPI_Query_thread(&threading);
    if (threading < MPI_THREAD_MULTIPLE)
        return FAIL(error, STATUS_FAILED,
                    "this MPI does not let a second thread watch the other ranks; use one that "
                    "provides MPI_THREAD_MULTIPLE");
    return ticker_start(&heartbeat->ticker, seconds, beat, heartbeat, error);
}

Status heartbeat_start(const World *world, double seconds, Heartbeat **heartbeat, Error *error) {
    *heartbeat = calloc(1, sizeof **heartbeat);
    Status status = world_agree(world, *heartbeat ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    if (status != STATUS_OK || !*heartbeat)
        return status;
    return world_agree(world, start(world, seconds, *heartbeat, error), error);
}

HeartbeatNews heartbeat_trade(Heartbeat *heartbeat, bool worked) {
    if (worked)
        heartbeat->worked_here = true;
    HeartbeatNews news = {.worked = atomic_exchange(&heartbeat->worked_elsewhere, false)};
    for (int32_t i = 0; i < heartbeat->count; i++) {
        Neighbour *neighbour = &heartbeat->neighbours[i];
        bool heard = atomic_exchange(&neighbour->heard, false);
        neighbour->unheard_calls = heard ? 0 : neighbour->unheard_calls + 1;
        if (neighbour->unheard_calls > news.unheard_calls) {
            news.quietest = neighbour->rank;
            news.unheard_calls = neighbour->unheard_calls;
        }
    }
    return news;
}

// MPI may be shut down only when every message has been received.
static void drain(const Heartbeat *heartbeat, Neighbour *neighbour) {
    while (!neighbour->left) {
        if (neighbour->receiving == MPI_REQUEST_NULL && !start_receiving(heartbeat, neighbour))
            return;
        if (mpi_link_wait(&neighbour->receiving, 1) != MPI_SUCCESS)
            return;
        neighbour->left = neighbour->received == BEAT_LAST;
    }
    mpi_link_wait(&neighbour->sending, 1);
}

void heartbeat_stop(Heartbeat *heartbeat) {
    if (!heartbeat)
        return;
    ticker_stop(&heartbeat->ticker);
    for (int32_t i = 0; i < heartbeat->count; i++)
        if (mpi_link_wait(&heartbeat->neighbours[i].sending, 1) == MPI_SUCCESS)
            start_sending(heartbeat, &heartbeat->neighbours[i], BEAT_LAST);
    for (int32_t i = 0; i < heartbeat->count; i++)
        drain(heartbeat, &heartbeat->neighbours[i]);
    free(heartbeat);
}
