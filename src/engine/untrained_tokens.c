// Finds the markers in the data whose rows are all but zero, or all but equal to another token's.
// It reads a few thousand rows of each table, whatever the vocabulary.
#include "engine/untrained_tokens.h"

#include "base/pulse.h"
#include "base/size.h"
#include "base/text.h"
#include "engine/ranks.h"

#include <math.h>

enum {
    SAMPLES = 32,            // of ordinary rows
    LAST_ROWS = 2048,        // of a table, where spare and reserved ones lie
    STREAM_TOKENS = 1 << 24, // of a stream that are looked through
};

// As fractions of the usual distance between two rows.
static const double NEAR_OTHER = 0.1, NEAR_ZERO = 0.03;

typedef struct {
    ModelFiles *model;
    Pool pool;
    TokenizerFiles tokenizer;
    Ids markers;  // the added tokens and the end token
    Ids suspects; // the markers that the data holds
    Ids found;    // the suspects that were never trained
} Search;

static Status list_markers(Search *search, Error *error) {
    ModelFiles *model = search->model;
    TRY(model_files_find_end_token(model, error));
    int32_t end = model->end_token.known ? model->end_token.id : model->facts.eos_token;
    if (end != NONE)
        token_ids_add(&search->pool, &search->markers, end);
    const char *path = model_files_tokenizer(model).path;
    Status status = path ? tokenizer_files_open(&search->tokenizer, path, false, error) : STATUS_OK;
    if (status != STATUS_BAD_INPUT) // token files need no tokenizer
        TRY(status);
    for (size_t i = 0; i < json_array_size(search->tokenizer.added); i++) {
        int32_t id = json_id(json_object_get(json_array_get(search->tokenizer.added, i), "id"));
        if (id >= 0 && id < model->facts.vocabulary)
            token_ids_add(&search->pool, &search->markers, id);
    }
    return POOL_STATUS(&search->pool, error);
}

// A stream may be vast, so only rows spread evenly over it are read.
static Status find_used_in_stream(const ModelFiles *model, Dataset *data, bool *used,
                                  Error *error) {
    DatasetFacts facts = dataset_facts(data);
    int64_t stride = divide_up(facts.targets, STREAM_TOKENS);
    for (int64_t row = 0; row < facts.rows; row += stride) {
        RowTokens tokens;
        TRY(dataset_read_tokens(data, row, 0, &tokens, error));
        for (int32_t i = 0; i < tokens.count; i++)
            used[tokens.ids[i]] = true;
        pulse_beat();
    }
    if (model->has_text && model->end_token.known)
        used[model->end_token.id] = true;
    return STATUS_OK;
}

static Status list_suspects(Search *search, const Mixture *data, Error *error) {
    const ModelFiles *model = search->model;
    bool *used = POOL_NEW(&search->pool, bool, model->facts.vocabulary);
    if (!used)
        return FAIL_NO_MEMORY(error);
    for (int32_t i = 0; i < data->count; i++) {
        Dataset *source = data->sources[i].dataset;
        TRY(dataset_facts(source).examples ? dataset_find_used_ids(source, used, error)
                                           : find_used_in_stream(model, source, used, error));
    }
    for (int32_t i = 0; i < search->markers.count; i++) {
        int32_t id = search->markers.items[i];
        if (used[id] && token_ids_find(model->tuning.rows.ids[TABLE_EMBEDDING], id) == NONE)
            ARRAY_PUSH(&search->pool, &search->suspects, id);
    }
    return POOL_STATUS(&search->pool, error);
}

typedef struct {
    const WeightReader *weights;
    int32_t parameter;
    int64_t rows, width;
} Table;

static Status read_row(const Table *table, int64_t id, float *row, Error *error) {
    pulse_beat();
    Range elements = {id * table->width, (id + 1) * table->width};
    return weights_read(table->weights, table->parameter, elements, row, error);
}

// It stops counting at `enough`.
static double squared_distance(const float *a, const float *b, int64_t width, double enough) {
    double sum = 0;
    for (int64_t i = 0; i < width && sum <= enough; i++)
        sum += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
    return sum;
}

// `rows` has room for two.
static Status usual_squared_distance(const Table *table, float *rows, double *usual, Error *error) {
    *usual = 0;
    for (int64_t sample = 0; sample <= SAMPLES; sample++) {
        int64_t id = table->rows * sample / (SAMPLES + 1);
        TRY(read_row(table, id, rows + sample % 2 * table->width, error));
        if (sample > 0)
            *usual += squared_distance(rows, rows + table->width, table->width, INFINITY) / SAMPLES;
    }
    return STATUS_OK;
}

// Finds the suspects, whose rows are `own`, that lie near the row of the token `other`.
static void find_near(Search *search, const float *own, int64_t width, const float *row,
                      int32_t other, double near) {
    for (int32_t i = 0; i < search->suspects.count; i++)
        if (search->suspects.items[i] != other &&
            squared_distance(own + i * width, row, width, near) <= near)
            token_ids_add(&search->pool, &search->found, search->suspects.items[i]);
}

static Status search_table(Search *search, int32_t parameter, Error *error) {
    const ModelFiles *model = search->model;
    const Parameter *shape = &model->graph.parameters.items[parameter];
    Table table = {model->weights, parameter, shape->rows, shape->columns};
    float *rows = POOL_NEW(&search->pool, float, (3 + search->suspects.count) * table.width);
    if (!rows)
        return FAIL_NO_MEMORY(error);
    float *zeros = rows + 2 * table.width, *own = zeros + table.width;
    for (int32_t i = 0; i < search->suspects.count; i++)
        TRY(read_row(&table, search->suspects.items[i], own + i * table.width, error));
    double usual = 0;
    TRY(usual_squared_distance(&table, rows, &usual, error));
    find_near(search, own, table.width, zeros, NONE, NEAR_ZERO * NEAR_ZERO * usual);
    for (int32_t id = 0; id < table.rows; id++) {
        if (id < table.rows - LAST_ROWS && token_ids_find(search->markers, id) == NONE)
            continue;
        TRY(read_row(&table, id, rows, error));
        find_near(search, own, table.width, rows, id, NEAR_OTHER * NEAR_OTHER * usual);
    }
    return POOL_STATUS(&search->pool, error);
}

static bool may_train(const ModelFiles *model, TableKind kind) {
    const Graph *graph = &model->graph;
    return !tuning_freezes(&model->tuning,
                           graph->parameters.items[graph->tables[kind].parameter].name);
}

static Status find(Search *search, const Mixture *data, Error *error) {
    const Graph *graph = &search->model->graph;
    TRY(list_markers(search, error));
    if (search->markers.count > 0)
        TRY(list_suspects(search, data, error));
    int32_t tables = graph_table_count(graph);
    for (int32_t kind = 0; search->suspects.count > 0 && kind < tables; kind++)
        if (may_train(search->model, (TableKind)kind))
            TRY(search_table(search, graph->tables[kind].parameter, error));
    return STATUS_OK;
}

static void announce(const Search *search) {
    enum { MOST_NAMED = 6 };
    char list[256] = "";
    for (int32_t i = 0; i < search->found.count && i < MOST_NAMED; i++) {
        const char *text = tokenizer_files_added(&search->tokenizer, search->found.items[i]);
        if (text)
            text_append(list, sizeof list, "%s%s", i ? ", " : "", text);
        else
            text_append(list, sizeof list, "%stoken %d", i ? ", " : "", search->found.items[i]);
    }
    progress_note(search->model->progress,
                  "Also training the rows of %s%s, which the model never learnt", list,
                  search->found.count > MOST_NAMED ? " and others" : "");
}

static Status share_found(Search *search, Error *error) {
    const World *world = search->model->world;
    Ids *found = &search->found;
    int32_t count = found->count;
    TRY(world_broadcast(world, 0, &count, sizeof count, error));
    if (count == 0)
        return STATUS_OK;
    bool has_room = ARRAY_RESERVE(&search->pool, found, count - found->count);
    TRY(world_agree(world, has_room ? STATUS_OK : FAIL_NO_MEMORY(error), error));
    found->count = count;
    return world_broadcast(world, 0, found->items, count * (int64_t)sizeof(int32_t), error);
}

static Status choose_found(const Search *search, Error *error) {
    ModelFiles *model = search->model;
    for (int32_t kind = 0; kind < TABLE_COUNT; kind++)
        for (int32_t i = 0; may_train(model, (TableKind)kind) && i < search->found.count; i++)
            token_ids_add(&model->pool, &model->tuning.rows.ids[kind], search->found.items[i]);
    TRY(POOL_STATUS(&model->pool, error));
    return model_files_build(model, error);
}

static Status find_and_choose(Search *search, Engine *engine, Datasets *datasets, Error *error) {
    const World *world = engine->world;
    TRY(datasets_open(datasets, error));
    if (mixture_facts(&datasets->data).endless)
        return STATUS_OK;
    activity_set(world->activity, "looking for untrained tokens");
    TRY(model_files_open_weights(&engine->model, true, error));
    TRY(ON_RANK_0(world, find(search, &datasets->data, error), error));
    TRY(share_found(search, error));
    if (search->found.count == 0)
        return STATUS_OK;
    announce(search);
    TRY(world_agree(world, choose_found(search, error), error));
    return engine_plan(engine, datasets->length, error);
}

Status untrained_tokens_train(Engine *engine, Datasets *datasets, Error *error) {
    if (engine->options->lora_rank == 0 || options_start_at_random(engine->options))
        return STATUS_OK;
    Search search = {.model = &engine->model};
    Status status = find_and_choose(&search, engine, datasets, error);
    tokenizer_files_close(&search.tokenizer);
    pool_free(&search.pool);
    return status;
}
