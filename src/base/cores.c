// Reads and resets this process's CPU affinity, through the kernel and OpenMP.
#include "base/cores.h"

#include <omp.h>

bool cores_are_bound(void) {
    return omp_get_proc_bind() != omp_proc_bind_false && omp_get_num_places() > 0;
}

bool cores_allowed(cpu_set_t *cores) {
    if (!cores_are_bound())
        return sched_getaffinity(0, sizeof *cores, cores) == 0;
    CPU_ZERO(cores);
    for (int place = 0; place < omp_get_num_places(); place++) {
        int ids[CPU_SETSIZE];
        int count = omp_get_place_num_procs(place);
        if (count > CPU_SETSIZE)
            return false;
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < count; i++)
            CPU_SET((size_t)ids[i], cores);
    }
    return true;
}

void cores_unbind_thread(void) {
    cpu_set_t cores;
    if (cores_are_bound() && cores_allowed(&cores))
        sched_setaffinity(0, sizeof cores, &cores);
}

// This team has a thread for every place, and later teams reuse its threads.
void cores_unbind_team(void) {
    if (!cores_are_bound())
        return;
#pragma omp parallel num_threads(omp_get_num_places())
    cores_unbind_thread();
}
