// Gathers a Hugging Face folder's files: the config, the tokenizer's files and the weights.
#include "model/export.h"

#include "format/staged_folder.h"
#include "model/description.h"
#include "model/export_adapter.h"
#include "model/merger.h"
#include "model/weights.h"

static const int64_t DEFAULT_FILE_LIMIT = 5000000000;

Status export_description(const Export *request, Error *error) {
    DescriptionRequest description = {
        .folder = request->folder,
        .source = request->source,
        .tokenizer = request->tokenizer,
        .end_token = request->end_token,
        .type = request->type,
    };
    return description_write(&description, error);
}

// The model's tensors are the graph's weights without the adapters'.
typedef struct {
    Merger merger;
    Pool pool;
    ARRAY(NamedShape) tensors;
    ARRAY(int32_t) weights;
} Listing;

static Status read_merged(void *context, int32_t tensor, Range elements, float *out, Error *error) {
    Listing *listing = context;
    return merger_read(&listing->merger, listing->weights.items[tensor], elements, out, error);
}

static Status write_listed(const Export *request, Listing *listing, Error *error) {
    const Graph *graph = request->graph;
    for (int32_t i = 0; i < graph->weights.count; i++) {
        const Weight *weight = &graph->weights.items[i];
        if (weight->in_adapter)
            continue;
        ARRAY_PUSH(&listing->pool, &listing->tensors,
                   (NamedShape){weight->name, weight_shape(weight)});
        ARRAY_PUSH(&listing->pool, &listing->weights, i);
    }
    TRY(POOL_STATUS(&listing->pool, error));
    TensorStream stream = {
        .tensors = listing->tensors.items,
        .count = listing->tensors.count,
        .type = request->type,
        .read = read_merged,
        .context = listing,
        .progress = request->progress,
        .task = "saving the model",
    };
    int64_t limit = request->file_limit ? request->file_limit : DEFAULT_FILE_LIMIT;
    return tensors_write_folder(&stream, request->folder, limit, error);
}

static Status write_weights(const Export *request, Error *error) {
    Listing listing = {.merger = {.request = request}};
    Status status = write_listed(request, &listing, error);
    pool_free(&listing.merger.pool);
    pool_free(&listing.pool);
    return status;
}

static Status stage_and_commit(StagedFolder *staged, const Export *request, Error *error) {
    TRY(staged_open(staged, request->folder, error));
    Export inner = *request;
    inner.folder = staged->path;
    TRY(export_description(&inner, error));
    TRY(write_weights(&inner, error));
    bool holds_input =
        (request->source->folder && path_lies_within(request->source->folder, staged->target)) ||
        (request->tokenizer && path_lies_within(request->tokenizer, staged->target));
    return staged_commit(staged, holds_input, request->progress, error);
}

static Status stage_adapter(StagedFolder *staged, const Export *request, Error *error) {
    TRY(staged_open(staged, request->adapter_folder, error));
    TRY(adapter_write(request, staged->path, error));
    return staged_commit(staged, false, request->progress, error);
}

Status export_check(const char *folder, Error *error) {
    return staged_check(folder, error);
}

Status export_model(const Export *request, Error *error) {
    StagedFolder staged;
    if (request->adapter_folder) {
        Status status = stage_adapter(&staged, request, error);
        staged_close(&staged);
        TRY(status);
    }
    if (!request->folder)
        return STATUS_OK;
    Status status = stage_and_commit(&staged, request, error);
    staged_close(&staged);
    return status;
}
