// The files of the model and its tokenizer. Each stage fetches no more than it needs, so that a
// mistake is refused before a long download. The functions that open something are collective,
// and all ranks get the same status.
#pragma once

#include "comm/world.h"
#include "model/end_tokens.h"
#include "model/model.h"
#include "model/weights.h"
#include "options/options.h"
#include "tokenizer/tokenizer.h"

// A checkpoint or a finished model that is read in place of --model, and perhaps of --tokenizer and
// of --chat-template's file too.
typedef struct {
    const char *folder;
    bool has_tokenizer, has_template;
    int32_t changes_made;   // how many of --set's changes its config has already
    const Options *trained; // whose adapters it has, if the engine's options do not say; or NULL
} StandIn;

typedef struct {
    const Options *options; // borrowed, as are the world and the progress
    const World *world;
    const Progress *progress;
    StandIn stand_in;

    Pool pool;
    const char *hub_tokenizer; // the folder in the Hub's cache, if --tokenizer is a Hub name
    const char *chat_template; // the text of --chat-template's file, or NULL
    Source source;
    json_t *config; // what the run makes of the source's, and puts back whenever that is reopened
    AdapterFiles adapter; // of --adapter, until the weights are loaded; a stand-in needs none
    bool adapter_has_tokenizer;
    int64_t stored_vocabulary; // in the source's own config
    Tuning tuning;             // the options', with the rows of all tokens that are trained
    Names classes; // a classifier's, by number; empty until its files or its data have named them
    Graph graph;
    ModelFacts facts;
    WeightReader *weights;

    bool has_text, has_random_data; // in the run's data, if it has any
    bool exports;                   // the tokenizer is then fetched with the weights
    EndToken end_token;             // for the export, on rank 0
} ModelFiles;

// Reads the config, and builds the graph. `stand_in` may be NULL. Call model_files_close whatever
// the status.
Status model_files_open(ModelFiles *model, const Options *options, const StandIn *stand_in,
                        const World *world, const Progress *progress, Error *error);
void model_files_close(ModelFiles *model);

// Gives an AUTO length a stream's default, and refuses more than the model allows.
Status model_files_settle_length(const ModelFiles *model, int64_t *length, Error *error);

float model_files_dropout(const Options *options); // as model_build takes it

// Builds the graph again after a change of `tuning`, and closes the weights. Not collective.
Status model_files_build(ModelFiles *model, Error *error);

// Gives a classifier its classes, which are copied, and builds the graph again. Not collective.
Status model_files_set_classes(ModelFiles *model, Names classes, Error *error);

Status model_files_open_weights(ModelFiles *model, bool exports,
                                Error *error); // unless they are open
void model_files_close_weights(ModelFiles *model);

// Sets `end_token`, once the data and the weights are open.
Status model_files_find_end_token(ModelFiles *model, Error *error);

// For a stage of ranks_take_turns. Fetches the model's tokenizer, unless another is given.
Status model_files_fetch_tokenizer(ModelFiles *model, bool lead, Error *error);

// Fetches the model's tokenizer, or goes on without it if the Hub is out of reach. `loss`, if not
// NULL, is then noted.
Status model_files_try_tokenizer(ModelFiles *model, bool lead, const char *loss, Error *error);

// The local path of --tokenizer, or of the adapter's tokenizer. NULL for the model's own.
const char *model_files_given_tokenizer(const ModelFiles *model);

TokenizerOptions model_files_tokenizer(const ModelFiles *model); // given, or the model's own
