// What a model's generation_config.json asks for, kept so that the file need not outlast start-up.
#pragma once

#include "engine/generation/sampling.h"
#include "engine/model_files.h"

// Closed when zeroed.
typedef struct {
    Pool pool;
    Sampling stored; // AUTO where the file is silent
    bool samples;    // its do_sample
    const char *file;
    char unbuilt[256];  // the fields that would change the text and are not obeyed, until noted
    int64_t max_length; // not obeyed either; 0 if it is absent, or has been noted
    Status fault;       // of reading the file, with its message below
    Error error;
} SamplingDefaults;

// Reads the adapter's file, or else the model's, which comes from the Hub with the weights: so call
// this after engine_start. It fails only for lack of memory, and keeps any other fault for
// sampling_settle. Not collective.
Status sampling_defaults_read(SamplingDefaults *defaults, const ModelFiles *model, Error *error);
void sampling_defaults_close(SamplingDefaults *defaults);

// Fills in each AUTO field; `new_tokens` is the limit if the file has none. A top_k, top_p or min_p
// that is given makes it sample, unless the temperature is 0. The end tokens are then borrowed from
// `defaults`. The first call with a `progress` notes what is not obeyed. The caller checks its own
// values' ranges.
Status sampling_settle(Sampling *sampling, SamplingDefaults *defaults, int64_t new_tokens,
                       const Progress *progress, Error *error);
