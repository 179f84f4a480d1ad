// Settles the score head of a model that is being opened: whether it has one, its classes, and the
// token that scoring passes over. None of this is collective.
#pragma once

#include "engine/model_files.h"

// Call it before the graph is built, whatever the objective. It refuses a model or an adapter whose
// head does not suit that.
Status scoring_open(ModelFiles *model, Error *error);

Status scoring_find_padding(ModelFiles *model, Error *error); // the part that needs no model

Status scoring_take_classes(ModelFiles *model, Names classes, Error *error); // copies them

void scoring_note_random_head(const ModelFiles *model); // if no file has the one that it needs

// For a run that exports a score head of a family that transformers gives none.
void scoring_note_lacking_class(const ModelFiles *model);
