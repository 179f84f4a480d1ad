// Adds up the most that a run keeps at one time, less what it replaces.
#include "job/disk_space.h"

#include "base/disk.h"
#include "base/text.h"
#include "model/carried.h"

#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

// It leaves out the files that checkpoints share.
static int64_t folder_bytes(const char *path) {
    int64_t bytes = 0;
    struct stat facts;
    for (FolderWalk walk = {.folder = path}; folder_next(&walk);)
        if (stat(walk.path, &facts) == 0 && S_ISREG(facts.st_mode) &&
            strcmp(walk.name, FROZEN_SHARD) != 0 && strcmp(walk.name, CARRIED_FILE) != 0)
            bytes += facts.st_size;
    return bytes;
}

// Nothing tells how often the clock will ask, so under --keep all only the last save is certain.
static int64_t most_regular_saves(const Job *job) {
    const Options *options = job->options;
    int64_t step = job->engine.counters.steps;
    if (options->save_every == 0)
        return options->stop_after < job->schedule.steps && options->stop_after != AUTO;
    if (step == job->schedule.steps)
        return job->saved_step != step;
    if (options->save_every == AUTO)
        return options->keep == KEEP_ALL ? 1 : job_count_due(job, 1);
    return job_count_due(job, job->schedule.save_every);
}

// Any evaluation may find a best, and a resumed run may bring one.
static int64_t most_saves(const Job *job) {
    int64_t regular = most_regular_saves(job);
    if (!job->options->keep_best)
        return regular;
    const Schedule *schedule = &job->schedule;
    int64_t left = schedule->steps - job->engine.counters.steps;
    int64_t bests = left > 0 ? job_count_due(job, schedule->eval_every) : 0;
    bool coincide = schedule->save_every > 0 && schedule->save_every % schedule->eval_every == 0;
    int64_t coming = size_min(left, coincide ? bests : bests + regular);
    int64_t resumed = job_is_resumed(job) && job->saved_step == NONE;
    return coming + resumed + job->origin.brings_best;
}

typedef struct {
    int64_t each;  // the bytes of a checkpoint
    int64_t count; // the most checkpoints at one time
    double bytes;  // beyond what those take that they replace
} Need;

static Status measure_need(const Job *job, const RunStart *start, Pool *pool, Need *need,
                           Error *error) {
    StepList steps;
    TRY(run_folder_list(&job->folder, pool, &steps, error));
    int64_t count = most_saves(job);
    int64_t replaced = 0;
    for (int32_t index = 0; index < steps.count; index++) {
        char path[PATH_MAX];
        TRY(run_folder_checkpoint(&job->folder, steps.items[index], path, error));
        bool stays = steps.items[index] <= start->kept_step;
        count += stays;
        replaced += stays || start->overwrite ? folder_bytes(path) : 0;
    }
    need->count = size_min(count, job->options->keep + 1 + job->options->keep_best);
    double size = (double)need->each;
    need->bytes = (double)need->count * size - (double)replaced;
    if (start->overwrite && count > 0) // the first is written beside the earlier run's
        need->bytes = fmax(need->bytes, size);
    return STATUS_OK;
}

static Status check_free(const char *folder, double bytes, int64_t checkpoints, int64_t each,
                         int64_t shared, Error *error) {
    double available = (double)disk_holding(folder).free_bytes;
    if (bytes <= available)
        return STATUS_OK;
    char files[64] = "";
    if (shared > 0)
        text_append(files, sizeof files, ", %s of frozen weights", text_bytes(shared).text);
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has %s of free space, and needs %s for the model%s and %" PRId64
                " checkpoint%s of %s; make room, choose another --out, or lower --keep (with "
                "--save-every 0, none is saved)",
                folder, text_bytes((int64_t)available).text,
                text_bytes(bytes < 0x1p62 ? (int64_t)bytes : INT64_MAX).text, files, checkpoints,
                checkpoints == 1 ? "" : "s", text_bytes(each).text);
}

static int64_t carried_bytes(const Snapshot *description) {
    for (int32_t i = 0; i < description->files.count; i++)
        if (strcmp(description->files.items[i].name, CARRIED_FILE) == 0)
            return description->files.items[i].digest.bytes;
    return 0;
}

// The frozen shard takes no more if it is on that disk already.
static int64_t frozen_bytes(const Engine *engine, const char *folder) {
    const FrozenShard *shard = &engine->frozen.shard;
    struct stat facts;
    bool is_there = shard->linked.file.open && fstat(shard->linked.file.descriptor, &facts) == 0 &&
                    facts.st_dev == disk_holding(folder).device;
    return is_there ? 0 : frozen_shard_bytes(shard);
}

Status disk_space_check(Job *job, const RunStart *start, Error *error) {
    const RunFolder *folder = &job->folder;
    TRY(checkpoint_sweep(folder->checkpoints, job->progress, error));
    Pool pool = {0};
    ShardedState held = engine_state(&job->engine);
    int64_t described = job->engine.description.store.size;
    int64_t carried = carried_bytes(&job->engine.description);
    Need need = {.each = checkpoint_size(&held) + described - carried};
    Status status = measure_need(job, start, &pool, &need, error);
    pool_free(&pool);
    TRY(status);
    bool stores = need.count > 0 || (job->engine.frozen.rounded && job->options->merge);
    int64_t shared = stores ? frozen_bytes(&job->engine, folder->checkpoints) + carried : 0;
    need.bytes += (double)shared;
    double model = (double)graph_parameter_count(&job->engine.model.graph, false) *
                   (double)type_size(job->engine.export_type) * job->options->merge;
    model += (double)described;
    if (job->options->lora_rank > 0)
        model += (double)graph_parameter_count(&job->engine.model.graph, true) * sizeof(float);
    if (disk_holding(folder->out).device == disk_holding(folder->checkpoints).device)
        return check_free(folder->out, need.bytes + model, need.count, need.each, shared, error);
    TRY(check_free(folder->checkpoints, need.bytes, need.count, need.each, shared, error));
    return check_free(folder->out, model, 0, need.each, 0, error);
}
