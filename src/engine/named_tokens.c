// Finds the ids of --train-tokens, and grows the vocabulary for those that have no rows.
#include "engine/named_tokens.h"

#include "base/size.h"
#include "base/text.h"
#include "model/byte_tokenizer.h"

#include <inttypes.h>
#include <string.h>

static void choose_row(ModelFiles *model, int32_t id) {
    for (int32_t table = 0; model->tuning.rank > 0 && table < TABLE_COUNT; table++)
        token_ids_add(&model->pool, &model->tuning.rows.ids[table], id);
}

// A mistyped token is added like any other, so the new ones are named.
static Status find_ids(ModelFiles *model, TokenizerFiles *files, int64_t *vocabulary,
                       Error *error) {
    const char *path = model_files_tokenizer(model).path;
    if (!path || strcmp(path, BYTE_TOKENIZER) == 0 ||
        (path_is_folder(path) && !folder_has(path, TOKENIZER_FILE)))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--train-tokens needs a " TOKENIZER_FILE
                    "; give --tokenizer one, or a folder that holds one");
    TRY(tokenizer_files_open(files, path, false, error));
    const Names *tokens = &model->options->train_tokens;
    char list[160] = "";
    int32_t added = 0;
    for (int32_t i = 0; i < tokens->count; i++) {
        const char *token = tokens->items[i];
        if (token[text_valid_size(token, strlen(token))])
            return FAIL(error, STATUS_BAD_INPUT, "--train-tokens %s is not UTF-8", token);
        bool is_new = tokenizer_files_id(files, token) < 0;
        TRY(tokenizer_files_add(files, (Names){.items = &token, .count = 1}, error));
        int32_t id = tokenizer_files_id(files, token);
        if (id >= MAX_VOCABULARY)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--train-tokens %s is token %d, but a model may have only %d", token, id,
                        MAX_VOCABULARY);
        if (is_new && added++ < 4)
            text_append(list, sizeof list, "%s%s (%d)", *list ? ", " : "", token, id);
        choose_row(model, id);
        *vocabulary = size_max(*vocabulary, id + 1);
    }
    if (added > 0)
        progress_note(model->progress, "Adding %d token%s to the tokenizer: %s%s", added,
                      added == 1 ? "" : "s", list, added > 4 ? ", ..." : "");
    return STATUS_OK;
}

// An adapter may bring rows for new tokens, but those follow the model's without a gap.
static Status check_adapter_ids(const ModelFiles *model, int64_t old, int64_t grown, Error *error) {
    const Ids *ids = model->tuning.rows.ids;
    for (int32_t id = (int32_t)old; id < grown; id++)
        if (token_ids_find(ids[TABLE_EMBEDDING], id) == NONE &&
            token_ids_find(ids[TABLE_HEAD], id) == NONE)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--adapter %s trains token %" PRId64
                        ", but the vocabulary of %s has %" PRId64
                        "; give --model the model that the adapter was trained on",
                        model->options->adapter, grown - 1, model->options->model, old);
    return STATUS_OK;
}

// With LoRA every new row is trained, so that the adapter has all that the base model lacks.
Status named_tokens_place(ModelFiles *model, Error *error) {
    TokenRows *rows = &model->tuning.rows;
    *rows = token_rows_copy(&model->pool, rows);
    TRY(POOL_STATUS(&model->pool, error));
    model->stored_vocabulary = model->facts.vocabulary;
    int64_t old = rows->vocabulary > 0 ? rows->vocabulary : model->stored_vocabulary;
    int64_t vocabulary = token_rows_vocabulary(rows, model->stored_vocabulary);
    if (model->adapter.folder)
        TRY(check_adapter_ids(model, old, vocabulary, error));
    if (model->options->train_tokens.count > 0) {
        TokenizerFiles files = {0};
        Status status = find_ids(model, &files, &vocabulary, error);
        tokenizer_files_close(&files);
        TRY(status);
    }
    for (int32_t id = (int32_t)old; id < vocabulary; id++)
        choose_row(model, id);
    TRY(POOL_STATUS(&model->pool, error));
    model->facts.vocabulary = vocabulary;
    return json_put(model->config, "vocab_size", json_integer(vocabulary), error);
}

Status named_tokens_check(const ModelFiles *model, Error *error) {
    bool named = model->options->train_tokens.count > 0;
    for (int32_t kind = 0; kind < TABLE_COUNT; kind++) {
        const TokenTable *table = &model->graph.tables[kind];
        const char *name = model->graph.parameters.items[table->parameter].name;
        if ((named || table->chosen != NONE) && tuning_freezes(&model->tuning, name))
            return FAIL(error, STATUS_BAD_INPUT,
                        "--freeze names %s, but %s trains rows of it; leave one of them out", name,
                        named ? "--train-tokens" : "--adapter");
    }
    return STATUS_OK;
}
