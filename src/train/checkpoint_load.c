// Reading state out of shards: into a trainer, each rank taking only its share, or into an export.
#include "model/model.h"
#include "model/weights.h"
#include "train/checkpoint_parts.h"
#include "train/planning.h"
#include "train/run_record.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

ShardReader shard_reader_open(const Checkpoint *checkpoint, const Graph *graph) {
    return (ShardReader){.checkpoint = checkpoint, .graph = graph, .shard = NONE};
}

void shard_reader_close(ShardReader *reader) {
    tensors_close(&reader->file);
}

static Status turn_to(ShardReader *reader, int64_t shard, Error *error) {
    if (reader->shard == shard)
        return STATUS_OK;
    const Checkpoint *checkpoint = reader->checkpoint;
    char path[PATH_MAX];
    TRY(path_join(path, checkpoint->folder, checkpoint->manifest.shards.items[shard].name, error));
    tensors_close(&reader->file);
    reader->shard = shard;
    return tensors_open_file(&reader->file, path, error);
}

static Status read_state(ShardReader *reader, const Weight *weight, const SavedKind *kind,
                         Range elements, float *out, Error *error) {
    const SavedWeight *saved = manifest_find(&reader->checkpoint->manifest, weight->name);
    char name[2 * MANIFEST_MAX_NAME];
    snprintf(name, sizeof name, "%s%s", kind->prefix, saved->name);
    Range shards = saved_shards(saved, elements);
    for (int64_t shard = shards.begin; shard < shards.end; shard++) {
        TRY(turn_to(reader, shard, error));
        Range piece = saved_piece(saved, shard);
        const StoredTensor *tensor = tensors_find(&reader->file, name);
        if (!tensor || !tensor->readable || tensor->elements != range_size(piece))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s lacks the %" PRId64 " numbers of %s that the manifest puts there",
                        reader->file.files.items[0].path, range_size(piece), name);
        Range part = range_intersect(piece, elements);
        TRY(tensors_read(&reader->file, tensor, range_shift(part, -piece.begin),
                         out + (part.begin - elements.begin), error));
    }
    return STATUS_OK;
}

Status checkpoint_match(const Checkpoint *checkpoint, const Graph *graph, Error *error) {
    for (int32_t i = 0; i < graph->weights.count; i++) {
        const Weight *weight = &graph->weights.items[i];
        const SavedWeight *saved = manifest_find(&checkpoint->manifest, weight->name);
        if (!saved || !shapes_are_equal(saved->shape, weight_shape(weight)))
            return FAIL(error, STATUS_BAD_INPUT, "%s is of another model: %s %s",
                        checkpoint->folder, weight->name,
                        saved ? "has another shape there" : "is not in it");
    }
    if (checkpoint->manifest.weights.count != graph->weights.count)
        return FAIL(error, STATUS_BAD_INPUT, "%s is of another model: it has %d weights, not %d",
                    checkpoint->folder, checkpoint->manifest.weights.count, graph->weights.count);
    return STATUS_OK;
}

static Status load_weight(ShardReader *reader, Trainer *trainer, const Weight *weight, float *chunk,
                          Error *error) {
    const Plan *plan = trainer->plan;
    const Manifest *manifest = &reader->checkpoint->manifest;
    SavedWeight planned = weight_as_planned(plan, weight);
    int32_t kinds = kind_count(plan->options.optimizer, planned.frozen);
    if (kinds > kind_count(manifest->optimizer, manifest_find(manifest, weight->name)->frozen))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has no AdamW moments for %s, which was %s; to start new moments, export it "
                    "and train that model",
                    reader->checkpoint->folder, weight->name,
                    manifest->optimizer == OPTIMIZER_SGD ? "trained with SGD" : "frozen");
    Range own = saved_piece(&planned, trainer->world->rank % plan->shares);
    for (const SavedKind *kind = saved_kinds; kind < saved_kinds + kinds; kind++) {
        for (int64_t begin = own.begin; begin < own.end; begin += TENSORS_CHUNK) {
            Range part = {begin, size_min(begin + TENSORS_CHUNK, own.end)};
            TRY(read_state(reader, weight, kind, part, chunk, error));
            TRY(runtime_write_state(trainer->runtime, kind->kind, weight->parameter,
                                    range_shift(part, weight->offset), chunk, error));
        }
    }
    return STATUS_OK;
}

static Status load_share(ShardReader *reader, Trainer *trainer, float *chunk,
                         const Progress *progress, Error *error) {
    const Graph *graph = reader->graph;
    TRY(checkpoint_match(reader->checkpoint, graph, error));
    for (int32_t i = 0; i < graph->weights.count; i++) {
        TRY(load_weight(reader, trainer, &graph->weights.items[i], chunk, error));
        progress_advance(progress, "Loading the checkpoint", PROGRESS_ITEMS, i + 1,
                         graph->weights.count);
    }
    return STATUS_OK;
}

Status checkpoint_load(const Checkpoint *checkpoint, Trainer *trainer, const Progress *progress,
                       Error *error) {
    ShardReader reader = shard_reader_open(checkpoint, &trainer->plan->evaluation);
    float *chunk = malloc(TENSORS_CHUNK * sizeof *chunk);
    Status status =
        chunk ? load_share(&reader, trainer, chunk, progress, error) : FAIL_NO_MEMORY(error);
    free(chunk);
    shard_reader_close(&reader);
    TRY(world_agree(trainer->world, status, error));
    TRY(world_agree(trainer->world, runtime_spread_weights(trainer->runtime, error), error));

    TrainerState state = checkpoint->manifest.state;
    if (state.scaler.dynamic != trainer->state.scaler.dynamic)
        state.scaler = trainer->state.scaler;
    trainer->state = state;
    return STATUS_OK;
}

Status shard_reader_read(void *context, int32_t weight, Range elements, float *out, Error *error) {
    ShardReader *reader = context;
    return read_state(reader, &reader->graph->weights.items[weight], &saved_kinds[0], elements, out,
                      error);
}

// A save gives all frozen weights one type.
Status shard_reader_frozen_type(ShardReader *reader, DataType *type, Error *error) {
    int32_t weight = 0;
    while (!weight_is_frozen(reader->graph, weight))
        weight++;
    float first = 0;
    TRY(shard_reader_read(reader, weight, (Range){0, 1}, &first, error));
    char name[2 * MANIFEST_MAX_NAME];
    snprintf(name, sizeof name, "%s%s", saved_kinds[0].prefix,
             reader->graph->weights.items[weight].name);
    *type = tensors_find(&reader->file, name)->type;
    return STATUS_OK;
}

static bool has_adapters(const Manifest *manifest) {
    for (int32_t i = 0; i < manifest->weights.count; i++)
        if (strstr(manifest->weights.items[i].name, "." ADAPTER_A "."))
            return true;
    return false;
}

typedef struct {
    Checkpoint checkpoint;
    RunRecord record; // read only if there are adapters, which its options describe
    Source source;
    Graph graph;
} SavedModel;

static Status open_saved_model(SavedModel *model, const char *folder, const Progress *progress,
                               Error *error) {
    World alone = world_alone();
    ModelFacts facts;
    SourceRequest request = {.name = folder, .tokenizer = true, .cache_only = true};
    TRY(checkpoint_open(&model->checkpoint, &alone, folder, error));
    TRY(checkpoint_check(&model->checkpoint, &alone, progress, error));
    TRY(source_open(&model->source, &request, error));
    if (has_adapters(&model->checkpoint.manifest))
        TRY(run_record_read(&model->record, model->checkpoint.manifest.run, folder, error));
    Tuning tuning = options_tuning(&model->record.options);
    TRY(model_build_tuned(&model->source, DROPOUT_FROM_CONFIG, tuning, &model->graph, &facts,
                          error));
    return checkpoint_match(&model->checkpoint, &model->graph, error);
}

Status checkpoint_export(const char *folder, const char *out, int64_t type, int64_t file_limit,
                         bool merge, const Progress *progress, Error *error) {
    TRY(export_check(out, error));
    SavedModel model = {0};
    ShardReader reader = shard_reader_open(&model.checkpoint, &model.graph);
    Status status = open_saved_model(&model, folder, progress, error);
    if (status == STATUS_OK && !merge && model.graph.adapters.count == 0)
        status = FAIL(error, STATUS_BAD_INPUT,
                      "%s was trained without LoRA, so it has no adapter; leave out --merge off",
                      folder);
    if (status == STATUS_OK) {
        Export request = {
            .folder = merge ? out : NULL,
            .adapter_folder = merge ? NULL : out,
            .base_model = merge ? NULL : planning_base_model(&model.record.options),
            .source = &model.source,
            .graph = &model.graph,
            .type = type == AUTO ? model.checkpoint.manifest.export_type : (DataType)type,
            .file_limit = file_limit,
            .read = shard_reader_read,
            .context = &reader,
            .progress = progress,
        };
        status = export_model(&request, error);
    }
    shard_reader_close(&reader);
    options_free(&model.record.options);
    graph_free(&model.graph);
    source_close(&model.source);
    checkpoint_close(&model.checkpoint);
    return status;
}
