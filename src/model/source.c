// Decides whether a model's name is a path, a built-in shape or a Hub name, and finds its files.
#include "model/source.h"

#include "base/text.h"
#include "format/safetensors.h"
#include "hub/hub.h"
#include "hub/settings.h"
#include "model/adapter_files.h"
#include "model/model.h"
#include "model/side_files.h"
#include "model/wrapper.h"

#include <stdio.h>

const char *const tokenizer_file_names[] = {
    TOKENIZER_FILE,       TOKENIZER_SETTINGS_FILE,
    SPECIAL_TOKENS_FILE,  "added_tokens.json",
    "vocab.json",         "merges.txt",
    "tokenizer.model",    TEMPLATE_FILE,
    "chat_template.json", NULL,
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
    TRY(json_read_object(path, 4 * MIB, &source->config, error));
    return wrapper_unwrap(source, error);
}

static Status refuse_pickle(const char *name, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has no " TENSORS_FILE ", and pytorch_model.bin, a Python pickle, cannot be "
                "read; convert it in Python with transformers.AutoModelForCausalLM"
                ".from_pretrained(\"%s\").save_pretrained(\"new-folder\")",
                name, name);
}

bool source_is_checkpoint(const char *name) {
    return folder_has(name, "manifest.json") && folder_has(name, "shard-00000.safetensors") &&
           !folder_has(name, TENSORS_FILE) && !folder_has(name, TENSORS_INDEX);
}

static Status check_weights(const char *folder, Error *error) {
    if (folder_has(folder, TENSORS_FILE) || folder_has(folder, TENSORS_INDEX))
        return STATUS_OK;
    for (int32_t i = 0; i < COUNT_OF(pickle_names); i++)
        if (folder_has(folder, pickle_names[i]))
            return refuse_pickle(folder, error);
    if (source_is_checkpoint(folder))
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
    if (folder_has(folder, ADAPTER_CONFIG_FILE))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s holds an adapter, not a model; give it as --adapter, which also finds "
                    "the model that it belongs on",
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
    bool found = false;
    TRY(hub_fetch(hub, file, HUB_MUST_ASK, &found, error));
    return found ? STATUS_OK : FAIL(error, STATUS_BAD_INPUT, "%s on the Hub has no %s", name, file);
}

static bool is_cached(Hub *hub, const char *file) {
    return hub_find_in_cache(hub, file) == HUB_PRESENT;
}

// Other programs do not record all the files that a model lacks. So once the cache has the weights,
// or the tokenizer and its settings, it is taken to have all that goes with them. To keep that
// true, those are fetched last.
static HubNeed need_unless(const Hub *hub, bool cache_is_complete) {
    return cache_is_complete || hub_is_offline(hub) ? HUB_IF_REACHABLE : HUB_MUST_ASK;
}

typedef struct {
    Hub *hub;
    HubNeed need;
} CodeFetch;

static Status fetch_module(void *context, const char *name, Error *error) {
    const CodeFetch *fetch = context;
    return hub_fetch(fetch->hub, name, fetch->need, NULL, error);
}

// Fetches the code that the file `name` refers to. It is only copied into exports, never run.
static Status fetch_code(Hub *hub, const char *name, HubNeed need, Error *error) {
    json_t *settings = NULL;
    Status status = json_read_if_present(hub_folder(hub), name, 64 * MIB, &settings, error);
    if (status != STATUS_OK) // if it is at fault, that is for its reader to judge
        return status == STATUS_BAD_INPUT ? STATUS_OK : status;
    status = side_files_fetch_code(hub_folder(hub), settings, fetch_module, &(CodeFetch){hub, need},
                                   error);
    json_decref(settings);
    return status;
}

static Status fetch_config_companions(Hub *hub, HubNeed need, Error *error) {
    TRY(hub_fetch(hub, GENERATION_FILE, need, NULL, error));
    return fetch_code(hub, CONFIG_FILE, need, error);
}

static Status fetch_weights(Source *source, Hub *hub, const char *name, Error *error) {
    bool indexed = is_cached(hub, TENSORS_INDEX);
    HubNeed need = need_unless(hub, indexed || is_cached(hub, TENSORS_FILE));
    TRY(fetch_config_companions(hub, need, error));
    for (const char *const *file = processor_file_names; wrapper_of(source->config) && *file;
         file++)
        TRY(hub_fetch(hub, *file, need, NULL, error));
    bool found = false;
    // transformers would load an adapter that lies beside the weights.
    TRY(hub_fetch(hub, ADAPTER_CONFIG_FILE, HUB_IF_REACHABLE, &found, error));
    if (found)
        TRY(hub_fetch(hub, ADAPTER_TENSORS_FILE, need, NULL, error));
    TRY(hub_fetch(hub, TENSORS_FILE, indexed ? HUB_IF_REACHABLE : HUB_MUST_ASK, &found, error));
    if (found)
        return STATUS_OK;
    TRY(hub_fetch(hub, TENSORS_INDEX, HUB_MUST_ASK, &found, error));
    if (!found)
        return refuse_pickle(name, error);
    char path[PATH_MAX];
    Names files = {0};
    TRY(path_join(path, hub_folder(hub), TENSORS_INDEX, error));
    TRY(tensors_read_index(&source->pool, path, &files, error));
    for (int32_t i = 0; i < files.count; i++)
        TRY(fetch_required(hub, name, files.items[i], error));
    return STATUS_OK;
}

static Status fetch_tokenizer(Hub *hub, const SourceRequest *request, bool alone, Error *error) {
    // tokenizer_config.json names the end token. Other ranks follow a rank that has asked for it.
    bool cached = is_cached(hub, TOKENIZER_FILE);
    bool has_settings = hub_find_in_cache(hub, TOKENIZER_SETTINGS_FILE) != HUB_UNKNOWN;
    HubNeed need = need_unless(hub, cached && has_settings);
    if (cached && !request->cache_only)
        TRY(hub_fetch(hub, TOKENIZER_SETTINGS_FILE, HUB_MUST_ASK, NULL, error));
    for (const char *const *file = tokenizer_file_names + 1; *file; file++)
        TRY(hub_fetch(hub, *file, need, NULL, error));
    TRY(alone ? hub_fetch(hub, CONFIG_FILE, need, NULL, error) // it may name the tokenizer's class
              : fetch_config_companions(hub, need, error));
    TRY(fetch_code(hub, TOKENIZER_SETTINGS_FILE, need, error));
    TRY(hub_fetch_folder(hub, TEMPLATES_FOLDER, ".jinja", need, error));
    // Offline, cached weights are enough: token files need no tokenizer.
    return hub_fetch(hub, TOKENIZER_FILE, request->weights ? need : HUB_MUST_ASK, NULL, error);
}

// Finds a fault in the config before gigabytes are downloaded for nothing.
static Status check_supported(const Source *source, Error *error) {
    Graph graph;
    ModelFacts facts;
    TRY(model_build(source, DROPOUT_FROM_CONFIG, (Tuning){0}, &graph, &facts, error));
    graph_free(&graph);
    return STATUS_OK;
}

static Status fetch_config(Hub *hub, const char *name, Error *error) {
    bool found = false;
    TRY(hub_fetch(hub, CONFIG_FILE, HUB_MUST_ASK, &found, error));
    if (found)
        return STATUS_OK;
    TRY(hub_fetch(hub, ADAPTER_CONFIG_FILE, HUB_IF_REACHABLE, &found, error));
    return FAIL(error, STATUS_BAD_INPUT, "%s on the Hub has no " CONFIG_FILE "%s", name,
                found ? ", but an adapter; fetch it with hf download, and give its folder as "
                        "--adapter"
                      : "");
}

static Status fetch_files(Source *source, Hub *hub, const SourceRequest *request, Error *error) {
    TRY(fetch_config(hub, request->name, error));
    TRY(open_folder(source, hub_folder(hub), error));
    source->name = pool_copy_text(&source->pool, request->name);
    source->commit = pool_copy_text(&source->pool, hub_commit(hub));
    TRY(POOL_STATUS(&source->pool, error));
    if (request->tokenizer)
        TRY(fetch_tokenizer(hub, request, false, error));
    if (!request->weights)
        return STATUS_OK;
    TRY(check_supported(source, error));
    TRY(fetch_weights(source, hub, request->name, error));
    source->has_weights = true;
    return STATUS_OK;
}

static Status open_repository(Source *source, const SourceRequest *request, const Source *earlier,
                              Error *error) {
    bool again = earlier->name && strcmp(earlier->name, request->name) == 0;
    HubRequest wanted = {.name = request->name,
                         .commit = again ? earlier->commit : NULL,
                         .cache_only = request->cache_only,
                         .no_retries = request->no_retries,
                         .progress = request->progress};
    Hub *hub = NULL;
    TRY(hub_open(&hub, &wanted, error));
    Status status = fetch_files(source, hub, request, error);
    hub_close(hub);
    return status;
}

// transformers caches a model under the name that it was asked by, often the alias. All the known
// models have a tokenizer, so a copy without one serves only if the user has chosen the cache.
static bool open_cached_alias(Source *source, const KnownModel *known, SourceRequest request,
                              const Source *earlier) {
    bool any_serves = !request.tokenizer || request.cache_only || hub_offline_is_set();
    request.name = known->alias;
    request.cache_only = true;
    return open_repository(source, &request, earlier, IGNORED_ERROR) == STATUS_OK &&
           (any_serves || folder_has(source->folder, TOKENIZER_FILE));
}

static Status open_known(Source *source, const KnownModel *known, SourceRequest request,
                         const Source *earlier, Error *error) {
    if (!request.tokenizer && !request.weights)
        return open_known_shape(source, known, error);
    Source spare = {0};
    bool has_spare = open_cached_alias(&spare, known, request, earlier);
    request.name = known->repository;
    request.no_retries |= has_spare;
    Status status = open_repository(source, &request, earlier, error);
    if (status == STATUS_OK || !has_spare) {
        source_close(&spare);
        return status;
    }
    source_close(source);
    *source = spare;
    return STATUS_OK;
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

static Status open_any(Source *source, const SourceRequest *request, const Source *earlier,
                       Error *error) {
    const char *name = request->name;
    const KnownModel *known = find_known(name);
    if (path_is_folder(name) && (!known || folder_has(name, CONFIG_FILE))) {
        TRY(open_folder(source, name, error));
        source->has_weights = request->weights;
        return request->weights ? check_weights(name, error) : STATUS_OK;
    }
    if (known)
        return open_known(source, known, *request, earlier, error);
    if (path_exists(name))
        return open_file(source, name, error);
    TRY(check_hub_name(name, error));
    Status status = open_repository(source, request, earlier, error);
    if (status != STATUS_OK && !source->folder)
        error_prefix(error, "--model %s is not a local file or folder", name);
    return status;
}

Status source_open(Source *source, const SourceRequest *request, Error *error) {
    *source = (Source){0};
    return source_reopen(source, request, error);
}

Status source_reopen(Source *source, const SourceRequest *request, Error *error) {
    Source earlier = *source;
    *source = (Source){0};
    Status status = open_any(source, request, &earlier, error);
    source_close(&earlier);
    if (status != STATUS_OK)
        source_close(source);
    return status;
}

static Status fetch_lone_tokenizer(Pool *pool, const SourceRequest *request, const char **folder,
                                   Error *error) {
    HubRequest wanted = {.name = request->name,
                         .cache_only = request->cache_only,
                         .no_retries = request->no_retries,
                         .progress = request->progress};
    Hub *hub = NULL;
    TRY(hub_open(&hub, &wanted, error));
    // This pins the commit, and keeps TOKENIZER_FILE the last to be downloaded.
    const char *first = request->cache_only ? TOKENIZER_FILE : TOKENIZER_SETTINGS_FILE;
    Status status = hub_fetch(hub, first, HUB_MUST_ASK, NULL, error);
    if (status == STATUS_OK)
        status = fetch_tokenizer(hub, request, true, error);
    if (status == STATUS_OK)
        *folder = pool_copy_text(pool, hub_folder(hub));
    hub_close(hub);
    return status == STATUS_OK ? POOL_STATUS(pool, error) : status;
}

Status source_fetch_tokenizer(Pool *pool, const SourceRequest *request, const char **folder,
                              Error *error) {
    const KnownModel *known = find_known(request->name);
    SourceRequest named = *request;
    named.name = known ? known->repository : request->name;
    char owner[PATH_MAX];
    snprintf(owner, sizeof owner, "%.*s", (int)strcspn(named.name, "/"), named.name);
    bool is_path = !strchr(named.name, '/') || path_is_folder(owner);
    if (!hub_is_name(named.name) || text_ends_with(named.name, ".json") ||
        (is_path && !known && !strchr(named.name, '@')))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--tokenizer %s does not exist; give a " TOKENIZER_FILE ", a folder that holds "
                    "one, a Hub name (owner/name, or owner/name@main), or bytes",
                    request->name);
    Status status = fetch_lone_tokenizer(pool, &named, folder, error);
    if (status == STATUS_BAD_INPUT && known) { // transformers may have cached it under the alias
        named.name = known->alias;
        named.cache_only = true;
        if (fetch_lone_tokenizer(pool, &named, folder, IGNORED_ERROR) == STATUS_OK)
            return STATUS_OK;
    }
    if (status != STATUS_OK)
        error_prefix(error, "--tokenizer %s is not a local file or folder", request->name);
    return status;
}

void source_close(Source *source) {
    json_decref(source->config);
    pool_free(&source->pool);
    *source = (Source){0};
}
