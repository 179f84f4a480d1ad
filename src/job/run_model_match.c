// Holds the model that a resuming caller names against the one that the checkpoint began from.
#include "job/run_parts.h"

typedef struct {
    Source source;
    Graph graph;
    WeightReader *weights;
} Model;

static Status model_open(Model *model, const char *name, float dropout, const Options *options,
                         Error *error) {
    ModelFacts facts;
    TRY(source_open(&model->source, &(SourceRequest){.name = name, .cache_only = true}, error));
    return model_build_tuned(&model->source, dropout, options_tuning(options), &model->graph,
                             &facts, error);
}

static Status model_fingerprint(Model *model, const char *name, uint64_t *fingerprint,
                                Error *error) {
    SourceRequest request = {.name = name, .weights = true, .cache_only = true};
    source_close(&model->source);
    TRY(source_open(&model->source, &request, error));
    TRY(weights_open(&model->source, &model->graph, 0, &model->weights, error));
    return weights_fingerprint(model->weights, fingerprint, error);
}

static void model_close(Model *model) {
    weights_close(model->weights);
    graph_free(&model->graph);
    source_close(&model->source);
}

static bool has_saved_name(const Run *run) {
    const char *given = run->options->model;
    const char *saved = run->origin.record.options.model;
    return strcmp(given, saved) == 0 ||
           (path_lies_within(given, saved) && path_lies_within(saved, given));
}

typedef enum { MATCH_SAME, MATCH_UNKNOWN, MATCH_OTHER_CONFIG, MATCH_OTHER_WEIGHTS } Match;

// A model that cannot be opened is no failure, since the run does not need it.
static Status match(Run *run, Model *model, Match *found, Error *error) {
    const Options *options = run->options;
    float dropout = options->dropout == AUTO ? DROPOUT_FROM_CONFIG : (float)options->dropout;
    *found = MATCH_UNKNOWN;
    Status status = model_open(model, options->model, dropout, options, error);
    if (status != STATUS_OK)
        return status == STATUS_BAD_INPUT ? STATUS_OK : status;
    bool random = planning_starts_at_random(options);
    bool other_start = random ? run->start.fingerprint != 0 : run->start.random;
    *found = graph_hash(&model->graph) != graph_hash(&run->inputs.graph) ? MATCH_OTHER_CONFIG
             : other_start                                               ? MATCH_OTHER_WEIGHTS
                                                                         : MATCH_SAME;
    if (*found != MATCH_SAME || random) {
        run->start.random |= *found == MATCH_SAME;
        return STATUS_OK;
    }
    uint64_t fingerprint = 0;
    *found = MATCH_UNKNOWN;
    status = model_fingerprint(model, options->model, &fingerprint, error);
    if (status != STATUS_OK)
        return status == STATUS_BAD_INPUT ? STATUS_OK : status;
    if (run->start.fingerprint != 0)
        *found = fingerprint == run->start.fingerprint ? MATCH_SAME : MATCH_OTHER_WEIGHTS;
    else if (has_saved_name(run))
        run->start.fingerprint = fingerprint;
    return STATUS_OK;
}

static Status check_named_model(Run *run, Error *error) {
    const char *given = run->options->model;
    const char *saved = run->origin.record.options.model;
    bool same_name = has_saved_name(run);
    // The run itself replaces a model in its own folder.
    if ((same_name && path_lies_within(given, run->folder.model)) ||
        (!run->origin.names_model && run->start.fingerprint != 0))
        return STATUS_OK;
    Model model = {0};
    Match found = MATCH_SAME;
    Status status = match(run, &model, &found, error);
    model_close(&model);
    TRY(status);
    if (!run->origin.names_model || found == MATCH_SAME || (found == MATCH_UNKNOWN && same_name))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "--model %s %s the model that %s began from, %s; leave --model out to go on with "
                "the saved one, or start a new run in another --out",
                given,
                found == MATCH_OTHER_CONFIG    ? "has another shape or config than"
                : found == MATCH_OTHER_WEIGHTS ? "has other weights than"
                                               : "cannot be shown to be",
                run->origin.folder, saved);
}

Status resume_check_model(Run *run, Error *error) {
    Status status = run->world->rank == 0 ? check_named_model(run, error) : STATUS_OK;
    TRY(world_agree(run->world, status, error));
    return world_broadcast(run->world, 0, &run->start, sizeof run->start, error);
}

// The caller may change the dropout, as any option that is not in the saved state.
Status resume_check_config(const Run *run, const char *checkpoint, Error *error) {
    Model saved = {0};
    Graph own = {0};
    ModelFacts facts;
    Status status = model_open(&saved, checkpoint, 0, run->options, error);
    if (status == STATUS_OK)
        status = model_build_tuned(&run->inputs.source, 0, options_tuning(run->options), &own,
                                   &facts, error);
    if (status == STATUS_OK && graph_hash(&own) != graph_hash(&saved.graph))
        status = FAIL(error, STATUS_BAD_INPUT,
                      "%s is of another model: its " CONFIG_FILE " describes other layers than %s "
                      "does; give the trainer the model that was saved",
                      checkpoint, run->options->model);
    graph_free(&own);
    model_close(&saved);
    return status;
}
