// Runs a second engine on the exported folder, as the eval command would.
#include "job/merged.h"

#include "engine/ranks.h"

// It keeps within the memory that the run was planned for, unless only the limit has room. Units
// are as small as they can be, so that weights which do not fit can pass through from offload.
static Status evaluate(Job *job, Engine *engine, Options *options, EvalLoaders *loaders,
                       double *loss, Error *error) {
    Options chosen = job_chosen_options(job);
    TRY(world_agree(job->world, options_for_export(options, &chosen, job->folder.model, error),
                    error));
    options->wrap = "size:1";
    TRY(engine_open(engine, NULL, error));
    options->memory_limit = job->engine.planning.plan.totals.memory_bytes;
    Status status = engine_plan(engine, job->datasets.length, error);
    if (status == STATUS_BAD_INPUT) {
        options->memory_limit = job->engine.planning.memory_limit;
        status = engine_plan(engine, job->datasets.length, error);
    }
    TRY(status);
    TRY(feed_create_eval_loaders(engine, &job->datasets.eval_data, loaders, error));
    TRY(engine_start(engine, NULL, error));
    Evaluation evaluation;
    TRY(feed_evaluation(engine, loaders, &job->stop, &evaluation, NULL, error));
    *loss = job->stop.agreed ? NAN : evaluation_loss(&evaluation);
    return STATUS_OK;
}

Status job_evaluate_merged(Job *job, double *loss, Error *error) {
    Options options = {0};
    state_copy_close(&job->saving.copy);
    engine_stop(&job->engine);
    Engine engine = {.purpose = PURPOSE_EVALUATE,
                     .options = &options,
                     .world = job->world,
                     .progress = job->progress};
    EvalLoaders loaders = {0};
    Status status = evaluate(job, &engine, &options, &loaders, loss, error);
    job->engine.stranded = engine.stranded;
    feed_free_eval_loaders(&loaders);
    engine_close(&engine);
    options_free(&options);
    TRY(status);
    if (job->stop.agreed)
        return STATUS_OK;
    return ON_RANK_0(job->world, metrics_add_merged_loss(&job->metrics, *loss, error), error);
}
