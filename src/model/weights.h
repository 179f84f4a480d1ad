// The values that a model starts from, read a range at a time so that a rank holds only its shard.
#pragma once

#include "model/adapter_files.h"
#include "model/source.h"

// A reader refers to its graph and any adapter, which must outlive it, and not to the source.
typedef struct WeightReader WeightReader;

// What a graph may have that the model's files do not.
typedef struct {
    uint64_t seed;               // for the initial values of new adapters and score heads
    const AdapterFiles *adapter; // that has passed adapter_check; or NULL
    int64_t stored_vocabulary;   // 0 for the graph's. Further rows start at the mean of these.
} WeightAdditions;

// Checks the source's files against the graph. Missing, unknown, misshapen and quantised tensors
// are refused by name.
Status weights_open(const Source *source, const Graph *graph, WeightAdditions additions,
                    WeightReader **reader, Error *error);

// Reads initial values, which depend only on the seed, the parameter's name and the element.
Status weights_random(const Graph *graph, uint64_t seed, WeightReader **reader, Error *error);

// Reads elements of one of the graph's parameters, row-major. Refuses values that are not finite.
Status weights_read(const WeightReader *reader, int32_t parameter, Range elements, float *out,
                    Error *error);

// Anything that gives parameters' values as weights_read does.
typedef struct {
    Status (*read)(void *context, int32_t parameter, Range elements, float *out, Error *error);
    void *context;
} WeightSource;

WeightSource weights_source(WeightReader *reader);

// Hashes a few thousand elements of each of the tensors in the model's files: enough to tell it
// from another of its shape, or from a fine-tune, without reading it all.
Status weights_fingerprint(const WeightReader *reader, uint64_t *fingerprint, Error *error);

// Returns the type that most of the files' elements have, or fp32 for random weights.
DataType weights_type(const WeightReader *reader);

// Returns the narrowest type that holds every frozen parameter exactly, but the precise ones.
DataType weights_frozen_type(const WeightReader *reader);

void weights_close(WeightReader *reader); // NULL is allowed

typedef struct {
    char text[512];
} StoredName;

StoredName parameter_stored_name(const Graph *graph, const char *name); // as transformers saves it
Shape parameter_shape(const Parameter *parameter);                      // as files give it

// Finds a tensor by its name in a whole model, in files that may be of a part or a wrapper of it.
const StoredTensor *stored_find(const TensorFiles *files, const char *name);

Status stored_check_shape(const TensorFiles *files, const StoredTensor *tensor, Shape wanted,
                          Error *error);
