// Saves and loads checkpoints without a run folder: checkpoint_probe FROM TO OPTIONS...
// It sets up a trainer from the options, and then either takes every step (FROM is -) or loads
// FROM. It saves TO, and prints as JSON the loss on --eval-data and the size that was foreseen.
#include "checkpoint/checkpoint.h"
#include "cli/arguments.h"
#include "cli/launch/launch.h"
#include "job/run.h"

#include <inttypes.h>
#include <stdio.h>

static Status load(Run *run, Checkpoint *checkpoint, const char *folder, Error *error) {
    TRY(checkpoint_open(checkpoint, run->world, folder, error));
    TRY(checkpoint_check(checkpoint, run->world, NULL, error));
    return checkpoint_load(checkpoint, &run->trainer, NULL, error);
}

static Status work(Run *run, Checkpoint *checkpoint, const char *from, const char *to,
                   Error *error) {
    TRY(run_prepare(run, error));
    bool trains = strcmp(from, "-") == 0;
    for (StepMetrics metrics; trains && !run_is_over(run);)
        TRY(run_step(run, &metrics, error));
    if (!trains)
        TRY(load(run, checkpoint, from, error));
    CheckpointRequest request = {
        .folder = to,
        .description = &run->description,
        .export_type = (DataType)run->options->export_precision,
        .run = checkpoint->manifest.run,
    };
    TRY(checkpoint_save(&run->trainer, &request, error));
    Evaluation evaluation = {0};
    if (run->eval_loader)
        TRY(run_evaluate(run, &evaluation, error));
    if (run->world->rank == 0)
        printf("{\"loss\": %.17g, \"bytes\": %" PRId64 "}\n", evaluation.loss,
               checkpoint_size(&run->trainer));
    return STATUS_OK;
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    Options options;
    World world = world_alone();
    Run run = {0};
    Checkpoint checkpoint = {0};
    Error error;
    Status status = options_init(&options, COMMAND_TRAIN, &error);
    if (status == STATUS_OK)
        status = arguments_parse(&options, argv + 3, &error);
    if (status == STATUS_OK)
        status = launch_begin((int32_t)size_max(options.ranks, 0), options.timeout, argv, &world,
                              &error);
    if (status == STATUS_OK)
        status = run_plan(&run, &options, &world, NULL, &error);
    if (status == STATUS_OK)
        status = work(&run, &checkpoint, argv[1], argv[2], &error);
    if (status != STATUS_OK)
        printf("rank %d, fault %d: %s\n", world.rank, checkpoint.fault, error.message);
    checkpoint_close(&checkpoint);
    run_close(&run);
    options_free(&options);
    return launch_end(&world, status != STATUS_OK);
}
