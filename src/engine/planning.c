// Works out the defaults that depend on the model and the machine, and calls the planner.
#include "engine/planning.h"

#include "base/disk.h"
#include "base/text.h"
#include "engine/machine.h"
#include "engine/ranks.h"

#include <inttypes.h>
#include <math.h>

bool planning_starts_at_random(const Options *options) {
    return options->from_scratch ||
           (path_exists(options->model) && !path_is_folder(options->model));
}

static bool on_gpu(const Options *options) {
    return options->device == DEVICE_CUDA;
}

static void default_to(int64_t *option, int64_t value) {
    if (*option == AUTO)
        *option = value;
}

static int32_t ranks_on_host(const Options *options, const World *world) {
    return options->command == COMMAND_PLAN ? (int32_t)options->ranks : world->local_size;
}

static Status share_machine(Planning *planning, Options *options, const World *world,
                            const Hardware *hardware, Error *error) {
    int32_t local_ranks = ranks_on_host(options, world);
    int64_t first_cores[] = {machine_first_core(), -machine_first_core()};
    TRY(world_combine(world, COMBINE_MIN, first_cores, COUNT_OF(first_cores), error));
    bool bound_apart = first_cores[0] != -first_cores[1];

    // The least over all ranks, so that all make the same plan.
    int64_t shards[] = {machine_thread_share(local_ranks, bound_apart),
                        machine_memory_share(local_ranks), hardware->memory_share};
    TRY(world_combine(world, COMBINE_MIN, shards, COUNT_OF(shards), error));
    default_to(&options->threads, shards[0]);
    planning->host_memory = shards[1];
    planning->memory_limit = options->memory_limit;
    default_to(&planning->memory_limit, on_gpu(options) ? shards[2] : shards[1]);
    return STATUS_OK;
}

Status planning_settle_seq_len(Options *options, const ModelFacts *facts, Error *error) {
    default_to(&options->seq_len, size_min(facts->max_positions, 1024));
    if (options->seq_len > facts->max_positions)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--seq-len %" PRId64 " is longer than the %" PRId64
                    " positions that %s allows; lower it",
                    options->seq_len, facts->max_positions, options->model);
    return STATUS_OK;
}

static Status fill_defaults(Options *options, const ModelFacts *facts, Error *error) {
    default_to(&options->precision, on_gpu(options) ? TYPE_BF16 : TYPE_FP32);
    default_to(&options->shard_group, options->ranks);
    if (options->lora_rank > 0)
        options->lora_alpha = options_tuning(options).alpha;
    if (options->lr == AUTO && options->lora_rank > 0)
        options->lr = 2e-4;
    if (options->lr == AUTO)
        options->lr = planning_starts_at_random(options) ? 6e-4 : 5e-5;
    if (options->loss_scale == AUTO)
        options->loss_scale = options->precision == TYPE_FP16 ? 65536 : 0;
    return planning_settle_seq_len(options, facts, error);
}

static Status name_offload_folder(const Options *options, char out[PATH_MAX], Error *error) {
    if (options->offload_dir)
        return path_copy(out, options->offload_dir, error);
    if (on_gpu(options))
        return STATUS_OK;
    if (options->out || options->command == COMMAND_PLAN)
        return path_join(out, options->out ? options->out : ".", "offload", error);
    bool may_offload = options->offload > 0 || options->memory_limit != AUTO;
    return may_offload ? machine_cache_folder("offload", NULL, out, error) : STATUS_OK;
}

static void describe_recomputation(const Options *options, const Graph *graph, PlanOptions *plan) {
    int64_t blocks = graph_block_count(graph);
    int64_t count = 0;
    plan->recompute = plan->training ? (int32_t)options->recompute : RECOMPUTE_NONE;
    plan->recompute_group = (int32_t)options->recompute_group;
    if (!options->recompute_modules)
        count = plan->recompute == AUTO ? AUTO : plan->recompute == RECOMPUTE_NONE ? 0 : blocks;
    else if (!options_read_count(options->recompute_modules, &count))
        plan->recompute_glob = options->recompute_modules;
    plan->recompute_blocks = (int32_t)size_min(count, blocks);
}

static Status describe(const Options *options, const Graph *graph, PlanOptions *plan,
                       Error *error) {
    bool predicts = options->command == COMMAND_GENERATE;
    bool training = options->command != COMMAND_EVAL && !predicts;
    int64_t rank_rows = divide_up(options->batch_size, options->ranks);
    *plan = (PlanOptions){
        .training = training,
        .output = predicts ? OUTPUT_LOGITS : OUTPUT_LOSS,
        .length = (int32_t)options->seq_len,
        .batch_rows = options->batch_size,
        .ranks = (int32_t)options->ranks,
        .shard_group = (int32_t)options->shard_group,
        .sharding = (Sharding)options->sharding,
        .precision = (DataType)options->precision,
        .reduce_precision = (DataType)options->reduce_precision,
        .optimizer = (Optimizer)options->optimizer,
        .micro_batch = (int32_t)size_min(options->micro_batch, rank_rows),
        .reshard = (int32_t)options->reshard_after_forward,
        .forward_prefetch = (int32_t)options->forward_prefetch,
        .backward_prefetch = training ? (int32_t)options->backward_prefetch : PREFETCH_OFF,
        .offload = (int32_t)options->offload,
    };
    describe_recomputation(options, graph, plan);
    return options_read_wrap(options->wrap, plan, error);
}

// For a model too large for this machine: the choices that save most memory, without files.
static PlanOptions leanest(PlanOptions plan, const Graph *graph) {
    if (plan.micro_batch == AUTO)
        plan.micro_batch = 1;
    if (plan.recompute == AUTO)
        plan.recompute = RECOMPUTE_NON_REENTRANT;
    if (plan.recompute_blocks == AUTO)
        plan.recompute_blocks = graph_block_count(graph);
    if (plan.reshard == AUTO && plan.sharding == SHARDING_FULL)
        plan.reshard = 1;
    return plan;
}

static Status search(Planning *planning, const Options *options, const Graph *graph,
                     const PlanOptions *asked, Error *error) {
    Target target = hardware_target(options);
    bool limited = options->memory_limit != AUTO;
    bool may_offload = limited || on_gpu(options);
    Status status = plan_search(graph, asked, &target, planning->memory_limit, may_offload,
                                &planning->plan, error);
    if (status != STATUS_BAD_INPUT || limited || options->command != COMMAND_PLAN)
        return status;
    plan_free(&planning->plan);
    PlanOptions lean = leanest(*asked, graph);
    planning->exceeds_limit = true;
    return plan_search(graph, &lean, &target, INT64_MAX, false, &planning->plan, error);
}

// Replaces a plan that offloads more than `room` with the fastest that does not, if there is one.
static Status offload_within(Planning *planning, const Options *options, const Graph *graph,
                             PlanOptions asked, int64_t room, Error *error) {
    if (planning->plan.totals.offload_bytes <= size_max(room, 0))
        return STATUS_OK;
    asked.offload_limit = size_max(room, 1);
    Planning within = *planning;
    within.plan = (Plan){0};
    Status status = search(&within, options, graph, &asked, error);
    bool found = status == STATUS_OK && !within.exceeds_limit;
    plan_free(found ? &planning->plan : &within.plan);
    if (found)
        *planning = within;
    return status == STATUS_BAD_INPUT ? STATUS_OK : status;
}

// At most what a run's checkpoints and its model take, while one more checkpoint is written.
static double output_bytes(const Options *options, const Graph *graph) {
    double checkpoint = (double)graph_parameter_count(graph, true) * sizeof(float) *
                        (options->optimizer == OPTIMIZER_ADAMW ? 3 : 1);
    return ((double)options->keep + 1) * checkpoint +
           (double)graph_parameter_count(graph, false) * sizeof(float);
}

enum { ROOM_BESIDE_OUTPUT, ROOM_IN_ALL, ROOM_COUNT };

// What a rank's offload file may take: the least over all ranks, so that all make the same plan.
static Status measure_disk(const Planning *planning, const Options *options, const World *world,
                           const Graph *graph, int64_t rooms[ROOM_COUNT], Error *error) {
    Disk disk = disk_holding(planning->offload_folder);
    double spare = (double)disk.free_bytes;
    if (options->out && disk_holding(options->out).device == disk.device)
        spare = fmax(0, spare - output_bytes(options, graph));
    int32_t ranks = ranks_on_host(options, world);
    rooms[ROOM_IN_ALL] = size_min(disk.free_bytes / ranks, disk.largest_file);
    rooms[ROOM_BESIDE_OUTPUT] = size_min((int64_t)(spare / ranks), rooms[ROOM_IN_ALL]);
    return world_combine(world, COMBINE_MIN, rooms, ROOM_COUNT, error);
}

// `plan` may be meant for another machine, so it prefers what would run here but refuses nothing.
static Status fit_disk(Planning *planning, const Options *options, const Graph *graph,
                       PlanOptions asked, const int64_t rooms[ROOM_COUNT], Error *error) {
    for (int32_t room = 0; room < ROOM_COUNT; room++)
        TRY(offload_within(planning, options, graph, asked, rooms[room], error));
    int64_t needed = planning->plan.totals.offload_bytes;
    if (needed <= rooms[ROOM_IN_ALL] || options->command == COMMAND_PLAN)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "the plan offloads %s a rank to %s, where a rank has room for %s; free some, give "
                "an --offload-dir on a larger disk, or offload less with a higher --memory-limit",
                text_bytes(needed).text, planning->offload_folder,
                text_bytes(rooms[ROOM_IN_ALL]).text);
}

// A GPU's limit does not cover what it offloads to the host's memory. Pinned pages cannot be
// swapped, so too many would have the kernel kill the job. A slower plan may need fewer.
static Status fit_host_memory(Planning *planning, const Options *options, const Graph *graph,
                              PlanOptions asked, Error *error) {
    TRY(offload_within(planning, options, graph, asked, planning->host_memory, error));
    int64_t needed = planning->plan.totals.offload_bytes;
    if (needed <= planning->host_memory)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "the plan offloads %s a rank to host memory, of which a rank has %s; give an "
                "--offload-dir on a disk, or use more hosts",
                text_bytes(needed).text, text_bytes(planning->host_memory).text);
}

static Status record_choices(const Planning *planning, Options *options, Error *error) {
    const PlanOptions *chosen = &planning->plan.options;
    default_to(&options->micro_batch, chosen->micro_batch);
    default_to(&options->recompute, chosen->recompute);
    default_to(&options->reshard_after_forward, chosen->reshard);
    default_to(&options->forward_prefetch, chosen->forward_prefetch);
    default_to(&options->backward_prefetch, chosen->backward_prefetch);
    default_to(&options->offload, chosen->offload);
    if (!planning->exceeds_limit)
        options->memory_limit = planning->memory_limit;
    if (!options->recompute_modules && chosen->recompute != RECOMPUTE_NONE)
        options->recompute_modules = pool_format(&options->pool, "%d", chosen->recompute_blocks);
    return POOL_STATUS(&options->pool, error);
}

static Status ask(Planning *planning, Options *options, const Graph *graph, const ModelFacts *facts,
                  PlanOptions *asked, Error *error) {
    TRY(fill_defaults(options, facts, error));
    TRY(name_offload_folder(options, planning->offload_folder, error));
    return describe(options, graph, asked, error);
}

Status planning_choose(Planning *planning, Options *options, const World *world,
                       const Hardware *hardware, const Graph *graph, const ModelFacts *facts,
                       Error *error) {
    *planning = (Planning){0};
    TRY(share_machine(planning, options, world, hardware, error));
    PlanOptions asked = {0};
    TRY(world_agree(world, ask(planning, options, graph, facts, &asked, error), error));

    int64_t in_memory = (on_gpu(options) && !options->offload_dir) ||
                        disk_holding(planning->offload_folder).in_memory;
    TRY(world_combine(world, COMBINE_MAX, &in_memory, 1, error));
    asked.offload_takes_memory = in_memory && !on_gpu(options);
    int64_t rooms[ROOM_COUNT];
    TRY(measure_disk(planning, options, world, graph, rooms, error));

    Status status = search(planning, options, graph, &asked, error);
    if (status == STATUS_OK && *planning->offload_folder)
        status = fit_disk(planning, options, graph, asked, rooms, error);
    if (status == STATUS_OK && in_memory && on_gpu(options) && options->command != COMMAND_PLAN)
        status = fit_host_memory(planning, options, graph, asked, error);
    if (status == STATUS_OK)
        status = record_choices(planning, options, error);
    TRY(world_agree(world, status, error));
    return ranks_compare(world, plan_hash(&planning->plan), "plans", error);
}
