// Opens the model and the data, one rank ahead of the others.
#include "train/inputs.h"

#include "train/machine.h"
#include "train/planning.h"
#include "train/ranks.h"

static Status reopen_source(Inputs *inputs, SourceRequest request, bool lead, Error *error) {
    request.name = inputs->saved_model ? inputs->saved_model : inputs->options->model;
    request.cache_only = !lead;
    request.progress = inputs->progress;
    source_close(&inputs->source);
    return source_open(&inputs->source, &request, error);
}

static bool is_bytes(const char *tokenizer) {
    return strcmp(tokenizer, "bytes") == 0;
}

// NULL for the source's.
static const char *given_tokenizer(const Inputs *inputs) {
    const char *tokenizer = inputs->options->tokenizer;
    return tokenizer && inputs->saved_tokenizer && !is_bytes(tokenizer) ? NULL : tokenizer;
}

// Even without text to read, it is copied into the export.
static Status check_tokenizer(const char *tokenizer, Error *error) {
    if (is_bytes(tokenizer) || (path_exists(tokenizer) && !path_is_folder(tokenizer)))
        return STATUS_OK;
    for (const char *const *name = tokenizer_file_names; *name; name++) {
        char path[PATH_MAX];
        TRY(path_join(path, tokenizer, *name, error));
        if (path_exists(path))
            return STATUS_OK;
    }
    return FAIL(error, STATUS_BAD_INPUT,
                "--tokenizer %s %s; give a tokenizer.json, a folder that holds one, or bytes",
                tokenizer, path_exists(tokenizer) ? "has no tokenizer.json" : "does not exist");
}

static Status open_config(void *context, bool lead, Error *error) {
    Inputs *inputs = context;
    const Options *options = inputs->options;
    if (given_tokenizer(inputs))
        TRY(check_tokenizer(options->tokenizer, error));
    TRY(reopen_source(inputs, (SourceRequest){0}, lead, error));
    float dropout = options->dropout == AUTO ? DROPOUT_FROM_CONFIG : (float)options->dropout;
    return model_build_tuned(&inputs->source, dropout, options_tuning(options), &inputs->graph,
                             &inputs->facts, error);
}

Status inputs_open_config(Inputs *inputs, Error *error) {
    return ranks_take_turns(inputs->world, open_config, inputs, error);
}

static Status find_tokenizer(Inputs *inputs, bool lead, DatasetOptions *dataset, Error *error) {
    bool needed = false;
    TRY(dataset_needs_tokenizer(dataset, &needed, error));
    if (!needed && dataset->tokenizer.end_token)
        progress_note(inputs->progress, "--end-token has no effect on %s, which has no text",
                      dataset->option);
    if (!needed || dataset->tokenizer.path)
        return STATUS_OK;
    TRY(reopen_source(inputs, (SourceRequest){.tokenizer = true}, lead, error));
    dataset->tokenizer.path = inputs->source.folder;
    if (!dataset->tokenizer.path)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has text, but %s has no tokenizer; give --tokenizer a folder, a "
                    "tokenizer.json or bytes",
                    dataset->option, inputs->options->model);
    return STATUS_OK;
}

static Status open_dataset(Inputs *inputs, bool lead, bool held_out, Error *error) {
    const Options *options = inputs->options;
    const TextList *arguments = held_out ? &options->eval_data : &options->data;
    if (arguments->count == 0)
        return STATUS_OK;
    char cache[PATH_MAX];
    const char *fallback = options->command == COMMAND_TRAIN ? options->out : NULL;
    TRY(machine_cache_folder("token-cache", fallback, cache, error));
    DatasetOptions dataset = {
        .arguments = arguments->items,
        .argument_count = arguments->count,
        .option = held_out ? "--eval-data" : "--data",
        .excluded_folder = options->out,
        .cache_folder = cache,
        .tokenizer = {given_tokenizer(inputs), options->end_token, inputs->facts.eos_token},
        .vocabulary = (int32_t)inputs->facts.vocabulary,
        .row_length = (int32_t)options->seq_len,
        .seed = held_out ? ~(uint64_t)options->seed : (uint64_t)options->seed,
        .threads = machine_thread_share(1, false), // the host's other ranks are waiting
    };
    TRY(find_tokenizer(inputs, lead, &dataset, error));
    if (lead)
        TRY(dataset_prepare(&dataset, inputs->progress, error));
    return dataset_open(held_out ? &inputs->eval_data : &inputs->data, &dataset, error);
}

static Status open_data(void *context, bool lead, Error *error) {
    TRY(open_dataset(context, lead, true, error)); // the smaller, so its faults show sooner
    return open_dataset(context, lead, false, error);
}

static uint64_t fingerprint(const Dataset *dataset) {
    return dataset ? dataset_facts(dataset).fingerprint : 0;
}

Status inputs_open_data(Inputs *inputs, Error *error) {
    TRY(ranks_take_turns(inputs->world, open_data, inputs, error));
    TRY(ranks_compare(inputs->world, fingerprint(inputs->data), "tokens in --data", error));
    return ranks_compare(inputs->world, fingerprint(inputs->eval_data), "tokens in --eval-data",
                         error);
}

static Status open_weights(void *context, bool lead, Error *error) {
    Inputs *inputs = context;
    const Options *options = inputs->options;
    if (planning_starts_at_random(options))
        return weights_random(&inputs->graph, (uint64_t)options->seed, &inputs->weights, error);
    bool exports_tokenizer = options->command == COMMAND_TRAIN && !options->tokenizer;
    SourceRequest request = {.tokenizer = exports_tokenizer, .weights = true};
    TRY(reopen_source(inputs, request, lead, error));
    TRY(weights_open(&inputs->source, &inputs->graph, &inputs->weights, error));
    weights_set_seed(inputs->weights, (uint64_t)options->seed);
    return STATUS_OK;
}

Status inputs_open_weights(Inputs *inputs, Error *error) {
    return ranks_take_turns(inputs->world, open_weights, inputs, error);
}

void inputs_close(Inputs *inputs) {
    weights_close(inputs->weights);
    dataset_close(inputs->eval_data);
    dataset_close(inputs->data);
    graph_free(&inputs->graph);
    source_close(&inputs->source);
    *inputs = (Inputs){0};
}

const char *inputs_exported_tokenizer(const Inputs *inputs) {
    const char *tokenizer = given_tokenizer(inputs);
    return tokenizer && is_bytes(tokenizer) ? "" : tokenizer;
}
