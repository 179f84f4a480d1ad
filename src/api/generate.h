// What a trainer keeps from one call of sl_trainer_generate to the next.
#pragma once

#include "engine/generation/generator.h"
#include "engine/generation/sampling_defaults.h"

// Closed when zeroed.
typedef struct {
    SamplingDefaults defaults;
    Generator generator;
    Pool replies; // the latest call's
} Replier;

// Reads the generation settings of an engine that has started, since its files may go.
Status replier_open(Replier *replier, const Engine *engine, Error *error);
void replier_close(Replier *replier); // before its engine
