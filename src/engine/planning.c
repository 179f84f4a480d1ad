// Plans an engine: works out the defaults that depend on the model and the machine, and calls the
// planner.
#include "base/disk.h"
#include "base/text.h"
#include "checkpoint/state_copy.h"
#include "engine/advice.h"
#include "engine/machine.h"
#include "engine/ranks.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static int64_t given_or(int64_t option, int64_t otherwise) {
    return option == AUTO ? otherwise : option;
}

static int32_t ranks_on_host(const Engine *engine) {
    return engine->purpose == PURPOSE_PLAN ? (int32_t)engine->options->ranks
                                           : engine->world->local_size;
}

static Status divide_machine(Engine *engine, Error *error) {
    int32_t local_ranks = ranks_on_host(engine);
    int64_t first_cores[] = {machine_first_core(), -machine_first_core()};
    TRY(world_combine(engine->world, COMBINE_MIN, first_cores, COUNT_OF(first_cores), error));
    bool bound_apart = first_cores[0] != -first_cores[1];

    // The least over all ranks, so that all make the same plan.
    int64_t parts[] = {machine_rank_threads(local_ranks, bound_apart),
                       machine_rank_memory(local_ranks), engine->hardware.rank_memory};
    TRY(world_combine(engine->world, COMBINE_MIN, parts, COUNT_OF(parts), error));
    Planning *planning = &engine->planning;
    planning->threads = given_or(engine->options->threads, parts[0]);
    planning->host_memory = parts[1];
    planning->memory_limit =
        given_or(engine->options->memory_limit, parts[engine_on_gpu(engine) ? 2 : 1]);
    return STATUS_OK;
}

static Status name_offload_folder(const Engine *engine, char out[PATH_MAX], Error *error) {
    const Options *options = engine->options;
    if (options->offload_dir)
        return path_copy(out, options->offload_dir, error);
    if (engine_on_gpu(engine))
        return STATUS_OK;
    if (options->out || engine->purpose == PURPOSE_PLAN)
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

// So many tokens keep the matmuls at their full speed.
int32_t engine_chunk_tokens(const Engine *engine) {
    return engine_on_gpu(engine) ? 2048 : 512;
}

static Status describe(const Engine *engine, int64_t length, PlanOptions *plan, Error *error) {
    const Options *options = engine->options;
    bool predicts = engine->purpose == PURPOSE_GENERATE;
    bool training = engine->purpose != PURPOSE_EVALUATE && !predicts;
    // To generate, each rank continues the prompt in a row of its own.
    int64_t rows = predicts ? options->ranks : options->batch_size;
    int64_t rank_rows = divide_up(rows, options->ranks);
    *plan = (PlanOptions){
        .training = training,
        .prediction = predicts   ? OUTPUT_LOGITS
                      : training ? OUTPUT_VALUES
                                 : NULL,
        .sequences = predicts,
        .positions = predicts ? (int32_t)length : 0,
        .length = (int32_t)(predicts ? size_min(length, engine_chunk_tokens(engine))
                                     : length * objective_sides((Objective)options->objective)),
        .batch_rows = rows,
        .unpacked = !options->packing,
        .ranks = (int32_t)options->ranks,
        .shard_group = (int32_t)given_or(options->shard_group, options->ranks),
        .sharding = (Sharding)options->sharding,
        .precision = engine_precision(engine, options),
        .state_precision = (DataType)options->state_precision,
        .reduce_precision = (DataType)options->reduce_precision,
        .optimizer = (Optimizer)options->optimizer,
        .micro_batch = (int32_t)size_min(options->micro_batch, rank_rows),
        .reshard = (int32_t)options->reshard_after_forward,
        .forward_prefetch = (int32_t)options->forward_prefetch,
        .backward_prefetch = training ? (int32_t)options->backward_prefetch : PREFETCH_OFF,
        .offload = (int32_t)options->offload,
    };
    describe_recomputation(options, &engine->model.graph, plan);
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

static Status search(Planning *planning, const Engine *engine, const PlanOptions *asked,
                     Error *error) {
    const Graph *graph = &engine->model.graph;
    Target target = hardware_target(&engine->hardware, (int32_t)planning->threads);
    bool limited = engine->options->memory_limit != AUTO;
    Status status = plan_search(graph, asked, &target, planning->memory_limit,
                                engine_may_offload(engine), &planning->plan, error);
    if (status != STATUS_BAD_INPUT || limited || engine->purpose != PURPOSE_PLAN)
        return status;
    plan_free(&planning->plan);
    PlanOptions lean = leanest(*asked, graph);
    planning->exceeds_limit = true;
    return plan_search(graph, &lean, &target, INT64_MAX, false, &planning->plan, error);
}

// Replaces a plan that offloads more than `room` with the fastest that does not, if there is one.
static Status offload_within(Engine *engine, PlanOptions asked, int64_t room, Error *error) {
    Planning *planning = &engine->planning;
    if (planning->plan.totals.offload_bytes <= size_max(room, 0))
        return STATUS_OK;
    asked.offload_limit = size_max(room, 1);
    Planning within = *planning;
    within.plan = (Plan){0};
    Status status = search(&within, engine, &asked, error);
    bool found = status == STATUS_OK && !within.exceeds_limit;
    plan_free(found ? &planning->plan : &within.plan);
    if (found)
        *planning = within;
    return status == STATUS_BAD_INPUT ? STATUS_OK : status;
}

// At most what a run's checkpoints and its model take, while one more checkpoint is written.
static double output_bytes(const Options *options, const Graph *graph) {
    double checkpoint = (double)graph_parameter_count(graph, true) *
                        (double)type_size((DataType)options->state_precision) *
                        (options->optimizer == OPTIMIZER_SGD ? 1 : 3);
    return ((double)options->keep + 1 + options->keep_best) * checkpoint +
           (double)(graph_parameter_count(graph, false) + frozen_parameter_count(graph)) *
               sizeof(float);
}

// What a rank's offload file may take: the least over all ranks, so that all make the same plan.
static Status measure_disk(const Engine *engine, int64_t rooms[ROOM_COUNT], Error *error) {
    const Options *options = engine->options;
    Disk disk = disk_holding(engine->planning.offload_folder);
    double spare = (double)disk.free_bytes;
    if (options->out && disk_holding(options->out).device == disk.device)
        spare = fmax(0, spare - output_bytes(options, &engine->model.graph));
    int32_t ranks = ranks_on_host(engine);
    rooms[ROOM_IN_ALL] = size_min(disk.free_bytes / ranks, disk.largest_file);
    rooms[ROOM_BESIDE_OUTPUT] = size_min((int64_t)(spare / ranks), rooms[ROOM_IN_ALL]);
    return world_combine(engine->world, COMBINE_MIN, rooms, ROOM_COUNT, error);
}

// A plan that may be meant for another machine prefers what would run here but refuses nothing.
static Status fit_disk(Engine *engine, PlanOptions asked, const int64_t rooms[ROOM_COUNT],
                       Error *error) {
    for (int32_t room = 0; room < ROOM_COUNT; room++)
        TRY(offload_within(engine, asked, rooms[room], error));
    int64_t needed = engine->planning.plan.totals.offload_bytes;
    if (needed <= rooms[ROOM_IN_ALL] || engine->purpose == PURPOSE_PLAN)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "the plan offloads %s a rank to %s, where a rank has room for %s; free some, give "
                "an --offload-dir on a larger disk, or offload less with a higher --memory-limit",
                text_bytes(needed).text, engine->planning.offload_folder,
                text_bytes(rooms[ROOM_IN_ALL]).text);
}

// A GPU's limit does not cover what it offloads to the host's memory. Pinned pages cannot be
// swapped, so too many would have the kernel kill the job. A slower plan may need fewer.
static Status fit_host_memory(Engine *engine, PlanOptions asked, Error *error) {
    const Planning *planning = &engine->planning;
    TRY(offload_within(engine, asked, planning->host_memory, error));
    int64_t needed = planning->plan.totals.offload_bytes;
    if (needed <= planning->host_memory)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "the plan offloads %s a rank to host memory, of which a rank has %s; give an "
                "--offload-dir on a disk, or use more hosts",
                text_bytes(needed).text, text_bytes(planning->host_memory).text);
}

// Makes the plan, once the machine has been measured. Not collective.
static Status fit(Engine *engine, int64_t length, Error *error) {
    Planning *planning = &engine->planning;
    PlanOptions asked = {0};
    TRY(describe(engine, length, &asked, error));
    asked.offload_takes_memory = planning->offloads_to_memory && !engine_on_gpu(engine);
    TRY(search(planning, engine, &asked, error));
    if (*planning->offload_folder)
        TRY(fit_disk(engine, asked, planning->rooms, error));
    bool pins = planning->offloads_to_memory && engine_on_gpu(engine);
    return pins && engine->purpose != PURPOSE_PLAN ? fit_host_memory(engine, asked, error)
                                                   : STATUS_OK;
}

// The trial borrows all that the engine has, but for its plan.
static bool would_fit(const Engine *engine, const Options *options, const Graph *graph,
                      int64_t length, int64_t *offloaded) {
    Engine *trial = malloc(sizeof *trial);
    if (!trial)
        return false;
    *trial = *engine;
    trial->options = options;
    trial->model.graph = *graph;
    trial->planning.plan = (Plan){0};
    trial->planning.exceeds_limit = false;
    bool fits = fit(trial, length, IGNORED_ERROR) == STATUS_OK && !trial->planning.exceeds_limit;
    *offloaded = trial->planning.plan.totals.offload_bytes;
    plan_free(&trial->planning.plan);
    free(trial);
    return fits;
}

static Status fit_or_advise(Engine *engine, int64_t length, Error *error) {
    Planning *planning = &engine->planning;
    Status status = fit(engine, length, error);
    // Other refusals, such as that of a glob, begin with their option.
    if (status == STATUS_OK ? planning->exceeds_limit
                            : text_starts_with(error->message, "the plan "))
        advice_write(engine, length, would_fit, planning->advice, sizeof planning->advice);
    if (status == STATUS_OK || !*planning->advice)
        return status;
    Error cause = *error;
    return FAIL(error, status, "%.500s. %s", cause.message, planning->advice);
}

Status engine_plan(Engine *engine, int64_t length, Error *error) {
    const World *world = engine->world;
    Planning *planning = &engine->planning;
    activity_set(world->activity, "planning");
    TRY(model_files_settle_length(&engine->model, &length, error));
    plan_free(&planning->plan);
    *planning = (Planning){0};
    TRY(divide_machine(engine, error));
    TRY(world_agree(world, name_offload_folder(engine, planning->offload_folder, error), error));
    int64_t in_memory = (engine_on_gpu(engine) && !engine->options->offload_dir) ||
                        disk_holding(planning->offload_folder).in_memory;
    TRY(world_combine(world, COMBINE_MAX, &in_memory, 1, error));
    planning->offloads_to_memory = in_memory;
    TRY(measure_disk(engine, planning->rooms, error));
    TRY(world_agree(world, fit_or_advise(engine, length, error), error));
    snprintf(planning->recomputed_blocks, sizeof planning->recomputed_blocks, "%d",
             planning->plan.options.recompute_blocks);
    return ranks_compare(world, plan_hash(&planning->plan), "plans", error);
}

int64_t engine_memory_bytes(const Engine *engine) {
    const Planning *planning = &engine->planning;
    return planning->plan.totals.memory_bytes + (engine_on_gpu(engine) ? 0 : planning->copy_bytes);
}

int64_t engine_host_memory_bytes(const Engine *engine) {
    const Planning *planning = &engine->planning;
    return hardware_host_bytes(&engine->hardware, &planning->plan, *planning->offload_folder) +
           planning->copy_bytes;
}

// The copy only saves time, so it leaves a quarter of a machine that the user has not measured out
// to its other programs and to the cache of the files that are written. A tiny checkpoint is
// written in about the time that it takes to hand it to a thread.
void engine_plan_copy(Engine *engine) {
    Planning *planning = &engine->planning;
    int64_t bytes = state_copy_bytes(&planning->plan);
    bool limited = !engine_on_gpu(engine) && engine->options->memory_limit != AUTO;
    int64_t room = limited ? planning->memory_limit : planning->host_memory / 4 * 3;
    if (limited && engine->purpose != PURPOSE_PLAN)
        room = size_min(room, planning->host_memory);
    if (bytes <= room - engine_host_memory_bytes(engine))
        planning->copy_bytes = bytes < MIB ? 0 : bytes;
    else
        planning->unfit_copy_bytes = bytes < MIB ? 0 : bytes;
}

Options engine_chosen_options(const Engine *engine) {
    const Options *options = engine->options;
    const Planning *planning = &engine->planning;
    const PlanOptions *plan = &planning->plan.options;
    Options chosen = *options;
    chosen.device = engine->hardware.device;
    chosen.threads = planning->threads;
    chosen.seq_len = plan->length / objective_sides((Objective)options->objective);
    chosen.precision = plan->precision;
    chosen.shard_group = given_or(options->shard_group, options->ranks);
    chosen.micro_batch = given_or(options->micro_batch, plan->micro_batch);
    chosen.recompute = given_or(options->recompute, plan->recompute);
    chosen.reshard_after_forward = given_or(options->reshard_after_forward, plan->reshard);
    chosen.forward_prefetch = given_or(options->forward_prefetch, plan->forward_prefetch);
    chosen.backward_prefetch = given_or(options->backward_prefetch, plan->backward_prefetch);
    chosen.offload = given_or(options->offload, plan->offload);
    chosen.lr = options_learning_rate(options);
    chosen.loss_scale = options_loss_scale(options, plan->precision);
    chosen.token_rows = engine->model.tuning.rows;
    if (options->lora_rank > 0)
        chosen.lora_alpha = options_tuning(options).alpha;
    if (!planning->exceeds_limit)
        chosen.memory_limit = planning->memory_limit;
    if (!options->recompute_modules && plan->recompute != RECOMPUTE_NONE)
        chosen.recompute_modules = planning->recomputed_blocks;
    if (engine->runtime)
        chosen.export_precision = engine->export_type;
    return chosen;
}
