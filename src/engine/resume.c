// Opens a checkpoint with its record, and makes its state the engine's.
#include "engine/resume.h"

#include "checkpoint/shard_reader.h"
#include "engine/loading.h"

Status saved_run_open(SavedRun *saved, const World *world, const char *folder, Error *error) {
    saved_run_close(saved);
    TRY(checkpoint_open(&saved->checkpoint, world, folder, error));
    Status status = run_record_read(&saved->record, saved->checkpoint.manifest.run, folder, error);
    return world_agree(world, status, error);
}

void saved_run_close(SavedRun *saved) {
    checkpoint_close(&saved->checkpoint);
    options_free(&saved->record.options);
}

static Status load_frozen(Engine *engine, const Checkpoint *checkpoint, Error *error) {
    ShardReader reader = shard_reader_open(checkpoint, &engine->model.graph);
    Status status =
        engine_load(engine, (WeightSource){shard_reader_read, &reader}, LOAD_FROZEN, error);
    shard_reader_close(&reader);
    return status;
}

Status engine_resume(Engine *engine, const SavedRun *saved, Error *error) {
    const Checkpoint *checkpoint = &saved->checkpoint;
    ShardedState state = engine_state(engine);
    TRY(checkpoint_load(checkpoint, &state, engine->progress, error));
    TRY(load_frozen(engine, checkpoint, error));
    TRY(world_agree(engine->world, runtime_spread_weights(engine->runtime, error), error));

    Counters counters = checkpoint->manifest.counters;
    if (counters.scaler.dynamic != engine->counters.scaler.dynamic)
        counters.scaler = engine->counters.scaler;
    engine->counters = counters;
    health_restart(&engine->health, counters.diverged);
    if (engine->purpose != PURPOSE_TRAIN)
        return STATUS_OK;
    return frozen_keep_from_checkpoint(engine, checkpoint, error);
}
