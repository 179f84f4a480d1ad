// The values that a model starts from, read a range at a time so that a rank holds only its shard.
#pragma once

#include "format/safetensors.h"
#include "graph/graph.h"
#include "model/source.h"

// A reader refers to its graph, which must outlive it, and not to the source.
typedef struct WeightReader WeightReader;

// Checks the source's files against the graph. Missing, unknown, misshapen and quantised tensors
// are refused by name. The seed is for the initial values of adapters, which no file has.
Status weights_open(const Source *source, const Graph *graph, uint64_t seed, WeightReader **reader,
                    Error *error);

// Reads initial values, which depend only on the seed, the parameter's name and the element.
Status weights_random(const Graph *graph, uint64_t seed, WeightReader **reader, Error *error);

// Reads elements of one of the graph's parameters, row-major. Refuses values that are not finite.
Status weights_read(const WeightReader *reader, int32_t parameter, Range elements, float *out,
                    Error *error);

// Hashes a few thousand elements of each of the model's own parameters: enough to tell it from
// another of its shape, or from a fine-tune, without reading it all.
Status weights_fingerprint(const WeightReader *reader, uint64_t *fingerprint, Error *error);

// Returns the type that most of the files' elements have, or fp32 for random weights.
DataType weights_type(const WeightReader *reader);

// Returns the narrowest type that holds every frozen parameter exactly.
DataType weights_frozen_type(const WeightReader *reader);

void weights_close(WeightReader *reader); // NULL is allowed

Shape parameter_shape(const Parameter *parameter); // as files give it
