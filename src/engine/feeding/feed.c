// A rank that cannot read its rows goes on with padding until the ranks next compare statuses, so
// that none is left waiting, and together they can still save.
#include "engine/feeding/feed.h"

#include "data/first_rows.h"
#include "data/references.h"
#include "graph/pairs.h"

#include <inttypes.h>
#include <stdlib.h>

static LoaderOptions describe_loader(const Engine *engine) {
    const Options *options = engine->options;
    const PlanOptions *plan = &engine->planning.plan.options;
    return (LoaderOptions){
        .batch_size = (int32_t)options->batch_size,
        .micro_batch = plan->micro_batch,
        .rank = engine->world->rank,
        .ranks = engine->world->size,
        .seed = (uint64_t)options->seed,
        .packed_length = options->packing ? plan->length : 0,
    };
}

Status feed_create_loader(const Engine *engine, const Mixture *data, Loader **loader,
                          Error *error) {
    LoaderOptions request = describe_loader(engine);
    request.shuffle = engine->options->shuffle;
    return world_agree(engine->world, loader_create(loader, data, &request, error), error);
}

static Status create_eval_loaders(const Engine *engine, const Mixture *data, EvalLoaders *loaders,
                                  Error *error) {
    int64_t limit = engine->options->eval_rows;
    Range rows[MAX_SOURCES];
    for (int32_t i = 0; i < data->count; i++)
        rows[i] = (Range){0, dataset_facts(data->sources[i].dataset).rows};
    if (limit != AUTO)
        first_rows_divide((RowRuns){.items = rows, .count = data->count}, limit);
    bool has_target = limit == AUTO;
    for (int32_t i = 0; i < data->count; i++) {
        Mixture source = mixture_of(data->sources[i].dataset);
        source.sources[0].margins = data->sources[i].margins;
        LoaderOptions request = describe_loader(engine);
        request.row_limit = rows[i].end;
        request.from_each_file = !mixture_facts(&source).old_rules;
        if (rows[i].end > 0)
            TRY(loader_create(&loaders->loaders[i], &source, &request, error));
        if (rows[i].end > 0 && !has_target)
            TRY(loader_has_target(loaders->loaders[i], &has_target, error));
    }
    return has_target
               ? STATUS_OK
               : FAIL(error, STATUS_BAD_INPUT,
                      "--eval-rows %" PRId64 " takes only rows without a target; raise it", limit);
}

Status feed_create_eval_loaders(const Engine *engine, const Mixture *data, EvalLoaders *loaders,
                                Error *error) {
    *loaders = (EvalLoaders){.count = data->count};
    return world_agree(engine->world, create_eval_loaders(engine, data, loaders, error), error);
}

void feed_free_eval_loaders(EvalLoaders *loaders) {
    for (int32_t i = 0; i < loaders->count; i++)
        loader_free(loaders->loaders[i]);
}

typedef struct {
    Engine *engine;
    Loader *loader;
    Stop *stop;    // NULL in a step
    Status status; // this rank's
    Error error;
    int64_t *margins; // for feed_margins: the bits of each, by its place in the step
} Feed;

static Status agree(Feed *feed, Error *error) {
    const World *world = feed->engine->world;
    if (feed->status != STATUS_OK) {
        *error = feed->error;
        if (!feed->stop)
            error_prefix(error, "step %" PRId64, feed->engine->counters.steps + 1);
        if (world->size > 1)
            error_prefix(error, "rank %d", world->rank);
    }
    return world_agree(world, feed->status, error);
}

static Status approve(void *context, Error *error) {
    Feed *feed = context;
    TRY(agree(feed, error));
    if (!feed->stop)
        return STATUS_OK;
    int64_t wanted = feed->stop->wanted && *feed->stop->wanted;
    Status status = world_combine(feed->engine->world, COMBINE_MAX, &wanted, 1, error);
    TRY(engine_alone(feed->engine, status, error));
    feed->stop->agreed = wanted;
    return wanted ? FAIL(error, STATUS_FAILED, "the evaluation was stopped") : STATUS_OK;
}

static Batch fill(void *context, int32_t index) {
    static const Slot padding = {.target = NO_TARGET};
    Feed *feed = context;
    Batch batch = {0};
    if (feed->status == STATUS_OK)
        feed->status = loader_fill(feed->loader, index, &batch, &feed->error);
    return feed->status == STATUS_OK ? batch : (Batch){1, 1, &padding};
}

static Status begin(Feed *feed, DataPlace *place, StepData *data, MicroBatches *rows,
                    Error *error) {
    feed->status = loader_begin_step(feed->loader, place, data, &feed->error);
    TRY(agree(feed, error));
    bool by_token = feed->engine->model.tuning.objective == OBJECTIVE_NEXT_TOKEN;
    *rows = (MicroBatches){.count = data->micro_batches,
                           .targets = data->targets,
                           .terms = by_token ? data->targets : data->rows,
                           .fill = fill,
                           .approve = approve,
                           .context = feed};
    return STATUS_OK;
}

Status feed_step(Engine *engine, Loader *loader, DataPlace *place, double learning_rate,
                 StepData *data, StepOutcome *outcome, Error *error) {
    activity_set_step(engine->world->activity, engine->counters.steps + 1);
    activity_set(engine->world->activity, "reading a batch");
    Feed feed = {.engine = engine, .loader = loader};
    MicroBatches rows;
    DataPlace next = *place;
    TRY(begin(&feed, &next, data, &rows, error));
    TRY(engine_step(engine, &rows, learning_rate, outcome, error));
    *place = next;
    return STATUS_OK;
}

static void take_margins(void *context, const Batch *batch, const float *values) {
    Feed *feed = context;
    int64_t count = (int64_t)batch->rows * batch->length;
    for (int64_t at = 0; at < count;) {
        Pair pair = pair_at(batch->slots, values, count, at);
        if (pair.is_real)
            feed->margins[batch->slots[at].example / 2] = float_bits(pair.margin);
        at = pair.end;
    }
}

// Each margin is 0 on all ranks but one.
static Status share_margins(Feed *feed, const MicroBatches *rows, int64_t *done, Error *error) {
    Engine *engine = feed->engine;
    int32_t pairs = (int32_t)rows->terms;
    TRY(engine_give_values(engine, rows, false, take_margins, error));
    Status status = world_combine(engine->world, COMBINE_SUM, feed->margins, pairs, error);
    TRY(engine_alone(engine, status, error));
    for (int32_t place = 0; place < pairs; place++) {
        float found = float_from_bits((uint32_t)feed->margins[place]);
        float *margin = loader_margin(feed->loader, place);
        if (!margin_is_known(found))
            return FAIL(error, STATUS_FAILED, "the log-probabilities of %s are not finite%s",
                        engine->options->model,
                        engine->planning.plan.options.precision == TYPE_FP16
                            ? "; try --precision bf16"
                            : "");
        *done += *margin == MARGIN_WANTED;
        *margin = *margin == MARGIN_WANTED ? found : *margin;
    }
    return STATUS_OK;
}

Status feed_margins(Engine *engine, Loader *loader, DataPlace *place, int64_t *done, Error *error) {
    Feed feed = {.engine = engine, .loader = loader};
    MicroBatches rows;
    StepData data;
    TRY(begin(&feed, place, &data, &rows, error));
    bool wanted = false;
    for (int32_t at = 0; at < data.rows; at++)
        wanted |= *loader_margin(loader, at) == MARGIN_WANTED;
    if (!wanted)
        return STATUS_OK;
    feed.margins = calloc((size_t)data.rows, sizeof *feed.margins);
    feed.status = feed.margins ? STATUS_OK : FAIL_NO_MEMORY(&feed.error);
    Status status = share_margins(&feed, &rows, done, error);
    free(feed.margins);
    return status;
}

static int64_t count_steps(const Loader *loader) {
    return loader ? loader_steps_per_epoch(loader) : 0;
}

// `steps` holds how many of all the sources' are done, and how many there are.
static Status evaluate_source(Feed *feed, Range *steps, Evaluation *evaluation, Error *error) {
    DataPlace place = {0};
    for (int64_t step = 0; step < count_steps(feed->loader) && !feed->stop->agreed; step++) {
        progress_advance(feed->engine->progress, "Evaluating", PROGRESS_ITEMS, steps->begin++,
                         steps->end);
        StepData data;
        MicroBatches rows;
        TRY(begin(feed, &place, &data, &rows, error));
        Status status = engine_evaluate(feed->engine, &rows, evaluation, error);
        if (!feed->stop->agreed)
            TRY(status);
    }
    return STATUS_OK;
}

Status feed_evaluation(Engine *engine, const EvalLoaders *loaders, Stop *stop,
                       Evaluation *evaluation, double *losses, Error *error) {
    Range steps = {0, 0};
    for (int32_t i = 0; i < loaders->count; i++)
        steps.end += count_steps(loaders->loaders[i]);
    *evaluation = (Evaluation){0};
    for (int32_t i = 0; i < loaders->count; i++) {
        Feed feed = {.engine = engine, .loader = loaders->loaders[i], .stop = stop};
        Evaluation own = {0};
        TRY(evaluate_source(&feed, &steps, &own, error));
        evaluation->loss_sum += own.loss_sum;
        evaluation->correct += own.correct;
        evaluation->targets += own.targets;
        evaluation->terms += own.terms;
        if (losses)
            losses[i] = evaluation_loss(&own);
    }
    progress_advance(engine->progress, "Evaluating", PROGRESS_ITEMS, steps.end, steps.end);
    return STATUS_OK;
}
