// A thread that calls a function at intervals.
#include "base/ticker.h"

#include "base/progress.h"

#include <errno.h>
#include <signal.h>

// Returns whether the ticker still runs.
static bool await_tick(Ticker *ticker) {
    double due = clock_seconds() + ticker->seconds;
    struct timespec until = {.tv_sec = (time_t)due};
    until.tv_nsec = (long)((due - (double)until.tv_sec) * 1e9);
    pthread_mutex_lock(&ticker->lock);
    for (int result = 0; ticker->running && result == 0;)
        result = pthread_cond_timedwait(&ticker->stopped, &ticker->lock, &until);
    bool running = ticker->running;
    pthread_mutex_unlock(&ticker->lock);
    return running;
}

static void *keep_ticking(void *argument) {
    Ticker *ticker = argument;
    while (await_tick(ticker))
        ticker->tick(ticker->context);
    return NULL;
}

Status ticker_start(Ticker *ticker, double seconds, void (*tick)(void *context), void *context,
                    Error *error) {
    *ticker = (Ticker){tick, context, seconds, .running = true, .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&ticker->stopped, &attributes);
    pthread_condattr_destroy(&attributes);

    sigset_t all, before; // signals are left to the program's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(&ticker->thread, NULL, keep_ticking, ticker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (result == 0)
        return STATUS_OK;
    ticker->running = false;
    errno = result;
    return FAIL_ERRNO(error, STATUS_FAILED, "cannot start a thread");
}

void ticker_stop(Ticker *ticker) {
    if (!ticker->running)
        return;
    pthread_mutex_lock(&ticker->lock);
    ticker->running = false;
    pthread_mutex_unlock(&ticker->lock);
    pthread_cond_signal(&ticker->stopped);
    pthread_join(ticker->thread, NULL);
    pthread_cond_destroy(&ticker->stopped);
}
