// A checkpoint's table of contents, and its JSON text, which docs/checkpoint-format.md defines.
#pragma once

#include "checkpoint/counters.h"
#include "format/author.h"
#include "format/digest.h"
#include "format/json.h"
#include "format/safetensors.h"
#include "plan/options.h"

#define MANIFEST_FILE "manifest.json"

enum {
    MANIFEST_VERSION = 4, // the newest
    MANIFEST_MAX_BYTES = 32 << 20,
    MANIFEST_MAX_SHARDS = 1 << 18,
    MANIFEST_MAX_PARAMETERS = 1 << 18,
    MANIFEST_MAX_DESCRIPTION = 64, // files
    MANIFEST_MAX_NAME = 255,       // bytes
};

// Why a checkpoint cannot be used. Only a damaged one may be passed over.
typedef enum {
    FAULT_OTHER,   // none, or one that says nothing of the files: no permission, no memory
    FAULT_DAMAGED, // a file is missing, or is not what was written
    FAULT_NEWER,   // a later Shardline wrote it
} CheckpointFault;

typedef struct {
    const char *name; // one path component; in the description, one or two
    Digest digest;
} SavedFile;

// Element i is in shard (start + i) / stride.
typedef struct {
    const char *name;
    Shape shape;
    int64_t elements;
    bool frozen; // so it has no moments
    bool muon;   // so it has Muon's momentum as its only moment
    int64_t start, stride;
} SavedParameter;

typedef ARRAY(SavedFile) SavedFiles;

typedef struct {
    Pool pool;
    int32_t version; // printing raises it to what the optimizer needs
    Counters counters;
    Optimizer optimizer;
    DataType export_type;
    uint64_t run_id; // as in Stamp
    json_t *run;     // the object that the saver's caller gave
    SavedFiles description, shards;
    ARRAY(SavedParameter) parameters; // sorted by name
} Manifest;

// Trusts nothing in the text. Messages start with `name`. Call manifest_free whatever the status.
Status manifest_parse(Manifest *manifest, const char *text, int64_t size, const char *name,
                      CheckpointFault *fault, Error *error);
void manifest_free(Manifest *manifest); // also of a zeroed one

// Sorts the parameters. The caller frees the text, which manifest_parse is known to accept.
Status manifest_print(Manifest *manifest, char **text, int64_t *size, Error *error);

// Writes the opening bytes, with the checksum of the rest, over those of any text that is long
// enough. With it a fuzzer gets past the checksum.
void manifest_seal(char *text, int64_t size);

// Where the manifest has no run's id, a checksum stands for this checkpoint alone.
static inline Stamp manifest_stamp(const Manifest *manifest) {
    uint64_t run = manifest->run_id ? manifest->run_id : manifest->shards.items[0].digest.checksum;
    return (Stamp){run, manifest->counters.steps};
}

const SavedParameter *manifest_find(const Manifest *manifest, const char *name); // or NULL

// The elements of a parameter that are in one shard.
static inline Range saved_piece(const SavedParameter *parameter, int64_t shard) {
    Range places = {shard * parameter->stride, (shard + 1) * parameter->stride};
    return range_intersect(range_shift(places, -parameter->start), (Range){0, parameter->elements});
}

// The shards that hold some elements, of which there is at least one.
static inline Range saved_shards(const SavedParameter *parameter, Range elements) {
    return (Range){(parameter->start + elements.begin) / parameter->stride,
                   (parameter->start + elements.end - 1) / parameter->stride + 1};
}
