// Continues a run's prompt, a token at a time. Each token is one pass of the evaluation program
// over the whole text so far, which every rank runs alike. The functions are collective.
#pragma once

#include "job/run.h"

typedef enum { STOP_NOT_YET, STOP_END_TOKEN, STOP_TOKEN_LIMIT, STOP_MODEL_LENGTH } StopReason;

typedef struct {
    Pool pool;
    Run *run;
    Slot *slots;   // the prompt's tokens, then the new ones, an end token included
    int32_t count; // of both
    float *logits;
    StopReason stop;
} Generation;

// After run_prepare. Call generation_close whatever the status.
Status generation_open(Generation *generation, Run *run, Error *error);
void generation_close(Generation *generation);

Status generation_advance(Generation *generation, Error *error); // adds a token; may set `stop`

// What the newest token adds to the text: nothing, for an end token. Not collective.
TokenText generation_newest_text(const Generation *generation);
