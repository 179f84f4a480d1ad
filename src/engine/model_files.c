// Opens the model, one rank ahead of the others.
#include "engine/model_files.h"

#include "base/size.h"
#include "engine/named_tokens.h"
#include "engine/ranks.h"
#include "engine/scoring.h"
#include "model/byte_tokenizer.h"
#include "model/config_changes.h"
#include "model/wrapper.h"

#include <inttypes.h>

enum { ANY_VOCABULARY = 1 << 20 };

static Status reopen_source(ModelFiles *model, SourceRequest request, bool lead, Error *error) {
    request.name = model->stand_in.folder ? model->stand_in.folder : model->options->model;
    request.cache_only = !lead;
    request.progress = model->progress;
    TRY(source_reopen(&model->source, &request, error));
    if (model->config && json_object_update(model->source.config, model->config) != 0)
        return FAIL_NO_MEMORY(error);
    return STATUS_OK;
}

static bool is_bytes(const char *tokenizer) {
    return strcmp(tokenizer, BYTE_TOKENIZER) == 0;
}

const char *model_files_given_tokenizer(const ModelFiles *model) {
    if (model->adapter_has_tokenizer)
        return model->options->adapter;
    const char *tokenizer = model->hub_tokenizer ? model->hub_tokenizer : model->options->tokenizer;
    return tokenizer && model->stand_in.has_tokenizer && !is_bytes(tokenizer) ? NULL : tokenizer;
}

// Even without text to read, the tokenizer is copied into the export.
static Status find_tokenizer(ModelFiles *model, bool lead, Error *error) {
    const char *given = model->options->tokenizer;
    if (is_bytes(given) || (path_exists(given) && !path_is_folder(given)))
        return STATUS_OK;
    SourceRequest request = {.name = given, .cache_only = !lead, .progress = model->progress};
    if (!path_exists(given))
        TRY(source_fetch_tokenizer(&model->pool, &request, &model->hub_tokenizer, error));
    const char *tokenizer = model_files_given_tokenizer(model);
    for (const char *const *name = tokenizer_file_names; *name; name++)
        if (folder_has(tokenizer, *name))
            return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "--tokenizer %s has no tokenizer.json; give one, a folder or Hub name that holds "
                "one, or bytes",
                given);
}

// The tokenizer whose start, end and padding ids replace the config's, or NULL. Those of a shape
// are often left over from the model that it was copied from, and a default is only a guess.
static const char *overruling_tokenizer(const ModelFiles *model) {
    const Options *options = model->options;
    if (model->stand_in.folder || options->tokenizer)
        return model->stand_in.folder ? NULL : model_files_given_tokenizer(model);
    bool doubtful =
        options_start_at_random(options) || !json_object_get(model->source.config, "eos_token_id");
    return doubtful && path_exists(options->model) ? model->source.folder : NULL;
}

// A padding id takes a token's embedding out of training, so a config without one gets none.
static Status adopt_token_ids(ModelFiles *model, const char *path, Error *error) {
    TokenizerFiles files;
    Status status = is_bytes(path) ? byte_tokenizer_open(&files, error)
                                   : tokenizer_files_open(&files, path, false, error);
    model->end_token.tokenizer_wins = status == STATUS_OK;
    bool pads = json_is_integer(json_object_get(model->config, "pad_token_id"));
    if (status == STATUS_OK)
        status = token_ids_adopt(model->config, &files, model->facts.vocabulary, error);
    tokenizer_files_close(&files);
    if (!pads && model->end_token.tokenizer_wins)
        json_object_del(model->config, "pad_token_id");
    return status == STATUS_BAD_INPUT ? STATUS_OK : status; // it is refused if text needs it
}

// An adapter's tokenizer may have tokens that the model's lacks.
static Status open_adapter(ModelFiles *model, Error *error) {
    const char *folder = model->options->adapter;
    model->adapter_has_tokenizer =
        !model->options->tokenizer &&
        (folder_has(folder, TOKENIZER_FILE) || folder_has(folder, TOKENIZER_SETTINGS_FILE));
    return adapter_open(&model->adapter, folder, error);
}

// TRL turns dropout off for pairs, and leaves the config as it is.
float model_files_dropout(const Options *options) {
    if (options->dropout != AUTO)
        return (float)options->dropout;
    return objective_sides((Objective)options->objective) == 2 ? 0 : DROPOUT_FROM_CONFIG;
}

Status model_files_build(ModelFiles *model, Error *error) {
    weights_close(model->weights);
    model->weights = NULL;
    graph_free(&model->graph);
    if (model->facts.tied || objective_scores(model->tuning.objective))
        model->tuning.rows.ids[TABLE_HEAD].count = 0;
    if (json_object_update(model->source.config, model->config) != 0)
        return FAIL_NO_MEMORY(error);
    int32_t padding_token = model->facts.padding_token;
    Status status = model_build(&model->source, model_files_dropout(model->options), model->tuning,
                                &model->graph, &model->facts, error);
    model->facts.padding_token = padding_token;
    if (status == STATUS_BAD_INPUT && model->adapter.folder)
        error_prefix(error, "--adapter %s does not fit %s", model->options->adapter,
                     model->options->model);
    TRY(status);
    if (model->adapter.folder)
        TRY(adapter_check(&model->adapter, &model->graph, error));
    return named_tokens_check(model, error);
}

Status model_files_set_classes(ModelFiles *model, Names classes, Error *error) {
    TRY(scoring_take_classes(model, classes, error));
    return model->config ? model_files_build(model, error) : STATUS_OK; // not for tokenizing alone
}

static Status open_config(void *context, bool lead, Error *error) {
    ModelFiles *model = context;
    const Options *options = model->options;
    if (model_files_given_tokenizer(model))
        TRY(find_tokenizer(model, lead, error));
    if (!options->model) { // for tokenizing alone, no model sets limits
        model->facts = (ModelFacts){.vocabulary = ANY_VOCABULARY,
                                    .max_positions = MAX_SEQ_LEN,
                                    .eos_token = NONE,
                                    .padding_token = NONE};
        return scoring_find_padding(model, error);
    }
    if (options->adapter && !model->stand_in.folder)
        TRY(open_adapter(model, error));
    model->tuning = options_tuning(model->stand_in.trained ? model->stand_in.trained : options);
    model->tuning.objective = (Objective)options->objective;
    if (model->stand_in.trained && options_given(options, "quantize")) {
        model->tuning.quantizes = options->quantize == QUANTIZE_NF4;
        if (model->tuning.rank == 0) // what its run had frozen no longer matters
            model->tuning.freeze_count = 0;
    }
    // Rows that are scored need its padding token, but a plan without data does not.
    bool pads = objective_scores(model->tuning.objective) && options->data.count > 0;
    bool needs_tokenizer =
        (pads || options->train_tokens.count > 0) && !model_files_given_tokenizer(model);
    Status status =
        reopen_source(model, (SourceRequest){.tokenizer = needs_tokenizer}, lead, error);
    const char *base = model->adapter.base_model;
    if (status == STATUS_BAD_INPUT && base && strcmp(base, options->model) == 0)
        error_prefix(error, "--adapter %s names the model %s", options->adapter, base);
    TRY(status);
    int32_t made = model->stand_in.changes_made;
    if (options->set.count > made)
        TRY(config_changes_apply(
            &model->source,
            (Names){.items = options->set.items + made, .count = options->set.count - made},
            error));
    if (!model->stand_in.folder && options_start_at_random(options))
        TRY(wrapper_drop(model->source.config, error));
    if (!model->stand_in.folder)
        TRY(model_check_spelling(&model->source, error));
    const char *tokenizer = overruling_tokenizer(model);
    double dropout = options->dropout == AUTO ? DROPOUT_FROM_CONFIG : options->dropout;
    TRY(model_settle_config(&model->source, dropout, &model->config, &model->facts, error));
    if (tokenizer) {
        TRY(adopt_token_ids(model, tokenizer, error));
        TRY(config_changes_check_tokens(&model->source, model->config, options->set, error));
    }
    TRY(named_tokens_place(model, error));
    TRY(scoring_open(model, error));
    return model_files_build(model, error);
}

Status model_files_open(ModelFiles *model, const Options *options, const StandIn *stand_in,
                        const World *world, const Progress *progress, Error *error) {
    *model = (ModelFiles){.options = options, .world = world, .progress = progress};
    if (stand_in)
        model->stand_in = *stand_in;
    return ranks_take_turns(world, open_config, model, error);
}

Status model_files_settle_length(const ModelFiles *model, int64_t *length, Error *error) {
    int64_t most = model->facts.max_positions;
    if (*length == AUTO)
        *length = size_min(most, 1024);
    if (*length > most)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--seq-len %" PRId64 " is longer than the %" PRId64
                    " positions that %s allows; lower it%s",
                    *length, most, model->options->model,
                    json_object_get(model->config, "n_positions")
                        ? ""
                        : ", or give --set max_position_embeddings=N");
    return STATUS_OK;
}

Status model_files_fetch_tokenizer(ModelFiles *model, bool lead, Error *error) {
    return model_files_given_tokenizer(model)
               ? STATUS_OK
               : reopen_source(model, (SourceRequest){.tokenizer = true}, lead, error);
}

// Token files are trained without the tokenizer, so a Hub that is out of reach does not stop them.
Status model_files_try_tokenizer(ModelFiles *model, bool lead, const char *loss, Error *error) {
    Status status = reopen_source(model, (SourceRequest){.tokenizer = true}, lead, error);
    if (status != STATUS_BAD_INPUT || !strstr(error->message, "cannot reach"))
        return status;
    if (loss)
        progress_note(model->progress, "%s, unless --tokenizer gives one: %s", loss,
                      error->message);
    return reopen_source(model, (SourceRequest){0}, lead, error);
}

static Status fetch_tokenizer_to_export(ModelFiles *model, bool lead, Error *error) {
    if (model->has_text || model->has_random_data)
        return STATUS_OK;
    return model_files_try_tokenizer(model, lead, "The export will have no tokenizer", error);
}

static Status refuse_unnamed_adapter(const ModelFiles *model, Error *error) {
    const char *folder = model->source.folder, *named = model->options->adapter;
    if (!folder_has(folder, ADAPTER_CONFIG_FILE) ||
        (named && path_lies_within(named, folder) && path_lies_within(folder, named)))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has an adapter beside its weights, which transformers would load too; give "
                "--adapter %s, or a copy of the model without " ADAPTER_CONFIG_FILE,
                model->options->model, folder);
}

static Status open_weights(void *context, bool lead, Error *error) {
    ModelFiles *model = context;
    const Options *options = model->options;
    bool exports_tokenizer = model->exports && !options->tokenizer;
    if (options_start_at_random(options)) {
        if (exports_tokenizer && model->world->rank == 0)
            TRY(fetch_tokenizer_to_export(model, lead, error));
        return weights_random(&model->graph, (uint64_t)options->seed, &model->weights, error);
    }
    SourceRequest request = {.tokenizer = exports_tokenizer, .weights = true};
    TRY(reopen_source(model, request, lead, error));
    TRY(refuse_unnamed_adapter(model, error));
    if (!model->exports)
        scoring_note_random_head(model);
    WeightAdditions additions = {(uint64_t)options->seed,
                                 model->adapter.folder ? &model->adapter : NULL,
                                 model->stored_vocabulary};
    Status status = weights_open(&model->source, &model->graph, additions, &model->weights, error);
    if (status == STATUS_BAD_INPUT && options->set.count > 0)
        error_prefix(error, "with --set, and without --from-scratch");
    return status;
}

Status model_files_open_weights(ModelFiles *model, bool exports, Error *error) {
    model->exports = exports;
    return model->weights ? STATUS_OK : ranks_take_turns(model->world, open_weights, model, error);
}

void model_files_close_weights(ModelFiles *model) {
    weights_close(model->weights);
    model->weights = NULL;
    adapter_close(&model->adapter);
}

TokenizerOptions model_files_tokenizer(const ModelFiles *model) {
    const char *given = model_files_given_tokenizer(model);
    return (TokenizerOptions){given ? given : model->source.folder, model->options->end_token,
                              model->facts.eos_token, model->end_token.literally,
                              model->options->train_tokens};
}

// Without text, a --tokenizer is only copied, and may be of any kind.
Status model_files_find_end_token(ModelFiles *model, Error *error) {
    const Options *options = model->options;
    bool needed = model->has_text || options->end_token;
    model->end_token.tokenized = model->has_text;
    if (!needed && model->end_token.ends_turns) {
        model->end_token.known = true;
        model->end_token.id = model->end_token.turn_end;
        return STATUS_OK;
    }
    if (!needed && !options->tokenizer)
        return STATUS_OK;
    TokenizerOptions wanted = model_files_tokenizer(model);
    Tokenizer *tokenizer = NULL;
    Status status = tokenizer_load(&tokenizer, &wanted, error);
    if (status != STATUS_OK)
        return status == STATUS_BAD_INPUT && !needed ? STATUS_OK : status;
    int32_t id = tokenizer_end_token(tokenizer);
    tokenizer_free(tokenizer);
    if (id < model->facts.vocabulary) {
        model->end_token.known = true;
        model->end_token.id = id;
    } else if (options->end_token) {
        return FAIL(error, STATUS_BAD_INPUT,
                    "--end-token %s is token %d, but the model's vocabulary has %" PRId64
                    "; give another",
                    options->end_token, id, model->facts.vocabulary);
    }
    return STATUS_OK;
}

void model_files_close(ModelFiles *model) {
    model_files_close_weights(model);
    graph_free(&model->graph);
    source_close(&model->source);
    json_decref(model->config);
    pool_free(&model->pool);
    *model = (ModelFiles){0};
}
