// Ranks that this command starts on its own host. mpiexec starts them, but each then connects to
// the command, its parent. Through that socket it gets the parent's three standard streams, so
// mpiexec's banners can be kept apart; the parent learns its process id, so signals reach it
// without mpiexec's deadline; and it gets a lifeline, so that it cannot outlive the parent.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

// In the parent. Exits as the ranks did, and returns only with a failure they could not report.
Status local_job_run(int32_t ranks, char *program, char **arguments, Error *error);

// Whether the parent started this process, and it has not yet connected to the parent.
bool local_rank_is_unattached(void);

// A rank calls these. They do nothing if another launcher started it, and `note` is then -1.
// Otherwise it is a memfd for a WatchdogNote, which the parent reads if the rank ends early.
Status local_rank_attach(int *note, Error *error);
void local_rank_report_joined(void);
pid_t local_rank_parent(void); // 0 if there is none

// Once a rank has ended with any status but 0, the parent kills the rest. Safe in a signal handler.
void local_rank_report_exit(int exit_status);
