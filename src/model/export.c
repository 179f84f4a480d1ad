// Gathers a Hugging Face folder's files: the config, the tokenizer's files and the weights.
#include "model/export.h"

#include "format/staged_folder.h"
#include "model/carried.h"
#include "model/export_adapter.h"
#include "model/export_weights.h"
#include "model/families/mixers.h"
#include "model/file_layout.h"
#include "model/score_head.h"

static Status describe_within(StagedFolder *scratch, DescriptionRequest request,
                              Snapshot *description, Error *error) {
    const char *place = request.folder;
    char name[PATH_MAX];
    TRY(path_join(name, place, ".description", error));
    TRY(staged_open(scratch, name, error));
    request.folder = scratch->path;
    TRY(description_write(&request, error));
    return snapshot_take(description, scratch->path, place, error);
}

Status export_describe(const DescriptionRequest *request, Snapshot *description, Error *error) {
    *description = (Snapshot){0};
    StagedFolder scratch = {.lock = -1}; // never committed
    Status status = describe_within(&scratch, *request, description, error);
    staged_close(&scratch);
    return status;
}

// A checkpoint's config keeps the experts' auxiliary loss on. In transformers that field also asks
// every call for the routers' logits, and generate then fails on a batch.
static Status turn_off_router_logits(const char *folder, Error *error) {
    json_t *config = NULL;
    TRY(json_read_if_present(folder, CONFIG_FILE, 64 * MIB, &config, error));
    json_t *wrapped = json_object_get(config, "text_config"), *text = wrapped ? wrapped : config;
    bool is_on = json_is_true(json_object_get(text, ROUTER_LOGITS_FIELD));
    Status status = is_on ? json_put(text, ROUTER_LOGITS_FIELD, json_false(), error) : STATUS_OK;
    if (is_on && status == STATUS_OK)
        status = json_write_into(folder, CONFIG_FILE, config, error);
    json_decref(config);
    return status;
}

// With a config.json beside it, transformers would take an adapter's folder for a model's.
static Status write_description(const Export *request, bool adapter, const char *folder,
                                Error *error) {
    const Snapshot *description = request->description;
    bool scores = score_head_parameter(request->graph) != NONE;
    for (int32_t index = 0; index < description->files.count; index++) {
        const SnapshotFile *file = &description->files.items[index];
        bool is_of_model = strcmp(file->name, CARRIED_FILE) == 0 ||
                           strcmp(file->name, LAYOUT_FILE) == 0 ||
                           (strcmp(file->name, CONFIG_FILE) == 0 && !scores);
        if (!adapter || !is_of_model)
            TRY(snapshot_restore(description, file, folder, error));
    }
    if (graph_first_op(request->graph, OP_ROUTE))
        TRY(turn_off_router_logits(folder, error));
    if (scores)
        TRY(score_head_export_config(folder, adapter, error));
    return adapter ? adapter_write_config(request, folder, error) : STATUS_OK;
}

static Status stage_and_commit(StagedFolder *staged, const Export *request, bool adapter,
                               Error *error) {
    const char *target = adapter ? request->adapter_folder : request->folder;
    TRY(export_check(target, adapter, error));
    TRY(staged_open(staged, target, error));
    if (request->set_aside && !path_exists(target)) {
        char precedent[PATH_MAX];
        TRY(path_join(precedent, request->set_aside, path_name(staged->target), error));
        staged_take_access(staged, precedent);
    }
    TRY(write_description(request, adapter, staged->path, error));
    TRY(export_weights(request, adapter, staged, error));
    Author author = request->author;
    for (int32_t index = 0; index < COUNT_OF(request->inputs); index++)
        if (request->inputs[index] && path_lies_within(request->inputs[index], staged->target))
            author.overwrite = false;
    return staged_commit(staged, &author, request->progress, error);
}

static Status write_folder(const Export *request, bool adapter, Error *error) {
    StagedFolder staged = {.lock = -1};
    Status status = stage_and_commit(&staged, request, adapter, error);
    staged_close(&staged);
    return status;
}

Status export_check(const char *folder, bool adapter, Error *error) {
    if (adapter && folder_has(folder, CONFIG_FILE))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s holds a model, which an adapter never replaces, since it may be the "
                    "adapter's base; write elsewhere",
                    folder);
    return staged_check(folder, error);
}

Status export_model(const Export *request, Error *error) {
    if (request->adapter_folder)
        TRY(write_folder(request, true, error));
    return request->folder ? write_folder(request, false, error) : STATUS_OK;
}
