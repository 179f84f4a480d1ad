// Runs a ticker's thread, which waits on a condition so that it can be stopped at once.
#include "base/ticker.h"

#include "base/progress.h"

#include <errno.h>
#include <signal.h>

Status thread_start(pthread_t *thread, void *(*run)(void *), void *argument, Error *error) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = result;
    return result == 0 ? STATUS_OK : FAIL_ERRNO(error, STATUS_FAILED, "cannot start a thread");
}

struct timespec time_after(double seconds) {
    double due = clock_seconds() + seconds;
    struct timespec time = {.tv_sec = (time_t)due};
    time.tv_nsec = (long)((due - (double)time.tv_sec) * 1e9);
    return time;
}

// Returns whether the ticker still runs.
static bool await_tick(Ticker *ticker) {
    struct timespec until = time_after(ticker->seconds);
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

    Status status = thread_start(&ticker->thread, keep_ticking, ticker, error);
    if (status != STATUS_OK)
        ticker->running = false;
    return status;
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
