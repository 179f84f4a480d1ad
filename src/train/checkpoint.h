// Checkpoints: folders that hold a trainer's state in a form that any other layout can load.
// docs/checkpoint-format.md defines them. A collective function gives all ranks the same status and
// message, and needs the folder to be the same one on every host.
//
//     checkpoint_open, checkpoint_check, checkpoint_load, checkpoint_close
#pragma once

#include "model/export.h"
#include "train/manifest.h"

typedef struct {
    const char *folder;   // its parents are made
    bool replaces;        // an earlier checkpoint or an empty folder; otherwise it must not exist
    const Source *source; // these three as in Export: the config and the tokenizer are copied
    const char *tokenizer;
    EndToken end_token;
    DataType export_type; // for an export that asks for no other
    json_t *run;          // an object that comes back as Manifest.run, or NULL; rank 0's counts
    const Progress *progress;
} CheckpointRequest;

// Collective, between steps. On success the folder is whole and durable; otherwise it is whole
// or as it was. Files that others added to an earlier checkpoint stay. State that is not finite is
// refused.
Status checkpoint_save(Trainer *trainer, const CheckpointRequest *request, Error *error);

// At least the bytes that a save takes, apart from the config, the tokenizer and `run`.
int64_t checkpoint_size(const Trainer *trainer);

// Its folder can be given to source_open, for the config and the tokenizer.
typedef struct {
    char folder[PATH_MAX];
    Manifest manifest;
    CheckpointFault fault; // after a failure to open or check; the same on every rank
} Checkpoint;

// Collective. Reads the manifest alone. Call checkpoint_close whatever the status.
Status checkpoint_open(Checkpoint *checkpoint, const World *world, const char *folder,
                       Error *error);
void checkpoint_close(Checkpoint *checkpoint); // also of a zeroed one

// Collective. Compares every file with the manifest; the ranks divide the files among them.
Status checkpoint_check(Checkpoint *checkpoint, const World *world, const Progress *progress,
                        Error *error);

// Refuses a checkpoint whose weights have other names or shapes. Not collective.
Status checkpoint_match(const Checkpoint *checkpoint, const Graph *graph, Error *error);

// Collective, for a checked checkpoint. Sets the weights, the moments and trainer->state; a trainer
// that scales its loss where the saved one did not, or the reverse, keeps its own scaler. Refuses
// other weights or shapes, and a trainer that needs moments which were not saved.
Status checkpoint_load(const Checkpoint *checkpoint, Trainer *trainer, const Progress *progress,
                       Error *error);

// The rest are for one process, while no other saves in the same parent folder.

// Checks a checkpoint and writes its model as a Hugging Face folder. `type` is a DataType or AUTO.
// `file_limit` is as in Export. Without `merge`, it writes the adapters as a PEFT folder instead.
Status checkpoint_export(const char *folder, const char *out, int64_t type, int64_t file_limit,
                         bool merge, const Progress *progress, Error *error);

// The name goes at once, and then the files that a save writes. Any others stay, in
// <folder>.kept-N, and a note says so. Refuses a link, and a checkpoint of a later Shardline.
Status checkpoint_remove(const char *folder, const Progress *progress, Error *error);

// Clears away what killed saves and removals left in `parent`, which need not exist. Their names
// start with a dot.
Status checkpoint_sweep(const char *parent, const Progress *progress, Error *error);
