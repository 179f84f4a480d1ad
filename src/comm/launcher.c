// Reads the variables that mpirun, srun and torchrun set, and sets those that MPI reads.
#include "comm/launcher.h"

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

// sbatch and salloc set Slurm's variables too, but give their shells no ordinary step number. The
// shell of `srun --pty` has one, and is not a job of ours either.
static bool in_slurm_step(void) {
    return number_from("SLURM_STEP_ID") >= 0 && number_from("SLURM_PROCID") >= 0;
}

Launcher launcher_find(void) {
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

static Status refuse_lone_tasks(const Launcher *launcher, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT,
                "%s started %d processes that MPI cannot connect, so each would train alone; use "
                "`srun --mpi=pmix` (Open MPI), `srun --mpi=pmi2` (MPICH), or the mpirun of the MPI "
                "that shardline was built with",
                launcher->name, launcher->size);
}

Status launcher_check(const Launcher *launcher, Error *error) {
    if (under_torchrun(launcher)) {
        int32_t workers = number_from("WORLD_SIZE");
        return FAIL(error, STATUS_BAD_INPUT,
                    "torchrun's %d workers (WORLD_SIZE) would each train alone; run shardline "
                    "without it, with `--ranks %d` on one host or under `mpirun -n %d` on several",
                    workers, workers, workers);
    }
    if (launcher_has_peers(launcher) && !launcher->connects)
        return refuse_lone_tasks(launcher, error);
    return STATUS_OK;
}

Status launcher_check_world(const Launcher *launcher, const World *world, Error *error) {
    return launcher->size > 1 && world->size == 1 ? refuse_lone_tasks(launcher, error) : STATUS_OK;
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

void launcher_configure_mpi(void) {
    avoid_forbidden_copies();
    keep_mpi_from_gpus();
}
