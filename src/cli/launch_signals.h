// Which signals ask a job to stop.
#pragma once

#include <signal.h>

// Every signal that would end this process, but for those of a crash and of a failed write. So one
// that the caller ignores, as under nohup, or that a profiler handles, is not among them. The first
// call decides; make it before installing any handler.
const sigset_t *stop_signals(void);

// A signal that is blocked across exec waits until the new program has its handlers.
void stop_signals_block(void);
void stop_signals_unblock(void); // and all others, which a launcher may have left blocked
