// What a checkpoint says about its run: the options, the model that it began from, the place in the
// data, and its evaluations.
#pragma once

#include "checkpoint/eval_history.h"
#include "data/mixture.h"
#include "data/references.h"
#include "format/author.h"
#include "hub/hub.h"
#include "options/options.h"

// The weights that a run began from.
typedef struct {
    bool random;
    bool replaced;        // the run's own model takes their folder
    uint64_t fingerprint; // 0 if the checkpoint does not say
} StartingPoint;

// Where the run's latest phase began: after this many steps and tokens. Both are 0 for the first.
typedef struct {
    int64_t step, tokens;
} Phase;

typedef struct {
    uint64_t fingerprint, contents; // as in DatasetFacts; `contents` is 0 if it is not known
    SourcePlace place;
} SavedSource;

typedef struct {
    // Any --tokens stands beside the --steps that it came to.
    Options options; // as chosen; `given` marks the machine's options that the user named
    const char *working_folder; // that the options' paths start from; NULL if unknown
    StartingPoint start;
    Stamps past;   // where the run changed its options, and so its id
    bool has_data; // false if the library saved it
    uint64_t data_fingerprint;
    bool old_rules;      // as in DatasetOptions
    HubPins hub_commits; // of the data's hf:// addresses
    int32_t date;        // that the chat template took for today, or 0
    int32_t source_count;
    SavedSource sources[MAX_SOURCES];
    int64_t tokens; // targets so far; 0 if the checkpoint does not say
    Phase phase;
    int32_t split_length; // as in Datasets
    EvalHistory evaluations;
    bool evaluates_by_path; // rather than all of --eval-data as one
    References references;  // of DPO; a checkpoint has them in a file, so they are not read here
} RunRecord;

// NULL when memory runs out. The library's has only the options and the start.
json_t *run_record_to_json(const RunRecord *record);

// The oldest version of the format whose readers can go on with the run. Earlier ones pass over the
// options that they do not know, and so would train with another loss.
static inline int32_t run_record_version(const RunRecord *record) {
    if (record->options.quantize != QUANTIZE_NONE || record->options.state_precision != TYPE_FP32)
        return 4;
    return record->options.objective != OBJECTIVE_NEXT_TOKEN ? 3
           : record->options.z_loss > 0                      ? 2
                                                             : 1;
}

// Messages start with `name`. Call options_free on its options whatever the status.
Status run_record_read(RunRecord *record, json_t *object, const char *name, Error *error);

// The model that the run's adapters belong on, if it has a name. On the merged model, PEFT would
// add them a second time.
static inline const char *starting_model(StartingPoint start, const char *model) {
    return start.random || start.replaced ? NULL : model;
}
