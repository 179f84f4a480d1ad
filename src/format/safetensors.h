// Reads safetensors: one file, or a model's folder, whose index may name several.
#pragma once

#include "base/file.h"
#include "base/floats.h"
#include "base/size.h"

#include <string.h>

#define TENSORS_FILE "model.safetensors"
#define TENSORS_INDEX "model.safetensors.index.json"

enum { SHAPE_MAX_RANK = 8 };

typedef struct {
    int32_t rank;
    int64_t sizes[SHAPE_MAX_RANK];
} Shape;

static inline bool shapes_are_equal(Shape a, Shape b) {
    return a.rank == b.rank && memcmp(a.sizes, b.sizes, (size_t)a.rank * sizeof *a.sizes) == 0;
}

typedef struct {
    const char *name;
    const char *dtype; // as the file spells it: "BF16", "I8"
    bool readable;     // it is one of our three types, `type`
    DataType type;
    Shape shape;
    int64_t elements;
    int32_t file;
    Range bytes; // within the file
} StoredTensor;

// A zeroed set is empty. Close it whatever the status.
typedef struct {
    Pool pool;
    ARRAY(File) files;
    ARRAY(StoredTensor) tensors; // sorted by name
} TensorFiles;

Status tensors_open_file(TensorFiles *set, const char *path, Error *error); // adds to the set
Status tensors_open_folder(TensorFiles *set, const char *folder, Error *error);
void tensors_close(TensorFiles *set);

const StoredTensor *tensors_find(const TensorFiles *set, const char *name); // or NULL
const char *tensors_path(const TensorFiles *set, const StoredTensor *tensor);

// Reads elements of a readable tensor as fp32. Several threads may call it at once.
Status tensors_read(const TensorFiles *set, const StoredTensor *tensor, Range elements, float *out,
                    Error *error);

// Lists the files that an index names, once each. Each is one path component.
Status tensors_read_index(Pool *pool, const char *path, Names *names, Error *error);

const char *tensors_dtype(DataType type); // "BF16"
