// Fills the runtime's weights from a model's files or a checkpoint's, a bounded chunk at a time. A
// rank reads only what it holds, and quantises it as it comes.
#pragma once

#include "engine/engine.h"

typedef enum { LOAD_ALL, LOAD_FROZEN } Loaded; // in a plan that does not train, all are frozen

// Collective. The source's graph must have the engine's parameters.
Status engine_load(Engine *engine, WeightSource source, Loaded which, Error *error);
