// Starts the mpiexec of the MPI that we are linked with, for a job on this host alone.
#pragma once

#include "base/error.h"

#include <stdint.h>
#include <sys/types.h>

// All that mpiexec prints goes to the descriptor `log`, and so does a failure to run it. It gets a
// process group of its own, out of the terminal's reach, and SIGTERM if the caller dies.
Status mpiexec_start(int32_t ranks, char *program, char **arguments, int log, pid_t *process,
                     Error *error);
