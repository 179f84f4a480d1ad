// Writes a checkpoint's model or adapters in one process, with no plan and no engine.
#include "checkpoint/run_record.h"
#include "checkpoint/shard_reader.h"
#include "format/staged_folder.h"
#include "model/model.h"
#include "model/score_head.h"

#include <stdlib.h>
#include <string.h>

static bool has_adapters(const Manifest *manifest) {
    for (int32_t i = 0; i < manifest->parameters.count; i++)
        if (strstr(manifest->parameters.items[i].name, "." ADAPTER_A "."))
            return true;
    return false;
}

typedef struct {
    Checkpoint checkpoint;
    RunRecord record; // read only if there are adapters, which its options describe
    Source source;
    Graph graph;
    Snapshot description;
    ShardReader reader;
    int32_t padding_token; // of a model with a score head
} SavedModel;

static Status find_score_head(SavedModel *model, Tuning *tuning, Error *error) {
    Source *source = &model->source;
    Names classes;
    TRY(score_head_read_classes(source->config, source->config_name, &source->pool, &classes,
                                error));
    tuning->classes = classes.count;
    tuning->objective = classes.count == 1 ? OBJECTIVE_REWARD : OBJECTIVE_CLASSIFY;
    TRY(score_head_write_classes(source->config, classes, error));
    return score_head_restore_padding(source->config, &model->padding_token, error);
}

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
    if (score_head_is_stored(model->source.config))
        TRY(find_score_head(model, &tuning, error));
    TRY(model_build(&model->source, DROPOUT_FROM_CONFIG, tuning, &model->graph, &facts, error));
    return checkpoint_match(&model->checkpoint, &model->graph, error);
}

static Status check_replacement(const Options *options, const Manifest *manifest,
                                const Author *author, Error *error) {
    if (manifest->counters.diverged && path_exists(options->out) && !folder_is_empty(options->out))
        return FAIL(error, STATUS_FAILED,
                    "training had diverged when %s was saved, so it does not replace %s; export an "
                    "earlier checkpoint, or give a new --out",
                    options->checkpoint, options->out);
    bool own = false;
    TRY(staged_is_of_run(options->out, author->stamp.run, &own, error));
    bool other_kind = options->merge && folder_has(options->out, ADAPTER_CONFIG_FILE);
    if ((!own || other_kind) && !author->overwrite)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--out %s holds what another run exported, or this one with other options; "
                    "choose another folder, or give --overwrite to replace it",
                    options->out);
    return STATUS_OK;
}

// The folder that --out is to appear in.
static Status find_place(char place[PATH_MAX], const char *out, Error *error) {
    char path[PATH_MAX];
    if (!realpath(out, path))
        TRY(path_trim(path, out, error));
    path_parent(place, path);
    return STATUS_OK;
}

static Status export_saved(SavedModel *model, const Options *options, const Progress *progress,
                           Error *error) {
    const Manifest *manifest = &model->checkpoint.manifest;
    bool merge = options->merge;
    TRY(open_saved_model(model, options->checkpoint, progress, error));
    if (!merge && model->graph.adapters.count == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s was trained without LoRA, so it has no adapter; leave out --merge off",
                    options->checkpoint);
    Export request = {
        .folder = merge ? options->out : NULL,
        .adapter_folder = merge ? NULL : options->out,
        .base_model = starting_model(model->record.start, model->record.options.model),
        .description = &model->description,
        .graph = &model->graph,
        .author = {.stamp = manifest_stamp(manifest), .overwrite = options->overwrite},
        .type = options->export_precision == AUTO ? manifest->export_type
                                                  : (DataType)options->export_precision,
        .file_limit = options->max_file_size,
        .read = shard_reader_read,
        .context = &model->reader,
        .progress = progress,
    };
    TRY(check_replacement(options, manifest, &request.author, error));
    char place[PATH_MAX];
    TRY(find_place(place, options->out, error));
    DescriptionRequest described = {.folder = place,
                                    .source = &model->source,
                                    .graph = &model->graph,
                                    .type = request.type,
                                    .scores = score_head_parameter(&model->graph) != NONE,
                                    .padding_token = model->padding_token};
    TRY(export_describe(&described, &model->description, error));
    return export_model(&request, error);
}

Status checkpoint_export(const Options *options, const Progress *progress, Error *error) {
    TRY(export_check(options->out, !options->merge, error));
    SavedModel model = {0};
    model.reader = shard_reader_open(&model.checkpoint, &model.graph);
    Status status = export_saved(&model, options, progress, error);
    shard_reader_close(&model.reader);
    snapshot_close(&model.description);
    options_free(&model.record.options);
    graph_free(&model.graph);
    source_close(&model.source);
    checkpoint_close(&model.checkpoint);
    return status;
}
