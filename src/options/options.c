// Finding options by name, and the rules between them.
#include "options/table.h"

#include "base/path.h"
#include "base/spelling.h"
#include "data/mixture.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

static const double DEFAULT_DPO_BETA = 0.1;

const char *command_name(Command command) {
    static const char *const by_bit[] = {"train",    "plan",   "eval",   "generate",
                                         "tokenize", "export", "report", "the library"};
    return by_bit[ffs((int)command) - 1];
}

const Option *option_named(const char *name) {
    const Option *option = option_table;
    while (strcmp(option->name, name) != 0)
        option++;
    return option;
}

bool options_given(const Options *options, const char *name) {
    return !option_is_open(option_named(name), options);
}

Status option_find(const char *name, Command command, const Option **option, Error *error) {
    Hint hint = {.typed = name};
    for (int32_t index = 0; index < option_count; index++) {
        *option = &option_table[index];
        bool taken = ((*option)->commands & (int)command) != 0;
        if (taken)
            hint_offer(&hint, (*option)->name);
        if (!spelling_matches(name, (*option)->name, false))
            continue;
        if (!taken && command == COMMAND_LIBRARY)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--%s belongs to the shardline command; the library leaves the data, the "
                        "learning rate and the loop to its caller",
                        (*option)->name);
        return taken ? STATUS_OK
                     : FAIL(error, STATUS_BAD_INPUT,
                            "--%s does not apply to %s; see shardline %s --help", (*option)->name,
                            command_name(command), command_name(command));
    }
    const char *meant = hint_near_miss(&hint);
    if (meant)
        return FAIL(error, STATUS_BAD_INPUT, "unknown option --%s; did you mean --%s?", name,
                    meant);
    return FAIL(error, STATUS_BAD_INPUT, "unknown option --%s; see shardline %s --help", name,
                command_name(command == COMMAND_LIBRARY ? COMMAND_TRAIN : command));
}

Status options_init(Options *options, Command command, Error *error) {
    *options = (Options){.command = command};
    for (int32_t index = 0; index < option_count; index++)
        TRY(option_reset(&option_table[index], options, error));
    return STATUS_OK;
}

void options_free(Options *options) {
    pool_free(&options->pool);
}

Status options_copy(Options *copy, const Options *options, Error *error) {
    *copy = *options;
    copy->pool = (Pool){0};
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (option->kind == VALUE_LIST)
            *(Names *)((char *)copy + option->offset) = (Names){0};
        Names texts = option_texts(option, options);
        for (int32_t index = 0; index < texts.count; index++)
            TRY(option_parse(option, copy, texts.items[index], error));
    }
    memcpy(copy->given, options->given, sizeof copy->given);
    copy->token_rows = token_rows_copy(&copy->pool, &options->token_rows);
    return POOL_STATUS(&copy->pool, error);
}

Status options_set(Options *options, const char *name, const char *value, Error *error) {
    const Option *option = NULL;
    TRY(option_find(name, options->command, &option, error));
    return option_parse(option, options, value, error);
}

bool options_read_count(const char *text, int64_t *count) {
    if (!*text || text[strspn(text, "0123456789")])
        return false;
    *count = strtoll(text, NULL, 10); // saturates
    return true;
}

Status options_read_wrap(const char *wrap, PlanOptions *plan, Error *error) {
    if (strcasecmp(wrap, "block") == 0) {
        plan->wrap = WRAP_BLOCK;
    } else if (strcasecmp(wrap, "root") == 0) {
        plan->wrap = WRAP_ROOT;
    } else if (strncasecmp(wrap, "size:", 5) == 0) {
        plan->wrap = WRAP_SIZE;
        char *end = NULL;
        double size = strtod(wrap + 5, &end);
        if (*end || !(size >= 1 && size < 0x1p62))
            return FAIL(error, STATUS_BAD_INPUT,
                        "--wrap %s needs a positive number of parameters, as in size:1000000",
                        wrap);
        plan->wrap_size = (int64_t)size;
    } else {
        plan->wrap = WRAP_GLOB;
        plan->wrap_glob = wrap;
    }
    return STATUS_OK;
}

static Status require(bool given, const Options *options, const char *what, Error *error) {
    return given
               ? STATUS_OK
               : FAIL(error, STATUS_BAD_INPUT, "%s needs %s", command_name(options->command), what);
}

static Status check_below_one(const char *name, double value, Error *error) {
    return (float)value < 1 ? STATUS_OK
                            : FAIL(error, STATUS_BAD_INPUT, "--%s must be below 1", name);
}

static bool is_random(const Names *data) {
    return data->count == 1 && strcmp(data->items[0], "random") == 0;
}

static Status check_evaluation(const Options *options, Error *error) {
    const char *watcher = options->keep_best      ? "keep-best"
                          : options->patience > 0 ? "patience"
                                                  : NULL;
    bool repeats = options->eval_every != AUTO && options->eval_every != 0;
    const char *needy = watcher                      ? watcher
                        : repeats                    ? "eval-every"
                        : options->eval_rows != AUTO ? "eval-rows"
                                                     : NULL;
    if (needy && !options_evaluates(options))
        return FAIL(error, STATUS_BAD_INPUT, "--%s needs --eval-data or --eval-split", needy);
    if (watcher && options->eval_every == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s needs evaluations during the run; give --eval-every a number of steps, "
                    "epoch or auto, not 0",
                    watcher);
    return STATUS_OK;
}

void options_read_weights(const Options *options, double *weights) {
    for (int32_t index = 0; index < options->data_weights.count; index++)
        option_read_number(options->data_weights.items[index], &weights[index]);
}

// Metrics know each source by its path.
static Status check_sources(const Names *paths, Error *error) {
    if (paths->count > MAX_SOURCES)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--data-weights takes at most %d sources; give folders, or patterns in quotes",
                    MAX_SOURCES);
    for (int32_t index = 0; index < paths->count; index++) {
        if (strcmp(paths->items[index], "random") == 0)
            return FAIL(error, STATUS_BAD_INPUT, "--data random cannot have --data-weights");
        if (names_find(*paths, paths->items[index]) != index)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--data names %s twice; name it once, with the sum of its --data-weights",
                        paths->items[index]);
    }
    return STATUS_OK;
}

static Status check_weights(const Options *options, Error *error) {
    const Names *weights = &options->data_weights;
    bool some = false;
    for (int32_t index = 0; index < weights->count; index++) {
        double weight = 0;
        if (!option_read_number(weights->items[index], &weight) || weight < 0)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--data-weights takes numbers from 0 up with spaces between, such as 0.7 "
                        "0.3, not '%s'",
                        weights->items[index]);
        some |= weight > 0;
    }
    if (weights->count != options->data.count)
        return FAIL(
            error, STATUS_BAD_INPUT,
            "--data-weights has %d number%s, but --data has %d path%s; give one for each. A "
            "folder is one path, and so is a pattern in quotes",
            weights->count, weights->count == 1 ? "" : "s", options->data.count,
            options->data.count == 1 ? "" : "s");
    return some ? check_sources(&options->data, error)
                : FAIL(error, STATUS_BAD_INPUT, "--data-weights are all 0; make one positive");
}

static Status check_data(const Options *options, Error *error) {
    bool training = options->command == COMMAND_TRAIN;
    if (options->text_field && (options->prompt_field || options->completion_field))
        return FAIL(error, STATUS_BAD_INPUT,
                    "give --text-field, or --prompt-field and --completion-field, not both");
    if (training && is_random(&options->data) && options->steps == AUTO && options->tokens == AUTO)
        return FAIL(error, STATUS_BAD_INPUT, "--data random has no end; give --steps or --tokens");
    const Names *eval_data =
        options->command == COMMAND_EVAL ? &options->data : &options->eval_data;
    if (is_random(eval_data) && options->eval_rows == AUTO)
        return FAIL(error, STATUS_BAD_INPUT, "random data has no end; give --eval-rows");
    if (options->data_weights.count > 0)
        TRY(check_weights(options, error));
    TRY(check_below_one("eval-split", options->eval_split, error));
    if (options->eval_split > 0 && options->eval_data.count > 0)
        return FAIL(error, STATUS_BAD_INPUT, "give --eval-data or --eval-split, not both");
    if (options->eval_split > 0 && is_random(&options->data))
        return FAIL(error, STATUS_BAD_INPUT,
                    "random data has no end to split; give --eval-data random and --eval-rows");
    return training ? check_evaluation(options, error) : STATUS_OK;
}

static Status check_course(const Options *options, Error *error) {
    const char *lengths[3];
    int32_t count = 0;
    for (const char *const *name = length_options; *name; name++)
        if (options_given(options, *name))
            lengths[count++] = *name;
    if (count > 1)
        return FAIL(error, STATUS_BAD_INPUT, "give --%s or --%s, not both", lengths[0], lengths[1]);
    if (options->decay_steps != AUTO && options->schedule != SCHEDULE_WSD)
        return FAIL(error, STATUS_BAD_INPUT, "--decay-steps needs --schedule wsd");
    if (options->new_phase && !options->resume)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--new-phase needs --resume: the checkpoint that the phase begins from");
    return STATUS_OK;
}

static Status check_lora(const Options *options, Error *error) {
    const char *idle = options->lora_alpha != AUTO ? "lora-alpha"
                       : options->lora_dropout > 0 ? "lora-dropout"
                       : options->lora_targets     ? "lora-targets"
                       : !options->merge           ? "merge off"
                                                   : NULL;
    if (idle && options->lora_rank == 0)
        return FAIL(error, STATUS_BAD_INPUT, "--%s needs --lora-rank, such as 8", idle);
    bool trains = options->command & (COMMAND_TRAIN | COMMAND_PLAN | COMMAND_LIBRARY);
    if (options->quantize != QUANTIZE_NONE && trains && options->lora_rank == 0 &&
        options->freeze.count == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--quantize nf4 needs --lora-rank, such as 8, since weights in 4 bits cannot "
                    "be trained");
    if (options->lora_alpha == 0)
        return FAIL(error, STATUS_BAD_INPUT, "--lora-alpha must be above 0, or nothing is learnt");
    return check_below_one("lora-dropout", options->lora_dropout, error);
}

static Status check_objective(const Options *options, Error *error) {
    Objective objective = (Objective)options->objective;
    if (options->label_field && objective != OBJECTIVE_CLASSIFY)
        return FAIL(error, STATUS_BAD_INPUT, "--label-field needs --objective classify");
    if (options->dpo_beta != DEFAULT_DPO_BETA && objective != OBJECTIVE_DPO)
        return FAIL(error, STATUS_BAD_INPUT, "--dpo-beta needs --objective dpo");
    if (!((float)options->dpo_beta > 0))
        return FAIL(error, STATUS_BAD_INPUT, "--dpo-beta must be above 0, or nothing is learnt");
    if (objective == OBJECTIVE_NEXT_TOKEN)
        return STATUS_OK;
    bool pairs = objective_sides(objective) == 2;
    const char *other = options->stream                   ? "--stream on"
                        : is_random(&options->data)       ? "--data random"
                        : is_random(&options->eval_data)  ? "--eval-data random"
                        : options->z_loss > 0             ? "--z-loss"
                        : options->completion_field       ? "--completion-field"
                        : pairs && options->text_field    ? "--text-field"
                        : !pairs && options->prompt_field ? "--prompt-field"
                                                          : NULL;
    if (other)
        return FAIL(error, STATUS_BAD_INPUT, "%s does not apply to --objective %s", other,
                    option_format(option_named("objective"), options).text);
    if (objective == OBJECTIVE_DPO && options->command == COMMAND_EVAL)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--objective dpo compares a model with the one that its run started from, "
                    "which eval does not have; give the pairs to train, as --eval-data");
    return STATUS_OK;
}

static Status check_generation(const Options *options, Error *error) {
    TRY(require(options->prompt || options->chat, options,
                "--prompt, the text to continue, or --chat", error));
    const char *idle = options->system ? "system" : options->chat_template ? "chat-template" : NULL;
    if (idle && !options->chat)
        return FAIL(error, STATUS_BAD_INPUT, "--%s needs --chat", idle);
    return STATUS_OK;
}

// The export has all that the run has changed in the model, so no such option carries over.
Status options_for_export(Options *options, const Options *chosen, const char *model,
                          Error *error) {
    TRY(options_init(options, chosen->command, error));
    options->model = model;
    options->data = chosen->data;
    options->steps = chosen->steps;
    options->eval_data = chosen->eval_data;
    options->eval_split = chosen->eval_split;
    options->eval_rows = chosen->eval_rows;
    options->objective = chosen->objective;
    options->batch_size = chosen->batch_size;
    options->packing = chosen->packing;
    options->ranks = chosen->ranks;
    options->threads = chosen->threads;
    options->device = chosen->device;
    options->precision = chosen->precision;
    options->paranoid = chosen->paranoid;
    options->out = chosen->out;
    options->offload_dir = chosen->offload_dir;
    return STATUS_OK;
}

Tuning options_tuning(const Options *options) {
    return (Tuning){
        .freeze = options->freeze.items,
        .freeze_count = options->freeze.count,
        .rank = options->lora_rank,
        .alpha = options->lora_alpha == AUTO ? (double)options->lora_rank : options->lora_alpha,
        .dropout = options->lora_dropout,
        .targets = options->lora_targets,
        .rows = options->token_rows,
        .quantizes = options->quantize == QUANTIZE_NF4,
        .objective = (Objective)options->objective,
        .beta = options->dpo_beta,
    };
}

bool options_evaluates(const Options *options) {
    return options->eval_data.count > 0 || options->eval_split > 0;
}

bool options_template_is_on(const Options *options) {
    const char *given = options->chat_template;
    return given && (strcasecmp(given, "on") == 0 || strcasecmp(given, "true") == 0);
}

bool options_resume_is_auto(const Options *options) {
    return options->resume && strcasecmp(options->resume, "auto") == 0;
}

bool options_start_at_random(const Options *options) {
    return options->from_scratch ||
           (path_exists(options->model) && !path_is_folder(options->model));
}

double options_learning_rate(const Options *options) {
    if (options->lr != AUTO)
        return options->lr;
    if (options->objective == OBJECTIVE_DPO)
        return options->lora_rank > 0 ? 1e-5 : 1e-6;
    return options->lora_rank > 0 ? 2e-4 : options_start_at_random(options) ? 6e-4 : 5e-5;
}

double options_loss_scale(const Options *options, DataType precision) {
    return options->loss_scale != AUTO ? options->loss_scale : precision == TYPE_FP16 ? 65536 : 0;
}

Status options_complete(Options *options, Error *error) {
    bool implied = options->sharding_reshards && options->reshard_after_forward == AUTO;
    if (implied)
        TRY(options_set(options, "reshard-after-forward", "on", error));
    return options->resume ? STATUS_OK : options_take_adapter(options, error);
}

Status options_check(const Options *options, Error *error) {
    if (options->command == COMMAND_REPORT)
        return require(options->runs.count > 0, options, "the folder of a run, or of several",
                       error);
    if (options->command == COMMAND_EXPORT) {
        TRY(require(options->checkpoint, options,
                    "--checkpoint: a folder such as run/checkpoints/step-100", error));
        return require(options->out, options, "--out: a folder for the model", error);
    }
    bool needs_model = options->command != COMMAND_TOKENIZE || !options->tokenizer;
    TRY(require(options->model || !needs_model, options,
                "--model: a folder, a Hub name or a config.json", error));
    if (options->command == COMMAND_GENERATE)
        TRY(check_generation(options, error));
    bool needs_data = !(options->command & (COMMAND_PLAN | COMMAND_GENERATE | COMMAND_LIBRARY));
    TRY(require(options->data.count > 0 || !needs_data, options,
                "--data: files of text, examples or tokens, or random", error));
    TRY(require(options->out || options->command != COMMAND_TRAIN, options,
                "--out: a folder for the model and its metrics", error));
    TRY(require(options->out || options->show != AUTO || options->command != COMMAND_TOKENIZE,
                options, "--out, a .npy or .jsonl file for the tokens, or --show N to print rows",
                error));
    TRY(require(options->model || options->set.count == 0, options, "--model for --set", error));
    TRY(check_course(options, error));
    if (options->overwrite && options_resume_is_auto(options))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--resume auto continues the run that --overwrite would replace; give one");
    if (options->gpu != AUTO && options->device == DEVICE_CPU)
        return FAIL(error, STATUS_BAD_INPUT, "give --gpu or --device cpu, not both");
    if (options->json && (options->explain || options->show != AUTO))
        return FAIL(error, STATUS_BAD_INPUT, "give --json or --%s, not both",
                    options->explain ? "explain" : "show");
    TRY(check_below_one("beta1", options->beta1, error));
    TRY(check_below_one("beta2", options->beta2, error));
    TRY(check_below_one("dropout", options->dropout, error));
    TRY(check_lora(options, error));
    TRY(check_objective(options, error));
    if (options->loss_scale > 0 && options->loss_scale < 0x1p-14)
        return FAIL(error, STATUS_BAD_INPUT, "--loss-scale %g is too small; 0 turns scaling off",
                    options->loss_scale);
    int64_t ranks = options->ranks == AUTO ? 1 : options->ranks;
    if (options->shard_group != AUTO && ranks % options->shard_group != 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--shard-group %" PRId64 " must divide the number of ranks, %" PRId64,
                    options->shard_group, ranks);
    PlanOptions plan;
    TRY(options_read_wrap(options->wrap, &plan, error));
    return check_data(options, error);
}
