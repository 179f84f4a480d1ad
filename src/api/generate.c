// Generation on the caller's prompts.
#include "api/handles.h"

#include "base/random.h"
#include "engine/generation/replies.h"

#include <float.h>
#include <inttypes.h>

enum { USUAL_NEW_TOKENS = 64 };

_Static_assert(SL_AUTO == AUTO && SL_STOP_END_TOKEN == (int)STOP_END_TOKEN &&
                   SL_STOP_MAX_NEW_TOKENS == (int)STOP_TOKEN_LIMIT &&
                   SL_STOP_MODEL_LENGTH == (int)STOP_MODEL_LENGTH,
               "the public constants are the engine's");

Status replier_open(Replier *replier, const Engine *engine, Error *error) {
    return sampling_defaults_read(&replier->defaults, &engine->model, error);
}

void replier_close(Replier *replier) {
    generator_close(&replier->generator);
    sampling_defaults_close(&replier->defaults);
    pool_free(&replier->replies);
}

static Status check_settings(const sl_generation *asked, Error *error) {
    const struct {
        const char *name;
        double value, least, most;
        const char *range;
    } settings[] = {
        {"max_new_tokens", (double)asked->max_new_tokens, 1, INT32_MAX, "from 1 to 2^31 - 1"},
        {"temperature", asked->temperature, 0, FLT_MAX, "finite, and 0 or more"},
        {"top_k", (double)asked->top_k, 0, INT32_MAX, "from 0 to 2^31 - 1"},
        {"top_p", asked->top_p, 0, 1, "from 0 to 1"},
        {"min_p", asked->min_p, 0, 1, "from 0 to 1"},
        {"repetition_penalty", asked->repetition_penalty, FLT_MIN, FLT_MAX, "finite, and above 0"},
        {"end_token_count", (double)asked->end_token_count, 0, INT32_MAX, "from 0 to 2^31 - 1"},
        {"seed", (double)asked->seed, 0, DBL_MAX, "0 or more"},
    };
    for (int32_t i = 0; i < COUNT_OF(settings); i++) {
        double value = settings[i].value;
        if (value != AUTO && !(value >= settings[i].least && value <= settings[i].most))
            return FAIL(error, STATUS_BAD_INPUT, "%s must be %s, not %.10g", settings[i].name,
                        settings[i].range, value);
    }
    return STATUS_OK;
}

static Status read_ids(const int64_t *tokens, int64_t count, int64_t vocabulary, Pool *pool,
                       Ids *ids, Error *error) {
    *ids = (Ids){.items = POOL_NEW(pool, int32_t, count), .count = (int32_t)count};
    TRY(POOL_STATUS(pool, error));
    for (int64_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= vocabulary)
            return FAIL(error, STATUS_BAD_INPUT,
                        "token %" PRId64 ", at position %" PRId64
                        ", is outside the model's vocabulary of %" PRId64,
                        tokens[i], i, vocabulary);
        ids->items[i] = (int32_t)tokens[i];
    }
    return STATUS_OK;
}

static Status read_settings(sl_trainer *trainer, const sl_generation *asked, Pool *pool,
                            Sampling *sampling, Error *error) {
    TRY(check_settings(asked, error));
    *sampling = (Sampling){.repetition_penalty = asked->repetition_penalty,
                           .temperature = asked->temperature,
                           .top_k = asked->top_k,
                           .top_p = asked->top_p,
                           .min_p = asked->min_p,
                           .max_new_tokens = asked->max_new_tokens,
                           .end_tokens.count = (int32_t)asked->end_token_count};
    if (asked->end_token_count > 0) {
        const int64_t *end_tokens = asked->end_tokens;
        REQUIRE(end_tokens, error);
        Status status =
            read_ids(end_tokens, asked->end_token_count, trainer->engine.model.facts.vocabulary,
                     pool, &sampling->end_tokens, error);
        if (status != STATUS_OK) {
            error_prefix(error, "end_tokens");
            return status;
        }
    }
    return sampling_settle(sampling, &trainer->replier.defaults, USUAL_NEW_TOKENS, NULL, error);
}

static Status read_prompt(const Engine *engine, const Sampling *sampling, const int64_t *tokens,
                          int64_t length, Pool *pool, Reply *reply, Error *error) {
    const ModelFacts *facts = &engine->model.facts;
    if (length < 1)
        return FAIL(error, STATUS_BAD_INPUT,
                    "it has no tokens; give at least one, such as the model's start token");
    if (length >= facts->max_positions)
        return FAIL(error, STATUS_BAD_INPUT,
                    "it has %" PRId64 " tokens, which leaves no room in the model's %" PRId64
                    " positions; shorten it",
                    length, facts->max_positions);
    REQUIRE(tokens, error);
    reply->tokens = POOL_NEW(pool, int64_t, reply_room(engine, sampling, length));
    reply->logprobs = POOL_NEW(pool, float, reply_room(engine, sampling, length));
    return read_ids(tokens, length, facts->vocabulary, pool, &reply->prompt, error);
}

static Status read_request(sl_trainer *trainer, const sl_generation *generation,
                           const sl_reply *const *replies, Pool *pool, Request *request,
                           Error *error) {
    REQUIRE(replies, error);
    if (generation->prompts < 0 || generation->prompts > INT32_MAX)
        return FAIL(error, STATUS_BAD_INPUT, "there cannot be %" PRId64 " prompts",
                    generation->prompts);
    TRY(read_settings(trainer, generation, pool, &request->sampling, error));
    const int64_t *tokens = generation->tokens, *lengths = generation->lengths;
    request->count = generation->prompts;
    request->replies = POOL_NEW(pool, Reply, request->count);
    TRY(POOL_STATUS(pool, error));
    for (int64_t i = 0; i < request->count; tokens += lengths[i++]) {
        REQUIRE(lengths, error);
        Status status = read_prompt(&trainer->engine, &request->sampling, tokens, lengths[i], pool,
                                    &request->replies[i], error);
        if (status != STATUS_OK) {
            error_prefix(error, "prompt %" PRId64, i);
            return status;
        }
    }
    return STATUS_OK;
}

// Numbers the prompts through the ranks. `draws` says whether any rank samples without a seed.
static Status number_prompts(Engine *engine, Request *request, int64_t *counts, bool *draws,
                             Error *error) {
    const World *world = engine->world;
    counts[world->rank] = request->count;
    counts[world->size] = *draws;
    TRY(engine_alone(engine, world_combine(world, COMBINE_SUM, counts, world->size + 1, error),
                     error));
    for (int32_t rank = 0; rank < world->rank; rank++)
        request->first_row += counts[rank];
    *draws = counts[world->size] > 0;
    return STATUS_OK;
}

// A checkpoint has both counters, so samples repeat after a resume.
static uint64_t next_seed(const sl_trainer *trainer) {
    const Counters *counters = &trainer->engine.counters;
    uint64_t of_step =
        random_key((uint64_t)trainer->options.seed, RANDOM_SAMPLE, (uint64_t)counters->steps);
    return random_key(of_step, RANDOM_SAMPLE, (uint64_t)counters->draws);
}

static Status generate(sl_trainer *trainer, const sl_generation *asked, const sl_reply **replies,
                       Pool *pool, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    Request request = {0};
    sl_generation generation;
    Status verdict = call_read_struct(&generation, sizeof generation, asked, "generation", error);
    if (verdict == STATUS_OK)
        verdict = read_request(trainer, &generation, replies, pool, &request, error);
    sl_reply *given = POOL_NEW(pool, sl_reply, request.count);
    int64_t *counts = POOL_NEW(pool, int64_t, trainer->world.size + 1);
    verdict = verdict == STATUS_OK ? POOL_STATUS(pool, error) : verdict;
    TRY(trainer_meet(trainer, ACTION_GENERATE, verdict, NULL, 0, call));

    Replier *replier = &trainer->replier;
    uint64_t own_seed = next_seed(trainer);
    request.seed = generation.seed == AUTO ? own_seed : (uint64_t)generation.seed;
    bool draws = generation.seed == AUTO && request.sampling.temperature > 0 && request.count > 0;
    Status status = number_prompts(&trainer->engine, &request, counts, &draws, error);
    if (status == STATUS_OK)
        status = replies_generate(&replier->generator, &trainer->engine, &request, error);
    TRY(trainer_settle_engine(trainer, status, error));
    trainer->engine.counters.draws += draws;
    if (generation.ignored)
        *generation.ignored = replier->defaults.unbuilt;
    for (int64_t i = 0; i < request.count; i++) {
        const Reply *reply = &request.replies[i];
        given[i] = (sl_reply){reply->count, reply->tokens, reply->logprobs, (sl_stop)reply->stop};
    }
    Pool earlier = replier->replies;
    replier->replies = *pool;
    *pool = earlier;
    *replies = given;
    return STATUS_OK;
}

sl_status sl_trainer_generate(sl_trainer *trainer, const sl_generation *generation,
                              const sl_reply **replies) {
    Call call = call_begin();
    Pool pool = {0};
    Status status = generate(trainer, generation, replies, &pool, &call);
    pool_free(&pool);
    return call_end(&call, status);
}
