// Gives the command its world: none, ranks that it starts, or those of a launcher.
#include "cli/launch/launch.h"

#include "base/cores.h"
#include "base/size.h"
#include "cli/launch/local.h"
#include "cli/launch/stop_signals.h"
#include "cli/launch/watchdog.h"
#include "comm/launcher.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char *const BINDING_VARIABLES[] = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY",
                                                "KMP_AFFINITY"};

bool launch_is_managed(void) {
    return launcher_find().name != NULL;
}

bool launch_is_first(void) {
    return launcher_find().rank <= 0;
}

// MPICH's mpiexec misses the end of a rank that has not started MPI, so such a rank keeps its stop
// signals blocked until the parent knows of it.
void launch_admit_signals(void) {
    if (!local_rank_is_unattached())
        stop_signals_unblock();
}

// By default OpenMP's idle threads spin for milliseconds, on cores that the communication thread
// or another process needs. 1000 spins still bridge two loops in a row. Returns false if the user
// has chosen, or if this was done already.
static bool ask_threads_to_sleep(void) {
    if (getenv("OMP_WAIT_POLICY"))
        return false;
    setenv("GOMP_SPINCOUNT", "1000", 0);
    return setenv("OMP_WAIT_POLICY", "passive", 0) == 0;
}

// Ranks that bound their threads would all choose the same cores. Returns false if none are bound.
static bool ask_threads_to_unbind(void) {
    if (!cores_are_bound())
        return false;
    cores_unbind_thread();
    bool asked = false;
    for (int32_t i = 0; i < COUNT_OF(BINDING_VARIABLES); i++)
        if (getenv(BINDING_VARIABLES[i]))
            asked = unsetenv(BINDING_VARIABLES[i]) == 0;
    return asked;
}

// Returns whether the environment has changed.
static bool configure_openmp(void) {
    bool sleeps = ask_threads_to_sleep();
    return ask_threads_to_unbind() || sleeps;
}

static Status find_program(char path[PATH_MAX], Error *error) {
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - 1);
    if (length < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot find this program at /proc/self/exe");
    path[length] = '\0';
    return STATUS_OK;
}

// OpenMP read its settings before main, so the program re-executes. A failure only costs speed.
static void restart_with_openmp_configured(char **argv) {
    char program[PATH_MAX];
    stop_signals_block();
    if (configure_openmp() && find_program(program, IGNORED_ERROR) == STATUS_OK)
        execv(program, argv);
    launch_admit_signals();
}

static Status join(const Launcher *launcher, double timeout, World *world, Error *error) {
    launcher_configure_mpi();
    int note = -1;
    TRY(local_rank_attach(&note, error));
    launch_admit_signals();
    WatchdogSetup setup = {timeout, launcher->rank, .managed = true,
                           .impatient = launcher->impatient && note < 0, .note = note};
    TRY(watchdog_start(&setup, error));
    TRY(world_join(world, error));
    local_rank_report_joined();
    return launcher_check_world(launcher, world, error);
}

Status launch_begin(int32_t ranks, double timeout, char **argv, World *world, Error *error) {
    *world = world_alone();
    Launcher launcher = launcher_find();
    TRY(launcher_check(&launcher, error));
    if (!launcher.name && ranks > 1) {
        char program[PATH_MAX];
        TRY(find_program(program, error));
        configure_openmp();
        return local_job_run(ranks, program, argv + 1, error);
    }

    restart_with_openmp_configured(argv);
    if (launcher_has_peers(&launcher))
        TRY(join(&launcher, timeout, world, error));
    else
        TRY(watchdog_start(&(WatchdogSetup){timeout, .impatient = launcher.impatient, .note = -1},
                           error));
    if (ranks != 0 && ranks != world->size)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--ranks is %d, but %s started %d; leave --ranks out, or run without %s", ranks,
                    launcher.name, world->size, launcher.name);
    return watchdog_watch(world, error);
}

int launch_end(World *world, int exit_status) {
    fflush(NULL); // once one rank has exited with a failure, the launcher kills the rest
    watchdog_release(world);
    world_leave(world);
    watchdog_stop();
    local_rank_report_exit(exit_status);
    return exit_status;
}
