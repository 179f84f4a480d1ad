// Runs a second engine on the exported folder, as the eval command would.
#include "job/merged.h"

#include "engine/ranks.h"

// The export has all that the run has changed in the model. Units are as small as they can be, so
// that weights which do not fit can pass through from offload.
static void describe_evaluation(const Job *job, Options *options) {
    const Options *run = job->options;
    Options chosen = job_chosen_options(job);
    options->model = job->folder.model;
    options->data = run->data;
    options->eval_data = run->eval_data;
    options->eval_split = run->eval_split;
    options->objective = run->objective;
    options->dpo_beta = run->dpo_beta;
    options->ranks = chosen.ranks;
    options->threads = chosen.threads;
    options->device = chosen.device;
    options->precision = chosen.precision;
    options->batch_size = chosen.batch_size;
    options->packing = run->packing;
    options->eval_rows = run->eval_rows;
    options->paranoid = run->paranoid;
    options->out = run->out;
    options->offload_dir = run->offload_dir;
    options->wrap = "size:1";
}

// It keeps within the memory that the run was planned for, unless only the limit has room.
static Status evaluate(Job *job, Engine *engine, Options *options, EvalLoaders *loaders,
                       double *loss, Error *error) {
    TRY(world_agree(job->world, options_init(options, COMMAND_TRAIN, error), error));
    describe_evaluation(job, options);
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
