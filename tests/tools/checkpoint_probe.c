// Saves and loads checkpoints without a run folder: checkpoint_probe FROM TO OPTIONS...
// It sets up a job from the options, and then either takes every step (FROM is -) or loads
// FROM. It saves TO, and prints as JSON the loss on --eval-data and the size that was foreseen.
#include "cli/arguments.h"
#include "cli/launch/launch.h"
#include "engine/resume.h"
#include "job/job.h"

#include <inttypes.h>
#include <stdio.h>

static Status load(Job *job, SavedRun *saved, const char *folder, Error *error) {
    TRY(checkpoint_open(&saved->checkpoint, job->world, folder, error));
    TRY(checkpoint_check(&saved->checkpoint, job->world, NULL, error));
    return engine_resume(&job->engine, saved, error);
}

static Status work(Job *job, SavedRun *saved, const char *from, const char *to, Error *error) {
    Engine *engine = &job->engine;
    TRY(job_start(job, error));
    TRY(job_begin(job, error));
    bool trains = strcmp(from, "-") == 0;
    for (StepMetrics metrics; trains && !job_is_over(job);)
        TRY(job_step(job, &metrics, error));
    if (!trains)
        TRY(load(job, saved, from, error));
    TRY(frozen_store(engine, NULL, CHECK_IF_TOUCHED, error));
    CheckpointRequest request = {
        .folder = to,
        .counters = engine->counters,
        .description = &engine->description,
        .frozen = &engine->frozen.shard.linked,
        .carried = &engine->carried,
        .export_type = engine->export_type,
        .run = saved->checkpoint.manifest.run,
    };
    ShardedState state = engine_state(engine);
    Save *save = NULL;
    TRY(checkpoint_begin(&save, &state, &request, error));
    TRY(checkpoint_end(&save, checkpoint_write(save, NULL, error), error));
    Evaluation evaluation = {0};
    if (job_evaluates(job))
        TRY(feed_evaluation(engine, &job->eval_loaders, &job->stop, &evaluation, NULL, error));
    if (job->world->rank == 0)
        printf("{\"loss\": %.17g, \"bytes\": %" PRId64 "}\n",
               job_evaluates(job) ? evaluation_loss(&evaluation) : 0, checkpoint_size(&state));
    return STATUS_OK;
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    Arguments arguments;
    Options *options = &arguments.options;
    World world = world_alone();
    Job job = {0};
    SavedRun saved = {0};
    Error error;
    Status status = arguments_parse(&arguments, COMMAND_TRAIN, argv + 3, &error);
    if (status == STATUS_OK)
        status = launch_begin((int32_t)size_max(options->ranks, 0), options->timeout, argv, &world,
                              &error);
    options->ranks = world.size;
    if (status == STATUS_OK)
        status = job_plan(&job, options, &world, NULL, &error);
    if (status == STATUS_OK)
        status = work(&job, &saved, argv[1], argv[2], &error);
    if (status != STATUS_OK)
        printf("rank %d, fault %d: %s\n", world.rank, saved.checkpoint.fault, error.message);
    saved_run_close(&saved);
    job_close(&job);
    options_free(options);
    return launch_end(&world, status != STATUS_OK);
}
