// Writes a checkpoint's model or adapters in one process, with no plan and no trainer.
#include "model/model.h"
#include "train/planning.h"
#include "train/run_record.h"
#include "train/shard_reader.h"

#include <string.h>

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
