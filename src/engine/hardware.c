// Chooses and opens a rank's device and communicator.
#include "engine/hardware.h"

#include "base/size.h"
#include "base/text.h"
#include "device/cpu/cpu.h"
#include "device/cuda/loader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

static bool may_use_gpu(const Options *options) {
    return options->gpu == AUTO &&
           (options->device == DEVICE_CUDA ||
            (options->device == AUTO && cuda_gpu_presence("") != GPU_ABSENT));
}

static Status count_gpus(const CudaModule **module, int32_t *count, Error *error) {
    TRY(cuda_module_load(module, error));
    return (*module)->count_gpus(count, error);
}

// The driver starts threads, which would take the signals of a process that goes on to launch
// ranks. A failure is left for the one rank to meet again and report.
int32_t hardware_default_ranks(const Options *options) {
    int ends[2];
    if (!may_use_gpu(options) || pipe2(ends, O_CLOEXEC) != 0)
        return 1;
    int32_t count = 0;
    pid_t child = fork();
    if (child == 0) {
        const CudaModule *module = NULL;
        bool counted = count_gpus(&module, &count, IGNORED_ERROR) == STATUS_OK;
        _exit(counted && write(ends[1], &count, sizeof count) == sizeof count ? 0 : 1);
    }
    close(ends[1]);
    ssize_t size = TEMP_FAILURE_RETRY(read(ends[0], &count, sizeof count));
    close(ends[0]);
    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    return size == sizeof count ? count : 1;
}

static Status find_gpu(Hardware *hardware, const World *world, Error *error) {
    const CudaModule *module = NULL;
    int32_t count = 0;
    TRY(count_gpus(&module, &count, error));
    hardware->setup.index = world->local_rank % count;
    TRY(module->describe_gpu(hardware->setup.index, &hardware->facts, error));
    hardware->module = module;
    return STATUS_OK;
}

static void assume_gpu(Hardware *hardware, const Card *card) {
    hardware->device = DEVICE_CUDA;
    hardware->card = card;
    hardware->facts = (GpuFacts){.memory_bytes = card->memory_bytes};
    snprintf(hardware->facts.name, sizeof hardware->facts.name, "%s", card->name);
}

static Status choose_device(Hardware *hardware, const Options *options, bool plan_only,
                            const World *world, Error *error) {
    if (options->gpu != AUTO) {
        assume_gpu(hardware, &cards[options->gpu]);
        return STATUS_OK;
    }
    bool asked = options->device == DEVICE_CUDA;
    bool tries = may_use_gpu(options);
    Error cause;
    Status status = tries ? find_gpu(hardware, world, &cause) : STATUS_OK;
    hardware->device = asked || hardware->module ? DEVICE_CUDA : DEVICE_CPU;
    if (status == STATUS_OK)
        return STATUS_OK;
    if (asked && plan_only) {
        assume_gpu(hardware, &cards[CARD_A100]);
        if (options->memory_limit == AUTO)
            progress_note(hardware->setup.progress,
                          "No GPU can be used here, so this plan assumes %s on each; give "
                          "--gpu for another card, or --memory-limit for another size",
                          text_bytes(hardware->facts.memory_bytes).text);
        return STATUS_OK;
    }
    if (asked)
        return FAIL(error, status, "--device cuda: %s", cause.message);
    if (cuda_gpu_presence("") == GPU_PRESENT)
        return FAIL(error, status,
                    "this machine has a GPU, but %s. To do without it, give --device cpu",
                    cause.message);
    return STATUS_OK;
}

static Status check_same_device(const Hardware *hardware, const World *world, Error *error) {
    int64_t on_gpus = hardware->device == DEVICE_CUDA;
    TRY(world_combine(world, COMBINE_SUM, &on_gpus, 1, error));
    if (on_gpus == 0 || on_gpus == world->size)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "only %d of the %d ranks have a GPU; give each one, or give --device cpu",
                (int)on_gpus, world->size);
}

// By identity, not by index: a launcher may show each rank a different GPU as its first.
static Status count_sharers(const Hardware *hardware, const World *world, int64_t *sharers,
                            Error *error) {
    int64_t *gpus = calloc((size_t)world->size, sizeof *gpus);
    Status status = world_agree(world, gpus ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    if (!gpus)
        return status;
    gpus[world->rank] =
        (int64_t)XXH3_64bits(hardware->facts.identity, sizeof hardware->facts.identity);
    if (status == STATUS_OK)
        status = world_combine(world, COMBINE_SUM, gpus, world->size, error);
    for (int32_t rank = 0; rank < world->size; rank++)
        *sharers += rank != world->rank && gpus[rank] == gpus[world->rank];
    free(gpus);
    return status;
}

// All ranks must make the same plan, so on unlike cards they take the one that is listed last.
static Status agree_on_card(Hardware *hardware, const World *world, Error *error) {
    const Card *own = hardware->card ? hardware->card : card_find(hardware->facts.name);
    int64_t kind = own ? own - cards : CARD_A100;
    TRY(world_combine(world, COMBINE_MAX, &kind, 1, error));
    hardware->card = &cards[kind];
    return STATUS_OK;
}

// The planner's choices follow the limit, and a micro-batch's size changes the rounding. So the
// limit depends on what is free only where the usual one could run out, and then in coarse steps.
static Status limit_to_free_memory(Hardware *hardware, const World *world, int64_t sharers,
                                   Error *error) {
    int64_t unused = 0;
    TRY(world_agree(world, hardware->module->measure_free(hardware->setup.index, &unused, error),
                    error));
    int64_t step = 256 * MIB;
    bool suffices = unused / sharers >= hardware->rank_memory;
    int64_t limits[] = {hardware->rank_memory, suffices
                                                   ? hardware->rank_memory
                                                   : size_max(1, unused / step * step / sharers)};
    TRY(world_combine(world, COMBINE_MIN, limits, COUNT_OF(limits), error));
    hardware->rank_memory = limits[1];
    if (limits[1] < limits[0])
        progress_note(hardware->setup.progress,
                      "Part of a GPU's memory is in use, so a rank has %s, not %s. For the same "
                      "plan and rounding in every run, give --memory-limit",
                      text_bytes(limits[1]).text, text_bytes(limits[0]).text);
    return STATUS_OK;
}

Status hardware_choose(Hardware *hardware, const Options *options, bool plan_only,
                       const World *world, const Progress *progress, Error *error) {
    *hardware = (Hardware){.setup = {.timeout_seconds = options->timeout,
                                     .deterministic = options->deterministic,
                                     .progress = progress}};
    TRY(world_agree(world, choose_device(hardware, options, plan_only, world, error), error));
    TRY(check_same_device(hardware, world, error));
    if (hardware->device == DEVICE_CPU)
        return STATUS_OK;
    TRY(agree_on_card(hardware, world, error));
    int64_t sharers = 1;
    TRY(count_sharers(hardware, world, &sharers, error));
    int64_t total = hardware->facts.memory_bytes;
    hardware->rank_memory = size_max(1, (total - total / 20) / sharers);
    if (!plan_only && options->memory_limit == AUTO)
        TRY(limit_to_free_memory(hardware, world, sharers, error));
    TRY(world_combine(world, COMBINE_MAX, &sharers, 1, error));
    hardware->shared = sharers > 1;
    return STATUS_OK;
}

Target hardware_target(const Hardware *hardware, int32_t threads) {
    return hardware->device == DEVICE_CUDA
               ? card_target(hardware->card, hardware->setup.deterministic)
               : cpu_target(threads);
}

// Beside a GPU, the GiB is an allowance for the process, the driver and CUDA's libraries.
int64_t hardware_host_bytes(const Hardware *hardware, const Plan *plan, bool offloads_to_files) {
    if (hardware->device == DEVICE_CPU)
        return plan->totals.memory_bytes;
    return GIB + (offloads_to_files ? 0 : plan->totals.offload_bytes);
}

static Status connect_gpus(const Hardware *hardware, const World *world, int32_t shard_group,
                           Device *device, Communicator **communicator, Error *error) {
    const NcclFunctions *nccl = hardware->module->nccl;
    Error obstacle = {"some share a GPU, which NCCL does not allow"};
    if (!hardware->shared &&
        world_agree(world, nccl->load(device, &obstacle), &obstacle) == STATUS_OK)
        return nccl_communicator_create(world, shard_group, device, nccl, communicator, error);
    progress_note(hardware->setup.progress,
                  "Ranks communicate through host memory, which is slower than NCCL: %s",
                  obstacle.message);
    return staged_communicator_create(world, shard_group, device, communicator, error);
}

Status hardware_open(const Hardware *hardware, const World *world, int32_t threads,
                     int32_t shard_group, Device **device, Communicator **communicator,
                     Error *error) {
    Status status = hardware->module
                        ? hardware->module->create_device(&hardware->setup, device, error)
                        : cpu_device_create(threads, device, error);
    TRY(world_agree(world, status, error));
    if (world->size == 1)
        return STATUS_OK;
    status = hardware->module
                 ? connect_gpus(hardware, world, shard_group, *device, communicator, error)
                 : host_communicator_create(world, shard_group, *device, communicator, error);
    return world_agree(world, status, error);
}
