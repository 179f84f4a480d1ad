// Tells from the environment who started this process, and so how it gets its world.
#include "cli/launch.h"

#include "cli/launch_local.h"
#include "cli/launch_watchdog.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

// -1 unless the variable holds a count.
static int32_t number_from(const char *variable) {
    const char *text = getenv(variable);
    if (!text || !*text)
        return -1;
    char *end = NULL;
    long long value = strtoll(text, &end, 10);
    return *end || value < 0 || value > INT32_MAX ? -1 : (int32_t)value;
}

typedef struct {
    const char *name; // NULL if no launcher started us
    int32_t rank;
    int32_t size;  // -1 if it does not say
    bool connects; // it offers MPI a way to find the other ranks
} Launcher;

// sbatch and salloc set Slurm's variables too, but give their shells no ordinary step number. The
// shell of `srun --pty` has one, and is not a job of ours either.
static bool in_slurm_step(void) {
    return number_from("SLURM_STEP_ID") >= 0 && number_from("SLURM_PROCID") >= 0;
}

static Launcher find_launcher(void) {
    if (getenv("OMPI_COMM_WORLD_SIZE"))
        return (Launcher){"mpirun", number_from("OMPI_COMM_WORLD_RANK"),
                          number_from("OMPI_COMM_WORLD_SIZE"), true};
    // MPICH's mpirun may itself work through srun, with one task a host.
    bool srun = in_slurm_step() && !getenv("MPI_LOCALNRANKS");
    if (srun && getenv("SLURM_PTY_PORT"))
        return (Launcher){0};
    const char *name = srun ? "srun" : "mpirun";
    int32_t tasks = srun ? number_from("SLURM_STEP_NUM_TASKS") : -1;
    if (srun && tasks < 0)
        tasks = number_from("SLURM_NTASKS");
    if (getenv("PMI_RANK"))
        return (Launcher){name, number_from("PMI_RANK"), number_from("PMI_SIZE"), true};
    if (getenv("PMIX_RANK"))
        return (Launcher){name, number_from("PMIX_RANK"), tasks, true};
    if (srun)
        return (Launcher){name, number_from("SLURM_PROCID"), tasks, false};
    return (Launcher){0};
}

// Job scripts often export RANK and WORLD_SIZE under mpirun or srun as well, which is harmless.
static bool under_torchrun(const Launcher *launcher) {
    return number_from("WORLD_SIZE") > 1 &&
           (getenv("TORCHELASTIC_RUN_ID") ||
            (!launcher->name && (getenv("RANK") || getenv("LOCAL_RANK"))));
}

bool launch_is_managed(void) {
    return find_launcher().name != NULL;
}

bool launch_is_first(void) {
    return find_launcher().rank <= 0;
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

// Some containers forbid reading another process's memory. Open MPI 4 tries all the same, and
// prints a line for every message.
static void avoid_forbidden_copies(void) {
    char source = 0;
    char copy = 0;
    struct iovec from = {&source, 1};
    struct iovec to = {&copy, 1};
    if (process_vm_readv(getpid(), &to, 1, &from, 1, 0) != 1) {
        setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", 0);
        setenv("OMPI_MCA_smsc", "^cma", 0);
    }
}

// MPI gets only host memory, but one that is built for CUDA asks the driver about every buffer.
// That can deadlock: the driver holds a lock while it waits for the GPU to be idle to load a
// kernel, and the GPU waits for MPI. These are the settings of Open MPI 4 and 5.
static void keep_mpi_from_gpus(void) {
    setenv("OMPI_MCA_opal_cuda_support", "0", 0);
    setenv("OMPI_MCA_accelerator", "null", 0);
}

static Status find_program(char path[PATH_MAX], Error *error) {
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - 1);
    if (length < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot find this program at /proc/self/exe");
    path[length] = '\0';
    return STATUS_OK;
}

static Status refuse_lone_tasks(const Launcher *launcher, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT,
                "%s started %d processes that MPI cannot connect, so each would train alone; use "
                "`srun --mpi=pmix` (Open MPI), `srun --mpi=pmi2` (MPICH), or the mpirun of the MPI "
                "that shardline was built with",
                launcher->name, launcher->size);
}

// OpenMP read its settings before main, so this starts again. A failure only costs speed.
static void restart_with_sleeping_threads(char **argv) {
    char program[PATH_MAX];
    Error ignored;
    if (ask_threads_to_sleep() && find_program(program, &ignored) == STATUS_OK)
        execv(program, argv);
}

static Status join(const Launcher *launcher, double timeout, World *world, Error *error) {
    if (!launcher->connects)
        return refuse_lone_tasks(launcher, error);
    avoid_forbidden_copies();
    keep_mpi_from_gpus();
    LocalParent parent;
    TRY(local_rank_attach(&parent, error));
    WatchdogSetup setup = {timeout, launcher->rank, .managed = true, .note = parent.note};
    TRY(watchdog_start(&setup, error));
    TRY(world_join(world, error));
    local_rank_report_joined(&parent);
    if (launcher->size > 1 && world->size == 1)
        return refuse_lone_tasks(launcher, error);
    return STATUS_OK;
}

Status launch_begin(int32_t ranks, double timeout, char **argv, World *world, Error *error) {
    *world = world_alone();
    Launcher launcher = find_launcher();
    if (under_torchrun(&launcher)) {
        int32_t workers = number_from("WORLD_SIZE");
        return FAIL(error, STATUS_BAD_INPUT,
                    "torchrun's %d workers (WORLD_SIZE) would each train alone; run shardline "
                    "without it, with `--ranks %d` on one host or under `mpirun -n %d` on several",
                    workers, workers, workers);
    }
    if (!launcher.name && ranks > 1) {
        char program[PATH_MAX];
        TRY(find_program(program, error));
        ask_threads_to_sleep();
        return local_job_run(ranks, program, argv + 1, error);
    }

    restart_with_sleeping_threads(argv);
    if (launcher.name && launcher.size != 1)
        TRY(join(&launcher, timeout, world, error));
    else
        TRY(watchdog_start(&(WatchdogSetup){timeout, .note = -1}, error));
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
    return exit_status;
}
