// The cores that this process may use. OMP_PROC_BIND and its like make OpenMP bind each thread to
// one of its places, the first as early as the program is loaded. The thread's own affinity then
// hides the other cores, and every rank of a host binds its threads to the same ones.
#pragma once

#include <sched.h>
#include <stdbool.h>

bool cores_are_bound(void);
bool cores_allowed(cpu_set_t *cores); // those of all places, if bound; false if unknown

// These give all the allowed cores to the calling thread, and to the OpenMP threads that it leads.
void cores_unbind_thread(void);
void cores_unbind_team(void);
