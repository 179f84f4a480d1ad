// What the stop signals of launch/stop_signals.h do during `train`.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

// From here on, each ends the process at once with EXIT_STOPPED, as there is nothing to save yet.
// Call it again once MPI has started.
void signals_catch(void);

// From here on, each only sets the flag that is returned. The rank that `speaks` answers the first
// Ctrl-C. Where a terminal shows that answer, it offers a second Ctrl-C, which ends the process.
const atomic_bool *signals_defer(bool speaks);
