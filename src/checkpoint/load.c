// Loads a checkpoint's trained parameters. Each rank reads only what it holds, however the shards
// were cut.
#include "checkpoint/shard_reader.h"

#include <stdlib.h>

static const char *past_of(const Manifest *manifest, const SavedParameter *saved) {
    if (manifest->optimizer == OPTIMIZER_SGD)
        return "trained with SGD";
    return saved->frozen ? "frozen" : saved->muon ? "trained with Muon" : "trained with AdamW";
}

static Status load_parameter(ShardReader *reader, const ShardedState *state, int32_t index,
                             float *chunk, Error *error) {
    const Plan *plan = state->plan;
    const Parameter *parameter = &reader->graph->parameters.items[index];
    const Manifest *manifest = &reader->checkpoint->manifest;
    SavedParameter planned = parameter_as_planned(plan, parameter);
    const SavedParameter *saved = manifest_find(manifest, parameter->name);
    int32_t kinds = kind_count(plan->options.optimizer, &planned);
    if (kinds > KINDS_WITHOUT_MOMENTS && kinds != kind_count(manifest->optimizer, saved))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has no %s for %s, which was %s; to start new moments, export it and train "
                    "that model",
                    reader->checkpoint->folder, planned.muon ? "Muon momentum" : "AdamW moments",
                    parameter->name, past_of(manifest, saved));
    Range own = planned_piece(&planned, state->world->rank % plan->shards);
    for (const SavedKind *kind = saved_kinds; kind < saved_kinds + kinds; kind++) {
        for (int64_t begin = own.begin; begin < own.end; begin += TENSORS_CHUNK) {
            Range part = {begin, size_min(begin + TENSORS_CHUNK, own.end)};
            TRY(shard_reader_read_state(reader, parameter, kind, part, chunk, error));
            TRY(state->write(state->context, kind->kind, index, part, chunk, error));
        }
    }
    return STATUS_OK;
}

Status checkpoint_load(const Checkpoint *checkpoint, const ShardedState *state,
                       const Progress *progress, Error *error) {
    const Graph *graph = &state->plan->model;
    ShardReader reader = shard_reader_open(checkpoint, graph);
    float *chunk = malloc(TENSORS_CHUNK * sizeof *chunk);
    Status status = chunk ? checkpoint_match(checkpoint, graph, error) : FAIL_NO_MEMORY(error);
    for (int32_t i = 0; i < graph->parameters.count && status == STATUS_OK; i++) {
        status = load_parameter(&reader, state, i, chunk, error);
        progress_advance(progress, "Loading the checkpoint", PROGRESS_ITEMS, i + 1,
                         graph->parameters.count);
    }
    free(chunk);
    shard_reader_close(&reader);
    return world_agree(state->world, status, error);
}
