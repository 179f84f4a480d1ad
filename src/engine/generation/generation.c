// Encodes each prompt, and adds tokens to it. Rank 0 chooses each token and when to stop, so that
// hosts which round differently still agree.
#include "engine/generation/generation.h"

#include "base/text.h"
#include "engine/ranks.h"

#include <inttypes.h>
#include <string.h>

enum { PLAIN_NEW_TOKENS = 64, CHAT_NEW_TOKENS = 1024 }; // if nothing gives a limit

static Status check_text(const char *option, const char *text, Error *error) {
    size_t valid = text ? text_valid_size(text, strlen(text)) : 0;
    if (text && text[valid])
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s is not UTF-8 at byte %zu; convert it, as with iconv", option, valid);
    return STATUS_OK;
}

static Status check_prompt(const Generation *generation, Error *error) {
    const ModelFacts *facts = &generation->engine->model.facts;
    const Ids *ids = &generation->ids;
    const char *name = generation->engine->options->prompt ? "--prompt" : "the conversation";
    if (ids->count == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s has no tokens; give some text", name);
    if (ids->count >= facts->max_positions)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has %d tokens, which leaves no room in the model's %" PRId64
                    " positions; %s",
                    name, ids->count, facts->max_positions,
                    generation->turn > 0 ? "start a new one" : "shorten it");
    for (int32_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= facts->vocabulary)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s has token %d, but the model's vocabulary has %" PRId64
                        "; give the --tokenizer that belongs to the model",
                        name, ids->items[i], facts->vocabulary);
    return STATUS_OK;
}

// The prompt's ids begin as a training example's do.
static Status encode_plainly(Generation *generation, const char *text, Error *error) {
    Encoder *encoder = NULL;
    Tokens tokens;
    TRY(tokenizer_new_encoder(generation->tokenizer, &encoder, error));
    Status status = encoder_encode(encoder, text, (int64_t)strlen(text), &tokens, error);
    if (status == STATUS_OK) {
        Tokens prefix = tokenizer_missing_prefix(generation->tokenizer, tokens);
        ids_append(&generation->pool, &generation->ids, prefix.ids, prefix.count);
        ids_append(&generation->pool, &generation->ids, tokens.ids, tokens.count);
        status = POOL_STATUS(&generation->pool, error);
    }
    encoder_free(encoder);
    return status;
}

static Status encode(Generation *generation, const char *text, Error *error) {
    Ids *ids = &generation->ids, reply = {0};
    if (generation->stop) {
        reply.items = ids->items + generation->prompt_length;
        reply.count = ids->count - generation->prompt_length - (generation->stop == STOP_END_TOKEN);
    }
    TRY(generation->engine->options->chat
            ? dialogue_hear(&generation->dialogue, reply, text, &generation->pool, ids, error)
            : encode_plainly(generation, text, error));
    return check_prompt(generation, error);
}

// Rank 0 alone has the text.
static Status take_prompt(Generation *generation, const char *text, Error *error) {
    const World *world = generation->engine->world;
    Ids *ids = &generation->ids;
    TRY(ON_RANK_0(world, encode(generation, text, error), error));
    int32_t count = ids->count;
    TRY(world_broadcast(world, 0, &count, sizeof count, error));
    ids->count = 0;
    bool has_room = ARRAY_RESERVE(&generation->pool, ids, count);
    TRY(world_agree(world, has_room ? STATUS_OK : FAIL_NO_MEMORY(error), error));
    ids->count = generation->prompt_length = count;
    generation->stop = STOP_NOT_YET;
    return world_broadcast(world, 0, ids->items, count * (int64_t)sizeof(int32_t), error);
}

static Status fetch_tokenizer(void *model, bool lead, Error *error) {
    return model_files_fetch_tokenizer(model, lead, error);
}

static Status open_tokenizer(Generation *generation, Error *error) {
    ModelFiles *model = &generation->engine->model;
    const Options *options = model->options;
    TRY(check_text("prompt", options->prompt, error));
    TRY(check_text("system", options->system, error));
    TokenizerOptions wanted = model_files_tokenizer(model);
    // A model without an end token gets one that it cannot produce.
    if (wanted.fallback_end_token == NONE)
        wanted.fallback_end_token = (int32_t)model->facts.vocabulary;
    TRY(tokenizer_load(&generation->tokenizer, &wanted, error));
    return options->chat ? dialogue_open(&generation->dialogue, model, error) : STATUS_OK;
}

static int64_t usual_limit(const Options *options) {
    return options->chat ? CHAT_NEW_TOKENS : PLAIN_NEW_TOKENS;
}

static Status settle_sampling(Generation *generation, Error *error) {
    const ModelFiles *model = &generation->engine->model;
    const Options *options = model->options;
    Sampling *sampling = &generation->sampling;
    *sampling = sampling_automatic();
    sampling->repetition_penalty = options->repetition_penalty;
    sampling->temperature = options->temperature;
    sampling->top_k = options->top_k;
    sampling->top_p = options->top_p;
    sampling->max_new_tokens = options->max_new_tokens;
    TRY(sampling_defaults_read(&generation->defaults, model, error));
    TRY(sampling_settle(sampling, &generation->defaults, usual_limit(options), model->progress,
                        error));
    Pool *pool = &generation->pool;
    Ids ends = {0};
    ids_append(pool, &ends, sampling->end_tokens.items, sampling->end_tokens.count);
    ARRAY_PUSH(pool, &ends, tokenizer_end_token(generation->tokenizer));
    if (options->chat)
        ids_append(pool, &ends, generation->dialogue.ends, COUNT_OF(generation->dialogue.ends));
    sampling->end_tokens = ends;
    generation->scratch =
        pool_allocate(pool, sampling_scratch_bytes((int32_t)model->facts.vocabulary), 1);
    return POOL_STATUS(pool, error);
}

// Gives the positions that the model reads to add this many tokens: it never reads the last.
static int64_t positions_for(const Generation *generation, int64_t new_tokens) {
    int64_t most = generation->engine->model.facts.max_positions;
    return size_max(size_min(generation->ids.count + new_tokens, most) - 1, 1);
}

// A limit that the user did not give may be far beyond the reply, so the KV cache then grows with
// the reply, in smaller steps where memory is short.
static Status make_room(Generation *generation, Error *error) {
    Engine *engine = generation->engine;
    bool grows = engine->options->max_new_tokens == AUTO;
    int64_t made = generation->ids.count - generation->prompt_length;
    int64_t left = generation->sampling.max_new_tokens - made;
    left = grows ? size_min(left, CHAT_NEW_TOKENS) : left;
    Status status = STATUS_OK;
    do {
        status = generator_reserve(&generation->generator, engine, 1,
                                   positions_for(generation, left), error);
        left /= 4;
    } while (status == STATUS_BAD_INPUT && grows && left > 0);
    if (status == STATUS_BAD_INPUT && generation->turn > 0)
        error_prefix(error, "the conversation has grown too long");
    return status;
}

Status generation_open(Generation *generation, Engine *engine, Error *error) {
    const World *world = engine->world;
    const Options *options = engine->options;
    *generation = (Generation){.engine = engine};
    TRY(ranks_take_turns(world, fetch_tokenizer, &engine->model, error));
    TRY(ON_RANK_0(world, open_tokenizer(generation, error), error));
    if (options->prompt) {
        TRY(take_prompt(generation, options->prompt, error));
        dialogue_close(&generation->dialogue);
    }
    int64_t expected =
        options->max_new_tokens == AUTO ? usual_limit(options) : options->max_new_tokens;
    TRY(engine_plan(engine, positions_for(generation, expected), error));
    TRY(engine_start(engine, NULL, error));
    TRY(ON_RANK_0(world, settle_sampling(generation, error), error));
    int64_t *limit = &generation->sampling.max_new_tokens;
    TRY(world_broadcast(world, 0, limit, sizeof *limit, error));
    return make_room(generation, error);
}

void generation_close(Generation *generation) {
    generator_close(&generation->generator);
    dialogue_close(&generation->dialogue);
    tokenizer_free(generation->tokenizer);
    sampling_defaults_close(&generation->defaults);
    pool_free(&generation->pool);
}

Status generation_hear(Generation *generation, const char *message, Error *error) {
    generation->turn += generation->stop != STOP_NOT_YET;
    activity_set(generation->engine->world->activity, "applying the chat template");
    TRY(take_prompt(generation, message, error));
    return make_room(generation, error);
}

typedef struct {
    int32_t token;
    StopReason stop;
} Decision;

static Decision decide(const Generation *generation) {
    const Engine *engine = generation->engine;
    const Sampling *sampling = &generation->sampling;
    int64_t made = generation->ids.count - generation->prompt_length;
    SampleKey key = {(uint64_t)engine->options->seed, generation->turn, made};
    int32_t token = sampling_choose(sampling, generation->generator.sequences[0].logits,
                                    (int32_t)engine->model.facts.vocabulary, generation->ids, key,
                                    generation->scratch)
                        .token;
    int64_t room = engine->model.facts.max_positions - generation->prompt_length;
    return (Decision){token, sampling_stop(sampling, token, made + 1, room)};
}

Status generation_advance(Generation *generation, Error *error) {
    const World *world = generation->engine->world;
    Generator *generator = &generation->generator;
    if (generation->ids.count > generator->positions)
        TRY(make_room(generation, error));
    generator_set(generator, 0, generation->ids);
    TRY(generator_await(generator, 0, error));
    Decision decision = world->rank == 0 ? decide(generation) : (Decision){0};
    activity_set(world->activity, "choosing a token");
    TRY(world_broadcast(world, 0, &decision, sizeof decision, error));
    if (decision.token < 0)
        return generator_blame_logits(generator, error);
    generation->stop = decision.stop;
    ARRAY_PUSH(&generation->pool, &generation->ids, decision.token);
    return world_agree(world, POOL_STATUS(&generation->pool, error), error);
}

TokenText generation_newest_text(const Generation *generation) {
    if (generation->stop == STOP_END_TOKEN)
        return (TokenText){"", 0};
    return tokenizer_decode(generation->tokenizer,
                            generation->ids.items[generation->ids.count - 1]);
}
