// An engine's life, from its options to loaded weights.
#include "engine/engine.h"

#include "engine/loading.h"
#include "engine/ranks.h"
#include "engine/resume.h"
#include "engine/scoring.h"

#include <unistd.h>

static Status open_saved_model(Engine *engine, Error *error) {
    const Options *options = engine->options;
    SavedRun *saved = &engine->saved_model;
    if (options->adapter)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--adapter cannot be added to the checkpoint %s; make a model of it with "
                    "shardline export first",
                    options->model);
    TRY(saved_run_open(saved, engine->world, options->model, error));
    StandIn stand_in = {options->model, .trained = &saved->record.options};
    TRY(model_files_open(&engine->model, options, &stand_in, engine->world, engine->progress,
                         error));
    Status status = checkpoint_match(&saved->checkpoint, &engine->model.graph, error);
    return world_agree(engine->world, status, error);
}

Status engine_open(Engine *engine, const StandIn *stand_in, Error *error) {
    const Options *options = engine->options;
    const World *world = engine->world;
    bool plan_only = engine->purpose == PURPOSE_PLAN;
    Status status = options_check(options, error);
    if (status == STATUS_OK && options->trace && !plan_only && world->rank == 0)
        status = trace_check(options->trace, error);
    TRY(world_agree(world, status, error));
    TRY(hardware_choose(&engine->hardware, options, plan_only, world, engine->progress, error));
    // Only a backward pass can vary, so without one no row is too long for the fused kernel.
    bool only_reads = engine->purpose == PURPOSE_EVALUATE || engine->purpose == PURPOSE_GENERATE;
    if (only_reads)
        engine->hardware.setup.deterministic = false;
    activity_set(world->activity, "opening the model");
    bool is_saved = only_reads && !options->from_scratch && source_is_checkpoint(options->model);
    TRY(world_broadcast(world, 0, &is_saved, sizeof is_saved, error));
    if (is_saved)
        return open_saved_model(engine, error);
    return model_files_open(&engine->model, options, stand_in, world, engine->progress, error);
}

// Keeps all that checkpoints and exports will need of the model's files, but frozen parameters.
static Status describe_model(Engine *engine, Error *error) {
    ModelFiles *model = &engine->model;
    char folder[PATH_MAX];
    TRY(model_files_find_end_token(model, error));
    TRY(scratch_folder(engine->options, folder, error));
    bool has_weights = model->stand_in.folder || !options_start_at_random(engine->options);
    DescriptionRequest request = {
        .folder = folder,
        .source = &model->source,
        .graph = has_weights ? &model->graph : NULL,
        .tokenizer = model_files_given_tokenizer(model),
        .new_tokens = engine->options->train_tokens,
        .chat_template = model->chat_template,
        .adapter = model->adapter.folder,
        .end_token = model->end_token,
        .type = engine->export_type,
        .scores = objective_scores(model->tuning.objective),
        .padding_token = model->facts.padding_token,
    };
    scoring_note_lacking_class(model);
    TRY(export_describe(&request, &engine->description, error));
    if (!model->weights) // a resumed run keeps the starting point that was saved
        return STATUS_OK;
    engine->start.random = options_start_at_random(engine->options);
    return engine->start.random
               ? STATUS_OK
               : weights_fingerprint(model->weights, &engine->start.fingerprint, error);
}

RuntimeSetup engine_runtime_setup(const Engine *engine) {
    const char *offload_folder = engine->planning.offload_folder;
    return (RuntimeSetup){
        .plan = &engine->planning.plan,
        .device = engine->device,
        .communicator = engine->communicator,
        .rank = engine->world->rank,
        .activity = engine->world->activity,
        .offload_folder = *offload_folder ? offload_folder : NULL,
        .paranoid = engine->options->paranoid,
        .traced = engine->options->trace != NULL,
    };
}

// Offload files have no names once they are open, so a folder made for them can go at once, and
// even a killed job leaves nothing behind.
static Status create_runtime(Engine *engine, Error *error) {
    const World *world = engine->world;
    const Plan *plan = &engine->planning.plan;
    const char *offload_folder = engine->planning.offload_folder;
    bool makes_folder = plan->space_bytes[SPACE_OFFLOAD] > 0 && *offload_folder &&
                        world->local_rank == 0 && !path_is_folder(offload_folder);
    Status status = makes_folder ? folder_create(offload_folder, error) : STATUS_OK;
    status = world_agree(world, status, error);
    RuntimeSetup setup = engine_runtime_setup(engine);
    if (status == STATUS_OK)
        status = world_agree(world, runtime_create(&setup, &engine->runtime, error), error);
    if (makes_folder)
        rmdir(offload_folder);
    return status;
}

static Status reserve(Engine *engine, Error *error) {
    const Plan *plan = &engine->planning.plan;
    engine->counters.scaler =
        loss_scaler_start(options_loss_scale(engine->options, plan->options.precision));
    int64_t slots = (int64_t)plan->options.micro_batch * plan->options.length;
    engine->values = POOL_NEW(&engine->pool, float, slots);
    Status status = engine->values ? health_open(engine, slots, error) : FAIL_NO_MEMORY(error);
    if (status == STATUS_OK)
        status = expert_sums_create(&engine->expert_sums, &plan->model, &engine->pool, error);
    TRY(world_agree(engine->world, status, error));
    TRY(hardware_open(&engine->hardware, engine->world, plan->target.threads, plan->shards,
                      &engine->device, &engine->communicator, error));
    return create_runtime(engine, error);
}

static Status load_model(Engine *engine, Error *error) {
    if (engine->purpose == PURPOSE_TRAIN) // first, as the disk may lack room
        TRY(frozen_keep_from_model(engine, error));
    TRY(engine_load(engine, weights_source(engine->model.weights), LOAD_ALL, error));
    model_files_close_weights(&engine->model);
    return STATUS_OK;
}

Status engine_start(Engine *engine, const SavedRun *saved, Error *error) {
    ModelFiles *model = &engine->model;
    bool trains = engine->purpose == PURPOSE_TRAIN;
    int64_t export_type = engine->options->export_precision;
    activity_set(engine->world->activity, "loading the weights");
    if (*engine->saved_model.checkpoint.folder) {
        saved = &engine->saved_model;
        TRY(checkpoint_check(&engine->saved_model.checkpoint, engine->world, engine->progress,
                             error));
    }
    if (!saved)
        TRY(model_files_open_weights(model, trains, error));
    engine->export_type = export_type != AUTO ? (DataType)export_type
                          : model->weights    ? weights_type(model->weights)
                                              : TYPE_FP32;
    if (trains) {
        TRY(ON_RANK_0(engine->world, describe_model(engine, error), error));
        TRY(world_broadcast(engine->world, 0, &engine->start, sizeof engine->start, error));
    }
    TRY(reserve(engine, error));
    return saved ? engine_resume(engine, saved, error) : load_model(engine, error);
}

void engine_stop(Engine *engine) {
    runtime_destroy(engine->runtime);
    if (engine->communicator)
        engine->communicator->destroy(engine->communicator);
    if (engine->device)
        engine->device->destroy(engine->device);
    engine->runtime = NULL;
    engine->communicator = NULL;
    engine->device = NULL;
    engine->broken = true;
}

void engine_close(Engine *engine) {
    trace_close(&engine->trace);
    engine_stop(engine);
    health_close(&engine->health);
    plan_free(&engine->planning.plan);
    model_files_close(&engine->model);
    saved_run_close(&engine->saved_model);
    linked_file_close(&engine->frozen.shard.linked);
    linked_file_close(&engine->carried);
    snapshot_close(&engine->description);
    pool_free(&engine->pool);
}

Status engine_alone(Engine *engine, Status status, Error *error) {
    engine->broken |= status != STATUS_OK;
    if (status != STATUS_OK && engine->world->size > 1) {
        engine->stranded = true;
        error_prefix(error, "rank %d", engine->world->rank);
    }
    return status;
}
