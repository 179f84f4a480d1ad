// Decides whether a model's name is a path, a built-in shape or a Hub name, and finds its files.
#include "model/source.h"

#include "base/text.h"
#include "format/hub.h"
#include "format/safetensors.h"
#include "model/model.h"

#include <stdio.h>

const char *const tokenizer_file_names[] = {
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    NULL,
};

static const char *const pickle_names[] = {"pytorch_model.bin", "pytorch_model.bin.index.json"};

typedef struct {
    const char *alias, *repository;
    int layers, heads, width;
} KnownModel;

static const KnownModel known_models[] = {
    {"distilgpt2", "distilbert/distilgpt2", 6, 12, 768},
    {"gpt2", "openai-community/gpt2", 12, 12, 768},
    {"gpt2-medium", "openai-community/gpt2-medium", 24, 16, 1024},
    {"gpt2-large", "openai-community/gpt2-large", 36, 20, 1280},
    {"gpt2-xl", "openai-community/gpt2-xl", 48, 25, 1600},
};

static const KnownModel *find_known(const char *name) {
    for (const KnownModel *known = known_models; known < known_models + COUNT_OF(known_models);
         known++)
        if (strcmp(name, known->alias) == 0 || strcmp(name, known->repository) == 0)
            return known;
    return NULL;
}

static Status open_known_shape(Source *source, const KnownModel *known, Error *error) {
    source->config_name = known->alias;
    source->config =
        json_pack("{ss si si si si si si si}", "model_type", "gpt2", "n_layer", known->layers,
                  "n_head", known->heads, "n_embd", known->width, "n_positions", 1024, "vocab_size",
                  50257, "bos_token_id", 50256, "eos_token_id", 50256);
    return source->config ? STATUS_OK : FAIL_NO_MEMORY(error);
}

static Status read_config(Source *source, const char *path, Error *error) {
    source->config_name = pool_copy_text(&source->pool, path);
    TRY(POOL_STATUS(&source->pool, error));
    return json_read_object(path, 4 * MIB, &source->config, error);
}

static Status refuse_pickle(const char *name, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has no " TENSORS_FILE ", and pytorch_model.bin, a Python pickle, cannot be "
                "read; convert it in Python with transformers.AutoModelForCausalLM"
                ".from_pretrained(\"%s\").save_pretrained(\"new-folder\")",
                name, name);
}

static Status check_weights(const char *folder, Error *error) {
    if (folder_has(folder, TENSORS_FILE) || folder_has(folder, TENSORS_INDEX))
        return STATUS_OK;
    for (int32_t i = 0; i < COUNT_OF(pickle_names); i++)
        if (folder_has(folder, pickle_names[i]))
            return refuse_pickle(folder, error);
    if (folder_has(folder, "manifest.json") && folder_has(folder, "shard-00000.safetensors"))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is a checkpoint, not a model; make one of it with shardline export "
                    "--checkpoint %s --out FOLDER, or train on with --resume",
                    folder, folder);
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has no " TENSORS_FILE "; to train from random weights, add --from-scratch",
                folder);
}

static Status refuse_folder(const char *folder, Error *error) {
    if (folder_has(folder, "model/" CONFIG_FILE))
        return FAIL(error, STATUS_BAD_INPUT, "%s has no " CONFIG_FILE "; did you mean %s%smodel?",
                    folder, folder, text_ends_with(folder, "/") ? "" : "/");
    if (folder_has(folder, "adapter_config.json"))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s holds an adapter, not a model; give the merged model, which a run writes "
                    "beside it, and shardline export makes from a checkpoint",
                    folder);
    return FAIL(error, STATUS_BAD_INPUT, "%s has no " CONFIG_FILE ", so it is not a model's folder",
                folder);
}

static Status open_folder(Source *source, const char *folder, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, CONFIG_FILE, error));
    if (!path_exists(path))
        return refuse_folder(folder, error);
    source->folder = pool_copy_text(&source->pool, folder);
    return read_config(source, path, error);
}

static Status open_file(Source *source, const char *path, Error *error) {
    static const char *const weight_endings[] = {".safetensors", ".bin", ".pt", ".pth", ".gguf"};
    for (int32_t i = 0; i < COUNT_OF(weight_endings); i++)
        if (text_ends_with(path, weight_endings[i]))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s is a file of weights; give --model a folder that holds " CONFIG_FILE
                        " and " TENSORS_FILE,
                        path);
    if (strcmp(path, CONFIG_FILE) == 0)
        source->folder = ".";
    else if (text_ends_with(path, "/" CONFIG_FILE))
        source->folder =
            pool_format(&source->pool, "%.*s", (int)(strlen(path) - strlen(CONFIG_FILE)), path);
    return read_config(source, path, error);
}

static Status fetch_required(Hub *hub, const char *name, const char *file, Error *error) {
    HubFile found = HUB_UNKNOWN;
    TRY(hub_fetch(hub, file, &found, error));
    if (found == HUB_ABSENT)
        return FAIL(error, STATUS_BAD_INPUT, "%s on the Hub has no %s", name, file);
    return found == HUB_PRESENT ? STATUS_OK : STATUS_BAD_INPUT;
}

static Status fetch_weights(Source *source, Hub *hub, const char *name, Error *error) {
    HubFile single = HUB_UNKNOWN;
    HubFile index = HUB_UNKNOWN;
    TRY(hub_fetch(hub, TENSORS_FILE, &single, error));
    if (single == HUB_PRESENT)
        return STATUS_OK;
    Error index_error;
    Status status = hub_fetch(hub, TENSORS_INDEX, &index, &index_error);
    if (status != STATUS_OK || (index == HUB_UNKNOWN && single == HUB_ABSENT))
        *error = index_error;
    TRY(status);
    if (index == HUB_ABSENT && single == HUB_ABSENT)
        return refuse_pickle(name, error);
    if (index != HUB_PRESENT)
        return STATUS_BAD_INPUT; // out of reach, as the Error says
    char path[PATH_MAX];
    FileNames files = {0};
    TRY(path_join(path, hub_folder(hub), TENSORS_INDEX, error));
    TRY(tensors_read_index(&source->pool, path, &files, error));
    for (int32_t i = 0; i < files.count; i++)
        TRY(fetch_required(hub, name, files.items[i], error));
    return STATUS_OK;
}

// Offline, cached weights are enough: token files need no tokenizer.
static Status fetch_tokenizer(Hub *hub, bool required, Error *error) {
    for (const char *const *file = tokenizer_file_names; *file; file++) {
        HubFile found = HUB_UNKNOWN;
        TRY(hub_fetch(hub, *file, &found, error));
        if (found == HUB_UNKNOWN && required && file == tokenizer_file_names)
            return STATUS_BAD_INPUT;
    }
    return STATUS_OK;
}

// Finds a fault in the config before gigabytes are downloaded for nothing.
static Status check_supported(const Source *source, Error *error) {
    Graph graph;
    ModelFacts facts;
    TRY(model_build(source, DROPOUT_FROM_CONFIG, &graph, &facts, error));
    graph_free(&graph);
    return STATUS_OK;
}

static Status fetch_files(Source *source, Hub *hub, const SourceRequest *request, Error *error) {
    TRY(fetch_required(hub, request->name, CONFIG_FILE, error));
    TRY(open_folder(source, hub_folder(hub), error));
    if (request->tokenizer)
        TRY(fetch_tokenizer(hub, !request->weights, error));
    if (!request->weights)
        return STATUS_OK;
    TRY(check_supported(source, error));
    HubFile found = HUB_UNKNOWN;
    TRY(hub_fetch(hub, GENERATION_FILE, &found, error));
    TRY(fetch_weights(source, hub, request->name, error));
    source->has_weights = true;
    return STATUS_OK;
}

static Status open_repository(Source *source, const SourceRequest *request, Error *error) {
    Hub *hub = NULL;
    TRY(hub_open(&hub, request->name, request->cache_only, request->progress, error));
    Status status = fetch_files(source, hub, request, error);
    hub_close(hub);
    return status;
}

static Status open_known(Source *source, const KnownModel *known, SourceRequest request,
                         Error *error) {
    if (!request.tokenizer && !request.weights)
        return open_known_shape(source, known, error);
    request.name = known->repository;
    Status status = open_repository(source, &request, error);
    if (status == STATUS_OK)
        return STATUS_OK;
    // transformers caches a model under the name that it was asked by, often the alias.
    source_close(source);
    request.name = known->alias;
    request.cache_only = true;
    Error ignored;
    return open_repository(source, &request, &ignored) == STATUS_OK ? STATUS_OK : status;
}

// What looks like a mistyped path is not sent to the Hub.
static Status check_hub_name(const char *name, Error *error) {
    bool valid = hub_is_name(name) && !text_ends_with(name, ".json");
    if (valid && strchr(name, '@'))
        return STATUS_OK;
    if (!valid || !strchr(name, '/'))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--model %s: no such file or folder; give a model's folder, a " CONFIG_FILE
                    ", a Hub name (owner/name), or one of distilgpt2, gpt2, gpt2-medium, "
                    "gpt2-large and gpt2-xl",
                    name);
    char owner[PATH_MAX];
    snprintf(owner, sizeof owner, "%.*s", (int)strcspn(name, "/"), name);
    if (path_is_folder(owner))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--model %s: no such file or folder in %s; if you mean the Hub's model of that "
                    "name, write %s@main",
                    name, owner, name);
    return STATUS_OK;
}

static Status open_any(Source *source, const SourceRequest *request, Error *error) {
    const char *name = request->name;
    const KnownModel *known = find_known(name);
    if (path_is_folder(name) && (!known || folder_has(name, CONFIG_FILE))) {
        TRY(open_folder(source, name, error));
        source->has_weights = request->weights;
        return request->weights ? check_weights(name, error) : STATUS_OK;
    }
    if (known)
        return open_known(source, known, *request, error);
    if (path_exists(name))
        return open_file(source, name, error);
    TRY(check_hub_name(name, error));
    Status status = open_repository(source, request, error);
    if (status != STATUS_OK && !source->folder)
        error_prefix(error, "--model %s is not a local file or folder", name);
    return status;
}

Status source_open(Source *source, const SourceRequest *request, Error *error) {
    *source = (Source){0};
    Status status = open_any(source, request, error);
    if (status != STATUS_OK)
        source_close(source);
    return status;
}

void source_close(Source *source) {
    json_decref(source->config);
    pool_free(&source->pool);
    *source = (Source){0};
}
