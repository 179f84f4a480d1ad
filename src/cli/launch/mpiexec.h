// Runs the mpiexec of the MPI that we are linked with, for a job on this host alone.
#pragma once

#include "base/path.h"

#include <stdint.h>
#include <sys/types.h>

typedef struct {
    pid_t process;         // 0 before it starts and once it has ended
    int outcome;           // as waitpid gives it
    char folder[PATH_MAX]; // for all of MPI's files, which the caller removes; or empty
} Mpiexec;

// All that mpiexec prints goes to the descriptor `log`, and so does a failure to run it. It would
// answer a signal by killing the ranks, so it gets a process group of its own and has signals
// blocked. It ends when the ranks do. Call mpiexec_end whether this fails or not.
Status mpiexec_start(Mpiexec *mpiexec, int32_t ranks, char *program, char **arguments, int log,
                     Error *error);

// The signals that wait at mpiexec, or at its helper that started `rank`. Signal N is bit N - 1.
uint64_t mpiexec_pending_signals(const Mpiexec *mpiexec, pid_t rank);

bool mpiexec_has_ended(Mpiexec *mpiexec);
void mpiexec_end(Mpiexec *mpiexec); // kills it; the ranks must have been killed, or have ended
