// Chooses the next token from a row of logits, as transformers' logits processors would.
#pragma once

#include "base/pool.h"
#include "plan/options.h"

// A caller may leave any field AUTO, for sampling_settle to fill in.
typedef struct {
    // The filters apply in this order.
    double repetition_penalty; // 1 is off
    double temperature;        // 0 takes the first of the likeliest tokens
    int64_t top_k;             // 0 is off
    double top_p;              // 1 is off
    double min_p;              // 0 is off

    int64_t max_new_tokens;
    Ids end_tokens; // borrowed; its count may be AUTO
} Sampling;

Sampling sampling_automatic(void); // with every field AUTO

// A draw depends on these alone, so neither the batch nor the number of ranks changes it.
typedef struct {
    uint64_t seed;
    int64_t row;      // any number that tells the texts of one seed apart
    int64_t position; // of the token among the row's new ones
} SampleKey;

typedef struct {
    int32_t token; // -1 if some logit is not finite
    float logprob; // under the softmax of the logits as they came
} Sample;

int64_t sampling_scratch_bytes(int32_t vocabulary);

// `sampling` must be settled. `earlier` has the row's ids so far, the prompt's included. Threads
// may call this at once, each with scratch memory of its own, which is aligned as malloc's is.
Sample sampling_choose(const Sampling *sampling, const float *logits, int32_t vocabulary,
                       Ids earlier, SampleKey key, void *scratch);

typedef enum { STOP_NOT_YET, STOP_END_TOKEN, STOP_TOKEN_LIMIT, STOP_MODEL_LENGTH } StopReason;

// Says whether a reply ends with `token`, its `count`th, when the model has `room` for so many.
StopReason sampling_stop(const Sampling *sampling, int32_t token, int64_t count, int64_t room);
