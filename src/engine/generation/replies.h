// Continues many prompts, each rank its own. As soon as one ends, the next takes its place.
#pragma once

#include "engine/generation/generator.h"
#include "engine/generation/sampling.h"

typedef struct {
    Ids prompt;
    int64_t *tokens; // the new ones, an end token included; both have room for reply_room
    float *logprobs;
    int32_t count;
    StopReason stop;
} Reply;

typedef struct {
    Sampling sampling; // settled
    uint64_t seed;
    int64_t first_row; // the number of this rank's first prompt among all ranks'
    Reply *replies;
    int64_t count;
} Request;

// Gives the most new tokens that a prompt can get.
int64_t reply_room(const Engine *engine, const Sampling *sampling, int64_t prompt_length);

// Fills in the replies to prompts that the model can continue. It is collective.
Status replies_generate(Generator *generator, Engine *engine, const Request *request, Error *error);
