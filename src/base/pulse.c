// Records this process's signs of life and what it is doing, for the watchdog.
#include "base/pulse.h"

#include "base/progress.h"

#include <time.h>

// Global, because being alive is a property of the process, and no result depends on it; the
// alternative is a pointer through every kernel, file, parser and transfer.
// It has a cache line to itself, which is written only once after each pulse_take.
static struct { _Alignas(128) atomic_uint kinds; } pulse;

static void mark(Pulse kind) {
    if (!(atomic_load_explicit(&pulse.kinds, memory_order_relaxed) & kind))
        atomic_fetch_or_explicit(&pulse.kinds, kind, memory_order_relaxed);
}

void pulse_beat(void) {
    mark(PULSE_WORKED);
}

void pulse_wait(void) {
    mark(PULSE_WAITED);
}

void pulse_sleep(double seconds) {
    for (double end = clock_seconds() + seconds; clock_seconds() < end; pulse_beat())
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
}

unsigned pulse_take(void) {
    return atomic_exchange_explicit(&pulse.kinds, 0, memory_order_relaxed);
}

void activity_set_step(Activity *activity, int64_t step) {
    if (activity)
        atomic_store_explicit(&activity->step, step, memory_order_relaxed);
}

void activity_set(Activity *activity, const char *operation) {
    if (activity)
        atomic_store_explicit(&activity->operation, operation, memory_order_relaxed);
}
