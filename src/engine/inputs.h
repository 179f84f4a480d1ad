// The files that a command reads: the model, its tokenizer and its data. Each stage fetches no more
// than it needs, so that a mistake is refused before a long download. All are collective, and all
// ranks get the same status.
#pragma once

#include "comm/world.h"
#include "data/dataset.h"
#include "engine/prompt.h"
#include "model/model.h"
#include "model/weights.h"
#include "options/options.h"

// Set the first three, and zero the rest.
typedef struct {
    const World *world;
    const Options *options;
    const Progress *progress;

    // On resuming, a folder that stands in for --model, and perhaps for --tokenizer too.
    const char *saved_model;
    bool saved_tokenizer;
    uint64_t saved_fingerprint; // of its data

    Source source;
    json_t *config; // what the run makes of the source's, and puts back whenever that is reopened
    Graph graph;
    ModelFacts facts;
    Dataset *data, *eval_data; // NULL if not given
    WeightReader *weights;
    Prompt prompt; // for generate

    bool has_text;      // some data needed the tokenizer
    EndToken end_token; // for the export, on rank 0
} Inputs;

Status inputs_open_config(Inputs *inputs, Error *error); // and builds the graph

// If --data holds examples, opens them and any held-out ones, and sets `seq_len` to the longest.
Status inputs_measure_examples(Inputs *inputs, int64_t *seq_len, Error *error);

Status inputs_open_data(Inputs *inputs, Error *error); // once --seq-len is known
Status inputs_open_weights(Inputs *inputs, Error *error);
Status inputs_open_prompt(Inputs *inputs, Error *error);
Status inputs_find_end_token(Inputs *inputs, Error *error); // of a training run, after the rest
void inputs_close(Inputs *inputs);

const char *inputs_exported_tokenizer(const Inputs *inputs); // for Export.tokenizer
