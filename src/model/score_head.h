// What a model's files say of a head that scores whole examples, as transformers'
// ...ForSequenceClassification classes have it.
#pragma once

#include "graph/graph.h"
#include "model/source.h"

#define FIRST_PADDING_FIELD "first_pad_token_id"
#define SCORE_MODULE "score"
#define SCORE_WEIGHT SCORE_MODULE ".weight"

// An adapter's folder has no config.json, so this holds the fields that its base model's needs.
#define SCORE_CONFIG_FILE "score_config.json"

int32_t score_head_parameter(const Graph *graph); // or NONE

bool score_head_is_stored(const json_t *config); // says whether the config's model has one

// Reads the names of the head's outputs, with transformers' defaults. They are copied into `pool`.
Status score_head_read_classes(const json_t *config, const char *file, Pool *pool, Names *classes,
                               Error *error);

// Gives transformers' default names: LABEL_0, LABEL_1 and so on.
Status score_head_name_classes(int64_t count, Pool *pool, Names *classes, Error *error);

Status score_head_write_classes(json_t *config, Names classes, Error *error);

// pad_token_id must name the token that scoring passes over. In Llama's kin it also keeps a row of
// the embedding from training, which a run takes from the config that it began with, as TRL's does.
// So a checkpoint's config keeps that first id in a field of its own. Either id may be NONE.
Status score_head_set_padding(json_t *config, int32_t token, Error *error);
Status score_head_restore_padding(json_t *config, int32_t *token, Error *error); // undoes that

// Takes the folder of an export, which has a checkpoint's config.json, and leaves what its readers
// need: that file without the field, or for an `adapter` SCORE_CONFIG_FILE in its place.
Status score_head_export_config(const char *folder, bool adapter, Error *error);
