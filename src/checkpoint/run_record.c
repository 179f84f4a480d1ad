// Writes and reads a run's record.
#include "checkpoint/run_record.h"

#include "base/path.h"
#include "base/size.h"
#include "format/json.h"
#include "options/table.h"

#include <unistd.h>

// The saved values of these do not show whether the user asked for them, so the record says.
// clang-format off
static const char *const machine_options[] = {
    "device", "ranks", "threads", "memory-limit", "micro-batch", "recompute",
    "reshard-after-forward", "forward-prefetch", "backward-prefetch", "offload"};
// clang-format on

static json_t *given_to_json(const Options *options) {
    json_t *names = json_array();
    for (int32_t index = 0; index < COUNT_OF(machine_options); index++)
        if (options_given(options, machine_options[index]))
            names = json_with_item(names, json_string(machine_options[index]));
    return names;
}

static void read_given(Options *options, const json_t *names) {
    for (int32_t index = 0; index < COUNT_OF(machine_options); index++) {
        bool listed = false;
        for (size_t at = 0; at < json_array_size(names); at++) {
            const char *name = json_string_value(json_array_get(names, at));
            listed |= name && strcmp(name, machine_options[index]) == 0;
        }
        options->given[option_named(machine_options[index]) - option_table] = listed;
    }
}

static json_t *evaluations_to_json(const EvalHistory *history) {
    // clang-format off
    return json_pack("{so so sI so sI so sI}",
        "fingerprint", json_hash(history->fingerprint),
        "initial_loss", json_real_or_null(history->initial_loss),
        "best_step", (json_int_t)history->best_step,
        "best_loss", json_real_or_null(history->best_loss),
        "latest_step", (json_int_t)history->latest_step,
        "latest_loss", json_real_or_null(history->latest_loss),
        "misses", (json_int_t)history->misses);
    // clang-format on
}

static double read_loss(Fields *fields, const char *name) {
    return field_find(fields, name) ? field_real(fields, name, 0, -INFINITY, INFINITY) : NAN;
}

static Status read_evaluations(EvalHistory *history, const json_t *object, const char *name,
                               Error *error) {
    Fields fields = {json_object_get(object, "evaluations"), name, "evaluations", STATUS_OK, error};
    history->fingerprint = json_hash_value(field_find(&fields, "fingerprint"));
    history->initial_loss = read_loss(&fields, "initial_loss");
    history->best_step = field_integer(&fields, "best_step", 0, 0, INT32_MAX);
    history->best_loss = read_loss(&fields, "best_loss");
    history->latest_step = field_integer(&fields, "latest_step", 0, 0, INT32_MAX);
    history->latest_loss = read_loss(&fields, "latest_loss");
    history->misses = field_integer(&fields, "misses", 0, 0, INT32_MAX);
    return fields.status;
}

static json_t *commits_to_json(HubPins pins) {
    json_t *object = json_object();
    for (int32_t index = 0; index < pins.count; index++)
        object =
            json_with_member(object, pins.items[index].name, json_string(pins.items[index].commit));
    return object;
}

static void read_commits(Pool *pool, HubPins *pins, json_t *object) {
    *pins = (HubPins){0};
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *commit = json_string_value(json_object_iter_value(at));
        if (hub_is_commit(commit))
            ARRAY_PUSH(pool, pins,
                       (HubPin){pool_copy_text(pool, json_object_iter_key(at)),
                                pool_copy_text(pool, commit)});
    }
}

static json_t *source_to_json(const SavedSource *source) {
    const SourcePlace *place = &source->place;
    // clang-format off
    return json_pack("{so so sI sI sI sI}",
        "fingerprint", json_hash(source->fingerprint),
        "contents", json_hash(source->contents),
        "epoch", (json_int_t)place->next.epoch,
        "row", (json_int_t)place->next.row,
        "rows", (json_int_t)place->rows,
        "tokens", (json_int_t)place->tokens);
    // clang-format on
}

static json_t *data_to_json(const RunRecord *record) {
    json_t *sources = json_array();
    for (int32_t index = 0; index < record->source_count; index++)
        sources = json_with_item(sources, source_to_json(&record->sources[index]));
    DataPosition first = record->sources[0].place.next;
    // clang-format off
    return json_pack("{so si si sI sI sI sI sI si so}",
        "fingerprint", json_hash(record->data_fingerprint),
        "rules", record->old_rules ? 1 : 2,
        "date", record->date,
        "epoch", (json_int_t)first.epoch,
        "row", (json_int_t)first.row,
        "tokens", (json_int_t)record->tokens,
        "phase_step", (json_int_t)record->phase.step,
        "phase_tokens", (json_int_t)record->phase.tokens,
        "split_length", record->split_length,
        "sources", sources);
    // clang-format on
}

static const int64_t MOST_COUNTED = (int64_t)1 << 61;

static SavedSource read_source(Fields *fields) {
    SavedSource source = {.fingerprint = json_hash_value(field_find(fields, "fingerprint")),
                          .contents = json_hash_value(field_find(fields, "contents"))};
    source.place.next.epoch = field_integer(fields, "epoch", 0, 0, MOST_COUNTED);
    source.place.next.row = field_integer(fields, "row", 0, 0, MOST_COUNTED);
    source.place.rows = field_integer(fields, "rows", 0, 0, MOST_COUNTED);
    source.place.tokens = field_integer(fields, "tokens", 0, 0, MOST_COUNTED);
    return source;
}

// Without a list of sources, the data is its own one source.
static Status read_place(RunRecord *record, Fields *data) {
    record->sources[0] = read_source(data);
    record->source_count = 1;
    record->data_fingerprint = record->sources[0].fingerprint;
    record->tokens = record->sources[0].place.tokens;
    record->phase.step = field_integer(data, "phase_step", 0, 0, INT32_MAX);
    record->phase.tokens = field_integer(data, "phase_tokens", 0, 0, MOST_COUNTED);
    record->split_length = (int32_t)field_integer(data, "split_length", 0, 0, MAX_SEQ_LEN);
    const json_t *list = field_find(data, "sources");
    if (list && (json_array_size(list) < 1 || json_array_size(list) > MAX_SOURCES))
        field_refuse(data, "sources", "must list 1 to %d sources", MAX_SOURCES);
    TRY(data->status);
    for (size_t index = 0; index < json_array_size(list); index++) {
        Fields source = {json_array_get(list, index), data->file, "sources", STATUS_OK,
                         data->error};
        record->sources[index] = read_source(&source);
        record->source_count = (int32_t)index + 1;
        TRY(source.status);
    }
    return STATUS_OK;
}

json_t *run_record_to_json(const RunRecord *record) {
    const StartingPoint *start = &record->start;
    Options as_config = record->options;
    as_config.tokens = AUTO;
    json_t *object = json_pack("{s{sb sb so} so}", "start", "random", start->random, "replaced",
                               start->replaced, "fingerprint", json_hash(start->fingerprint),
                               "options", options_to_json(&as_config));
    if (!token_rows_are_equal(&record->options.token_rows, &(TokenRows){0}))
        object =
            json_with_member(object, "token_rows", token_rows_to_json(&record->options.token_rows));
    if (record->options.adapter)
        object = json_with_member(object, "adapter_fingerprint",
                                  json_hash(record->options.adapter_fingerprint));
    if (!record->has_data)
        return object;
    char here[PATH_MAX];
    if (getcwd(here, sizeof here))
        object = json_with_member(object, "working_folder", json_path(here));
    object = json_with_member(object, "given", given_to_json(&record->options));
    json_t *past = json_array();
    for (int32_t index = 0; index < record->past.count; index++)
        past = json_with_item(past, stamp_to_json(record->past.items[index]));
    object = json_with_member(object, "past", past);
    if (record->hub_commits.count > 0)
        object = json_with_member(object, "hub_commits", commits_to_json(record->hub_commits));
    if (record->evaluations.fingerprint != 0)
        object = json_with_member(object, "evaluations", evaluations_to_json(&record->evaluations));
    if (record->evaluates_by_path)
        object = json_with_member(object, "evaluates_by_path", json_true());
    if (record->options.tokens != AUTO)
        object = json_with_member(object, "token_budget", json_integer(record->options.tokens));
    return json_with_member(object, "data", data_to_json(record));
}

Status run_record_read(RunRecord *record, json_t *object, const char *name, Error *error) {
    Status status = options_from_json(&record->options, json_object_get(object, "options"), error);
    const json_t *budget = json_object_get(object, "token_budget");
    if (status == STATUS_OK && budget)
        status = option_parse_json(option_named("tokens"), &record->options, budget, error);
    if (status != STATUS_OK) {
        error_prefix(error, "%s", name);
        return status;
    }
    Fields data = {json_object_get(object, "data"), name, "data", STATUS_OK, error};
    record->has_data = json_is_object(data.object);
    if (!record->options.model)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s does not record a run of shardline train, so it cannot be resumed", name);
    read_given(&record->options, json_object_get(object, "given"));
    const char *folder = json_string_value(json_object_get(object, "working_folder"));
    record->working_folder = folder ? pool_copy_text(&record->options.pool, folder) : NULL;
    const json_t *past = json_object_get(object, "past");
    record->past = (Stamps){0};
    for (size_t index = 0; index < json_array_size(past); index++)
        ARRAY_PUSH(&record->options.pool, &record->past,
                   stamp_from_json(json_array_get(past, index)));
    read_commits(&record->options.pool, &record->hub_commits,
                 json_object_get(object, "hub_commits"));
    TRY(POOL_STATUS(&record->options.pool, error));
    TRY(read_evaluations(&record->evaluations, object, name, error));
    TRY(token_rows_from_json(&record->options.pool, &record->options.token_rows,
                             json_object_get(object, "token_rows"), name, error));
    record->options.adapter_fingerprint =
        json_hash_value(json_object_get(object, "adapter_fingerprint"));
    const json_t *start = json_object_get(object, "start");
    record->start = (StartingPoint){
        .random = start ? json_is_true(json_object_get(start, "random"))
                        : options_start_at_random(&record->options),
        .replaced = json_is_true(json_object_get(start, "replaced")),
        .fingerprint = json_hash_value(json_object_get(start, "fingerprint")),
    };
    record->evaluates_by_path = json_is_true(json_object_get(object, "evaluates_by_path"));
    record->old_rules = field_integer(&data, "rules", 1, 1, INT32_MAX) == 1;
    if (record->old_rules && record->has_data) // no stream had start tokens then
        TRY(options_set(&record->options, "bos", "off", error));
    record->date = (int32_t)field_integer(&data, "date", 0, 0, 99991231);
    return read_place(record, &data);
}
