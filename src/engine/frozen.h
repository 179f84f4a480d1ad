// The originals of the frozen parameters, which checkpoints and exports need. They have no master
// copy, so a run in 16 bits or in NF4 may hold only rounded ones, and by then the model's files may
// have changed or gone. Rank 0 therefore keeps them in a file. The functions are collective.
#pragma once

#include "checkpoint/frozen_shard.h"
#include "options/options.h"

typedef struct Engine Engine;

// Empty when zeroed.
typedef struct {
    FrozenShard shard; // only rank 0's has a file, and only once that is needed
    bool rounded;      // the runtime's values are not the originals
} FrozenWeights;

// For weights that are loaded from the model's open files, or from a checked checkpoint.
Status frozen_keep_from_model(Engine *engine, Error *error);
Status frozen_keep_from_checkpoint(Engine *engine, const Checkpoint *checkpoint, Error *error);

// Makes sure that rank 0 has the file, if there are frozen parameters. A new one is on the disk of
// `folder`, which is created, or with NULL on that of scratch_folder.
Status frozen_store(Engine *engine, const char *folder, FileCheck check, Error *error);

// For a checkpoint of this run whose only damage is to its frozen shard. An engine that has not
// started makes that again from --model.
Status frozen_mend(Engine *engine, const Checkpoint *checkpoint, Error *error);

// As checkpoint_check, for a started engine and a checkpoint of its run, which it mends if it can.
Status frozen_check_and_mend(Engine *engine, Checkpoint *checkpoint, Error *error);

// Creates the folder for files without names: --out, --offload-dir, or one in the cache. Not
// collective.
Status scratch_folder(const Options *options, char folder[PATH_MAX], Error *error);
