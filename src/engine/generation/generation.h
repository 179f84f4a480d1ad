// Continues --prompt, or replies to the messages of a chat, a token at a time. Every rank runs the
// same text. The functions that can fail are collective.
#pragma once

#include "engine/generation/dialogue.h"
#include "engine/generation/generator.h"
#include "engine/generation/sampling_defaults.h"

// Closed when zeroed.
typedef struct {
    Engine *engine;
    Tokenizer *tokenizer;
    Dialogue dialogue; // with --chat, on rank 0
    Pool pool;
    SamplingDefaults defaults;
    Sampling sampling;
    void *scratch; // for sampling
    Generator generator;

    int64_t turn; // how many replies came before this one
    Ids ids;      // the prompt's, then the new ones, an end token included
    int32_t prompt_length;
    StopReason stop;
} Generation;

// Takes an open engine, plans it and starts it. It refuses a --prompt that the model cannot
// continue, and otherwise begins the reply to any. Call generation_close whatever the status.
Status generation_open(Generation *generation, Engine *engine, Error *error);
void generation_close(Generation *generation);

// For a chat without --prompt: begins the reply to rank 0's next message, once any earlier reply
// has stopped. The KV cache keeps what the two prompts have in common.
Status generation_hear(Generation *generation, const char *message, Error *error);

Status generation_advance(Generation *generation, Error *error); // adds a token; may set `stop`

TokenText generation_newest_text(const Generation *generation); // nothing, for an end token
