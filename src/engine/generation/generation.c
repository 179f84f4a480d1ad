// Encodes the prompt, and adds tokens to it. Rank 0 chooses each token and when to stop, so that
// hosts which round differently still agree.
#include "engine/generation/generation.h"

#include "base/text.h"
#include "engine/ranks.h"

#include <inttypes.h>
#include <string.h>

static Status check_text(const char *text, Error *error) {
    size_t valid = text_valid_size(text, strlen(text));
    if (text[valid])
        return FAIL(error, STATUS_BAD_INPUT,
                    "--prompt is not UTF-8 at byte %zu; convert it, as with iconv", valid);
    return STATUS_OK;
}

static Status check_ids(const Ids *ids, const ModelFacts *facts, Error *error) {
    if (ids->count == 0)
        return FAIL(error, STATUS_BAD_INPUT, "--prompt has no tokens; give some text");
    if (ids->count >= facts->max_positions)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--prompt has %d tokens, which leaves no room in the model's %" PRId64
                    " positions; shorten it",
                    ids->count, facts->max_positions);
    for (int32_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= facts->vocabulary)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--prompt has token %d, but the model's vocabulary has %" PRId64
                        "; give the --tokenizer that belongs to the model",
                        ids->items[i], facts->vocabulary);
    return STATUS_OK;
}

// The prompt's ids begin as a training example's do.
static Status encode(Generation *generation, Encoder *encoder, const char *text, Error *error) {
    Tokens tokens;
    TRY(encoder_encode(encoder, text, (int64_t)strlen(text), &tokens, error));
    Tokens prefix = tokenizer_missing_prefix(generation->tokenizer, tokens);
    ids_append(&generation->pool, &generation->ids, prefix.ids, prefix.count);
    ids_append(&generation->pool, &generation->ids, tokens.ids, tokens.count);
    generation->prompt_length = generation->ids.count;
    return POOL_STATUS(&generation->pool, error);
}

static Status open_prompt(void *context, bool lead, Error *error) {
    Generation *generation = context;
    ModelFiles *model = &generation->engine->model;
    TRY(model_files_fetch_tokenizer(model, lead, error));
    TRY(check_text(model->options->prompt, error));
    TokenizerOptions wanted = model_files_tokenizer(model);
    // A model without an end token gets one that it cannot produce.
    if (wanted.fallback_end_token == NONE)
        wanted.fallback_end_token = (int32_t)model->facts.vocabulary;
    TRY(tokenizer_load(&generation->tokenizer, &wanted, error));
    Encoder *encoder = NULL;
    TRY(tokenizer_new_encoder(generation->tokenizer, &encoder, error));
    Status status = encode(generation, encoder, model->options->prompt, error);
    encoder_free(encoder);
    return status == STATUS_OK ? check_ids(&generation->ids, &model->facts, error) : status;
}

static int64_t token_limit(const Options *options) {
    return options->max_new_tokens == AUTO ? 64 : options->max_new_tokens;
}

// The model's end tokens come with its weights.
static Status begin(Generation *generation, int64_t longest, Error *error) {
    const ModelFiles *model = &generation->engine->model;
    Pool *pool = &generation->pool;
    if (!ARRAY_RESERVE(pool, &generation->ids, longest - generation->ids.count))
        return FAIL_NO_MEMORY(error);
    const Options *options = model->options;
    generation->scratch =
        pool_allocate(pool, sampling_scratch_bytes((int32_t)model->facts.vocabulary), 1);
    TRY(POOL_STATUS(pool, error));
    Sampling *sampling = &generation->sampling;
    *sampling = sampling_automatic();
    sampling->repetition_penalty = options->repetition_penalty;
    sampling->temperature = options->temperature;
    sampling->top_k = options->top_k;
    sampling->top_p = options->top_p;
    sampling->max_new_tokens = token_limit(options);
    TRY(sampling_defaults_read(&generation->defaults, model, error));
    return sampling_settle(sampling, &generation->defaults, AUTO, model->progress, error);
}

Status generation_open(Generation *generation, Engine *engine, Error *error) {
    const World *world = engine->world;
    *generation = (Generation){.engine = engine};
    TRY(generator_check_model(engine, error));
    TRY(ranks_take_turns(world, open_prompt, generation, error));
    TRY(ranks_compare(world, (uint64_t)generation->prompt_length, "tokens in --prompt", error));
    int64_t longest = size_min(generation->prompt_length + token_limit(engine->options),
                               engine->model.facts.max_positions);
    TRY(engine_plan(engine, longest - 1, error)); // the model never reads the last token
    TRY(engine_start(engine, NULL, error));
    TRY(generator_reserve(&generation->generator, engine, 1, longest - 1, error));
    return world_agree(world, begin(generation, longest, error), error);
}

void generation_close(Generation *generation) {
    generator_close(&generation->generator);
    tokenizer_free(generation->tokenizer);
    sampling_defaults_close(&generation->defaults);
    pool_free(&generation->pool);
}

typedef struct {
    int32_t token;
    StopReason stop;
} Decision;

static Decision decide(const Generation *generation) {
    const ModelFacts *facts = &generation->engine->model.facts;
    const Options *options = generation->engine->options;
    int64_t made = generation->ids.count - generation->prompt_length;
    SampleKey key = {.seed = (uint64_t)options->seed, .position = made};
    const float *logits = generation->generator.sequences[0].logits;
    Sample sample = sampling_choose(&generation->sampling, logits, (int32_t)facts->vocabulary,
                                    generation->ids, key, generation->scratch);
    int32_t token = sample.token;
    if (token == tokenizer_end_token(generation->tokenizer) ||
        sampling_ends(&generation->sampling, token))
        return (Decision){token, STOP_END_TOKEN};
    if (made + 1 == token_limit(options))
        return (Decision){token, STOP_TOKEN_LIMIT};
    bool full = generation->ids.count + 1 == facts->max_positions;
    return (Decision){token, full ? STOP_MODEL_LENGTH : STOP_NOT_YET};
}

Status generation_advance(Generation *generation, Error *error) {
    Engine *engine = generation->engine;
    generator_set(&generation->generator, 0, generation->ids);
    TRY(generator_await(&generation->generator, 0, error));
    Decision decision = decide(generation);
    activity_set(engine->world->activity, "choosing a token");
    TRY(world_broadcast(engine->world, 0, &decision, sizeof decision, error));
    if (decision.token < 0)
        return generator_blame_logits(&generation->generator, error);
    generation->ids.items[generation->ids.count++] = decision.token;
    generation->stop = decision.stop;
    return STATUS_OK;
}

TokenText generation_newest_text(const Generation *generation) {
    if (generation->stop == STOP_END_TOKEN)
        return (TokenText){"", 0};
    return tokenizer_decode(generation->tokenizer,
                            generation->ids.items[generation->ids.count - 1]);
}
