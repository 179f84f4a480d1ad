// Opens the model and the data, one rank ahead of the others.
#include "engine/inputs.h"

#include "base/size.h"
#include "engine/machine.h"
#include "engine/planning.h"
#include "engine/ranks.h"
#include "model/byte_tokenizer.h"

#include <inttypes.h>

static Status reopen_source(Inputs *inputs, SourceRequest request, bool lead, Error *error) {
    request.name = inputs->saved_model ? inputs->saved_model : inputs->options->model;
    request.cache_only = !lead;
    request.progress = inputs->progress;
    TRY(source_reopen(&inputs->source, &request, error));
    if (inputs->config && json_object_update(inputs->source.config, inputs->config) != 0)
        return FAIL_NO_MEMORY(error);
    return STATUS_OK;
}

static bool is_bytes(const char *tokenizer) {
    return strcmp(tokenizer, BYTE_TOKENIZER) == 0;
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

// The tokenizer whose start, end and padding ids replace the config's, or NULL. Those of a shape
// are often left over from the model that it was copied from, and a default is only a guess.
static const char *overruling_tokenizer(const Inputs *inputs) {
    const Options *options = inputs->options;
    if (inputs->saved_model || options->tokenizer)
        return inputs->saved_model ? NULL : options->tokenizer;
    bool doubtful = planning_starts_at_random(options) ||
                    !json_object_get(inputs->source.config, "eos_token_id");
    return doubtful && path_exists(options->model) ? inputs->source.folder : NULL;
}

// A padding id takes a token's embedding out of training, so a config without one gets none.
static Status adopt_token_ids(Inputs *inputs, const char *path, Error *error) {
    TokenizerFiles files;
    Status status = is_bytes(path) ? byte_tokenizer_open(&files, error)
                                   : tokenizer_files_open(&files, path, error);
    inputs->end_token.tokenizer_wins = status == STATUS_OK;
    bool pads = json_is_integer(json_object_get(inputs->config, "pad_token_id"));
    if (status == STATUS_OK)
        status = token_ids_adopt(inputs->config, &files, inputs->facts.vocabulary, error);
    tokenizer_files_close(&files);
    if (!pads && inputs->end_token.tokenizer_wins)
        json_object_del(inputs->config, "pad_token_id");
    return status == STATUS_BAD_INPUT ? STATUS_OK : status; // it is refused if text needs it
}

static Status open_config(void *context, bool lead, Error *error) {
    Inputs *inputs = context;
    const Options *options = inputs->options;
    if (given_tokenizer(inputs))
        TRY(check_tokenizer(options->tokenizer, error));
    TRY(reopen_source(inputs, (SourceRequest){0}, lead, error));
    if (!inputs->saved_model)
        TRY(model_check_spelling(&inputs->source, error));
    const char *tokenizer = overruling_tokenizer(inputs);
    double dropout = options->dropout == AUTO ? DROPOUT_FROM_CONFIG : options->dropout;
    TRY(model_settle_config(&inputs->source, dropout, &inputs->config, &inputs->facts, error));
    if (tokenizer)
        TRY(adopt_token_ids(inputs, tokenizer, error));
    if (json_object_update(inputs->source.config, inputs->config) != 0)
        return FAIL_NO_MEMORY(error);
    return model_build_tuned(&inputs->source, DROPOUT_FROM_CONFIG, options_tuning(options),
                             &inputs->graph, &inputs->facts, error);
}

Status inputs_open_config(Inputs *inputs, Error *error) {
    return ranks_take_turns(inputs->world, open_config, inputs, error);
}

static Status find_tokenizer(Inputs *inputs, bool lead, DatasetOptions *dataset, Error *error) {
    bool needed = false;
    TRY(dataset_needs_tokenizer(dataset, &needed, error));
    inputs->has_text |= needed;
    if (!needed && dataset->tokenizer.end_token)
        progress_note(inputs->progress, "--end-token is not added to %s, which has no text",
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

// `cache` is room for the path that `dataset` refers to.
static Status describe_data(const Inputs *inputs, bool held_out, char cache[PATH_MAX],
                            DatasetOptions *dataset, Error *error) {
    const Options *options = inputs->options;
    const TextList *arguments = held_out ? &options->eval_data : &options->data;
    const char *fallback = options->command == COMMAND_TRAIN ? options->out : NULL;
    TRY(machine_cache_folder("token-cache", fallback, cache, error));
    int64_t longest = size_min(inputs->facts.max_positions, MAX_SEQ_LEN);
    *dataset = (DatasetOptions){
        .arguments = arguments->items,
        .argument_count = arguments->count,
        .option = held_out ? "--eval-data" : "--data",
        .excluded_folder = options->out,
        .cache_folder = cache,
        .tokenizer = {given_tokenizer(inputs), options->end_token, inputs->facts.eos_token,
                      inputs->end_token.literally},
        .vocabulary = (int32_t)inputs->facts.vocabulary,
        .token_type = (TokenType)options->token_type,
        .row_length = (int32_t)(options->seq_len == AUTO ? longest : options->seq_len),
        .fields = {options->text_field, options->prompt_field, options->completion_field},
        .overlong = (Overlong)options->overlong,
        .seed = held_out ? ~(uint64_t)options->seed : (uint64_t)options->seed,
        .threads = machine_thread_share(1, false), // the host's other ranks are waiting
    };
    return STATUS_OK;
}

// A stream waits until --seq-len is known.
static Status open_dataset(Inputs *inputs, bool lead, bool held_out, Error *error) {
    const Options *options = inputs->options;
    Dataset **opened = held_out ? &inputs->eval_data : &inputs->data;
    if (*opened || (held_out ? options->eval_data : options->data).count == 0)
        return STATUS_OK;
    char cache[PATH_MAX];
    DatasetOptions dataset;
    TRY(describe_data(inputs, held_out, cache, &dataset, error));
    bool can_open = options->seq_len != AUTO;
    if (!can_open)
        TRY(dataset_holds_examples(&dataset, &can_open, error));
    if (!can_open)
        return STATUS_OK;
    TRY(find_tokenizer(inputs, lead, &dataset, error));
    if (lead)
        TRY(dataset_prepare(&dataset, inputs->progress, error));
    return dataset_open(opened, &dataset, error);
}

static Status open_data(void *context, bool lead, Error *error) {
    TRY(open_dataset(context, lead, true, error)); // the smaller, so its faults show sooner
    return open_dataset(context, lead, false, error);
}

static Status open_examples(void *context, bool lead, Error *error) {
    char cache[PATH_MAX];
    DatasetOptions dataset;
    bool examples = false;
    TRY(describe_data(context, false, cache, &dataset, error));
    TRY(dataset_holds_examples(&dataset, &examples, error));
    return examples ? open_data(context, lead, error) : STATUS_OK;
}

static uint64_t fingerprint(const Dataset *dataset) {
    return dataset ? dataset_facts(dataset).fingerprint : 0;
}

static Status compare_data(const Inputs *inputs, Error *error) {
    TRY(ranks_compare(inputs->world, fingerprint(inputs->data), "tokens in --data", error));
    return ranks_compare(inputs->world, fingerprint(inputs->eval_data), "tokens in --eval-data",
                         error);
}

Status inputs_measure_examples(Inputs *inputs, int64_t *seq_len, Error *error) {
    if (inputs->options->data.count == 0)
        return STATUS_OK;
    TRY(ranks_take_turns(inputs->world, open_examples, inputs, error));
    TRY(compare_data(inputs, error));
    if (inputs->data)
        *seq_len = dataset_facts(inputs->data).longest_row;
    if (inputs->eval_data)
        *seq_len = size_max(*seq_len, dataset_facts(inputs->eval_data).longest_row);
    return STATUS_OK;
}

static Status open_data_together(Inputs *inputs, Error *error) {
    TRY(ranks_take_turns(inputs->world, open_data, inputs, error));
    return compare_data(inputs, error);
}

// A run goes on with the ids that it began with, and only its data's fingerprint says which those
// are. If neither reading matches, the first one's result stands.
Status inputs_open_data(Inputs *inputs, Error *error) {
    Status status = open_data_together(inputs, error);
    bool differs = status == STATUS_OK ? fingerprint(inputs->data) != inputs->saved_fingerprint
                                       : status == STATUS_BAD_INPUT;
    if (!differs || !inputs->saved_fingerprint)
        return status;
    Dataset *data = inputs->data, *eval_data = inputs->eval_data;
    inputs->data = inputs->eval_data = NULL;
    inputs->end_token.literally = true;
    Error second;
    bool matches = open_data_together(inputs, &second) == STATUS_OK &&
                   fingerprint(inputs->data) == inputs->saved_fingerprint;
    dataset_close(matches ? data : inputs->data);
    dataset_close(matches ? eval_data : inputs->eval_data);
    if (matches)
        return STATUS_OK;
    inputs->data = data;
    inputs->eval_data = eval_data;
    inputs->end_token.literally = false;
    return status;
}

// Token files are trained without the tokenizer, so a Hub that is out of reach does not stop them.
static Status fetch_tokenizer_to_export(Inputs *inputs, bool lead, Error *error) {
    if (inputs->has_text || (inputs->data && dataset_facts(inputs->data).endless))
        return STATUS_OK;
    Status status = reopen_source(inputs, (SourceRequest){.tokenizer = true}, lead, error);
    if (status != STATUS_BAD_INPUT || !strstr(error->message, "cannot reach"))
        return status;
    progress_note(inputs->progress,
                  "The export will have no tokenizer, unless --tokenizer gives one: %s",
                  error->message);
    return reopen_source(inputs, (SourceRequest){0}, lead, error);
}

static Status open_weights(void *context, bool lead, Error *error) {
    Inputs *inputs = context;
    const Options *options = inputs->options;
    bool exports_tokenizer = options_train(options) && !options->tokenizer;
    if (planning_starts_at_random(options)) {
        if (exports_tokenizer && inputs->world->rank == 0)
            TRY(fetch_tokenizer_to_export(inputs, lead, error));
        return weights_random(&inputs->graph, (uint64_t)options->seed, &inputs->weights, error);
    }
    SourceRequest request = {.tokenizer = exports_tokenizer, .weights = true};
    TRY(reopen_source(inputs, request, lead, error));
    return weights_open(&inputs->source, &inputs->graph, (uint64_t)options->seed, &inputs->weights,
                        error);
}

Status inputs_open_weights(Inputs *inputs, Error *error) {
    TRY(ranks_take_turns(inputs->world, open_weights, inputs, error));
    Prompt *prompt = &inputs->prompt;
    if (!prompt->tokenizer)
        return STATUS_OK;
    Status status = end_tokens_read(&inputs->source, &prompt->pool, &prompt->end_tokens, error);
    return world_agree(inputs->world, status, error);
}

static TokenizerOptions tokenizer_options(const Inputs *inputs) {
    const char *given = given_tokenizer(inputs);
    return (TokenizerOptions){given ? given : inputs->source.folder, inputs->options->end_token,
                              inputs->facts.eos_token, inputs->end_token.literally};
}

static Status open_prompt(void *context, bool lead, Error *error) {
    Inputs *inputs = context;
    if (!given_tokenizer(inputs))
        TRY(reopen_source(inputs, (SourceRequest){.tokenizer = true}, lead, error));
    return prompt_open(&inputs->prompt, inputs->options->prompt, tokenizer_options(inputs),
                       &inputs->facts, error);
}

Status inputs_open_prompt(Inputs *inputs, Error *error) {
    TRY(ranks_take_turns(inputs->world, open_prompt, inputs, error));
    return ranks_compare(inputs->world, (uint64_t)inputs->prompt.ids.count, "tokens in --prompt",
                         error);
}

static Status keep_end_token(Inputs *inputs, const Tokenizer *tokenizer, Error *error) {
    int32_t id = tokenizer_end_token(tokenizer);
    const char *given = inputs->options->end_token;
    if (id >= inputs->facts.vocabulary)
        return given ? FAIL(error, STATUS_BAD_INPUT,
                            "--end-token %s is token %d, but the model's vocabulary has %" PRId64
                            "; give another",
                            given, id, inputs->facts.vocabulary)
                     : STATUS_OK;
    inputs->end_token.known = true;
    inputs->end_token.id = id;
    return STATUS_OK;
}

// Without text, a --tokenizer is only copied, and may be of any kind.
static Status find_end_token(Inputs *inputs, Error *error) {
    const Options *options = inputs->options;
    bool needed = inputs->has_text || options->end_token;
    inputs->end_token.tokenized = inputs->has_text;
    if (!needed && !options->tokenizer)
        return STATUS_OK;
    TokenizerOptions wanted = tokenizer_options(inputs);
    Tokenizer *tokenizer = NULL;
    Status status = tokenizer_load(&tokenizer, &wanted, error);
    if (status != STATUS_OK)
        return status == STATUS_BAD_INPUT && !needed ? STATUS_OK : status;
    status = keep_end_token(inputs, tokenizer, error);
    tokenizer_free(tokenizer);
    return status;
}

Status inputs_find_end_token(Inputs *inputs, Error *error) {
    Status status = inputs->world->rank == 0 ? find_end_token(inputs, error) : STATUS_OK;
    return world_agree(inputs->world, status, error);
}

void inputs_close(Inputs *inputs) {
    prompt_close(&inputs->prompt);
    weights_close(inputs->weights);
    dataset_close(inputs->eval_data);
    dataset_close(inputs->data);
    graph_free(&inputs->graph);
    source_close(&inputs->source);
    json_decref(inputs->config);
    *inputs = (Inputs){0};
}

const char *inputs_exported_tokenizer(const Inputs *inputs) {
    return given_tokenizer(inputs);
}
