// Hands the engine's state, description and stamp to the checkpoint's writer and the model's.
#include "engine/saving.h"

#include "checkpoint/shard_reader.h"
#include "engine/ranks.h"
#include "engine/transfer.h"
#include "options/resumed.h"

#include <xxhash.h>

// A run that changes its options on the way is not the one that had them from the start.
Status engine_identify(Engine *engine, const Options *chosen, uint64_t data, const SavedRun *saved,
                       Error *error) {
    uint64_t start = graph_hash(&engine->model.graph) ^ engine->start.fingerprint ^ data;
    engine->id = options_hash_training(chosen, start);
    if (!saved)
        return STATUS_OK;
    const Manifest *manifest = &saved->checkpoint.manifest;
    const RunRecord *record = &saved->record;
    Stamp resumed = manifest_stamp(manifest);
    uint64_t turn[] = {engine->id, resumed.run, (uint64_t)resumed.step};
    bool same_phase = data == 0 || (data == record->data_fingerprint &&
                                    !options_change_config(chosen, &record->options));
    if (same_phase && options_hash_training(&record->options, start) == engine->id)
        engine->id = manifest->run_id != 0 ? manifest->run_id : engine->id;
    else if (manifest->counters.updates > 0)
        engine->id = XXH3_64bits(turn, sizeof turn);

    for (int32_t index = 0; index < record->past.count; index++)
        ARRAY_PUSH(&engine->pool, &engine->stamps, record->past.items[index]);
    if (engine->id != resumed.run)
        ARRAY_PUSH(&engine->pool, &engine->stamps, resumed);
    return POOL_STATUS(&engine->pool, error);
}

Author engine_author(const Engine *engine) {
    return (Author){
        .stamp = {engine->id, engine->counters.steps},
        .earlier = engine->stamps,
        .overwrite = engine->options->overwrite,
    };
}

Status engine_begin_save(Engine *engine, ShardedState state, const char *folder, bool replaces,
                         const RunRecord *record, Save **save, Error *error) {
    const World *world = engine->world;
    char trimmed[PATH_MAX], parent[PATH_MAX];
    TRY(path_trim(trimmed, folder, error));
    path_parent(parent, trimmed);
    Status status = frozen_store(engine, parent, CHECK_IF_TOUCHED, error);
    if (status != STATUS_OK) {
        error_prefix(error, "cannot save %s", folder);
        return status;
    }
    CheckpointRequest request = {
        .folder = folder,
        .replaces = replaces,
        .author = engine_author(engine),
        .counters = engine->counters,
        .description = &engine->description,
        .frozen = &engine->frozen.shard.linked,
        .carried = &engine->carried,
        .export_type = engine->export_type,
        .run = world->rank == 0 ? run_record_to_json(record) : NULL,
        .version = run_record_version(record),
        .references = record->references,
        .progress = engine->progress,
    };
    bool described = request.run || world->rank != 0;
    status = world_agree(world, described ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    if (status == STATUS_OK)
        status = checkpoint_begin(save, &state, &request, error);
    json_decref(request.run);
    return status;
}

Status engine_save(Engine *engine, const char *folder, bool replaces, const RunRecord *record,
                   Error *error) {
    Save *save = NULL;
    TRY(engine_begin_save(engine, engine_state(engine), folder, replaces, record, &save, error));
    return checkpoint_end(&save, checkpoint_write(save, engine->progress, error), error);
}

static Status export_from(void *context, WeightSource source, Error *error) {
    Export *request = context;
    request->read = source.read;
    request->context = source.context;
    return export_model(request, error);
}

static Status export_checkpoint(const Checkpoint *checkpoint, Export request, Error *error) {
    TRY(checkpoint_match(checkpoint, request.graph, error));
    ShardReader reader = shard_reader_open(checkpoint, request.graph);
    Status status = export_from(&request, (WeightSource){shard_reader_read, &reader}, error);
    shard_reader_close(&reader);
    return status;
}

Status engine_export(Engine *engine, const Checkpoint *checkpoint, ExportPlaces places,
                     Error *error) {
    const ModelFiles *model = &engine->model;
    activity_set(engine->world->activity, "exporting the model");
    Export request = {
        .folder = places.model,
        .adapter_folder = places.adapter,
        .base_model = starting_model(engine->start, engine->options->model),
        .description = &engine->description,
        .graph = &model->graph,
        .author = engine_author(engine),
        .set_aside = places.set_aside,
        .inputs = {model->source.folder, model_files_given_tokenizer(model),
                   engine->options->adapter},
        .type = engine->export_type,
        .progress = engine->progress,
    };
    if (checkpoint)
        return ON_RANK_0(engine->world, export_checkpoint(checkpoint, request, error), error);
    if (engine->frozen.rounded && (places.model || model->graph.adapter_has_tables))
        TRY(frozen_store(engine, NULL, CHECK_BYTES, error));
    return transfer_lend(engine, export_from, &request, error);
}
