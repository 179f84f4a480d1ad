// Loads a checkpoint into a trainer. Each rank reads only its share, however the shards were cut.
#include "checkpoint/shard_reader.h"

#include <stdlib.h>

static Status load_weight(ShardReader *reader, Trainer *trainer, const Parameter *parameter,
                          float *chunk, Error *error) {
    const Plan *plan = trainer->plan;
    const Manifest *manifest = &reader->checkpoint->manifest;
    SavedParameter planned = parameter_as_planned(plan, parameter);
    int32_t kinds = kind_count(plan->options.optimizer, planned.frozen);
    if (kinds > kind_count(manifest->optimizer, manifest_find(manifest, parameter->name)->frozen))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has no AdamW moments for %s, which was %s; to start new moments, export it "
                    "and train that model",
                    reader->checkpoint->folder, parameter->name,
                    manifest->optimizer == OPTIMIZER_SGD ? "trained with SGD" : "frozen");
    Range own = saved_piece(&planned, trainer->world->rank % plan->shards);
    for (const SavedKind *kind = saved_kinds; kind < saved_kinds + kinds; kind++) {
        for (int64_t begin = own.begin; begin < own.end; begin += TENSORS_CHUNK) {
            Range part = {begin, size_min(begin + TENSORS_CHUNK, own.end)};
            TRY(shard_reader_read_state(reader, parameter, kind, part, chunk, error));
            TRY(runtime_write_state(trainer->runtime, kind->kind, parameter->parameter_group,
                                    range_shift(part, parameter->offset), chunk, error));
        }
    }
    return STATUS_OK;
}

static Status load_shard(ShardReader *reader, Trainer *trainer, float *chunk,
                         const Progress *progress, Error *error) {
    const Graph *graph = reader->graph;
    TRY(checkpoint_match(reader->checkpoint, graph, error));
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        TRY(load_weight(reader, trainer, &graph->parameters.items[i], chunk, error));
        progress_advance(progress, "Loading the checkpoint", PROGRESS_ITEMS, i + 1,
                         graph->parameters.count);
    }
    return STATUS_OK;
}

Status checkpoint_load(const Checkpoint *checkpoint, Trainer *trainer, const Progress *progress,
                       Error *error) {
    ShardReader reader = shard_reader_open(checkpoint, &trainer->plan->model);
    float *chunk = malloc(TENSORS_CHUNK * sizeof *chunk);
    Status status =
        chunk ? load_shard(&reader, trainer, chunk, progress, error) : FAIL_NO_MEMORY(error);
    free(chunk);
    shard_reader_close(&reader);
    TRY(world_agree(trainer->world, status, error));
    TRY(world_agree(trainer->world, runtime_spread_weights(trainer->runtime, error), error));

    TrainerState state = checkpoint->manifest.state;
    if (state.scaler.dynamic != trainer->state.scaler.dynamic)
        state.scaler = trainer->state.scaler;
    trainer->state = state;
    health_restart(&trainer->health, state.diverged);
    return STATUS_OK;
}
