// Checkpoints: folders that hold the state of training in a form that any other layout can load.
// docs/checkpoint-format.md defines them. A collective function gives all ranks the same status and
// message, and needs the folder to be the same one on every host.
//
//     checkpoint_open, checkpoint_check, checkpoint_load, checkpoint_close
#pragma once

#include "checkpoint/manifest.h"
#include "comm/world.h"
#include "data/references.h"
#include "format/linked_file.h"
#include "model/export.h"
#include "model/weights.h"
#include "options/options.h"
#include "plan/plan.h"

// The trained weights and the moments that the ranks hold, cut into shards as the plan says. Both
// functions are given elements of one of the graph's parameters, within this rank's shard.
typedef struct {
    const World *world;
    const Plan *plan;
    Status (*read)(void *context, StateKind kind, int32_t parameter, Range elements, float *out,
                   Error *error);
    Status (*write)(void *context, StateKind kind, int32_t parameter, Range elements,
                    const float *values, Error *error);
    void *context;
} ShardedState;

typedef struct {
    const char *folder; // its parents are made
    bool replaces;      // an earlier checkpoint or an empty folder; otherwise it must not exist
    Author author;      // an earlier one that it may not delete stays as <folder>.previous-N
    Counters counters;
    const Snapshot *description; // from export_describe; read on rank 0
    // Rank 0's. `frozen` is the FrozenShard's file, if there are frozen parameters. `carried` is
    // where an earlier save has put the description's carried tensors, if one has.
    LinkedFile *frozen, *carried;
    DataType export_type;  // for an export that asks for no other
    json_t *run;           // an object that comes back as Manifest.run, or NULL; read on rank 0
    int32_t version;       // that a reader needs to go on with that run, or 0
    References references; // none but for DPO; read on rank 0
    const Progress *progress;
} CheckpointRequest;

typedef struct Save Save;

// A save is these three calls. On success the folder is whole and durable; otherwise it is whole or
// as it was. An earlier checkpoint's permissions stay, and so do files that others added to it.
// Processes that save to one folder take turns. State that is not finite is refused.
//
// The first and the last are collective, between steps, and all that the arguments point to must
// last from one to the other, but for `run`. Writing may be on another thread, and the last call
// takes its status. The save is NULL after the last call, and after a failure of the first.
Status checkpoint_begin(Save **save, const ShardedState *state, const CheckpointRequest *request,
                        Error *error);
Status checkpoint_write(Save *save, const Progress *progress, Error *error);
Status checkpoint_end(Save **save, Status written, Error *error);

void checkpoint_set_diverged(Save *save, bool diverged); // in its counters; not collective
void checkpoint_discard(Save **save); // in place of ending it; not collective, and NULL is allowed

// At least the bytes that a save takes, apart from the frozen shard, the description and `run`.
int64_t checkpoint_size(const ShardedState *state);

// Its folder can be given to source_open, for the config and the tokenizer.
typedef struct {
    char folder[PATH_MAX];
    Manifest manifest;
    CheckpointFault fault;  // after a failure to open or check; the same on every rank
    bool lacks_only_frozen; // likewise: it is damaged, but only in its frozen shard
} Checkpoint;

// Collective. Reads the manifest alone. Call checkpoint_close whatever the status.
Status checkpoint_open(Checkpoint *checkpoint, const World *world, const char *folder,
                       Error *error);
void checkpoint_close(Checkpoint *checkpoint); // also of a zeroed one

// Collective. Compares every file with the manifest; the ranks divide the files among them.
Status checkpoint_check(Checkpoint *checkpoint, const World *world, const Progress *progress,
                        Error *error);

// Refuses a checkpoint whose parameters have other names or shapes. Not collective.
Status checkpoint_match(const Checkpoint *checkpoint, const Graph *graph, Error *error);

// Collective, for a checked checkpoint. Writes the trained weights and the moments. Refuses other
// parameters or shapes, and a plan whose optimizer's state was not saved.
Status checkpoint_load(const Checkpoint *checkpoint, const ShardedState *state,
                       const Progress *progress, Error *error);

// The functions below are for one process.

// The export command: checks a checkpoint, and writes its model or its adapters.
Status checkpoint_export(const Options *options, const Progress *progress, Error *error);

// Copies a checked checkpoint to a folder that does not exist, and that appears whole or not at
// all.
Status checkpoint_copy(const Checkpoint *checkpoint, const char *folder, const Progress *progress,
                       Error *error);

// The name goes at once, and then the files that a save writes. Any others stay, in
// <folder>.kept-N, and a note says so. Refuses a link, a checkpoint of a later Shardline, and a
// folder that has neither a manifest nor a shard.
Status checkpoint_remove(const char *folder, const Progress *progress, Error *error);

// Clears away what killed saves and removals left in `parent`, which need not exist. Their names
// start with a dot.
Status checkpoint_sweep(const char *parent, const Progress *progress, Error *error);
