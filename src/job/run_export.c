// The end of a run: the verdict on its weights, and their export.
#include "engine/transfer.h"
#include "job/resumed_options.h"
#include "job/run_parts.h"

#include <stdio.h>
#include <xxhash.h>

// A run that changes its options on the way is not the one that had them from the start.
Status run_identify(Run *run, Error *error) {
    const Inputs *inputs = &run->inputs;
    uint64_t data = inputs->data ? dataset_facts(inputs->data).fingerprint : 0;
    uint64_t start = graph_hash(&inputs->graph) ^ run->start.fingerprint ^ data;
    run->id = options_hash_training(run->options, start);
    const Manifest *saved = &run->origin.checkpoint.manifest;
    if (!run_is_resumed(run))
        return STATUS_OK;
    const RunRecord *record = &run->origin.record;
    Stamp resumed = manifest_stamp(saved);
    uint64_t turn[] = {run->id, resumed.run, (uint64_t)resumed.step};
    if (options_hash_training(&record->options, start) == run->id)
        run->id = saved->run_id != 0 ? saved->run_id : run->id;
    else if (saved->state.updates > 0)
        run->id = XXH3_64bits(turn, sizeof turn);

    Pool *pool = &run->options->pool;
    for (int32_t index = 0; index < record->past.count; index++)
        ARRAY_PUSH(pool, &run->stamps, record->past.items[index]);
    if (run->id != resumed.run)
        ARRAY_PUSH(pool, &run->stamps, resumed);
    return POOL_STATUS(pool, error);
}

Author run_author(const Run *run) {
    return (Author){
        .stamp = {run->id, run->trainer.state.steps},
        .earlier = run->stamps,
        .overwrite = run->options->overwrite,
    };
}

Status run_judge(Run *run, Error *error) {
    return run_alone(run, health_judge(&run->trainer, error), error);
}

Status run_fail_diverged(Run *run, Error *error) {
    char healthy[PATH_MAX + 32] = "";
    char folder[PATH_MAX];
    if (run->healthy_step != NONE &&
        run_folder_checkpoint(&run->folder, run->healthy_step, folder, error) == STATUS_OK)
        snprintf(healthy, sizeof healthy, ", and go on with --resume %s", folder);
    char sequel[sizeof healthy + 128];
    snprintf(sequel, sizeof sequel, "so no model was written; lower --lr%s%s",
             run->options->precision == TYPE_FP16 ? " or use --precision bf16" : "", healthy);
    return health_fail(&run->trainer, sequel, error);
}

Status run_write_model(Run *run, const char *folder, const char *adapter_folder, Error *error) {
    activity_set(run->world->activity, "exporting the model");
    Export request = {
        .folder = folder,
        .adapter_folder = adapter_folder,
        .base_model = starting_model(run->start, run->options->model),
        .description = &run->description,
        .graph = &run->inputs.graph,
        .author = run_author(run),
        .inputs = {run->inputs.source.folder, inputs_exported_tokenizer(&run->inputs)},
        .type = (DataType)run->options->export_precision,
        .progress = run->progress,
    };
    char aside[PATH_MAX];
    if (run->folder.out && run_folder_find_set_aside(&run->folder, aside))
        request.set_aside = aside;
    return transfer_out(&run->trainer, request, error);
}

static Status write_model(Run *run, Error *error) {
    return run_write_model(run, run->options->merge ? run->folder.model : NULL,
                           run->options->lora_rank > 0 ? run->folder.adapter : NULL, error);
}

// A run too short to exhaust the scaler's patience is judged by its share of skipped steps.
static Status check_result(Run *run, Error *error) {
    const TrainerState *state = &run->trainer.state;
    TRY(run_judge(run, error));
    if (state->diverged || state->scaler.hopeless_steps > state->updates)
        return run_fail_diverged(run, error);
    if (state->steps > 0 && state->updates == 0)
        return FAIL(error, STATUS_FAILED, "every step was skipped, so no model was written; %s",
                    state->scaler.dynamic ? "lower --loss-scale, or give more --steps"
                                          : "check that the data has targets");
    return STATUS_OK;
}

// The model is smaller than a checkpoint, and matters more: it may fit where that did not.
Status run_export(Run *run, Error *error) {
    TRY(check_result(run, error));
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
