// Margins are computed in the very steps and micro-batches that will need them, so the first step's
// equal their references to the bit.
#include "job/references.h"

#include "base/text.h"
#include "checkpoint/references.h"
#include "engine/loading.h"
#include "engine/ranks.h"
#include "engine/resume.h"
#include "options/resumed.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

static bool needs_references(const Job *job) {
    return job->options->objective == OBJECTIVE_DPO;
}

// The two parts of a split have one fingerprint. Sources with equal rows have one set.
static Status add_sets(Job *job, Mixture *data, const char *part, Error *error) {
    Pool *pool = &job->engine.pool;
    References *sets = &job->references;
    for (MixedSource *source = data->sources; source < data->sources + data->count; source++) {
        DatasetFacts facts = dataset_facts(source->dataset);
        const char *name = pool_format(pool, "%s/%016" PRIx64, part, facts.fingerprint);
        for (int32_t i = 0; name && i < sets->count; i++)
            if (strcmp(sets->items[i].name, name) == 0)
                source->margins = sets->items[i].margins;
        if (source->margins)
            continue;
        source->margins = POOL_NEW(pool, float, facts.rows);
        ARRAY_PUSH(pool, sets, (ReferenceSet){name, facts.rows, source->margins});
        TRY(POOL_STATUS(pool, error));
        for (int64_t row = 0; row < facts.rows; row++)
            source->margins[row] = MARGIN_UNKNOWN;
    }
    return STATUS_OK;
}

// Under another RoPE, the starting model has other margins.
static Status open_sets(Job *job, Error *error) {
    TRY(add_sets(job, &job->datasets.data, "train", error));
    TRY(add_sets(job, &job->datasets.eval_data, "eval", error));
    const SavedRun *saved = &job->origin.saved;
    if (!job_is_resumed(job) || options_change_config(job->options, &saved->record.options))
        return STATUS_OK;
    char path[PATH_MAX];
    TRY(path_join(path, saved->checkpoint.folder, REFERENCES_FILE, error));
    return references_read(&job->references, path, "", error);
}

Status references_open(Job *job, Error *error) {
    return needs_references(job) ? world_agree(job->world, open_sets(job, error), error)
                                 : STATUS_OK;
}

// The steps that a loader has still to take, for training or for one source's evaluation.
typedef struct {
    Loader *loader;
    DataPlace place;
    int64_t steps;
} Course;

static int32_t course_count(const Job *job) {
    return 1 + job->eval_loaders.count;
}

static Course course_at(const Job *job, int32_t index) {
    if (index == 0)
        return (Course){job->loader, job->place, job->schedule.steps - job->engine.counters.steps};
    Loader *loader = job->eval_loaders.loaders[index - 1];
    return (Course){loader, .steps = loader ? loader_steps_per_epoch(loader) : 0};
}

static int64_t count_margins(const Job *job, float which) {
    int64_t count = 0;
    for (int32_t i = 0; i < job->references.count; i++)
        for (int64_t row = 0; row < job->references.items[i].rows; row++)
            count += job->references.items[i].margins[row] == which;
    return count;
}

// A short run on many pairs needs few of them. The evaluations go first, so that a long run's walk
// mostly ends with its first epoch.
static Status mark_wanted(Job *job, Error *error) {
    int64_t unknown = count_margins(job, MARGIN_UNKNOWN);
    for (int32_t index = course_count(job) - 1; index >= 0; index--) {
        Course course = course_at(job, index);
        for (; course.steps > 0 && unknown > 0; course.steps--) {
            StepData step;
            TRY(loader_begin_step(course.loader, &course.place, &step, error));
            for (int32_t place = 0; place < step.rows; place++) {
                float *margin = loader_margin(course.loader, place);
                unknown -= *margin == MARGIN_UNKNOWN;
                *margin = *margin == MARGIN_UNKNOWN ? MARGIN_WANTED : *margin;
            }
            pulse_beat();
        }
    }
    return STATUS_OK;
}

// The run's id covers its starting model, its options and its data, so no other run's scores count.
static ShortText scores_prefix(const Job *job) {
    ShortText prefix;
    snprintf(prefix.text, sizeof prefix.text, "%016" PRIx64 "/", job->engine.id);
    return prefix;
}

// The file only saves time, so one that cannot be read is passed over.
static Status take_scores(Job *job, Error *error) {
    const References *sets = &job->references;
    Status status = STATUS_OK;
    if (job->world->rank == 0 && path_exists(job->folder.scores))
        status = references_read(sets, job->folder.scores, scores_prefix(job).text, error);
    TRY(world_agree(job->world, status == STATUS_BAD_INPUT ? STATUS_OK : status, error));
    for (const ReferenceSet *set = sets->items; set < sets->items + sets->count; set++)
        TRY(world_broadcast(job->world, 0, set->margins, set->rows * (int64_t)sizeof(float),
                            error));
    return STATUS_OK;
}

// Writing takes a hundredth of the time at most.
static Status keep_scores(const Job *job, double *due, Error *error) {
    double start = clock_seconds();
    if (start < *due)
        return STATUS_OK;
    TRY(references_write(&job->references, job->folder.scores, scores_prefix(job).text,
                         &(Digest){0}, error));
    *due = clock_seconds() + fmax(1, 100 * (clock_seconds() - start));
    return STATUS_OK;
}

void references_drop_scores(const Job *job) {
    if (job->world->rank == 0 && needs_references(job))
        unlink(job->folder.scores);
}

static Status compute_wanted(Job *job, int64_t wanted, Error *error) {
    static const char task[] = "Scoring pairs";
    progress_note(job->progress,
                  "Scoring %" PRId64 " pair%s with the starting model, DPO's reference", wanted,
                  wanted == 1 ? "" : "s");
    int64_t done = 0;
    double due = 0;
    for (int32_t index = 0; index < course_count(job); index++) {
        Course course = course_at(job, index);
        for (; course.steps > 0 && done < wanted; course.steps--) {
            progress_advance(job->progress, task, PROGRESS_ITEMS, done, wanted);
            TRY(feed_margins(&job->engine, course.loader, &course.place, &done, error));
            due = done == wanted ? 0 : due;
            TRY(ON_RANK_0(job->world, keep_scores(job, &due, error), error));
        }
    }
    progress_advance(job->progress, task, PROGRESS_ITEMS, wanted, wanted);
    return STATUS_OK;
}

// A fingerprint that is not the run's would give every new pair a wrong loss.
static Status check_start(const Job *job, const ModelFiles *start, Error *error) {
    uint64_t weights = 0, adapter = 0;
    TRY(checkpoint_match(&job->origin.saved.checkpoint, &start->graph, error));
    if (!options_start_at_random(job->options))
        TRY(weights_fingerprint(start->weights, &weights, error));
    if (start->adapter.folder)
        TRY(adapter_fingerprint(&start->adapter, &adapter, error));
    if (weights == job->engine.start.fingerprint && adapter == job->options->adapter_fingerprint)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT, "%s has other weights now",
                weights == job->engine.start.fingerprint ? job->options->adapter
                                                         : job->options->model);
}

static Status load_start(Job *job, ModelFiles *start, Error *error) {
    TRY(model_files_open(start, job->options, NULL, job->world, job->progress, error));
    TRY(model_files_open_weights(start, false, error));
    TRY(world_agree(job->world, check_start(job, start, error), error));
    return engine_load(&job->engine, weights_source(start->weights), LOAD_ALL, error);
}

static Status compute_after_training(Job *job, int64_t wanted, Error *error) {
    Counters counters = job->engine.counters;
    ModelFiles start = {0};
    Status status = load_start(job, &start, error);
    model_files_close(&start);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error,
                     "DPO needs the model that the run started from, for %" PRId64
                     " pairs that are new to it; give its place as --model%s, or go on with the "
                     "saved steps and data",
                     wanted, job->options->adapter ? " and keep --adapter where it was" : "");
    TRY(status);
    TRY(compute_wanted(job, wanted, error));
    TRY(engine_resume(&job->engine, &job->origin.saved, error));
    job->engine.counters = counters; // with any loss scale that the command set
    return STATUS_OK;
}

Status references_complete(Job *job, Error *error) {
    if (!needs_references(job))
        return STATUS_OK;
    TRY(take_scores(job, error));
    TRY(world_agree(job->world, mark_wanted(job, error), error));
    int64_t wanted = count_margins(job, MARGIN_WANTED);
    if (wanted == 0)
        return STATUS_OK;
    return job->engine.counters.updates == 0 ? compute_wanted(job, wanted, error)
                                             : compute_after_training(job, wanted, error);
}
