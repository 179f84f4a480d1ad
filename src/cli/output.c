// Each stream has a thread that does its writing, and that alone can be held up by the reader.
#include "cli/output.h"

#include "base/pulse.h"
#include "base/size.h"
#include "base/ticker.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { BACKLOG_BYTES = MIB, PATIENCE_TENTHS = 10 }; // of a second

typedef struct {
    int descriptor;
    sem_t work; // unlike a condition, it may be posted in a signal handler
    _Atomic(const char *) announcement;
    pthread_mutex_t lock;
    pthread_cond_t drained;
    bool stalled; // a wait has run out, and the backlog has not drained since
    size_t begin, end;
    char backlog[BACKLOG_BYTES];
} Outlet;

static Outlet standard_output, standard_error;

void output_reserve_descriptors(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0)
            open("/dev/null", O_RDONLY); // takes the lowest free number; writes still fail
}

// What a closed pipe, a lost terminal or a full disk refuses is dropped.
static void write_all(int descriptor, const char *text, size_t size) {
    while (size > 0) {
        ssize_t written = write(descriptor, text, size);
        if (written > 0) {
            text += written;
            size -= (size_t)written;
        } else if (written < 0 && errno == EAGAIN) {
            poll(&(struct pollfd){.fd = descriptor, .events = POLLOUT}, 1, -1);
        } else {
            return;
        }
    }
}

static void write_backlog(Outlet *outlet) {
    pthread_mutex_lock(&outlet->lock);
    while (outlet->begin < outlet->end) {
        size_t begin = outlet->begin, end = outlet->end;
        pthread_mutex_unlock(&outlet->lock);
        write_all(outlet->descriptor, outlet->backlog + begin, end - begin);
        pthread_mutex_lock(&outlet->lock);
        outlet->begin = end;
    }
    outlet->begin = outlet->end = 0;
    outlet->stalled = false;
    pthread_cond_broadcast(&outlet->drained);
    pthread_mutex_unlock(&outlet->lock);
}

static _Noreturn void *keep_writing(void *argument) {
    Outlet *outlet = argument;
    for (;;) {
        sem_wait(&outlet->work);
        const char *announcement = atomic_exchange(&outlet->announcement, NULL);
        if (announcement)
            write_all(outlet->descriptor, announcement, strlen(announcement));
        write_backlog(outlet);
    }
}

// With the lock held. The wait has an end, so it is no silence to the watchdog.
static void await_drain(Outlet *outlet) {
    for (int tenths = 0; outlet->end > 0 && tenths < PATIENCE_TENTHS; tenths++) {
        struct timespec until = time_after(0.1);
        pthread_cond_clockwait(&outlet->drained, &outlet->lock, CLOCK_MONOTONIC, &until);
        pulse_beat();
    }
    outlet->stalled = outlet->end > 0;
}

// Waiting keeps the two streams in order, and loses nothing if the process is then killed.
static ssize_t submit(void *cookie, const char *text, size_t size) {
    Outlet *outlet = cookie;
    pthread_mutex_lock(&outlet->lock);
    if (size <= BACKLOG_BYTES - outlet->end) {
        memcpy(outlet->backlog + outlet->end, text, size);
        outlet->end += size;
        sem_post(&outlet->work);
    }
    if (!outlet->stalled)
        await_drain(outlet);
    pthread_mutex_unlock(&outlet->lock);
    return (ssize_t)size;
}

static Status protect(Outlet *outlet, FILE **stream, Error *error) {
    outlet->descriptor = fileno(*stream);
    sem_init(&outlet->work, 0, 0);
    pthread_mutex_init(&outlet->lock, NULL);
    pthread_cond_init(&outlet->drained, NULL);
    pthread_t writer;
    TRY(thread_start(&writer, keep_writing, outlet, error));
    pthread_detach(writer);
    FILE *replacement = fopencookie(outlet, "w", (cookie_io_functions_t){.write = submit});
    if (!replacement)
        return FAIL_NO_MEMORY(error);
    *stream = replacement;
    return STATUS_OK;
}

Status output_protect(Error *error) {
    TRY(protect(&standard_output, &stdout, error));
    TRY(protect(&standard_error, &stderr, error));
    setvbuf(stderr, NULL, _IONBF, 0);
    return STATUS_OK;
}

void output_announce(const char *text) {
    standard_error.announcement = text;
    sem_post(&standard_error.work);
}

static void finish(Outlet *outlet) {
    pthread_mutex_lock(&outlet->lock);
    await_drain(outlet);
    pthread_mutex_unlock(&outlet->lock);
}

void output_finish(void) {
    fflush(stdout);
    finish(&standard_output);
    finish(&standard_error);
}
