// Deals prompts to a generator's sequences, and chooses their tokens on several threads.
#include "engine/generation/replies.h"

typedef struct {
    Generator *generator;
    const Request *request;
    int64_t begun; // of the prompts
    int64_t *rows; // by sequence: its prompt, or NONE
    Sample *samples;
    char *scratch; // for sampling in each part of the sequences
    int32_t parts, vocabulary;
    bool failed; // some logits were not finite
} Replying;

int64_t reply_room(const Engine *engine, const Sampling *sampling, int64_t prompt_length) {
    return size_min(sampling->max_new_tokens, engine->model.facts.max_positions - prompt_length);
}

static void begin_next(Replying *replying, int32_t sequence) {
    bool any = !replying->failed && replying->begun < replying->request->count;
    replying->rows[sequence] = any ? replying->begun++ : NONE;
    generator_set(replying->generator, sequence,
                  any ? replying->request->replies[replying->rows[sequence]].prompt : (Ids){0});
}

static int64_t scratch_bytes(const Replying *replying) {
    return round_up(sampling_scratch_bytes(replying->vocabulary), BUFFER_ALIGNMENT);
}

static void choose_token(Replying *replying, int32_t sequence, void *scratch) {
    const Request *request = replying->request;
    const Sequence *text = &replying->generator->sequences[sequence];
    int64_t row = replying->rows[sequence];
    SampleKey key = {request->seed, request->first_row + row, request->replies[row].count};
    replying->samples[sequence] = sampling_choose(&request->sampling, text->logits,
                                                  replying->vocabulary, text->ids, key, scratch);
}

// The team has the size of the kernels' own, since OpenMP would end the threads of a larger one.
static void choose_tokens(Replying *replying) {
    const Generator *generator = replying->generator;
#pragma omp parallel for num_threads(generator->engine->planning.threads) if (replying->parts > 1)
    for (int32_t part = 0; part < replying->parts; part++)
        for (int32_t i = part; i < generator->count; i += replying->parts)
            if (generator->sequences[i].logits)
                choose_token(replying, i, replying->scratch + part * scratch_bytes(replying));
}

static void take_token(Replying *replying, int32_t sequence) {
    const Sampling *sampling = &replying->request->sampling;
    Reply *reply = &replying->request->replies[replying->rows[sequence]];
    Sample sample = replying->samples[sequence];
    replying->failed |= sample.token < 0;
    reply->tokens[reply->count] = sample.token;
    reply->logprobs[reply->count++] = sample.logprob;
    int64_t room = reply_room(replying->generator->engine, sampling, reply->prompt.count);
    reply->stop = sampling_stop(sampling, sample.token, reply->count, room);
    if (reply->stop || replying->failed)
        begin_next(replying, sequence);
    else
        generator_append(replying->generator, sequence, sample.token);
}

// A prefix from an earlier call would round differently, so none is kept.
static Status reply_to_all(Replying *replying, Error *error) {
    Generator *generator = replying->generator;
    for (int32_t i = 0; i < generator->count; i++) {
        generator_set(generator, i, (Ids){0});
        begin_next(replying, i);
    }
    for (bool worked = true; worked;) {
        TRY(generator_advance(generator, &worked, error));
        choose_tokens(replying);
        for (int32_t i = 0; i < generator->count; i++)
            if (generator->sequences[i].logits)
                take_token(replying, i);
    }
    Status status = replying->failed ? generator_blame_logits(generator, error) : STATUS_OK;
    return world_agree(generator->engine->world, status, error);
}

Status replies_generate(Generator *generator, Engine *engine, const Request *request,
                        Error *error) {
    int64_t positions = 0; // the model never reads a reply's last token
    for (int64_t i = 0; i < request->count; i++) {
        int64_t given = request->replies[i].prompt.count;
        positions = size_max(positions, given + reply_room(engine, &request->sampling, given) - 1);
    }
    TRY(generator_reserve(generator, engine, request->count, positions, error));
    Pool pool = {0};
    Replying replying = {.generator = generator,
                         .request = request,
                         .rows = POOL_NEW(&pool, int64_t, generator->count),
                         .samples = POOL_NEW(&pool, Sample, generator->count),
                         .parts = (int32_t)size_min(engine->planning.threads, generator->count),
                         .vocabulary = (int32_t)engine->model.facts.vocabulary};
    replying.scratch = pool_allocate(&pool, replying.parts, (size_t)scratch_bytes(&replying));
    Status status = world_agree(engine->world, POOL_STATUS(&pool, error), error);
    if (status == STATUS_OK)
        status = reply_to_all(&replying, error);
    pool_free(&pool);
    return status;
}
