// The eval command: a model's loss on --data.
#include "cli/commands.h"
#include "cli/words.h"
#include "engine/feeding/feed.h"

#include <math.h>

static Status set_up(Query *query, EvalLoaders *loaders, Error *error) {
    Engine *engine = &query->engine;
    TRY(query_plan(query, error));
    TRY(feed_create_eval_loaders(engine, &query->datasets.data, loaders, error));
    TRY(engine_start(engine, NULL, error));
    TRY(trace_open(engine, error));
    query_show_examples(query);
    return STATUS_OK;
}

static Status print_accuracy(const Engine *engine, const Evaluation *evaluation, Error *error) {
    double loss = evaluation_loss(evaluation), accuracy = evaluation_accuracy(evaluation);
    if (engine->options->json)
        return result_print_json(json_pack("{so so sI sI}", "loss", json_real_or_null(loss),
                                           "accuracy", json_real_or_null(accuracy), "rows",
                                           (json_int_t)evaluation->terms, "tokens",
                                           (json_int_t)evaluation->targets),
                                 error);
    printf("loss %.4f  accuracy %.4f  on %s %s%s\n", loss, accuracy,
           words_count(evaluation->terms).text,
           objective_sides(engine->model.tuning.objective) == 2 ? "pair" : "example",
           words_plural(evaluation->terms));
    return result_flush(error);
}

static Status evaluate(Engine *engine, const EvalLoaders *loaders, Error *error) {
    Evaluation evaluation;
    TRY(feed_evaluation(engine, loaders, &(Stop){0}, &evaluation, NULL, error));
    if (engine->world->rank != 0)
        return STATUS_OK;
    if (engine->model.tuning.objective != OBJECTIVE_NEXT_TOKEN)
        return print_accuracy(engine, &evaluation, error);
    double loss = evaluation_loss(&evaluation);
    if (engine->options->json)
        return result_print_json(json_pack("{so so sI}", "loss", json_real_or_null(loss),
                                           "perplexity", json_real_or_null(exp(loss)), "tokens",
                                           (json_int_t)evaluation.targets),
                                 error);
    printf("loss %.4f  perplexity %.5g  on %s tokens\n", loss, exp(loss),
           words_count(evaluation.targets).text);
    return result_flush(error);
}

int command_eval(const Options *options, const World *world) {
    Query query;
    query_open(&query, PURPOSE_EVALUATE, options, world);
    EvalLoaders loaders = {0};
    int exit_status = set_up(&query, &loaders, &query.error) != STATUS_OK ? EXIT_BAD_INPUT
                      : evaluate(&query.engine, &loaders, &query.error) != STATUS_OK ? EXIT_FAILED
                                                                                     : EXIT_DONE;
    feed_free_eval_loaders(&loaders);
    return query_close(&query, exit_status);
}
