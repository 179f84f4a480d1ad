// Checked MPI calls, and waiting that leaves the core free.
#include "comm/link.h"

#include "base/progress.h"
#include "base/pulse.h"

#include <math.h>
#include <time.h>

Status link_check(int result, const char *action, Error *error) {
    if (result == MPI_SUCCESS)
        return STATUS_OK;
    char cause[MPI_MAX_ERROR_STRING] = "unknown MPI error";
    int length = 0;
    MPI_Error_string(result, cause, &length);
    return FAIL(error, STATUS_FAILED, "cannot %s: %s", action, cause);
}

// MPI moves data only inside its calls, so a transfer needs quick polls while a wait for a late
// rank needs none. After a request completes, polling goes on briefly; then
// each sleep is a fraction of the quiet so far, which bounds the delay that sleeping adds.
static const double SPIN_SECONDS = 20e-6;
static const double SLEEP_FRACTION = 0.125;
static const double LONGEST_SLEEP_SECONDS = 1e-3;

int link_wait(MPI_Request *requests, int count) {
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

Status link_finish(int result, MPI_Request *request, const char *action, Error *error) {
    return link_check(result == MPI_SUCCESS ? link_wait(request, 1) : result, action, error);
}

Status link_meet(MPI_Comm ranks, Error *error) {
    MPI_Request request;
    return link_finish(MPI_Ibarrier(ranks, &request), &request, "meet the other ranks", error);
}

bool link_mpi_has_ended(void) {
    int ended = 0;
    MPI_Finalized(&ended);
    return ended;
}

void link_free(MPI_Comm *ranks) {
    if (!link_mpi_has_ended())
        MPI_Comm_free(ranks);
}
