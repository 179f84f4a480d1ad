// The values that a model starts from, read a range at a time so that a rank holds only its share.
#pragma once

#include "format/safetensors.h"
#include "graph/graph.h"
#include "model/source.h"

// Refers to its graph, which must outlive it, and not to the source.
typedef struct WeightReader WeightReader;

// Checks the source's files against the graph. Missing, unknown, misshapen and quantised tensors
// are refused by name. The seed is for the initial values of adapters, which no file has.
Status weights_open(const Source *source, const Graph *graph, uint64_t seed, WeightReader **reader,
                    Error *error);

// Initial values: each depends on the seed, the weight's name and the element, and nothing else.
Status weights_random(const Graph *graph, uint64_t seed, WeightReader **reader, Error *error);

// Some elements of graph->weights.items[weight], row-major. Values that are not finite are refused.
Status weights_read(const WeightReader *reader, int32_t parameter, Range elements, float *out,
                    Error *error);

// A hash of a few thousand elements of each of the model's own weights: enough to tell it from
// another of its shape, or from a fine-tune, without reading it all.
Status weights_fingerprint(const WeightReader *reader, uint64_t *fingerprint, Error *error);

// The type that most of the files' elements have; fp32 for random weights.
DataType weights_type(const WeightReader *reader);

// The narrowest type that holds every frozen weight exactly.
DataType weights_frozen_type(const WeightReader *reader);

void weights_close(WeightReader *reader); // NULL is allowed

Shape parameter_shape(const Parameter *parameter); // as files give it
