// Gathers a Hugging Face folder's files: the config, the tokenizer's files and the weights.
#include "model/export.h"

#include "format/staged_folder.h"
#include "model/byte_tokenizer.h"
#include "model/export_adapter.h"
#include "model/family.h"
#include "model/merger.h"
#include "model/weights.h"

#include <stdio.h>

static const int64_t DEFAULT_FILE_LIMIT = 5000000000;

// transformers 5 reads "dtype", and most of version 4 reads "torch_dtype".
static Status update_config(json_t *config, const Family *family, DataType type, Error *error) {
    const char *dtype = type == TYPE_FP32 ? "float32" : type == TYPE_BF16 ? "bfloat16" : "float16";
    json_t *changes = json_pack("{s[s]ssss}", "architectures", family->architecture, "dtype", dtype,
                                "torch_dtype", dtype);
    if (json_object_update_new(config, changes) != 0)
        return FAIL_NO_MEMORY(error);
    json_object_del(config, "_name_or_path");
    json_object_del(config, "transformers_weights"); // names the source's file of weights
    return config_respell_rope(config, error);
}

static Status write_config(const Export *request, Error *error) {
    const Family *family = NULL;
    char path[PATH_MAX];
    TRY(family_find(request->source, &family, error));
    TRY(path_join(path, request->folder, CONFIG_FILE, error));
    json_t *config = json_deep_copy(request->source->config);
    Status status =
        config ? update_config(config, family, request->type, error) : FAIL_NO_MEMORY(error);
    if (status == STATUS_OK)
        status = json_write_file(path, config, error);
    json_decref(config);
    return status;
}

static Status copy_file(const char *from, const char *folder, const char *name, Error *error) {
    char to[PATH_MAX];
    TRY(path_join(to, folder, name, error));
    Pool pool = {0};
    char *data = NULL;
    int64_t size = 0;
    Status status = file_read_whole(&pool, from, 256 * MIB, &data, &size, error);
    if (status == STATUS_OK)
        status = file_write_whole(to, data, size, error);
    pool_free(&pool);
    return status;
}

static Status copy_if_present(const char *from, const char *to, const char *name, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, from, name, error));
    return path_exists(path) ? copy_file(path, to, name, error) : STATUS_OK;
}

static Status copy_tokenizer(const char *from, const char *to, Error *error) {
    if (strcmp(from, BYTE_TOKENIZER) == 0)
        return byte_tokenizer_write(to, error);
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", from);
    if (!path_is_folder(from)) {
        // The files beside it are its own only if it has the standard name.
        char *name = strrchr(folder, '/') ? strrchr(folder, '/') + 1 : folder;
        if (strcmp(name, TOKENIZER_FILE) != 0 || !path_exists(from))
            return copy_file(from, to, TOKENIZER_FILE, error);
        *name = '\0';
    }
    for (const char *const *name = tokenizer_file_names; *name; name++)
        TRY(copy_if_present(folder, to, *name, error));
    return STATUS_OK;
}

Status export_description(const Export *request, Error *error) {
    const char *source = request->source->folder;
    const char *tokenizer = request->tokenizer ? request->tokenizer : source;
    TRY(write_config(request, error));
    if (source)
        TRY(copy_if_present(source, request->folder, GENERATION_FILE, error));
    if (tokenizer && *tokenizer)
        TRY(copy_tokenizer(tokenizer, request->folder, error));
    return end_tokens_write(request->source, request->folder, &request->end_token, error);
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
