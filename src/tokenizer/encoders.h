// A tokenizer, with an encoder for each thread of a parallel loop.
#pragma once

#include "tokenizer/tokenizer.h"

// Closed when zeroed.
typedef struct {
    Tokenizer *tokenizer;
    Encoder **by_thread;
    int32_t count;
} Encoders;

// Call encoders_close whatever the status.
Status encoders_open(Encoders *encoders, const TokenizerOptions *options, int32_t threads,
                     Error *error);
void encoders_close(Encoders *encoders);

Encoder *encoders_own(const Encoders *encoders); // the calling thread's; NULL if they are closed
