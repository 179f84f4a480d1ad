// What Open MPI's and MPICH's launchers need to start quickly, anywhere, on one host.
#include "cli/launch_mpiexec.h"

#include "base/size.h"
#include "base/text.h"

#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

// Debian installs each MPI's launcher under a suffix, and points the plain name at either.
#ifdef OPEN_MPI
#define MPIEXEC_SUFFIX ".openmpi"
static char *const OPTIONS[] = {
    "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", "localhost"};
#else
#define MPIEXEC_SUFFIX ".mpich"
static char *const OPTIONS[] = {"-launcher", "fork", "-bind-to", "none", "-hosts", "localhost"};
#endif

// The user's own values win.
static const char *const SETTINGS[][2] = {
    {"HWLOC_COMPONENTS", "-gl,-opencl"}, // probing displays and accelerators is slow
#ifdef OPEN_MPI
    {"OMPI_MCA_pml", "ob1"}, // shared memory, without probing for networks
    {"OMPI_MCA_btl", "self,vader"},
#if OMPI_MAJOR_VERSION < 5
    {"OMPI_MCA_plm", "isolated"},                // needs no ssh
    {"OMPI_MCA_odls_base_sigkill_timeout", "0"}, // a failed job ends at once
#endif
#endif
};

// Inside an allocation, these would make mpiexec spread the ranks over its hosts.
static const char *const SCHEDULER_PREFIXES[] = {"SLURM_", "PBS_",      "LSB_",
                                                 "PMI_",   "PMIX_RANK", "PMIX_NAMESPACE"};

static void prepare_environment(void) {
    for (int32_t i = 0; i < COUNT_OF(SETTINGS); i++)
        setenv(SETTINGS[i][0], SETTINGS[i][1], 0);
    char **kept = environ;
    for (char **entry = environ; *entry; entry++) {
        bool hidden = false;
        for (int32_t i = 0; i < COUNT_OF(SCHEDULER_PREFIXES); i++)
            hidden = hidden || text_starts_with(*entry, SCHEDULER_PREFIXES[i]);
        if (!hidden)
            *kept++ = *entry;
    }
    *kept = NULL;
}

// command[0] is left for the launcher's path.
static _Noreturn void become_mpiexec(char **command, int log, pid_t parent) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (getppid() != parent || nothing < 0 || dup2(nothing, STDIN_FILENO) < 0 ||
        dup2(log, STDOUT_FILENO) < 0 || dup2(log, STDERR_FILENO) < 0)
        _exit(EXIT_FAILURE);
    prepare_environment();

    char *const paths[] = {(SHARDLINE_MPIEXEC MPIEXEC_SUFFIX), SHARDLINE_MPIEXEC,
                           ("mpiexec" MPIEXEC_SUFFIX), "mpiexec"};
    for (int32_t i = 0; i < COUNT_OF(paths); i++) {
        command[0] = paths[i];
        execvp(command[0], command);
    }
    perror("cannot run mpiexec");
    _exit(EXIT_FAILURE);
}

Status mpiexec_start(int32_t ranks, char *program, char **arguments, int log, pid_t *process,
                     Error *error) {
    size_t argument_count = 0;
    for (; arguments[argument_count]; argument_count++)
        if (strcmp(arguments[argument_count], ":") == 0)
            return FAIL(error, STATUS_BAD_INPUT,
                        "mpiexec would take the argument ':' for its own; write './:'");

    char count[16];
    snprintf(count, sizeof count, "%d", ranks);
    char *const job[] = {"-n", count, program};
    char **command =
        calloc(1 + COUNT_OF(OPTIONS) + COUNT_OF(job) + argument_count + 1, sizeof *command);
    if (!command)
        return FAIL_NO_MEMORY(error);
    char **end = mempcpy(command + 1, OPTIONS, sizeof OPTIONS);
    end = mempcpy(end, job, sizeof job);
    memcpy(end, arguments, argument_count * sizeof *arguments);

    pid_t parent = getpid();
    *process = fork();
    if (*process == 0)
        become_mpiexec(command, log, parent);
    Status status =
        *process < 0 ? FAIL_ERRNO(error, STATUS_FAILED, "cannot start mpiexec") : STATUS_OK;
    free(command);
    return status;
}
