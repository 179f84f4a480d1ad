// Gives the logits of the tokens that follow several texts, on an engine's weights as they are now.
// It keeps each text's keys and values in a KV cache, so a token is read only once. Its program is
// a second plan, a guest of the engine's, and runs between the engine's steps.
#pragma once

#include "engine/engine.h"

// One text's place in the cache. Callers only read it.
typedef struct {
    Ids ids;
    int32_t cached;      // how many of them the cache has
    bool waits;          // for its logits
    const float *logits; // of the token after `ids`, until the next generator_advance; or NULL
} Sequence;

// Closed when zeroed. It must not move while it is open.
typedef struct {
    Engine *engine;
    Plan plan;
    Runtime *runtime;
    Pool pool;
    Sequence *sequences;
    int32_t count, positions; // of the sequences, and the most ids that the model may read in one
    int64_t asked[2];         // for those two, when it was planned
    bool gathers;             // weights for every token, so all ranks must advance together
    Slot *slots;
    float *logits;
} Generator;

// Makes ready for up to `sequences` texts at once, of which the model reads up to `positions` ids,
// or for the most that any rank asks. Where memory is short, `count` is then lower. If not even one
// fits, the status is STATUS_BAD_INPUT and nothing has changed. Call it again after the engine has
// run or loaded anything, and to make more room: either may forget the texts. It is collective.
Status generator_reserve(Generator *generator, Engine *engine, int64_t sequences, int64_t positions,
                         Error *error);
void generator_close(Generator *generator); // before its engine; not collective

// Makes `ids` a sequence's text, and asks for its logits. The start that it has in common with the
// old text stays in the cache. With no ids, the sequence is forgotten.
void generator_set(Generator *generator, int32_t sequence, Ids ids);
void generator_append(Generator *generator, int32_t sequence, int32_t token); // and asks likewise

// Reads a bounded number of the waiting sequences' ids, and gives logits to those that it reads to
// their end. `worked` is false if none was waiting. With `gathers` or --trace it is collective, and
// `worked` is true while any rank works.
Status generator_advance(Generator *generator, bool *worked, Error *error);

// Advances until a sequence that waits has its logits.
Status generator_await(Generator *generator, int32_t sequence, Error *error);

// Says that logits were not finite, and what may help. Returns STATUS_FAILED.
Status generator_blame_logits(const Generator *generator, Error *error);
