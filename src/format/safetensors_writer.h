// Writes safetensors files from values that arrive a range at a time. A value that a 16-bit type
// does not hold is rounded as base/rounding.h says.
#pragma once

#include "base/progress.h"
#include "format/digest.h"
#include "format/json.h"
#include "format/safetensors.h"

enum { TENSORS_CHUNK = 1 << 20 }; // the most elements that `read` is asked for at once

typedef struct {
    const char *name;
    Shape shape;
} NamedShape;

typedef struct {
    const NamedShape *tensors;
    int32_t count;
    DataType type; // a value that is not finite in this type is refused
    // `read` is called for each tensor in turn, with consecutive ranges of its elements.
    Status (*read)(void *context, int32_t tensor, Range elements, float *out, Error *error);
    void *context;
    const Progress *progress;
    const char *task;      // for `progress`
    const DataType *types; // one for each tensor, in place of `type`; or NULL
    // A tensor that has its name among these is copied byte for byte, in its own type; or NULL.
    const TensorFiles *copied;
    bool uncached; // the file will not be read soon, and should not crowd out those that will
} TensorStream;

// Writes one file, whatever its size.
Status tensors_write_file(const TensorStream *stream, const char *path, Digest *digest,
                          Error *error);

// Does the same in an open and empty file, which it leaves open.
Status tensors_write_into(const TensorStream *stream, File *file, Digest *digest, Error *error);

// Writes model.safetensors, or numbered files and their index if the tensors exceed `file_limit`
// bytes. A tensor is never split. `checksums` gets each file's json_hash, under its name.
Status tensors_write_folder(const TensorStream *stream, const char *folder, int64_t file_limit,
                            json_t *checksums, Error *error);
