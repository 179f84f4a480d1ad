// The eval command: a model's loss on --data.
#include "cli/commands.h"
#include "cli/data_summary.h"
#include "cli/results.h"
#include "cli/words.h"
#include "engine/feed.h"

#include <math.h>

static Status set_up(Engine *engine, Datasets *datasets, Loader **loader, Error *error) {
    TRY(engine_open(engine, NULL, error));
    TRY(datasets_measure(datasets, error));
    TRY(engine_plan(engine, datasets->length, error));
    TRY(datasets_open(datasets, error));
    TRY(world_agree(engine->world, feed_create_loader(engine, datasets->data, true, loader, error),
                    error));
    TRY(engine_start(engine, NULL, error));
    return trace_open(engine, error);
}

static Status evaluate(Engine *engine, Loader *loader, Error *error) {
    Evaluation evaluation;
    TRY(feed_evaluation(engine, loader, &(Stop){0}, &evaluation, error));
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
    Display display;
    display_open(&display, world->rank == 0 ? stderr : NULL);
    Engine engine = {.purpose = PURPOSE_EVALUATE,
                     .options = options,
                     .world = world,
                     .progress = &display.progress};
    Datasets datasets = {.model = &engine.model};
    Loader *loader = NULL;
    Error error;
    int exit_status = EXIT_BAD_INPUT;
    if (set_up(&engine, &datasets, &loader, &error) == STATUS_OK) {
        if (dataset_facts(datasets.data).examples)
            data_summary_show(&display, "Data", datasets.data, datasets.length, "");
        exit_status = evaluate(&engine, loader, &error) == STATUS_OK ? EXIT_DONE : EXIT_FAILED;
    }
    command_conclude(exit_status, &display, &engine, &error);
    loader_free(loader);
    datasets_close(&datasets);
    engine_close(&engine);
    return exit_status;
}
