// Knows each source by its tokens, not by its path, so that it goes on where an earlier phase left
// it.
#include "job/phase.h"

#include "base/path.h"
#include "options/resumed.h"

#include <inttypes.h>
#include <math.h>

// A checkpoint that does not count its tokens is taken to have had full rows.
static void estimate_tokens(RunRecord *record, int64_t steps) {
    const Options *options = &record->options;
    double tokens = (double)steps * (double)options->batch_size * (double)options->seq_len;
    if (record->sources[0].contents == 0)
        record->tokens = record->sources[0].place.tokens = (int64_t)fmax(0, fmin(tokens, 0x1p60));
}

static SavedSource describe(const Job *job, int32_t index) {
    DatasetFacts facts = dataset_facts(job->datasets.data.sources[index].dataset);
    return (SavedSource){facts.fingerprint, facts.contents, job->place.sources[index]};
}

void phase_record(const Job *job, RunRecord *record) {
    record->data_fingerprint = mixture_facts(&job->datasets.data).fingerprint;
    record->source_count = job->datasets.data.count;
    for (int32_t index = 0; index < record->source_count; index++)
        record->sources[index] = describe(job, index);
    record->tokens = job->tokens;
    record->phase = job->phase;
    record->options.tokens = job->options->tokens;
}

// Other rows of the same tokens have another order, in which the rows taken so far are no prefix.
// So they begin the next epoch, unless they are read in the files' order.
static DataPosition carry_position(const Job *job, const SavedSource *saved, DatasetFacts facts) {
    const Options *before = &job->origin.saved.record.options, *now = job->options;
    DataPosition next = saved->place.next;
    bool in_order = facts.endless || (!before->shuffle && !now->shuffle);
    if (saved->fingerprint == facts.fingerprint && (in_order || before->shuffle == now->shuffle))
        return next;
    if (in_order && !facts.examples)
        next.row =
            (int64_t)(((__int128)next.row * before->seq_len + now->seq_len - 1) / now->seq_len);
    else if (next.row > 0)
        next.row = facts.rows;
    return next.row < facts.rows ? next : (DataPosition){next.epoch + 1, 0};
}

static bool was_a_path(const Job *job, const char *path) {
    Names before = job->origin.saved.record.options.data;
    for (int32_t index = 0; index < before.count; index++)
        if (strcmp(path, before.items[index]) == 0 || path_lies_within(path, before.items[index]) ||
            path_lies_within(before.items[index], path))
            return true;
    return false;
}

// `saved` is the source of the same tokens, or NULL.
static bool holds_out_trained_rows(const Job *job, int32_t index, const SavedSource *saved) {
    const Options *now = job->options, *before = &job->origin.saved.record.options;
    const Mixture *data = &job->datasets.data;
    DatasetFacts facts = dataset_facts(data->sources[index].dataset);
    if (now->eval_split == 0)
        return false;
    if (saved)
        return saved->fingerprint != facts.fingerprint &&
               (facts.examples || now->eval_split != before->eval_split);
    bool overlaps = false;
    for (int32_t path = 0; path < now->data.count; path++)
        overlaps |= (!data->weighted || path == index) && was_a_path(job, now->data.items[path]);
    return overlaps;
}

// Such a loss is too low, so it may not choose the model or end the run.
static Status object_to_split(const Job *job, Error *error) {
    static const char fault[] = "--eval-split would now hold out rows that the run has trained on";
    static const char remedy[] = "give --eval-data, or keep the sources and the split as they were";
    if (job->options->keep_best || job->options->patience > 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s; %s", fault, remedy);
    progress_note(job->progress, "%s, so the eval loss will be too low; %s", fault, remedy);
    return STATUS_OK;
}

static Status begin(Job *job, Error *error) {
    const RunRecord *record = &job->origin.saved.record;
    const Mixture *data = &job->datasets.data;
    int32_t continued = 0;
    bool tainted = false;
    for (int32_t index = 0; index < data->count; index++) {
        DatasetFacts facts = dataset_facts(data->sources[index].dataset);
        const SavedSource *saved = record->sources, *end = saved + record->source_count;
        while (saved < end && saved->fingerprint != facts.fingerprint &&
               saved->contents != facts.contents)
            saved++;
        tainted |= holds_out_trained_rows(job, index, saved == end ? NULL : saved);
        if (saved == end)
            continue;
        job->place.sources[index] =
            (SourcePlace){carry_position(job, saved, facts), .tokens = saved->place.tokens};
        continued++;
    }
    if (tainted)
        TRY(object_to_split(job, error));
    if (record->options.data_weights.count > 0 && !data->weighted)
        progress_note(job->progress, "Changed  --data-weights to none, as --data has other paths");
    job->phase = (Phase){job->origin.saved.checkpoint.manifest.counters.steps, record->tokens};
    job->origin.begins_phase = true;
    progress_note(job->progress,
                  "A new phase begins with step %" PRId64 "; %d of its %d source%s read before",
                  job->phase.step + 1, continued, data->count,
                  data->count == 1 ? " was" : "s were");
    return STATUS_OK;
}

static bool has_the_saved_sources(const Job *job) {
    const RunRecord *record = &job->origin.saved.record;
    bool same = record->source_count == job->datasets.data.count;
    for (int32_t index = 0; same && index < record->source_count; index++) {
        DatasetFacts facts = dataset_facts(job->datasets.data.sources[index].dataset);
        same = record->sources[index].fingerprint == facts.fingerprint &&
               record->sources[index].place.next.row < facts.rows;
    }
    return same;
}

// The same command may resume the phase that it began, so --new-phase alone begins none.
Status phase_continue(Job *job, Error *error) {
    RunRecord *record = &job->origin.saved.record;
    estimate_tokens(record, job->origin.saved.checkpoint.manifest.counters.steps);
    bool same_sources = has_the_saved_sources(job);
    bool same =
        same_sources && mixture_facts(&job->datasets.data).fingerprint == record->data_fingerprint;
    job->tokens = record->tokens;
    if (job->options->new_phase && (!same || options_change_phase(job->options, &record->options)))
        return begin(job, error);
    if (!same && same_sources)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s was trained with other --data-weights; give the same, or add --new-phase",
                    job->origin.folder);
    if (!same)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--data gives other tokens than %s was trained on; give the same files, "
                    "fields, tokenizer and other data options, or add --new-phase to go on with "
                    "these",
                    job->origin.folder);
    job->phase = record->phase;
    for (int32_t index = 0; index < record->source_count; index++)
        job->place.sources[index] = record->sources[index].place;
    return STATUS_OK;
}

void phase_measure(Job *job, StepMetrics *metrics) {
    const Mixture *data = &job->datasets.data;
    int64_t epoch_steps = job->schedule.epoch_steps;
    DataPosition next = job->place.sources[0].next;
    int64_t steps = data->weighted
                        ? metrics->step - job->phase.step
                        : next.epoch * epoch_steps + divide_up(next.row, job->options->batch_size);
    if (epoch_steps > 0)
        metrics->epoch = (double)steps / (double)epoch_steps;
    metrics->begins_phase = job->phase.step > 0 && metrics->step == job->phase.step + 1;
    metrics->sources = job->source_uses;
    metrics->source_count = data->weighted ? data->count : 0;
    for (int32_t index = 0; index < metrics->source_count; index++) {
        int64_t tokens = job->place.sources[index].tokens;
        int64_t epoch = dataset_facts(data->sources[index].dataset).targets;
        job->source_uses[index] =
            (SourceUse){data->sources[index].name, tokens, (double)tokens / (double)epoch};
    }
}
