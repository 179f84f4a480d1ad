// Holds the objective against the head that the adapter or the model has.
#include "engine/scoring.h"

#include "base/size.h"
#include "model/byte_tokenizer.h"
#include "model/family.h"
#include "model/score_head.h"

Status scoring_take_classes(ModelFiles *model, Names classes, Error *error) {
    Pool *pool = &model->pool;
    model->classes = (Names){0};
    for (int32_t i = 0; i < classes.count; i++)
        ARRAY_PUSH(pool, &model->classes, pool_copy_text(pool, classes.items[i]));
    TRY(POOL_STATUS(pool, error));
    model->tuning.classes = classes.count;
    return model->config ? score_head_write_classes(model->config, classes, error) : STATUS_OK;
}

// TRL's RewardTrainer pads with the tokenizer's padding token, or else with its end token. An
// --end-token that is ordinary text cannot pad, since that would make it a special token.
static int32_t padding_of(const ModelFiles *model, const TokenizerFiles *files) {
    int32_t given = tokenizer_files_id(files, model->options->end_token);
    int32_t ids[] = {tokenizer_files_id(files, tokenizer_files_name(files, "pad_token")),
                     tokenizer_files_special(files, given) ? given : NONE,
                     tokenizer_files_id(files, tokenizer_files_name(files, "eos_token"))};
    for (int32_t i = 0; i < COUNT_OF(ids); i++)
        if (ids[i] >= 0 && ids[i] < model->facts.vocabulary)
            return ids[i];
    return model->facts.eos_token;
}

Status scoring_find_padding(ModelFiles *model, Error *error) {
    const char *path = model_files_tokenizer(model).path;
    if (!objective_scores((Objective)model->options->objective))
        return STATUS_OK;
    model->facts.padding_token = model->facts.eos_token;
    if (!path)
        return STATUS_OK;
    TokenizerFiles files;
    Status status = strcmp(path, BYTE_TOKENIZER) == 0
                        ? byte_tokenizer_open(&files, error)
                        : tokenizer_files_open(&files, path, false, error);
    if (status == STATUS_OK)
        status = tokenizer_files_add(&files, model->options->train_tokens, error);
    if (status == STATUS_OK)
        model->facts.padding_token = padding_of(model, &files);
    tokenizer_files_close(&files);
    return status == STATUS_BAD_INPUT ? STATUS_OK : status; // it is refused if text needs it
}

// A run from random weights takes only a shape from the config.
static bool model_has_head(const ModelFiles *model) {
    return score_head_is_stored(model->config) &&
           (model->stand_in.folder || !options_start_at_random(model->options));
}

// A trained head reads where its config has always had it read, whatever the tokenizer pads with.
static bool has_own_padding(const ModelFiles *model) {
    const json_t *id = json_object_get(model->config, "pad_token_id");
    return model_has_head(model) && json_is_integer(id) && json_integer_value(id) >= 0 &&
           json_integer_value(id) < model->facts.vocabulary;
}

// Gives none if neither the adapter nor the model has a head.
static Status read_classes(ModelFiles *model, Names *classes, Error *error) {
    const AdapterFiles *adapter = &model->adapter;
    if (model_has_head(model))
        TRY(score_head_read_classes(model->config, model->source.config_name, &model->pool, classes,
                                    error));
    if (adapter->classes.count > 0)
        *classes = adapter->classes;
    else if (adapter->score && classes->count == 0)
        TRY(score_head_name_classes(adapter->score->shape.sizes[0], &model->pool, classes, error));
    return STATUS_OK;
}

static Status check_objective(const ModelFiles *model, int32_t classes, Error *error) {
    const Options *options = model->options;
    Objective objective = model->tuning.objective;
    Objective fitting = classes == 1 ? OBJECTIVE_REWARD : OBJECTIVE_CLASSIFY;
    if (classes == 0 && model->stand_in.folder && objective_scores(objective))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is a language model's checkpoint, and has no score head; leave out "
                    "--objective",
                    model->stand_in.folder);
    if (classes == 0 || objective == fitting)
        return STATUS_OK;
    bool in_adapter = model->adapter.score;
    const char *option = in_adapter ? "--adapter" : "--model";
    const char *name = in_adapter ? options->adapter : options->model;
    if (classes == 1)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s %s is a reward model, whose head gives one score and predicts no tokens; "
                    "it serves only train and eval with --objective reward",
                    option, name);
    return FAIL(error, STATUS_BAD_INPUT,
                "%s %s is a classifier, whose head has %d labels and predicts no tokens; it serves "
                "only train and eval with --objective classify",
                option, name, classes);
}

Status scoring_open(ModelFiles *model, Error *error) {
    Objective objective = model->tuning.objective;
    Names classes = {0};
    TRY(read_classes(model, &classes, error));
    TRY(check_objective(model, classes.count, error));
    if (!objective_scores(objective))
        return STATUS_OK;
    model->tuning.classes = objective == OBJECTIVE_REWARD ? 1 : 2;
    if (classes.count == 0)
        TRY(score_head_name_classes(model->tuning.classes, &model->pool, &classes, error));
    else if (objective == OBJECTIVE_CLASSIFY)
        TRY(scoring_take_classes(model, classes, error));
    TRY(score_head_write_classes(model->config, classes, error));
    bool keeps_padding = model->stand_in.folder || has_own_padding(model);
    return keeps_padding
               ? score_head_restore_padding(model->config, &model->facts.padding_token, error)
               : scoring_find_padding(model, error);
}

void scoring_note_lacking_class(const ModelFiles *model) {
    Classes classes;
    if (objective_scores(model->tuning.objective) &&
        family_find_classes(&model->source, &classes, IGNORED_ERROR) == STATUS_OK &&
        classes.lacks_scorer)
        progress_note(model->progress,
                      "transformers has no %s, so AutoModelForSequenceClassification will not "
                      "load the export",
                      classes.scorer);
}

void scoring_note_random_head(const ModelFiles *model) {
    if (objective_scores(model->tuning.objective) && !model_has_head(model) &&
        !model->adapter.score)
        progress_note(model->progress, "%s has no score head, so its scores are random",
                      model->options->model);
}
