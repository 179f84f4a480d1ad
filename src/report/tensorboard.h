// TensorBoard's event files, with scalars only.
#pragma once

#include "base/file.h"

typedef struct {
    const char *tag;
    double value;     // stored as a float
    const char *path; // any bytes, which follow the tag after a slash; or NULL
} Scalar;

// Starts a file in `folder`, which is made if need be, and empties those that this function made
// there before. Times are seconds since 1970. Close the file after a failure too.
Status tensorboard_create(File *file, const char *folder, double now, Error *error);

// Appends an event in one write, so that a reader can follow the file as it grows.
Status tensorboard_append(File *file, int64_t step, double time, const Scalar *scalars,
                          int32_t count, Error *error);
