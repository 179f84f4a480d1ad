// Ctrl-C, SIGTERM and SIGUSR1 during `train`. Any that the caller ignores stay ignored.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

// From here on, each ends the process at once with EXIT_STOPPED, as there is nothing to save yet.
void signals_catch(void);

// From here on, each only sets the flag that is returned; but a second Ctrl-C ends the process.
// The rank that `speaks` says so at the first.
const atomic_bool *signals_defer(bool speaks);
