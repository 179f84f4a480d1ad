// When a run saves, how many checkpoints stay, and whether the disk has room for them.
#include "base/disk.h"
#include "base/text.h"
#include "job/run_parts.h"

#include <dirent.h>
#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

static const double SECONDS_BETWEEN_SAVES = 15 * 60;

static int64_t folder_bytes(const char *path) {
    DIR *folder = opendir(path);
    if (!folder)
        return 0;
    int64_t bytes = 0;
    struct stat facts;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (fstatat(dirfd(folder), entry->d_name, &facts, 0) == 0 && S_ISREG(facts.st_mode))
            bytes += facts.st_size;
    closedir(folder);
    return bytes;
}

static int64_t most_saves(const Run *run) {
    const Options *options = run->options;
    int64_t step = run->trainer.state.steps;
    if (options->save_every == 0)
        return options->stop_after < options->steps && options->stop_after != AUTO;
    if (step == options->steps)
        return run->saved_step != step;
    int64_t every = options->save_every == AUTO ? 1 : options->save_every;
    return divide_up(options->steps, every) - step / every;
}

typedef struct {
    int64_t count; // the most checkpoints at one time
    double bytes;  // beyond what those take that they replace
} Need;

static Status measure_need(const Run *run, const RunStart *start, Pool *pool, Need *need,
                           Error *error) {
    StepList steps;
    TRY(run_folder_list(&run->folder, pool, &steps, error));
    int64_t count = most_saves(run);
    int64_t replaced = 0;
    for (int32_t index = 0; index < steps.count; index++) {
        char path[PATH_MAX];
        TRY(run_folder_checkpoint(&run->folder, steps.items[index], path, error));
        bool stays = steps.items[index] <= start->kept_step;
        count += stays;
        replaced += stays || start->overwrite ? folder_bytes(path) : 0;
    }
    need->count = size_min(count, run->options->keep + 1);
    double size = (double)checkpoint_size(&run->trainer);
    need->bytes = (double)need->count * size - (double)replaced;
    if (start->overwrite && count > 0) // the first is written beside the earlier run's
        need->bytes = fmax(need->bytes, size);
    return STATUS_OK;
}

static Status check_free(const Run *run, const char *folder, double bytes, int64_t checkpoints,
                         Error *error) {
    double available = (double)disk_holding(folder).free_bytes;
    if (bytes <= available)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has %s of free space, and needs %s for the model and %" PRId64
                " checkpoint%s of %s; make room, choose another --out, or lower --keep (with "
                "--save-every 0, none is saved)",
                folder, text_bytes((int64_t)available).text,
                text_bytes(bytes < 0x1p62 ? (int64_t)bytes : INT64_MAX).text, checkpoints,
                checkpoints == 1 ? "" : "s", text_bytes(checkpoint_size(&run->trainer)).text);
}

static Status check_room(const Run *run, const RunStart *start, Error *error) {
    const RunFolder *folder = &run->folder;
    TRY(checkpoint_sweep(folder->checkpoints, run->progress, error));
    Pool pool = {0};
    Need need = {0};
    Status status = measure_need(run, start, &pool, &need, error);
    pool_free(&pool);
    TRY(status);
    double model = (double)graph_parameter_count(&run->inputs.graph, false) *
                   (double)type_size((DataType)run->options->export_precision) *
                   run->options->merge;
    if (run->options->lora_rank > 0)
        model += (double)graph_parameter_count(&run->inputs.graph, true) * sizeof(float);
    if (disk_holding(folder->out).device == disk_holding(folder->checkpoints).device)
        return check_free(run, folder->out, need.bytes + model, need.count, error);
    TRY(check_free(run, folder->checkpoints, need.bytes, need.count, error));
    return check_free(run, folder->out, model, 0, error);
}

Status save_check_room(const Run *run, const RunStart *start, Error *error) {
    Status status = run->world->rank == 0 ? check_room(run, start, error) : STATUS_OK;
    return world_agree(run->world, status, error);
}

static Status make_record(const Run *run, json_t **record, Error *error) {
    *record = run_record_to_json(&(RunRecord){
        .options = *run->options,
        .start = run->start,
        .past = run->stamps,
        .has_data = true,
        .data_fingerprint = dataset_facts(run->inputs.data).fingerprint,
        .position = run->position,
    });
    return *record ? STATUS_OK : FAIL_NO_MEMORY(error);
}

// Metrics reach the disk first, so that no saved step lacks its line.
static Status sync_metrics(Run *run, Error *error) {
    Status status = STATUS_OK;
    if (run->world->rank == 0) {
        status = file_sync(&run->metrics, error);
        plots_flush(&run->plots);
    }
    return world_agree(run->world, status, error);
}

CheckpointRequest save_request(const Run *run, const char *folder) {
    return (CheckpointRequest){
        .folder = folder,
        .author = run_author(run),
        .description = &run->description,
        .export_type = (DataType)run->options->export_precision,
        .progress = run->progress,
    };
}

static Status set_earlier_run_aside(Run *run, Error *error) {
    return world_agree(run->world, earlier_run_set_aside(&run->earlier, &run->folder, error),
                       error);
}

// Trained weights without a first loss are from a checkpoint that was never judged.
bool run_is_healthy(const Run *run) {
    const TrainerState *state = &run->trainer.state;
    return !state->diverged && state->scaler.hopeless_steps == 0 &&
           (state->first_loss > 0 || state->updates == 0 || run->trainer.health.latest.rows > 0);
}

static Status write_checkpoint(Run *run, Error *error) {
    const TrainerState *state = &run->trainer.state;
    activity_set(run->world->activity, "saving a checkpoint");
    char folder[PATH_MAX];
    TRY(run_folder_checkpoint(&run->folder, state->steps, folder, error));
    TRY(set_earlier_run_aside(run, error));
    CheckpointRequest request = save_request(run, folder);
    Status status = run->world->rank == 0 ? make_record(run, &request.run, error) : STATUS_OK;
    status = world_agree(run->world, status, error);
    if (status == STATUS_OK)
        status = checkpoint_save(&run->trainer, &request, error);
    json_decref(request.run);
    TRY(status);

    progress_note(run->progress, "Saved %s", folder);
    run->saved_step = state->steps;
    run->saved_updates = state->updates;
    run->saved_at = clock_seconds();
    if (run_is_healthy(run))
        run->healthy_step = state->steps;
    return STATUS_OK;
}

static Status save(Run *run, Error *error) {
    if (run->saved_step == run->trainer.state.steps)
        return STATUS_OK;
    TRY(run_judge(run, error));
    TRY(sync_metrics(run, error));
    return write_checkpoint(run, error);
}

// For when the weights as they are have been saved or exported. Only healthy ones replace anything.
static Status remove_surplus(Run *run, Error *error) {
    if (!run_is_healthy(run))
        return STATUS_OK;
    activity_set(run->world->activity, "removing old checkpoints");
    Author author = run_author(run);
    Status status = earlier_run_delete(&run->earlier, &run->folder, run->progress, error);
    if (status == STATUS_OK && run->world->rank == 0)
        status = run_folder_prune(&run->folder, run->options->keep, &author, run->progress, error);
    return world_agree(run->world, status, error);
}

bool save_is_due_by_clock(const Run *run) {
    return run->options->save_every == AUTO &&
           clock_seconds() - run->saved_at >= SECONDS_BETWEEN_SAVES;
}

// Diverged weights are not saved unasked, lest they fill the disk, once a step has confirmed the
// verdict. Nor are they the first of a run that --overwrite began.
Status save_after_step(Run *run, const StepMetrics *metrics, bool due_by_clock, Error *error) {
    const Trainer *trainer = &run->trainer;
    int64_t every = run->options->save_every;
    bool due = due_by_clock || (every > 0 && metrics->step % every == 0);
    if (!due || trainer->state.scaler.hopeless_steps > 0)
        return STATUS_OK;
    TRY(run_judge(run, error));
    bool displaces = run->options->overwrite && run->saved_step == NONE;
    if (!trainer->state.diverged || !(displaces || health_step_was_bad(trainer)))
        return run_pause(run, error);
    progress_note(run->progress, "Step %" PRId64 " is not saved, as training has diverged",
                  metrics->step);
    run->saved_at = clock_seconds();
    return STATUS_OK;
}

Status run_pause(Run *run, Error *error) {
    TRY(save(run, error));
    return remove_surplus(run, error);
}

// The failure may be that of the metrics, so they get one more try and no say.
void run_rescue(Run *run, Error *error) {
    const TrainerState *state = &run->trainer.state;
    Error cause;
    if (run->broken || run_judge(run, &cause) != STATUS_OK || state->diverged)
        return;
    if (state->updates > run->saved_updates) {
        if (run->unrecorded.step > 0)
            metrics_append(&run->metrics, &run->unrecorded, &cause);
        sync_metrics(run, &cause);
        if (write_checkpoint(run, &cause) != STATUS_OK)
            progress_note(run->progress, "The run could not be saved: %s", cause.message);
    }
    if (run->saved_step == state->steps) {
        cause = *error;
        error_write(error, "%.900s. Step %" PRId64 " is saved; to go on, give --resume auto",
                    cause.message, state->steps);
    }
}

Status save_before_export(Run *run, Error *error) {
    return run->options->save_every == 0 ? set_earlier_run_aside(run, error) : save(run, error);
}

static Status mark_finished(const Run *run, Error *error) {
    json_t *record = NULL;
    TRY(make_record(run, &record, error));
    Status status = json_write_file(run->folder.finished, record, error);
    json_decref(record);
    return status;
}

Status save_after_export(Run *run, Error *error) {
    if (run->saved_step != run->trainer.state.steps) {
        TRY(sync_metrics(run, error));
        Status status = run->world->rank == 0 ? mark_finished(run, error) : STATUS_OK;
        TRY(world_agree(run->world, status, error));
    }
    return remove_surplus(run, error);
}
