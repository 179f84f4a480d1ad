// Builds the graph that a model's config describes.
#pragma once

#include "graph/graph.h"
#include "model/source.h"
#include "model/tuning.h"

typedef struct {
    int64_t vocabulary;
    int64_t max_positions;
    int64_t short_length; // all of a longer text has other RoPE frequencies; 0 if none has
    int32_t eos_token;    // NONE if absent or beyond the vocabulary; the first of several
    // Only in ModelFiles, and for an objective that scores: an example is scored at its last token
    // that is not this one, as in transformers. NONE if there is no such token.
    int32_t padding_token;
    bool tied; // the head is the token embedding
} ModelFacts;

#define DROPOUT_FROM_CONFIG (-1.0F)

// `dropout`, unless negative, replaces every dropout rate that the family has. If the tuning's
// `targets` are NULL, they are the family's usual ones. The graph does not refer to the source;
// free it with graph_free.
Status model_build(const Source *source, float dropout, Tuning tuning, Graph *graph,
                   ModelFacts *facts, Error *error);

// Makes a copy of the config that states every value that was used: the defaults, and `dropout`.
// Release it whatever the result.
Status model_settle_config(const Source *source, double dropout, json_t **settled,
                           ModelFacts *facts, Error *error);

// Refuses a field that is a near miss of one that the family reads. Building does not, so that a
// stored run is never refused for one.
Status model_check_spelling(const Source *source, Error *error);
