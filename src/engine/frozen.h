// A frozen parameter has no master copy, so a 16-bit run may hold only a rounded one. Checkpoints
// and exports need the original, and by then the model's files may have changed or gone. So each
// rank keeps its shard of the originals. Nothing here is collective.
#pragma once

#include "base/file.h"
#include "base/floats.h"
#include "base/size.h"
#include "options/options.h"

typedef struct Engine Engine;

// Empty when zeroed.
typedef struct {
    DataType type; // holds the originals exactly
    Pool pool;
    File file;
    // By parameter, where its element 0 would be in the file. NULL if the runtime's values are
    // exact.
    int64_t *places;
} FrozenCopy;

typedef struct {
    DataType type;
    Status (*read)(void *context, int32_t parameter, Range elements, float *out, Error *error);
    void *context;
} FrozenSource;

Status frozen_keep(Engine *engine, FrozenSource source, Error *error); // replaces an earlier copy
Status frozen_read(const FrozenCopy *copy, int32_t parameter, Range elements, float *out,
                   Error *error);
void frozen_close(FrozenCopy *copy);

// Creates the folder for such files: --out, --offload-dir, or one in the cache.
Status scratch_folder(const Options *options, char folder[PATH_MAX], Error *error);
