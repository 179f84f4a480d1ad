// Has the ranks prepare the data together, and checks that all have the same.
#include "engine/feeding/datasets.h"

#include "base/size.h"
#include "engine/feeding/chat_template.h"
#include "engine/machine.h"
#include "engine/ranks.h"

#include <inttypes.h>
#include <time.h>

enum { FILES_BESIDE_DATA = 1000, FILES_OF_A_SOURCE = 4 }; // that may be open

typedef struct {
    ModelFiles *model;
    DatasetOptions *dataset;
} TokenizerSearch;

static Status find_tokenizer(void *context, bool lead, Error *error) {
    ModelFiles *model = ((TokenizerSearch *)context)->model;
    DatasetOptions *dataset = ((TokenizerSearch *)context)->dataset;
    TokenizerNeed need = TOKENIZER_UNUSED;
    TRY(dataset_needs_tokenizer(dataset, &need, error));
    if (need == TOKENIZER_UNUSED || dataset->tokenizer.path)
        return STATUS_OK;
    TRY(need == TOKENIZER_NEEDED ? model_files_fetch_tokenizer(model, lead, error)
                                 : model_files_try_tokenizer(model, lead, NULL, error));
    dataset->tokenizer.path = model->source.folder;
    if (!dataset->tokenizer.path && need == TOKENIZER_NEEDED)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has text, but %s has no tokenizer; give --tokenizer a folder, a "
                    "tokenizer.json or bytes",
                    dataset->option, model->options->model);
    return STATUS_OK;
}

static int64_t most_threads(const Options *options) {
    return options->threads == AUTO ? INT32_MAX : options->threads;
}

// Which source of --data or of --eval-data.
typedef struct {
    bool for_eval;
    int32_t index;
} Which;

static const Mixture *mixture_for(const Datasets *datasets, bool for_eval) {
    return for_eval ? &datasets->eval_data : &datasets->data;
}

static void list_sources(Mixture *mixture, Names paths, bool apart) {
    for (int32_t i = 0; i < (apart ? paths.count : size_min(paths.count, 1)); i++)
        if (names_find(paths, paths.items[i]) == i)
            mixture->sources[mixture->count++] = (MixedSource){paths.items[i], .weight = 1};
}

static void list_all_sources(Datasets *datasets) {
    const Options *options = datasets->model->options;
    bool weighted = options->data_weights.count > 0;
    list_sources(&datasets->data, options->data, weighted);
    if (options->eval_split > 0)
        datasets->eval_data = datasets->data;
    list_sources(&datasets->eval_data, options->eval_data,
                 options->eval_data.count <= MAX_SOURCES && !datasets->joins_eval_data &&
                     names_find(options->eval_data, "random") < 0);
    double weights[MAX_SOURCES];
    options_read_weights(options, weights);
    if (weighted)
        mixture_set_weights(&datasets->data, weights);
}

// `cache` is room for the path that `dataset` refers to.
static Status describe_data(const Datasets *datasets, Which which, char cache[PATH_MAX],
                            DatasetOptions *dataset, Error *error) {
    const ModelFiles *model = datasets->model;
    const Options *options = model->options;
    bool for_eval = which.for_eval;
    const Names *paths = for_eval ? &options->eval_data : &options->data;
    const Mixture *mixture = mixture_for(datasets, for_eval);
    bool apart = mixture->count > 1;
    TRY(machine_cache_folder("token-cache", datasets->cache_fallback, cache, error));
    int64_t longest = size_min(model->facts.max_positions, MAX_SEQ_LEN);
    TokenizerOptions tokenizer = model_files_tokenizer(model);
    tokenizer.path = model_files_given_tokenizer(model);
    *dataset = (DatasetOptions){
        .arguments = apart ? &mixture->sources[which.index].name : paths->items,
        .argument_count = apart ? 1 : paths->count,
        .choice = data_sources_choice(&datasets->sources, options, for_eval),
        .option = for_eval ? "--eval-data" : "--data",
        .excluded_folder = options->out,
        .cache_folder = cache,
        .tokenizer = tokenizer,
        .vocabulary = (int32_t)model->facts.vocabulary,
        .token_type = options->token_type == AUTO ? TOKEN_AUTO : (TokenType)options->token_type,
        .without_bos = options->bos != AUTO,
        .row_length = (int32_t)(datasets->length == AUTO ? longest : datasets->length),
        .objective = (Objective)options->objective,
        .padding_token = model->facts.padding_token,
        .stream = options->stream,
        .suggests_stream = !for_eval && !datasets->saved_fingerprint && options->model &&
                           options_start_at_random(options),
        .fields = {options->text_field, options->prompt_field, options->completion_field,
                   options->label_field},
        .overlong = options->overlong == AUTO ? OVERLONG_SPLIT : (Overlong)options->overlong,
        .ignored_fields = options->ignore_fields,
        .bad_rows = (BadRows)options->bad_rows,
        .chat = {options->chat_template != NULL, model->chat_template, datasets->date},
        .split = {options->eval_split, .seed = (uint64_t)options->seed,
                  .row_length = datasets->split_length},
        .siblings = (int32_t)size_max(0, datasets->data.count + datasets->eval_data.count - 2),
        .seed = for_eval ? ~(uint64_t)options->seed : (uint64_t)options->seed,
        .threads = (int32_t)size_min(machine_rank_threads(1, false), // while the others wait
                                     most_threads(options) * model->world->local_size),
        .old_rules = datasets->old_rules,
    };
    return STATUS_OK;
}

// What the data was made from decides the tokens at which the exported model stops.
static void note_origins(ModelFiles *model, const DatasetOptions *dataset, DatasetFacts facts,
                         bool for_eval) {
    model->has_text |= facts.origins.tokenized;
    if (facts.origins.chats && !for_eval) {
        model->end_token.ends_turns = true;
        model->end_token.turn_end = facts.origins.turn_end;
        model->end_token.call_end = facts.origins.call_end;
    }
    model->end_token.keeps_name |= facts.origins.names_end_token;
    if (dataset->tokenizer.end_token && !facts.examples && !facts.origins.tokenized)
        progress_note(model->progress, "--end-token is not added to %s, which has no text",
                      dataset->option);
}

// Not collective. Examples have this in their summary.
static void note_skipped(const ModelFiles *model, const char *option, DatasetFacts facts) {
    if (!facts.examples && facts.origins.skipped > 0)
        progress_note(model->progress, "%s: %" PRId64 " bad row%s skipped", option,
                      facts.origins.skipped, facts.origins.skipped == 1 ? "" : "s");
}

// Fills the cache, and gives `dataset` its tokenizer.
static Status prepare_data(ModelFiles *model, DatasetOptions *dataset, Helper *helper,
                           Error *error) {
    TRY(ranks_take_turns(model->world, find_tokenizer, &(TokenizerSearch){model, dataset}, error));
    Crew crew;
    TRY(ranks_form_crew(model->world, &crew, error));
    crew.threads = (int32_t)size_min(crew.threads, most_threads(model->options));
    DatasetOptions together = *dataset;
    together.crew = &crew;
    together.helper = helper;
    TRY(dataset_prepare(&together, model->progress, error));
    machine_return_memory();
    return STATUS_OK;
}

// Not collective.
static Status open_prepared(Datasets *datasets, Which which, DatasetOptions dataset, Error *error) {
    ModelFiles *model = datasets->model;
    Dataset **held_out = &datasets->eval_data.sources[which.index].dataset;
    Dataset **opened = which.for_eval ? held_out : &datasets->data.sources[which.index].dataset;
    TRY(dataset_open(opened, &dataset, error));
    note_origins(model, &dataset, dataset_facts(*opened), which.for_eval);
    note_skipped(model, dataset.option, dataset_facts(*opened));
    dataset.split.held_out = true;
    return model->options->eval_split > 0 ? dataset_open(held_out, &dataset, error) : STATUS_OK;
}

static Status blame(const Datasets *datasets, Which which, Status status, Error *error) {
    const Mixture *mixture = mixture_for(datasets, which.for_eval);
    const char *name = mixture->sources[which.index].name;
    if (status == STATUS_BAD_INPUT && mixture->count > 1 && !strstr(error->message, name))
        error_prefix(error, "%s", name);
    return status;
}

// Finds the source's files. A stream waits until --seq-len is known.
static Status can_open(const Datasets *datasets, Which which, bool *can, Error *error) {
    const World *world = datasets->model->world;
    char cache[PATH_MAX];
    DatasetOptions dataset;
    Status status = describe_data(datasets, which, cache, &dataset, error);
    if (status == STATUS_OK)
        status = dataset_holds_examples(&dataset, can, error);
    TRY(blame(datasets, which, world_agree(world, status, error), error));
    return ranks_compare(world, *can, which.for_eval ? "tokens in --eval-data" : "tokens in --data",
                         error);
}

static Status open_dataset(Datasets *datasets, Which which, Helper *helper, Error *error) {
    ModelFiles *model = datasets->model;
    bool can = datasets->length != AUTO;
    if (mixture_for(datasets, which.for_eval)->sources[which.index].dataset)
        return STATUS_OK;
    if (!can)
        TRY(can_open(datasets, which, &can, error));
    if (!can)
        return STATUS_OK;
    char cache[PATH_MAX];
    DatasetOptions dataset;
    TRY(world_agree(model->world, describe_data(datasets, which, cache, &dataset, error), error));
    TRY(prepare_data(model, &dataset, helper, error));
    return world_agree(model->world, open_prepared(datasets, which, dataset, error), error);
}

static Status open_sources(Datasets *datasets, bool for_eval, Helper *helper, Error *error) {
    for (Which which = {for_eval, 0}; which.index < mixture_for(datasets, for_eval)->count;
         which.index++)
        TRY(blame(datasets, which, open_dataset(datasets, which, helper, error), error));
    return STATUS_OK;
}

// The eval data is the smaller, so its faults show sooner.
static Status open_data(Datasets *datasets, Error *error) {
    const ModelFiles *model = datasets->model;
    Helper helper = {0};
    Status status =
        model->options->eval_split > 0 ? STATUS_OK : open_sources(datasets, true, &helper, error);
    if (status == STATUS_OK)
        status = open_sources(datasets, false, &helper, error);
    helper_close(&helper);
    TRY(status);
    bool lacks_chats = datasets->data.count > 0 && !model->end_token.ends_turns &&
                       options_template_is_on(model->options);
    status = lacks_chats ? FAIL(error, STATUS_BAD_INPUT,
                                "--chat-template on is for rows with messages, or with a prompt "
                                "and a completion, and --data has none; leave the option out")
                         : STATUS_OK;
    return world_agree(model->world, status, error);
}

// Those of the sources that are open so far.
static DatasetFacts facts_so_far(const Mixture *mixture) {
    Mixture open = {.weighted = mixture->weighted};
    for (int32_t i = 0; i < mixture->count; i++)
        if (mixture->sources[i].dataset)
            open.sources[open.count++] = mixture->sources[i];
    return mixture_facts(&open);
}

static uint64_t fingerprint(const Mixture *mixture) {
    return facts_so_far(mixture).fingerprint;
}

static Status compare_data(const Datasets *datasets, Error *error) {
    TRY(ranks_compare(datasets->model->world, fingerprint(&datasets->data), "tokens in --data",
                      error));
    return ranks_compare(datasets->model->world, fingerprint(&datasets->eval_data),
                         "tokens in --eval-data", error);
}

static Status check_stream(const Options *options, Error *error) {
    const char *unfit = options->prompt_field             ? "prompt-field"
                        : options->completion_field       ? "completion-field"
                        : options->overlong != AUTO       ? "overlong"
                        : options_template_is_on(options) ? "chat-template on"
                                                          : NULL;
    if (options->stream && unfit)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s is for examples, but --stream on joins whole texts into one stream; "
                    "leave one of them out",
                    unfit);
    return STATUS_OK;
}

Status datasets_find_files(Datasets *datasets, Pool *pool, DataFiles *files, Error *error) {
    char cache[PATH_MAX];
    DatasetOptions dataset;
    TRY(data_sources_fetch(&datasets->sources, datasets->model, error));
    TRY(describe_data(datasets, (Which){0}, cache, &dataset, error));
    return data_files_find(pool, files, &dataset, error);
}

// Ranks may be on either side of midnight.
static Status settle_date(Datasets *datasets, Error *error) {
    struct tm now = {0};
    localtime_r(&(time_t){time(NULL)}, &now);
    if (datasets->date == 0)
        datasets->date = (now.tm_year + 1900) * 10000 + (now.tm_mon + 1) * 100 + now.tm_mday;
    return world_broadcast(datasets->model->world, 0, &datasets->date, sizeof datasets->date,
                           error);
}

int32_t datasets_written_date(const Datasets *datasets) {
    return facts_so_far(&datasets->eval_data).origins.date
               ? datasets->date
               : facts_so_far(&datasets->data).origins.date;
}

// Of several sources, all are found before any takes hours to tokenize.
static Status survey_sources(const Datasets *datasets, bool *all_examples, Error *error) {
    *all_examples = true;
    for (Which which = {false, 0}; which.index < datasets->data.count; which.index++) {
        bool examples = false;
        TRY(can_open(datasets, which, &examples, error));
        *all_examples &= examples;
    }
    return STATUS_OK;
}

static Status choose_classes(Pool *pool, const Mixture *data, Names *classes, Error *error) {
    Labels all = {0};
    for (int32_t i = 0; i < data->count; i++) {
        const Labels *labels = dataset_labels(data->sources[i].dataset);
        bool is_taken = !data->weighted || data->sources[i].weight > 0;
        for (int32_t at = 0; at < labels->list.count; at++) {
            FoundLabel found = labels->list.items[at], *known = labels_find(&all, &found.label);
            found.rows = is_taken ? found.rows : 0;
            if (known)
                known->rows += found.rows;
            else
                TRY(labels_add(pool, &all, &found, error));
        }
    }
    return classes_choose(pool, &all, classes, error);
}

// Not collective. A model that has classes keeps them.
static Status settle_classes(Datasets *datasets, Error *error) {
    ModelFiles *model = datasets->model;
    Pool pool = {0};
    Names classes = {0};
    Status status = STATUS_OK;
    if (model->classes.count == 0) {
        status = choose_classes(&pool, &datasets->data, &classes, error);
        if (status == STATUS_BAD_INPUT)
            error_prefix(error, "--data");
        if (status == STATUS_OK)
            status = model_files_set_classes(model, classes, error);
    }
    pool_free(&pool);
    TRY(status);
    for (int32_t i = 0; i < datasets->data.count; i++)
        TRY(dataset_set_classes(datasets->data.sources[i].dataset, model->classes, error));
    for (int32_t i = 0; i < datasets->eval_data.count; i++)
        TRY(dataset_set_classes(datasets->eval_data.sources[i].dataset, model->classes, error));
    return STATUS_OK;
}

Status datasets_measure(Datasets *datasets, Error *error) {
    ModelFiles *model = datasets->model;
    TRY(check_stream(model->options, error));
    TRY(world_agree(model->world, chat_template_read(model, error), error));
    TRY(settle_date(datasets, error));
    TRY(data_sources_fetch(&datasets->sources, model, error));
    datasets->length = model->options->seq_len;
    list_all_sources(datasets);
    if (datasets->data.count + datasets->eval_data.count > 2)
        machine_allow_files(FILES_BESIDE_DATA +
                            FILES_OF_A_SOURCE *
                                (int64_t)(datasets->data.count + datasets->eval_data.count));
    bool examples = false;
    activity_set(model->world->activity, "opening the data");
    if (datasets->data.count > (datasets->length == AUTO ? 0 : 1))
        TRY(survey_sources(datasets, &examples, error));
    if (examples && datasets->length == AUTO) {
        TRY(open_data(datasets, error));
        TRY(compare_data(datasets, error));
        datasets->length = size_max(facts_so_far(&datasets->data).longest_row,
                                    facts_so_far(&datasets->eval_data).longest_row);
    }
    TRY(model_files_settle_length(model, &datasets->length, error));
    if (model->options->objective != OBJECTIVE_CLASSIFY || datasets->data.count == 0)
        return STATUS_OK;
    TRY(open_data(datasets, error));
    TRY(compare_data(datasets, error));
    return world_agree(model->world, settle_classes(datasets, error), error);
}

static Status open_data_together(Datasets *datasets, Error *error) {
    TRY(open_data(datasets, error));
    datasets->model->has_random_data = facts_so_far(&datasets->data).endless;
    return compare_data(datasets, error);
}

static void close_data(Datasets *datasets) {
    for (int32_t i = 0; i < MAX_SOURCES; i++) {
        dataset_close(datasets->eval_data.sources[i].dataset);
        dataset_close(datasets->data.sources[i].dataset);
    }
}

// A run goes on with the ids that it began with, and only its data's fingerprint says which those
// are. If neither reading matches, the first one's result stands.
Status datasets_open(Datasets *datasets, Error *error) {
    activity_set(datasets->model->world->activity, "opening the data");
    Status status = open_data_together(datasets, error);
    bool differs = status == STATUS_OK ? fingerprint(&datasets->data) != datasets->saved_fingerprint
                                       : status == STATUS_BAD_INPUT;
    if (!differs || !datasets->old_rules)
        return status;
    Datasets second = *datasets;
    second.data = second.eval_data = (Mixture){0};
    list_all_sources(&second);
    datasets->model->end_token.literally = true;
    bool matches = open_data_together(&second, IGNORED_ERROR) == STATUS_OK &&
                   fingerprint(&second.data) == datasets->saved_fingerprint;
    datasets->model->end_token.literally = matches;
    close_data(matches ? datasets : &second);
    if (matches)
        *datasets = second;
    return matches ? STATUS_OK : status;
}

void datasets_close(Datasets *datasets) {
    close_data(datasets);
    data_sources_close(&datasets->sources);
}
