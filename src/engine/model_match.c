// Compares models by their graphs, and by a fingerprint of their weights.
#include "engine/model_match.h"

#include "model/config_changes.h"
#include "model/wrapper.h"

typedef struct {
    Source source;
    Graph graph;
    int64_t stored_vocabulary;
    WeightReader *weights;
} Model;

static Status model_open(Model *model, const char *name, Names changes, float dropout,
                         const Engine *engine, Error *error) {
    ModelFacts facts;
    TRY(source_open(&model->source, &(SourceRequest){.name = name, .cache_only = true}, error));
    TRY(config_changes_apply(&model->source, changes, error));
    if (!wrapper_of(engine->model.source.config))
        TRY(wrapper_drop(model->source.config, error));
    TRY(model_build(&model->source, dropout, (Tuning){0}, &model->graph, &facts, error));
    model->stored_vocabulary = facts.vocabulary;
    graph_free(&model->graph);
    // It gets the tokens that the engine's was given.
    const ModelFiles *own = &engine->model;
    int64_t vocabulary = token_rows_vocabulary(&own->tuning.rows, facts.vocabulary);
    if (engine->options->train_tokens.count > 0)
        vocabulary = size_max(vocabulary, own->facts.vocabulary);
    TRY(json_put(model->source.config, "vocab_size", json_integer(vocabulary), error));
    return model_build(&model->source, dropout, own->tuning, &model->graph, &facts, error);
}

static Status model_fingerprint(Model *model, const char *name, uint64_t *fingerprint,
                                Error *error) {
    SourceRequest request = {.name = name, .weights = true, .cache_only = true};
    source_close(&model->source);
    TRY(source_open(&model->source, &request, error));
    WeightAdditions additions = {.stored_vocabulary = model->stored_vocabulary};
    TRY(weights_open(&model->source, &model->graph, additions, &model->weights, error));
    return weights_fingerprint(model->weights, fingerprint, error);
}

static void model_close(Model *model) {
    weights_close(model->weights);
    graph_free(&model->graph);
    source_close(&model->source);
}

static bool same_model(const char *given, const char *saved) {
    return strcmp(given, saved) == 0 ||
           (path_lies_within(given, saved) && path_lies_within(saved, given));
}

typedef enum { MATCH_SAME, MATCH_UNKNOWN, MATCH_OTHER_CONFIG, MATCH_OTHER_WEIGHTS } Match;

// A model that cannot be opened is no failure, since the run does not need it.
static Status match(Engine *engine, Model *model, bool same_name, Match *found, Error *error) {
    const Options *options = engine->options;
    float dropout = model_files_dropout(options);
    *found = MATCH_UNKNOWN;
    Status status = model_open(model, options->model, options->set, dropout, engine, error);
    if (status != STATUS_OK)
        return status == STATUS_BAD_INPUT ? STATUS_OK : status;
    bool random = options_start_at_random(options);
    bool other_start = random ? engine->start.fingerprint != 0 : engine->start.random;
    *found = graph_hash(&model->graph) != graph_hash(&engine->model.graph) ? MATCH_OTHER_CONFIG
             : other_start                                                 ? MATCH_OTHER_WEIGHTS
                                                                           : MATCH_SAME;
    if (*found != MATCH_SAME || random) {
        engine->start.random |= *found == MATCH_SAME;
        return STATUS_OK;
    }
    uint64_t fingerprint = 0;
    *found = MATCH_UNKNOWN;
    status = model_fingerprint(model, options->model, &fingerprint, error);
    if (status != STATUS_OK)
        return status == STATUS_BAD_INPUT ? STATUS_OK : status;
    if (engine->start.fingerprint != 0)
        *found = fingerprint == engine->start.fingerprint ? MATCH_SAME : MATCH_OTHER_WEIGHTS;
    else if (same_name)
        engine->start.fingerprint = fingerprint;
    return STATUS_OK;
}

static Status check_model(Engine *engine, const char *saved, const char *folder, bool given,
                          Error *error) {
    const char *name = engine->options->model;
    bool same_name = same_model(name, saved);
    Model model = {0};
    Match found = MATCH_SAME;
    Status status = match(engine, &model, same_name, &found, error);
    model_close(&model);
    TRY(status);
    if (!given || found == MATCH_SAME || (found == MATCH_UNKNOWN && same_name))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "--model %s %s the model that %s began from, %s; leave --model out to go on with "
                "the saved one, or start a new run in another --out",
                name,
                found == MATCH_OTHER_CONFIG    ? "has another shape or config than"
                : found == MATCH_OTHER_WEIGHTS ? "has other weights than"
                                               : "cannot be shown to be",
                folder, saved);
}

Status model_match_start(Engine *engine, const RunRecord *record, const char *folder, bool given,
                         const char *own_output, Error *error) {
    const World *world = engine->world;
    const char *name = engine->options->model;
    engine->start = record->start;
    bool replaced = same_model(name, record->options.model) && path_lies_within(name, own_output);
    bool looks = world->rank == 0 && !replaced && (given || engine->start.fingerprint == 0);
    Status status =
        looks ? check_model(engine, record->options.model, folder, given, error) : STATUS_OK;
    TRY(world_agree(world, status, error));
    return world_broadcast(world, 0, &engine->start, sizeof engine->start, error);
}

// The caller may change the dropout, as any option that is not in the saved state.
Status model_match_config(const Engine *engine, const char *folder, Error *error) {
    Model saved = {0};
    Graph own = {0};
    ModelFacts facts;
    Status status = model_open(&saved, folder, (Names){0}, 0, engine, error);
    if (status == STATUS_OK)
        status = model_build(&engine->model.source, 0, engine->model.tuning, &own, &facts, error);
    if (status == STATUS_OK && graph_hash(&own) != graph_hash(&saved.graph))
        status = FAIL(error, STATUS_BAD_INPUT,
                      "%s is of another model: its " CONFIG_FILE " describes other layers than %s "
                      "does; give the trainer the model that was saved",
                      folder, engine->options->model);
    graph_free(&own);
    model_close(&saved);
    return world_agree(engine->world, status, error);
}
