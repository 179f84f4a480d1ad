// Signs of life, for a watchdog: whether this process gets anything done, and where it is.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

typedef enum {
    PULSE_WORKED = 1, // an instruction, a tile or some I/O was completed
    PULSE_WAITED = 2, // other ranks were waited for, which is no work
} Pulse;

// Any thread may call these. They are nearly always a single load, so inner loops may too.
void pulse_beat(void);
void pulse_wait(void);

// Sleeps on purpose, which counts as work.
void pulse_sleep(double seconds);

// Returns the kinds of Pulse since the last call. Only one thread of a process may call it.
unsigned pulse_take(void);

// The thread that runs the job writes an Activity, and any thread may read it.
typedef struct {
    _Atomic int64_t step;            // the latest to have begun, or 0
    _Atomic(const char *) operation; // a string literal that completes "in ..."
    atomic_bool aborting;            // it has asked the launcher to end the job
} Activity;

// Both do nothing if `activity` is NULL.
void activity_set_step(Activity *activity, int64_t step);
void activity_set(Activity *activity, const char *operation);
