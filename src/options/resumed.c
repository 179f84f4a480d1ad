// Which options a resumed run takes over, which it may change, and which it may not.
#include "options/resumed.h"

#include "base/hash.h"
#include "base/path.h"
#include "base/size.h"
#include "base/text.h"
#include "hub/address.h"
#include "model/config_changes.h"
#include "options/table.h"

#include <stdio.h>
#include <unistd.h>

// clang-format off
// These decide what the saved state means, so they may not change.
static const char *const state_options[] = {
    "optimizer", "lora-rank", "lora-alpha", "lora-targets", NULL};

// Nor may this, which decides the weights that were adapted. It is in the graph's hash.
static const char *const weight_options[] = {"quantize", NULL};

// These decide what the saved place in the data means, so the command may not change them.
static const char *const loop_options[] = {
    "from-scratch", "seq-len", "batch-size", "shuffle", "seed", "overlong", NULL};

// Neither may it change the loss, which is in the run's id only where it is not the default.
static const char *const loss_options[] = {"objective", NULL};

// A new phase has a place in the data of its own, so it may change these of them.
static const char *const phase_options[] = {"seq-len", "batch-size", "shuffle", "overlong", NULL};

// These alter the training, so a change is stated.
static const char *const stated_options[] = {
    "steps", "lr", "beta1", "beta2", "adam-eps", "weight-decay", "schedule", "warmup-steps",
    "min-lr-ratio", "clip", "dropout", "lora-dropout", "precision", "loss-scale",
    "reduce-precision", "export-precision", "packing", NULL};

// So do these, but they are in the run's id only where they are used.
static const char *const optional_options[] = {"decay-steps", "z-loss", "state-precision", NULL};

// So does this, where the objective is DPO.
static const char *const dpo_options[] = {"dpo-beta", NULL};

// These decide where the run ends, which step it exports, or only how sums round. A change is
// stated, and they are no part of the run's id.
static const char *const unhashed_options[] = {"keep-best", "patience", "deterministic", NULL};

// These belong to one command, not to the run.
static const char *const passing_options[] = {
    "out", "overwrite", "resume", "stop-after", "trace", "epochs", "new-phase", NULL};
// clang-format on

static const char *const field_options[] = {"text-field", "prompt-field", "completion-field", NULL};

static const char *const example_options[] = {"prompt-field", "completion-field", "overlong", NULL};

bool options_take_other_data(const Options *options, const Options *saved) {
    return options->new_phase && options->data.count > 0 &&
           !option_is_same(option_named("data"), options, saved);
}

// Whether the saved value still means what it did, given what the user has changed. The planner's
// choices may no longer fit, so they are left to options_with_saved_plan.
static bool carries_over(const char *name, const Options *given, const Options *saved) {
    if (text_is_among(name, passing_options) || text_is_among(name, planned_options))
        return false;
    if (given->stream && !saved->stream &&
        (text_is_among(name, example_options) ||
         (strcmp(name, "chat-template") == 0 && options_template_is_on(saved))))
        return false;
    if (text_is_among(name, field_options))
        return !given->text_field && !given->prompt_field && !given->completion_field;
    if (text_is_among(name, length_options)) // a number of tokens outlasts a change of batch size
        return given->steps == AUTO && given->epochs == AUTO && given->tokens == AUTO &&
               (strcmp(name, "tokens") == 0 || saved->tokens == AUTO);
    if (strcmp(name, "decay-steps") == 0)
        return !options_given(given, "schedule") || given->schedule == SCHEDULE_WSD;
    if (given->new_phase && strcmp(name, "eval-split") == 0)
        return given->eval_data.count == 0;
    if (given->new_phase && strcmp(name, "eval-data") == 0)
        return given->eval_split == 0;
    if (strcmp(name, "data-weights") == 0)
        return !options_take_other_data(given, saved);
    if (strcmp(name, "eval-every") == 0)
        return saved->eval_every != 0;
    if (strcmp(name, "loss-scale") == 0)
        return given->precision == AUTO || given->precision == saved->precision;
    if (text_is_among(name, (const char *const[]){"ranks", "threads", "shard-group", NULL}))
        return given->ranks == saved->ranks;
    if (strcmp(name, "memory-limit") == 0)
        return given->device == AUTO || given->device == saved->device;
    return true;
}

// A saved path or pattern, as it is reached from today's working folder. NULL when memory runs out.
static const char *locate_path(const char *path, const char *folder, Pool *pool) {
    if (*path == '/' || !folder || (path_lies_within(".", folder) && path_lies_within(folder, ".")))
        return path;
    const char *there = pool_format(pool, "%s/%s", folder, path);
    return !there || path_matches_any(there) ? there : path;
}

static void locate(const Option *option, Options *options, const char *saved_in) {
    void *field = (char *)options + option->offset;
    if (option->kind == VALUE_TEXT) {
        const char **path = field;
        *path = locate_path(*path, saved_in, &options->pool);
        return;
    }
    Names saved = *(Names *)field;
    *(Names *)field = (Names){0};
    for (int32_t index = 0; index < saved.count; index++)
        ARRAY_PUSH(&options->pool, (Names *)field,
                   locate_path(saved.items[index], saved_in, &options->pool));
}

// Unless the evaluation decides the result, the run need not wait for its files.
static Status drop_lost_eval_data(Options *options, const Options *given, const Progress *progress,
                                  Error *error) {
    for (int32_t index = 0; given->eval_data.count == 0 && index < options->eval_data.count;
         index++) {
        const char *path = options->eval_data.items[index];
        if (path_matches_any(path) || hub_is_address(path) || strcmp(path, "random") == 0)
            continue;
        if (options->keep_best || options->patience > 0)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s has gone, and --%s needs it; give its new place as --eval-data, or go "
                        "on with --keep-best=off --patience 0",
                        path, options->keep_best ? "keep-best" : "patience");
        progress_note(progress, "%s has gone, so the run goes on without --eval-data", path);
        TRY(option_reset(option_named("eval-data"), options, error));
        options->eval_every = given->eval_every;
        options->eval_rows = given->eval_rows;
    }
    return STATUS_OK;
}

// A scheduler's scratch folder goes with its job.
static bool can_be_made(const char *folder) {
    char parent[PATH_MAX];
    path_parent(parent, folder);
    return access(path_exists(folder) ? folder : parent, W_OK | X_OK) == 0;
}

static const char *last_change_of_field(Names changes, const char *change) {
    for (int32_t index = changes.count - 1; index >= 0; index--)
        if (config_changes_name_one_field(changes.items[index], change))
            return changes.items[index];
    return "";
}

// The saved changes come first, and then those of the command that differ from them.
static void merge_config_changes(Options *merged, const Options *given, const Options *saved) {
    merged->set = (Names){0};
    for (int32_t index = 0; index < saved->set.count; index++)
        ARRAY_PUSH(&merged->pool, &merged->set, saved->set.items[index]);
    for (int32_t index = 0; index < given->set.count; index++) {
        const char *change = given->set.items[index];
        if (strcmp(last_change_of_field(given->set, change),
                   last_change_of_field(saved->set, change)) != 0 ||
            !strchr(change, '='))
            ARRAY_PUSH(&merged->pool, &merged->set, change);
    }
}

Status options_merge(Options *merged, const Options *given, const Options *saved,
                     const char *saved_in, const Progress *progress, Error *error) {
    static const char *const paths[] = {"model",     "tokenizer",   "data",
                                        "eval-data", "offload-dir", NULL};
    *merged = *given;
    merged->pool = (Pool){0};
    merged->token_rows = saved->token_rows;
    merged->adapter_fingerprint = saved->adapter_fingerprint;
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (!option_is_open(option, given) || option_is_open(option, saved) ||
            !carries_over(option->name, given, saved))
            continue;
        option_borrow(option, merged, saved);
        merged->given[option - option_table] = true;
        if (text_is_among(option->name, paths))
            locate(option, merged, saved_in);
    }
    merge_config_changes(merged, given, saved);
    TRY(POOL_STATUS(&merged->pool, error));
    if (!given->offload_dir && merged->offload_dir && !can_be_made(merged->offload_dir))
        TRY(option_reset(option_named("offload-dir"), merged, error));
    return drop_lost_eval_data(merged, given, progress, error);
}

static void adopt(const char *name, Options *options, const Options *saved, bool all) {
    const Option *option = option_named(name);
    bool given = options_given(saved, name);
    if (*(const int64_t *)option_field(option, options) != AUTO || !(all || given))
        return;
    option_borrow(option, options, saved);
    options->given[option - option_table] = given;
}

Options options_with_saved_plan(const Options *options, const Options *saved, bool all) {
    Options copy = *options;
    adopt("micro-batch", &copy, saved, all);
    if (copy.recompute == AUTO && !copy.recompute_modules &&
        copy.recompute_group == saved->recompute_group) {
        adopt("recompute", &copy, saved, all);
        copy.recompute_modules = copy.recompute == AUTO ? NULL : saved->recompute_modules;
    }
    if (copy.sharding == saved->sharding) {
        adopt("reshard-after-forward", &copy, saved, all);
        adopt("forward-prefetch", &copy, saved, all);
        adopt("backward-prefetch", &copy, saved, all);
        adopt("offload", &copy, saved, all);
    }
    return copy;
}

typedef struct {
    OptionText before, after;
} Change;

// 0.001 reads better than all its digits, unless that hides the change.
static bool find_change(const char *name, const Options *options, const Options *saved,
                        Change *change) {
    const Option *option = option_named(name);
    *change =
        (Change){option_format_briefly(option, saved), option_format_briefly(option, options)};
    if (strcmp(change->before.text, change->after.text) == 0)
        *change = (Change){option_format(option, saved), option_format(option, options)};
    return strcmp(change->before.text, change->after.text) != 0;
}

static void list_changes(const char *const *names, const Options *options, const Options *saved,
                         char *list, size_t size) {
    for (const char *const *option = names; *option; option++) {
        Change change;
        if (!(options->new_phase && text_is_among(*option, phase_options)) &&
            find_change(*option, options, saved, &change))
            text_append(list, size, "%s--%s %.24s (not %.24s)", *list ? ", " : "", *option,
                        change.before.text, change.after.text);
    }
}

// A trainer of the library need not have a run's adapter, only the same parameters.
static const char *find_changed_list(const Options *options, const Options *saved, bool has_data) {
    static const char *const names[] = {"freeze", "train-tokens", "adapter"};
    for (int32_t index = 0; index < (has_data ? COUNT_OF(names) : 1); index++)
        if (!option_is_same(option_named(names[index]), options, saved))
            return names[index];
    if (token_rows_are_equal(&options->token_rows, &saved->token_rows))
        return NULL;
    return options->token_rows.vocabulary != saved->token_rows.vocabulary ? "adapter"
                                                                          : "train-tokens";
}

static Status refuse_config_changes(const Options *options, const Options *saved, const char *name,
                                    Error *error) {
    for (int32_t index = saved->set.count; index < options->set.count; index++) {
        const char *change = options->set.items[index];
        if (!config_change_is_of_length(change))
            return FAIL(error, STATUS_BAD_INPUT,
                        "--set %s is not what %s was trained with, and a run keeps its model; "
                        "leave it out, or start a new run",
                        change, name);
        if (!options->new_phase)
            return FAIL(
                error, STATUS_BAD_INPUT,
                "--set %s is not what %s was trained with; leave it out, or add --new-phase",
                change, name);
    }
    return STATUS_OK;
}

static bool changes_any(const char *const *names, const Options *options, const Options *saved) {
    for (const char *const *name = names; *name; name++)
        if (!option_is_same(option_named(*name), options, saved))
            return true;
    return false;
}

bool options_change_config(const Options *options, const Options *saved) {
    return options->set.count > saved->set.count;
}

bool options_change_phase(const Options *options, const Options *saved) {
    return changes_any(phase_options, options, saved) || options_change_config(options, saved);
}

Status options_refuse_changes(const Options *options, const Options *saved, bool has_data,
                              const char *name, Error *error) {
    char list[512] = "";
    if (has_data) {
        list_changes(loss_options, options, saved, list, sizeof list);
        list_changes(loop_options, options, saved, list, sizeof list);
    }
    Options own = *options;
    if (!has_data && (options->adapter || saved->adapter)) // the parameters' names are compared
        own.lora_targets = saved->lora_targets;
    list_changes(state_options, &own, saved, list, sizeof list);
    list_changes(weight_options, options, saved, list, sizeof list);
    const char *changed = find_changed_list(options, saved, has_data);
    if (!*list && changed)
        snprintf(list, sizeof list, "%s --%s",
                 !has_data || option_texts(option_named(changed), saved).count > 0 ? "another"
                                                                                   : "no",
                 changed);
    if (!*list)
        return has_data ? refuse_config_changes(options, saved, name, error) : STATUS_OK;
    own.new_phase = true;
    bool phase_would_do = has_data && !options->new_phase &&
                          options_refuse_changes(&own, saved, true, name, error) == STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s was trained with %s, which cannot change on resuming; give the same, or %s",
                name, list,
                phase_would_do ? "add --new-phase" : "start a new run from its exported model");
}

static int32_t note_changes(const char *const *names, const Options *options, const Options *saved,
                            const Progress *progress) {
    int32_t count = 0;
    for (const char *const *option = names; *option; option++) {
        Change change;
        if (!find_change(*option, options, saved, &change))
            continue;
        bool spans = strcmp(*option, "steps") == 0;
        progress_note(progress, "Changed  --%s from %s to %s%s", *option, change.before.text,
                      change.after.text, spans ? ", and with it the schedule" : "");
        count++;
    }
    return count;
}

int32_t options_note_changes(const Options *options, const Options *saved,
                             const Progress *progress) {
    int32_t count = options->new_phase ? note_changes(phase_options, options, saved, progress) : 0;
    count += note_changes(stated_options, options, saved, progress);
    count += note_changes(optional_options, options, saved, progress);
    count += note_changes(dpo_options, options, saved, progress);
    return count + note_changes(unhashed_options, options, saved, progress);
}

static bool is_used(const Option *option, const Options *options) {
    const void *field = option_field(option, options);
    return option->kind == VALUE_CHOICE ? *(const int64_t *)field > 0 : *(const double *)field > 0;
}

// Checkpoints store the hash, so the lists keep their order. At a constant learning rate, a longer
// run passes through the shorter one's weights.
uint64_t options_hash_training(const Options *options, uint64_t hash) {
    const char *const *const kinds[] = {state_options, loop_options, stated_options};
    for (int32_t kind = 0; kind < COUNT_OF(kinds); kind++)
        for (const char *const *name = kinds[kind]; *name; name++)
            if (strcmp(*name, "export-precision") != 0 &&
                (strcmp(*name, "steps") != 0 || options->schedule != SCHEDULE_CONSTANT))
                hash = hash_text(option_format(option_named(*name), options).text, hash);
    for (const char *const *name = optional_options; *name; name++)
        if (is_used(option_named(*name), options))
            hash =
                hash_text(option_format(option_named(*name), options).text, hash_text(*name, hash));
    if (options->objective != OBJECTIVE_NEXT_TOKEN)
        for (const char *const *name = (const char *const[]){"objective", "dpo-beta", NULL}; *name;
             name++)
            hash = hash_text(option_format(option_named(*name), options).text, hash);
    for (int32_t index = 0; index < options->freeze.count; index++)
        hash = hash_text(options->freeze.items[index], hash);
    for (int32_t index = 0; index < options->train_tokens.count; index++)
        hash = hash_text(options->train_tokens.items[index], hash);
    hash ^= options->adapter_fingerprint;
    return hash;
}
