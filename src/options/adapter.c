// Makes what an adapter's folder says into options, so that a checkpoint needs the folder no more.
// For eval, a score head there or in a local model also decides the objective.
#include "format/staged_folder.h"
#include "model/adapter_files.h"
#include "model/score_head.h"
#include "options/table.h"

#include <stdio.h>

static Status take_number(Options *options, const char *name, double own, double given,
                          Error *error) {
    if (options_given(options, name) && given != own)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s %g contradicts --adapter %s, which calls for %.10g; leave it out", name,
                    given, options->adapter, own);
    char text[32];
    snprintf(text, sizeof text, "%.17g", own);
    return option_parse(option_named(name), options, text, error);
}

static Status take_model(Options *options, const AdapterFiles *adapter, Error *error) {
    if (!options->model && !adapter->base_model)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--adapter %s does not name the model that it belongs on; give --model",
                    options->adapter);
    if (!options->model)
        TRY(option_parse(option_named("model"), options, adapter->base_model, error));
    if (options->command != COMMAND_PLAN && options_start_at_random(options))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--adapter needs the weights that it was trained on, not random ones; give "
                    "--model their folder or Hub name, without --from-scratch");
    uint64_t run = 0, model_run = 0;
    TRY(staged_read_run(options->adapter, &run, error));
    TRY(staged_read_run(options->model, &model_run, error));
    if (run != 0 && run == model_run && !folder_has(options->model, ADAPTER_TENSORS_FILE))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--model %s has --adapter %s merged in already; give it alone, or give the "
                    "adapter with the model that its run began from",
                    options->model, options->adapter);
    return STATUS_OK;
}

// Any --lora-targets are held against the tensors once the model's layers are known.
static Status take(Options *options, AdapterFiles *adapter, Error *error) {
    TRY(adapter_open(adapter, options->adapter, error));
    const Tuning *own = &adapter->tuning;
    TRY(take_number(options, "lora-rank", (double)own->rank, (double)options->lora_rank, error));
    TRY(take_number(options, "lora-alpha", own->alpha, options->lora_alpha, error));
    bool pairs = objective_sides((Objective)options->objective) == 2; // trained without dropout
    if (!pairs)
        TRY(take_number(options, "lora-dropout", own->dropout, options->lora_dropout, error));
    if (!options->lora_targets)
        TRY(option_parse(option_named("lora-targets"), options, own->targets, error));
    options->token_rows = token_rows_copy(&options->pool, &own->rows);
    TRY(POOL_STATUS(&options->pool, error));
    TRY(adapter_fingerprint(adapter, &options->adapter_fingerprint, error));
    return take_model(options, adapter, error);
}

// A fault in the config is left for the engine to name.
static Status count_classes(Options *options, int64_t *count, Error *error) {
    json_t *config = NULL;
    Names classes = {0};
    Status status = STATUS_OK;
    if (options->model && path_is_folder(options->model) && !options->from_scratch)
        status =
            json_read_if_present(options->model, CONFIG_FILE, TOKENIZER_FILE_LIMIT, &config, error);
    if (score_head_is_stored(config))
        status = score_head_read_classes(config, CONFIG_FILE, &options->pool, &classes, error);
    json_decref(config);
    *count = classes.count;
    return status == STATUS_BAD_INPUT ? STATUS_OK : status;
}

static Status take_objective(Options *options, const AdapterFiles *adapter, Error *error) {
    if (options->command != COMMAND_EVAL || options_given(options, "objective"))
        return STATUS_OK;
    int64_t classes = adapter->score ? adapter->score->shape.sizes[0] : 0;
    if (classes == 0)
        TRY(count_classes(options, &classes, error));
    if (classes == 0)
        return STATUS_OK;
    return options_set(options, "objective", classes == 1 ? "reward" : "classify", error);
}

Status options_take_adapter(Options *options, Error *error) {
    AdapterFiles adapter = {0};
    Status status = options->adapter ? take(options, &adapter, error) : STATUS_OK;
    if (status == STATUS_OK)
        status = take_objective(options, &adapter, error);
    adapter_close(&adapter);
    return status;
}
