// The eval command: a model's loss on --data.
#include "cli/commands.h"
#include "cli/words.h"
#include "engine/feed.h"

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

static Status evaluate(Engine *engine, const EvalLoaders *loaders, Error *error) {
    Evaluation evaluation;
    TRY(feed_evaluation(engine, loaders, &(Stop){0}, &evaluation, NULL, error));
    if (engine->world->rank != 0)
        return STATUS_OK;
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
