// A prepared run's steps, evaluations and export.
#include "train/run.h"

#include "train/machine.h"
#include "train/run_parts.h"
#include "train/transfer.h"

#include <inttypes.h>
#include <math.h>

// For work between which ranks do not compare their statuses.
static Status alone(Run *run, Status status, Error *error) {
    if (status != STATUS_OK && run->world->size > 1) {
        run->stranded = true;
        error_prefix(error, "rank %d", run->world->rank);
    }
    return status;
}

static Status evaluate_pass(Run *run, int32_t pass, double *loss_sum, Error *error) {
    Batch batch;
    TRY(loader_fill(run->eval_loader, pass, &batch, error));
    return runtime_evaluate(run->trainer.runtime, &batch, loss_sum, error);
}

Status run_evaluate(Run *run, Evaluation *evaluation, Error *error) {
    int64_t steps = loader_steps_per_epoch(run->eval_loader);
    DataPosition position = {0, 0};
    double loss_sum = 0;
    int64_t tokens = 0;
    for (int64_t step = 0; step < steps; step++) {
        progress_advance(run->progress, "Evaluating", PROGRESS_ITEMS, step, steps);
        StepData data;
        TRY(alone(run, loader_begin_step(run->eval_loader, position, &data, error), error));
        for (int32_t pass = 0; pass < data.passes; pass++) {
            double pass_sum = 0;
            TRY(alone(run, evaluate_pass(run, pass, &pass_sum, error), error));
            TRY(trace_append(&run->trace, &run->trainer, error));
            loss_sum += pass_sum;
        }
        tokens += data.targets;
        position = data.next;
    }
    progress_advance(run->progress, "Evaluating", PROGRESS_ITEMS, steps, steps);
    *evaluation = (Evaluation){loss_sum / (double)tokens, tokens};
    return STATUS_OK;
}

Status run_predict(Run *run, const Batch *batch, float *logits, Error *error) {
    TRY(alone(run, runtime_predict(run->trainer.runtime, batch, logits, error), error));
    return trace_append(&run->trace, &run->trainer, error);
}

static Status fill_from_loader(void *loader, int32_t pass, Batch *batch, Error *error) {
    return loader_fill(loader, pass, batch, error);
}

static Status train(Run *run, StepMetrics *metrics, Error *error) {
    const TrainerState *state = &run->trainer.state;
    double start = clock_seconds();
    StepData data;
    TRY(alone(run, loader_begin_step(run->loader, run->position, &data, error), error));
    *metrics = (StepMetrics){
        .step = state->steps + 1,
        .learning_rate = schedule_rate(&run->schedule, state->updates),
        .tokens = data.targets,
        .scaled = state->scaler.dynamic,
    };
    activity_set_step(run->world->activity, metrics->step);
    activity_set(run->world->activity, "reading a batch");
    Passes passes = {data.passes, data.targets, fill_from_loader, run->loader};
    Status status =
        trainer_step(&run->trainer, &passes, metrics->learning_rate, &metrics->outcome, error);
    if (status != STATUS_OK)
        error_prefix(error, "step %" PRId64, metrics->step);
    metrics->seconds = clock_seconds() - start;
    run->position = data.next;
    return alone(run, status, error);
}

static Status evaluate_if_due(Run *run, StepMetrics *metrics, Error *error) {
    int64_t every = run->options->eval_every;
    metrics->evaluated =
        run->eval_loader && (run_is_over(run) || (every > 0 && metrics->step % every == 0));
    Evaluation evaluation = {0};
    if (metrics->evaluated)
        TRY(run_evaluate(run, &evaluation, error));
    metrics->eval_loss = evaluation.loss;
    return STATUS_OK;
}

// Each rank has its own clock and gets its own signals, so one that wants to save decides for all.
static Status confer(Run *run, StepMetrics *metrics, bool *due_by_clock, Error *error) {
    activity_set(run->world->activity, "recording metrics");
    int64_t views[] = {machine_peak_memory(), save_is_due_by_clock(run),
                       run->stop_wanted && *run->stop_wanted};
    TRY(alone(run, world_combine(run->world, COMBINE_MAX, views, COUNT_OF(views), error), error));
    metrics->peak_memory = views[0];
    *due_by_clock = views[1];
    run->interrupted = views[2];
    return STATUS_OK;
}

static Status record(Run *run, const StepMetrics *metrics, Error *error) {
    Status status = run->metrics.open ? metrics_append(&run->metrics, metrics, error) : STATUS_OK;
    pictures_add(&run->pictures, metrics);
    return world_agree(run->world, status, error);
}

static void note_skip(const Run *run, const StepMetrics *metrics) {
    const char *reason = metrics->tokens == 0              ? "it has no targets"
                         : isfinite(metrics->outcome.loss) ? "its gradient is not finite"
                                                           : "its loss is not finite";
    if (metrics->scaled)
        progress_note(run->progress, "Step %" PRId64 " skipped: %s; the loss scale is now %.10g",
                      metrics->step, reason, run->trainer.state.scaler.scale);
    else
        progress_note(run->progress, "Step %" PRId64 " skipped: %s", metrics->step, reason);
}

// A run too short to exhaust the scaler's patience is judged at its end.
static Status check_health(const Run *run, Error *error) {
    const TrainerState *state = &run->trainer.state;
    int64_t hopeless = state->scaler.hopeless_steps;
    if (loss_scaler_gave_up(&state->scaler) || (run_is_over(run) && hopeless > state->updates))
        return FAIL(error, STATUS_FAILED,
                    "training diverged: by step %" PRId64 ", %" PRId64
                    " steps in a row were skipped as not finite, so no model was written; lower "
                    "--lr%s",
                    state->steps, hopeless,
                    run->options->precision == TYPE_FP16 ? ", or use --precision bf16" : "");
    if (run_is_over(run) && state->updates == 0)
        return FAIL(error, STATUS_FAILED, "every step was skipped, so no model was written; %s",
                    state->scaler.dynamic ? "lower --loss-scale, or give more --steps"
                                          : "check that the data has targets");
    return STATUS_OK;
}

Status run_step(Run *run, StepMetrics *metrics, Error *error) {
    TRY(train(run, metrics, error));
    if (metrics->tokens > 0)
        TRY(trace_append(&run->trace, &run->trainer, error));
    if (metrics->outcome.skipped)
        note_skip(run, metrics);
    TRY(evaluate_if_due(run, metrics, error));
    bool due_by_clock = false;
    TRY(confer(run, metrics, &due_by_clock, error));
    TRY(record(run, metrics, error));
    TRY(check_health(run, error));
    return save_after_step(run, metrics, due_by_clock, error);
}

Status run_write_model(Run *run, const char *folder, const char *adapter_folder, Error *error) {
    activity_set(run->world->activity, "exporting the model");
    Export request = {
        .folder = folder,
        .adapter_folder = adapter_folder,
        .base_model = planning_base_model(run->options),
        .source = &run->inputs.source,
        .graph = &run->inputs.graph,
        .tokenizer = inputs_exported_tokenizer(&run->inputs),
        .end_token = run->inputs.end_token,
        .type = (DataType)run->options->export_precision,
        .progress = run->progress,
    };
    // Where the merged model takes its base's place, PEFT would add the adapter a second time.
    if (request.folder && request.base_model &&
        path_lies_within(request.base_model, request.folder))
        request.base_model = NULL;
    return transfer_out(&run->trainer, request, error);
}

static Status write_model(Run *run, Error *error) {
    return run_write_model(run, run->options->merge ? run->folder.model : NULL,
                           run->options->lora_rank > 0 ? run->folder.adapter : NULL, error);
}

// The model is smaller than a checkpoint, and matters more: it may fit where that did not.
Status run_export(Run *run, Error *error) {
    Status status = save_before_export(run, error);
    if (status == STATUS_OK) {
        TRY(write_model(run, error));
        return save_after_export(run, error);
    }
    Error ignored;
    if (write_model(run, &ignored) == STATUS_OK)
        error_prefix(error, "the model is complete in %s, but the last checkpoint is not",
                     run_result(run));
    return status;
}
