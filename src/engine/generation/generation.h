// Continues --prompt, a token at a time. Every rank runs the same text. The functions that can fail
// are collective.
#pragma once

#include "engine/generation/generator.h"
#include "engine/generation/sampling_defaults.h"

// Closed when zeroed.
typedef struct {
    Engine *engine;
    Tokenizer *tokenizer;
    Pool pool;
    SamplingDefaults defaults;
    Sampling sampling;
    Ids ids; // the prompt's, then the new ones, an end token included
    int32_t prompt_length;
    Generator generator;
    void *scratch; // for sampling
    StopReason stop;
} Generation;

// Takes an open engine, plans it for the prompt's length, and starts it. It refuses a prompt
// that the model cannot continue. Call generation_close whatever the status.
Status generation_open(Generation *generation, Engine *engine, Error *error);
void generation_close(Generation *generation);

Status generation_advance(Generation *generation, Error *error); // adds a token; may set `stop`

TokenText generation_newest_text(const Generation *generation); // nothing, for an end token
