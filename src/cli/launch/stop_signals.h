// Which signals ask a job to stop. They are blocked from before main until stop_signals_unblock.
#pragma once

#include <signal.h>

// Every signal that ends a process by default, except those of a crash and of a failed write.
// Left out are any that the caller ignores, as nohup does, and any that a profiler handles.
const sigset_t *stop_signals(void);

// A signal that is blocked across exec waits until the new program has its handlers.
void stop_signals_block(void);
void stop_signals_unblock(void); // unblocks every signal, since a launcher may block any

// MPI's libraries take signals over as they are loaded: UCX takes SIGHUP, and PSM takes SIGINT and
// SIGTERM. This gives each stop signal the `action`, and restores those that were ignored.
void stop_signals_claim(const struct sigaction *action);
