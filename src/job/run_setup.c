// All that comes before a run's first step, from the cheapest check to the slowest.
#include "job/run.h"

#include "engine/machine.h"
#include "engine/ranks.h"
#include "engine/transfer.h"
#include "job/run_parts.h"
#include "options/trainer_flags.h"

#include <inttypes.h>
#include <math.h>

static Status claim_folder(Run *run, Error *error) {
    const Options *options = run->options;
    TRY(run_folder_name(&run->folder, options->out, error));
    if (run->world->rank != 0)
        return STATUS_OK;
    TRY(run_folder_check_access(&run->folder, error));
    TRY(run_lock_take(&run->lock, options->out, run->progress, error));
    folder_sweep(options->out);
    return STATUS_OK;
}

static Status check_outputs(const Run *run, Error *error) {
    const Options *options = run->options;
    if (options->command == COMMAND_PLAN || run->world->rank != 0)
        return STATUS_OK;
    if (options->trace)
        TRY(trace_check(options->trace, error));
    return options->command == COMMAND_TRAIN
               ? run_folder_check_contents(&run->folder, options, error)
               : STATUS_OK;
}

// The options of a run that resumes are whole only when its checkpoint has been found.
static Status check_request(Run *run, Error *error) {
    const World *world = run->world;
    const Options *options = run->options;
    bool trains = options->command == COMMAND_TRAIN;
    bool may_resume = trains && options->resume && options->out &&
                      !(options->overwrite && options_resume_is_auto(options));
    if (!may_resume)
        TRY(world_agree(world, options_check(options, error), error));
    if (trains) {
        TRY(world_agree(world, claim_folder(run, error), error));
        TRY(run_lock_check_shared(&run->lock, options->out, world, error));
    }
    if (may_resume) {
        TRY(resume_find(run, error));
        TRY(world_agree(world, options_check(options, error), error));
    }
    return world_agree(world, check_outputs(run, error), error);
}

// Every rank computes the one row, so a step has as many as there are ranks.
static Status size_for_prompt(Run *run, Error *error) {
    Options *options = run->options;
    Inputs *inputs = &run->inputs;
    TRY(inputs_open_prompt(inputs, error));
    options->seq_len = prompt_row_length(&inputs->prompt, options->max_new_tokens, &inputs->facts);
    options->batch_size = options->ranks;
    return STATUS_OK;
}

Status run_plan(Run *run, Options *options, const World *world, const Progress *progress,
                Error *error) {
    *run = (Run){.options = options,
                 .world = world,
                 .progress = progress,
                 .saved_step = NONE,
                 .healthy_step = NONE};
    run->inputs = (Inputs){.world = world, .options = options, .progress = progress};
    if (options->ranks == AUTO)
        options->ranks = world->size;
    TRY(aliases_apply(options, world, error));
    TRY(ranks_compare_options(world, options, error));
    TRY(check_request(run, error));
    TRY(hardware_choose(&run->hardware, options, world, progress, error));
    activity_set(world->activity, "opening the model");
    TRY(inputs_open_config(&run->inputs, error));
    if (options->command == COMMAND_GENERATE)
        TRY(size_for_prompt(run, error));
    if (options->seq_len == AUTO) {
        activity_set(world->activity, "opening the data");
        TRY(inputs_measure_examples(&run->inputs, &options->seq_len, error));
    }
    activity_set(world->activity, "planning");
    if (run_is_resumed(run)) {
        TRY(resume_check_model(run, error));
        return resume_plan(run, error);
    }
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

static Status check_eval_rows(const Dataset *held_out, int64_t rows, Error *error) {
    for (int64_t row = 0; row < size_min(rows, dataset_facts(held_out).rows); row++) {
        RowShape shape;
        TRY(dataset_row_shape(held_out, row, &shape, error));
        if (shape.targets > 0)
            return STATUS_OK;
    }
    return FAIL(error, STATUS_BAD_INPUT,
                "--eval-rows %" PRId64 " takes only rows without a target; raise it", rows);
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
        .packed_length = options->packing ? (int32_t)options->seq_len : 0,
    };
    Dataset *held_out = run->inputs.data;
    if (options->command == COMMAND_TRAIN) {
        TRY(loader_create(&run->loader, run->inputs.data, &loader, error));
        held_out = run->inputs.eval_data;
    }
    if (held_out && options->eval_rows != AUTO)
        TRY(check_eval_rows(held_out, options->eval_rows, error));
    loader.shuffle = false;
    loader.row_limit = options->eval_rows == AUTO ? 0 : options->eval_rows;
    return held_out ? loader_create(&run->eval_loader, held_out, &loader, error) : STATUS_OK;
}

// The library's trainer has no folder of its own.
Status run_scratch_folder(const Run *run, char folder[PATH_MAX], Error *error) {
    const char *named = run->folder.out ? run->folder.out : run->options->offload_dir;
    TRY(named ? path_copy(folder, named, error)
              : machine_cache_folder("scratch", NULL, folder, error));
    return folder_create(folder, error);
}

static Status describe_model(Run *run, Error *error) {
    const Inputs *inputs = &run->inputs;
    char folder[PATH_MAX];
    TRY(run_scratch_folder(run, folder, error));
    DescriptionRequest request = {
        .folder = folder,
        .source = &inputs->source,
        .tokenizer = inputs_exported_tokenizer(inputs),
        .end_token = inputs->end_token,
        .type = (DataType)run->options->export_precision,
    };
    return export_describe(&request, &run->description, error);
}

// Keeps all that checkpoints and exports will need of the model's files, but frozen weights.
static Status keep_description(Run *run, Error *error) {
    TRY(inputs_find_end_token(&run->inputs, error));
    Status status = run->world->rank == 0 ? describe_model(run, error) : STATUS_OK;
    if (!run_is_resumed(run)) {
        run->start = (StartingPoint){.random = planning_starts_at_random(run->options)};
        if (status == STATUS_OK && !run->start.random && run->world->rank == 0)
            status = weights_fingerprint(run->inputs.weights, &run->start.fingerprint, error);
    }
    TRY(world_agree(run->world, status, error));
    run->start.replaced |= run->folder.out && run->options->merge &&
                           path_lies_within(run->options->model, run->folder.model);
    TRY(world_broadcast(run->world, 0, &run->start, sizeof run->start, error));
    return world_agree(run->world, run_identify(run, error), error);
}

static Status start_trainer(Run *run, Error *error) {
    Inputs *inputs = &run->inputs;
    activity_set(run->world->activity, "loading the weights");
    if (!run_is_resumed(run))
        TRY(inputs_open_weights(inputs, error));
    if (run->options->export_precision == AUTO)
        run->options->export_precision =
            inputs->weights ? weights_type(inputs->weights) : TYPE_FP32;
    if (options_train(run->options))
        TRY(keep_description(run, error));
    TRY(trainer_open(&run->trainer, run->world, run->options, &run->planning.plan, &run->hardware,
                     run->planning.offload_folder, error));
    if (run_is_resumed(run))
        return resume_load(run, error);
    TRY(transfer_in(&run->trainer, &inputs->graph, inputs->weights, run->progress, error));
    TRY(frozen_keep_originals(run, error));
    weights_close(inputs->weights);
    inputs->weights = NULL;
    return STATUS_OK;
}

static Status open_trace(Run *run, Error *error) {
    const char *path = run->options->trace;
    return path ? trace_open(&run->trace, path, run->world, error) : STATUS_OK;
}

// What an earlier run left is touched last, when nothing else can be refused.
static Status open_outputs(Run *run, Error *error) {
    const World *world = run->world;
    if (run->options->command != COMMAND_TRAIN)
        return open_trace(run, error);
    RunStart start;
    char history[PATH_MAX];
    TRY(world_agree(world, resume_describe_start(run, &start, history, error), error));
    run->saved_step = start.kept_step == start.step ? start.step : NONE;
    TRY(world_broadcast(world, 0, &run->saved_step, sizeof run->saved_step, error));
    run->healthy_step = run_is_healthy(run) ? run->saved_step : NONE;
    run->saved_updates = run->trainer.state.updates;
    TRY(save_check_room(run, &start, error));
    TRY(open_trace(run, error));
    Status status = STATUS_OK;
    if (world->rank == 0) {
        run->earlier.in_place = start.overwrite;
        status = run_folder_start(&run->folder, &start, &run->metrics, run->progress, error);
    }
    if (world->rank == 0 && status == STATUS_OK)
        run_open_plots(run);
    run->saved_at = clock_seconds();
    TRY(world_agree(world, status, error));
    return run_is_resumed(run) ? resume_find_owed_evaluation(run, error) : STATUS_OK;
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
    if (run_is_resumed(run))
        TRY(resume_check_training(run, error));
    if (run->origin.finished)
        return STATUS_OK;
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
    plots_close(&run->plots);
    trace_close(&run->trace);
    file_close(&run->metrics);
    trainer_close(&run->trainer);
    loader_free(run->eval_loader);
    loader_free(run->loader);
    plan_free(&run->planning.plan);
    inputs_close(&run->inputs);
    file_close(&run->frozen.file);
    pool_free(&run->frozen.pool);
    checkpoint_close(&run->origin.checkpoint);
    options_free(&run->origin.record.options);
    snapshot_close(&run->description);
    earlier_run_close(&run->earlier, &run->folder, run->progress);
    run_lock_release(&run->lock);
}
