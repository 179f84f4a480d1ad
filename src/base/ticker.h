// A thread that calls a function at intervals.
#pragma once

#include "base/error.h"

#include <pthread.h>
#include <stdbool.h>

// Any thread of ours starts with signals blocked, which leaves them to the program's own threads.
Status thread_start(pthread_t *thread, void *(*run)(void *), void *argument, Error *error);

struct timespec time_after(double seconds); // from now, on CLOCK_MONOTONIC

// A zeroed Ticker is stopped. It must not move while it runs.
typedef struct {
    void (*tick)(void *context);
    void *context;
    double seconds;
    bool running;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
} Ticker;

// At least `seconds` pass before each call, and calls that were missed are not made up for. So to
// count ticks is to measure time without the time for which the process was suspended.
Status ticker_start(Ticker *ticker, double seconds, void (*tick)(void *context), void *context,
                    Error *error);

// Waits for a call that has begun, but not for the next.
void ticker_stop(Ticker *ticker);
