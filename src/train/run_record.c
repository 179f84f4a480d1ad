// Writes and reads a run's record, and holds the rules for each option that changes on resuming.
#include "train/run_record.h"

#include "base/size.h"
#include "format/json.h"
#include "train/option_table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

// Neither kind may change. The first decide what the saved state means, and the second what the
// command's place in its data does.
static const char *const state_options[] = {"optimizer", "lora-rank", "lora-alpha", "lora-targets",
                                            NULL};
static const char *const loop_options[] = {"from-scratch", "seq-len",  "batch-size", "shuffle",
                                           "seed",         "overlong", NULL};

static const char *const stated_options[] = {"steps",
                                             "lr",
                                             "beta1",
                                             "beta2",
                                             "adam-eps",
                                             "weight-decay",
                                             "schedule",
                                             "warmup-steps",
                                             "min-lr-ratio",
                                             "clip",
                                             "dropout",
                                             "lora-dropout",
                                             "precision",
                                             "loss-scale",
                                             "reduce-precision",
                                             "export-precision",
                                             "packing",
                                             NULL};

json_t *run_record_to_json(const Options *options, uint64_t data_fingerprint,
                           DataPosition position) {
    char fingerprint[17];
    snprintf(fingerprint, sizeof fingerprint, "%016" PRIx64, data_fingerprint);
    json_t *record = options->command == COMMAND_LIBRARY
                         ? json_object()
                         : json_pack("{s{ss sI sI}}", "data", "fingerprint", fingerprint, "epoch",
                                     (json_int_t)position.epoch, "row", (json_int_t)position.row);
    return json_with_member(record, "options", options_to_json(options));
}

// An option that only a later release knows is passed over.
static Status read_options(Options *options, json_t *object, Error *error) {
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *name = json_object_iter_key(at);
        const Option *option = NULL;
        if (option_find(name, COMMAND_TRAIN, &option, error) == STATUS_OK)
            TRY(options_set_json(options, name, json_object_iter_value(at), error));
    }
    return STATUS_OK;
}

Status run_record_read(RunRecord *record, json_t *object, const char *name, Error *error) {
    TRY(options_init(&record->options, COMMAND_TRAIN, error));
    Status status = read_options(&record->options, json_object_get(object, "options"), error);
    if (status != STATUS_OK) {
        error_prefix(error, "%s", name);
        return status;
    }
    Fields data = {json_object_get(object, "data"), name, "data", STATUS_OK, error};
    record->has_data = json_is_object(data.object);
    if (!record->options.model)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s does not record a run of shardline train, so it cannot be resumed", name);
    record->data_fingerprint = strtoull(field_text(&data, "fingerprint", ""), NULL, 16);
    record->position.epoch = field_integer(&data, "epoch", 0, 0, INT32_MAX);
    record->position.row = field_integer(&data, "row", 0, 0, INT64_MAX / 2);
    return data.status;
}

static void adopt(int64_t *option, int64_t saved) {
    if (*option == AUTO)
        *option = saved;
}

static void adopt_real(double *option, double saved) {
    if (*option == AUTO)
        *option = saved;
}

// Their defaults depend on --model and on the device, and either may have changed.
void run_record_adopt_training(Options *options, const Options *saved) {
    if (!options->tokenizer)
        options->tokenizer = saved->tokenizer;
    if (!options->end_token)
        options->end_token = saved->end_token;
    if (!options->text_field && !options->prompt_field && !options->completion_field) {
        options->text_field = saved->text_field;
        options->prompt_field = saved->prompt_field;
        options->completion_field = saved->completion_field;
    }
    if (options->epochs == AUTO)
        adopt(&options->steps, saved->steps);
    adopt(&options->seq_len, saved->seq_len);
    adopt(&options->precision, saved->precision);
    adopt(&options->export_precision, saved->export_precision);
    adopt_real(&options->lr, saved->lr);
    adopt_real(&options->dropout, saved->dropout);
    adopt_real(&options->lora_alpha, saved->lora_alpha);
    if (!options->lora_targets)
        options->lora_targets = saved->lora_targets;
    if (options->precision == saved->precision)
        adopt_real(&options->loss_scale, saved->loss_scale);
}

void run_record_adopt_plan(Options *options, const Options *saved) {
    adopt(&options->micro_batch, saved->micro_batch);
    if (options->recompute == AUTO && !options->recompute_modules &&
        options->recompute_group == saved->recompute_group) {
        options->recompute = saved->recompute;
        options->recompute_modules = saved->recompute_modules;
    }
    if (options->sharding != saved->sharding)
        return;
    adopt(&options->reshard_after_forward, saved->reshard_after_forward);
    adopt(&options->forward_prefetch, saved->forward_prefetch);
    adopt(&options->backward_prefetch, saved->backward_prefetch);
    adopt(&options->offload, saved->offload);
}

typedef struct {
    OptionText before, after;
} Change;

// 0.001 reads better than all its digits, unless that hides the change.
static void shorten_reals(Change *change) {
    Change brief = *change;
    if (strcmp(brief.before.text, "auto") != 0)
        snprintf(brief.before.text, sizeof brief.before.text, "%.12g",
                 strtod(change->before.text, NULL));
    snprintf(brief.after.text, sizeof brief.after.text, "%.12g", strtod(change->after.text, NULL));
    if (strcmp(brief.before.text, brief.after.text) != 0)
        *change = brief;
}

static bool find_change(const char *name, const Options *options, const Options *saved,
                        Change *change) {
    const Option *option = NULL;
    Error ignored;
    if (option_find(name, COMMAND_TRAIN, &option, &ignored) != STATUS_OK)
        return false;
    *change = (Change){option_format(option, saved), option_format(option, options)};
    bool changed = strcmp(change->before.text, change->after.text) != 0;
    if (changed && option->kind == VALUE_REAL)
        shorten_reals(change);
    return changed;
}

static bool same_list(const TextList *a, const TextList *b) {
    for (int32_t i = 0; a->count == b->count && i < a->count; i++)
        if (strcmp(a->items[i], b->items[i]) != 0)
            return false;
    return a->count == b->count;
}

static void list_changes(const char *const *names, const Options *options, const Options *saved,
                         char *list, size_t size) {
    for (const char *const *option = names; *option; option++) {
        Change change;
        size_t used = strlen(list);
        if (find_change(*option, options, saved, &change))
            snprintf(list + used, size - used, "%s--%s %.24s (not %.24s)", used ? ", " : "",
                     *option, change.before.text, change.after.text);
    }
}

Status run_record_refuse_changes(const Options *options, const Options *saved, const char *name,
                                 Error *error) {
    char list[512] = "";
    if (options->command != COMMAND_LIBRARY)
        list_changes(loop_options, options, saved, list, sizeof list);
    list_changes(state_options, options, saved, list, sizeof list);
    if (!*list && !same_list(&options->freeze, &saved->freeze))
        snprintf(list, sizeof list, "%s --freeze", saved->freeze.count > 0 ? "another" : "no");
    if (!*list)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s was trained with %s, which cannot change on resuming; give the same, or start "
                "a new run from its exported model",
                name, list);
}

int32_t run_record_state_changes(const Options *options, const Options *saved,
                                 const Progress *progress) {
    int32_t count = 0;
    for (const char *const *option = stated_options; *option; option++) {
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
