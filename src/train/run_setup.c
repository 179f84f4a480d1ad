// All that comes before a run's first step, from the cheapest check to the slowest.
#include "train/run.h"

#include "train/ranks.h"
#include "train/transfer.h"

#include <math.h>

static Status check_outputs(Run *run, Error *error) {
    const Options *options = run->options;
    if (options->command == COMMAND_TRAIN)
        TRY(run_folder_name(&run->folder, options, error));
    if (options->command == COMMAND_PLAN || run->world->rank != 0)
        return STATUS_OK;
    if (options->trace)
        TRY(trace_check(options->trace, error));
    return options->out ? run_folder_check(&run->folder, options, error) : STATUS_OK;
}

Status run_plan(Run *run, Options *options, const World *world, const Progress *progress,
                Error *error) {
    *run = (Run){.options = options, .world = world, .progress = progress};
    run->inputs = (Inputs){.world = world, .options = options, .progress = progress};
    if (options->ranks == AUTO)
        options->ranks = world->size;
    TRY(ranks_compare_options(world, options, error));
    TRY(world_agree(world, options_check(options, error), error));
    TRY(world_agree(world, check_outputs(run, error), error));
    TRY(hardware_choose(&run->hardware, options, world, progress, error));
    activity_set(world->activity, "opening the model");
    TRY(inputs_open_config(&run->inputs, error));
    activity_set(world->activity, "planning");
    return planning_choose(&run->planning, options, world, &run->hardware, &run->inputs.graph,
                           &run->inputs.facts, error);
}

static Status count_steps(Options *options, const Dataset *data, Error *error) {
    DatasetFacts facts = dataset_facts(data);
    if (options->steps != AUTO || facts.endless)
        return STATUS_OK;
    double epochs = options->epochs == AUTO ? 1 : options->epochs;
    double steps = epochs * (double)divide_up(facts.rows, options->batch_size);
    if (steps > INT32_MAX)
        return FAIL(error, STATUS_BAD_INPUT, "%g epochs make %.0f steps, too many; give --steps",
                    epochs, steps);
    // 1.1 epochs of 50 steps are 55, though their product in binary is a little more.
    options->steps = (int64_t)ceil(steps * (1 - 1e-12));
    options->epochs = AUTO;
    return STATUS_OK;
}

Status run_measure_data(Run *run, Error *error) {
    activity_set(run->world->activity, "opening the data");
    TRY(inputs_open_data(&run->inputs, error));
    if (!run->inputs.data || run->options->command == COMMAND_EVAL)
        return STATUS_OK;
    return count_steps(run->options, run->inputs.data, error);
}

static Status create_loaders(Run *run, Error *error) {
    const Options *options = run->options;
    LoaderOptions loader = {
        .batch_size = (int32_t)options->batch_size,
        .micro_batch = run->planning.plan.options.micro_batch,
        .rank = run->world->rank,
        .ranks = run->world->size,
        .shuffle = options->shuffle,
        .seed = (uint64_t)options->seed,
    };
    Dataset *held_out = run->inputs.data;
    if (options->command == COMMAND_TRAIN) {
        TRY(loader_create(&run->loader, run->inputs.data, &loader, error));
        held_out = run->inputs.eval_data;
    }
    loader.shuffle = false;
    loader.row_limit = options->eval_rows == AUTO ? 0 : options->eval_rows;
    return held_out ? loader_create(&run->eval_loader, held_out, &loader, error) : STATUS_OK;
}

static Status start_trainer(Run *run, Error *error) {
    Inputs *inputs = &run->inputs;
    activity_set(run->world->activity, "loading the weights");
    TRY(inputs_open_weights(inputs, error));
    if (run->options->export_precision == AUTO)
        run->options->export_precision = weights_type(inputs->weights);
    TRY(trainer_open(&run->trainer, run->world, run->options, &run->planning.plan, &run->hardware,
                     run->planning.offload_folder, error));
    return transfer_in(&run->trainer, &inputs->graph, inputs->weights, run->progress, error);
}

// The trace may lie in --out, and the old metrics go last.
static Status open_outputs(Run *run, Error *error) {
    const Options *options = run->options;
    const World *world = run->world;
    bool writes = world->rank == 0 && options->out;
    TRY(world_agree(world, writes ? folder_create(options->out, error) : STATUS_OK, error));
    if (options->trace)
        TRY(trace_open(&run->trace, options->trace, world, error));
    Status status = writes ? metrics_create(&run->metrics, run->folder.metrics, error) : STATUS_OK;
    return world_agree(world, status, error);
}

static void note_surprises(const Run *run) {
    const Options *options = run->options;
    if (options->steps > 0 && options->warmup_steps >= options->steps)
        progress_note(run->progress, "--warmup-steps outlasts the run, so --lr is never reached");
    if (options->recompute == RECOMPUTE_NONE && options->recompute_modules)
        progress_note(run->progress, "--recompute-modules has no effect with --recompute none");
}

Status run_prepare(Run *run, Error *error) {
    TRY(run_measure_data(run, error));
    note_surprises(run);
    const Options *options = run->options;
    run->schedule = (Schedule){
        .kind = (ScheduleKind)options->schedule,
        .peak = options->lr,
        .floor_ratio = options->min_lr_ratio,
        .warmup_steps = options->warmup_steps,
        .steps = options->steps,
    };
    TRY(world_agree(run->world, create_loaders(run, error), error));
    TRY(start_trainer(run, error));
    return open_outputs(run, error);
}

void run_close(Run *run) {
    trace_close(&run->trace);
    file_close(&run->metrics);
    trainer_close(&run->trainer);
    loader_free(run->eval_loader);
    loader_free(run->loader);
    plan_free(&run->planning.plan);
    inputs_close(&run->inputs);
}
