// Holds the model that a resuming caller names against the one that the checkpoint began from. Both
// functions are collective, and all ranks get the same status.
#pragma once

#include "engine/engine.h"

// For an engine that was opened with the checkpoint `folder` standing in for --model. Refuses a
// --model that was `given` again and is another, and sets the engine's starting point. The run
// itself replaces a model in `own_output`.
Status model_match_start(Engine *engine, const RunRecord *record, const char *folder, bool given,
                         const char *own_output, Error *error);

// For an engine that was opened with its own model. Refuses a checkpoint with other layers.
Status model_match_config(const Engine *engine, const char *folder, Error *error);
