// What a config says of a head that scores whole examples, as transformers'
// ...ForSequenceClassification classes have it.
#pragma once

#include "model/source.h"

bool score_head_is_stored(const json_t *config); // the config's model has one

// Reads the names of the head's outputs, with transformers' defaults. They are copied into `pool`.
Status score_head_read_classes(const json_t *config, const char *file, Pool *pool, Names *classes,
                               Error *error);

Status score_head_write_classes(json_t *config, Names classes, Error *error);
