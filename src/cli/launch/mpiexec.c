// What Open MPI's and MPICH's launchers need to start quickly, anywhere, on one host.
#include "cli/launch/mpiexec.h"

#include "base/size.h"
#include "base/text.h"
#include "comm/launcher.h"
#include "engine/machine.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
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

static void prepare_environment(const char *folder) {
    launcher_share_memory_in(folder);
    setenv("OMPI_MCA_orte_top_session_dir", folder, 0); // which Open MPI 4 removes if we cannot
    setenv("OMPI_MCA_orte_tmpdir_base", folder, 0);
    setenv("PRTE_MCA_prte_tmpdir_base", folder, 0);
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

// Returns only if the program cannot be run.
static void run_as(char *path, char **command) {
    command[0] = path;
    execvp(path, command);
}

#ifdef SHARDLINE_PORTABLE
// MPI is wherever pip installed it, with bin/ beside the folder of its library.
static void run_own_mpiexec(char **command) {
    Dl_info library;
    char folder[PATH_MAX];
    char path[PATH_MAX];
    if (!dladdr(dlsym(RTLD_DEFAULT, "PMPI_Init"), &library))
        return;
    path_parent(folder, library.dli_fname);
    if (path_join(path, folder, "../bin/mpiexec", IGNORED_ERROR) == STATUS_OK)
        run_as(path, command);
}
#else
static void run_own_mpiexec(char **command) {
    run_as(SHARDLINE_MPIEXEC MPIEXEC_SUFFIX, command);
    run_as(SHARDLINE_MPIEXEC, command);
}
#endif

// command[0] is left for the launcher's path.
static _Noreturn void become_mpiexec(char **command, int log, const char *folder) {
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGCHLD);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    setpgid(0, 0);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing < 0 || dup2(nothing, STDIN_FILENO) < 0 || dup2(log, STDOUT_FILENO) < 0 ||
        dup2(log, STDERR_FILENO) < 0)
        _exit(EXIT_FAILURE);
    prepare_environment(folder);

    run_own_mpiexec(command);
    run_as("mpiexec" MPIEXEC_SUFFIX, command);
    run_as("mpiexec", command);
    perror("cannot run mpiexec");
    _exit(EXIT_FAILURE);
}

static Status make_folder(Mpiexec *mpiexec, int32_t ranks, Error *error) {
    const char *place = NULL;
    char folder[PATH_MAX];
    TRY(launcher_find_room(ranks, &place, error));
    TRY(path_join(folder, place, "shardline-XXXXXX", error));
    if (!mkdtemp(folder))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot make a folder for MPI in %s", place);
    return path_copy(mpiexec->folder, folder, error);
}

Status mpiexec_start(Mpiexec *mpiexec, int32_t ranks, char *program, char **arguments, int log,
                     Error *error) {
    size_t argument_count = 0;
    for (; arguments[argument_count]; argument_count++)
        if (strcmp(arguments[argument_count], ":") == 0)
            return FAIL(error, STATUS_BAD_INPUT,
                        "mpiexec would take the argument ':' for its own; write './:'");
    TRY(make_folder(mpiexec, ranks, error));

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

    pid_t process = fork();
    if (process == 0)
        become_mpiexec(command, log, mpiexec->folder);
    Status status =
        process < 0 ? FAIL_ERRNO(error, STATUS_FAILED, "cannot start mpiexec") : STATUS_OK;
    mpiexec->process = process < 0 ? 0 : process;
    free(command);
    return status;
}

// Reads a number from /proc/PID/status. Returns 0 if there is no such process.
static uint64_t status_number(pid_t process, const char *key, int base) {
    char path[32];
    char text[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/status", process);
    return machine_read_after(path, key, text) ? strtoull(text, NULL, base) : 0;
}

uint64_t mpiexec_pending_signals(const Mpiexec *mpiexec, pid_t rank) {
    pid_t helper = (pid_t)status_number(rank, "PPid:", 10);
    return status_number(mpiexec->process, "ShdPnd:", 16) | status_number(helper, "ShdPnd:", 16);
}

bool mpiexec_has_ended(Mpiexec *mpiexec) {
    if (mpiexec->process && waitpid(mpiexec->process, &mpiexec->outcome, WNOHANG) > 0)
        mpiexec->process = 0;
    return !mpiexec->process;
}

void mpiexec_end(Mpiexec *mpiexec) {
    if (mpiexec_has_ended(mpiexec))
        return;
    kill(mpiexec->process, SIGKILL);
    waitpid(mpiexec->process, &mpiexec->outcome, 0);
    mpiexec->process = 0;
}
