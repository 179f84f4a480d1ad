// Rank 0 chooses each token and when to stop, so that hosts which round differently still agree.
#include "engine/generation.h"

#include "engine/ranks.h"
#include "engine/sampling.h"

#include <string.h>

static Status open_prompt(void *context, bool lead, Error *error) {
    Generation *generation = context;
    ModelFiles *model = &generation->engine->model;
    TRY(model_files_fetch_tokenizer(model, lead, error));
    return prompt_open(&generation->prompt, model->options->prompt, model_files_tokenizer(model),
                       &model->facts, error);
}

// The model's end tokens come with its weights.
static Status begin(Generation *generation, int64_t length, Error *error) {
    const ModelFiles *model = &generation->engine->model;
    const TokenList *prompt = &generation->prompt.ids;
    Pool *pool = &generation->pool;
    generation->ids = POOL_NEW(pool, int32_t, length + 1);
    generation->logits = POOL_NEW(pool, float, model->facts.vocabulary);
    TRY(batch_reserve(&generation->batch, pool, 1, length, error));
    memcpy(generation->ids, prompt->items, (size_t)prompt->count * sizeof *prompt->items);
    generation->count = prompt->count;
    return end_tokens_read(&model->source, pool, &generation->end_tokens, error);
}

Status generation_open(Generation *generation, Engine *engine, Error *error) {
    const World *world = engine->world;
    const Prompt *prompt = &generation->prompt;
    *generation = (Generation){.engine = engine};
    TRY(ranks_take_turns(world, open_prompt, generation, error));
    TRY(ranks_compare(world, (uint64_t)prompt->ids.count, "tokens in --prompt", error));
    int64_t length =
        prompt_row_length(prompt, engine->options->max_new_tokens, &engine->model.facts);
    TRY(engine_plan(engine, length, error));
    TRY(engine_start(engine, NULL, error));
    return world_agree(world, begin(generation, length, error), error);
}

void generation_close(Generation *generation) {
    prompt_close(&generation->prompt);
    pool_free(&generation->pool);
}

typedef struct {
    int32_t token;
    StopReason stop;
} Decision;

static Decision decide(const Generation *generation) {
    const ModelFacts *facts = &generation->engine->model.facts;
    const Options *options = generation->engine->options;
    int64_t made = generation->count - generation->prompt.ids.count;
    int32_t token = sampling_choose(generation->logits, (int32_t)facts->vocabulary,
                                    options->temperature, (uint64_t)options->seed, made);
    if (token == tokenizer_end_token(generation->prompt.tokenizer) ||
        token_list_has(&generation->end_tokens, token))
        return (Decision){token, STOP_END_TOKEN};
    if (made + 1 == options->max_new_tokens)
        return (Decision){token, STOP_TOKEN_LIMIT};
    bool full = generation->count + 1 == facts->max_positions;
    return (Decision){token, full ? STOP_MODEL_LENGTH : STOP_NOT_YET};
}

Status generation_advance(Generation *generation, Error *error) {
    Engine *engine = generation->engine;
    batch_add_example(&generation->batch, generation->ids, NULL, generation->count, 0);
    batch_end_row(&generation->batch);
    Batch batch = batch_finish(&generation->batch);
    TRY(engine_predict(engine, &batch, generation->logits, error));
    Decision decision = decide(generation);
    activity_set(engine->world->activity, "choosing a token");
    TRY(world_broadcast(engine->world, 0, &decision, sizeof decision, error));
    if (decision.token < 0)
        return FAIL(
            error, STATUS_FAILED, "the logits of %s are not finite; %s", engine->options->model,
            engine->planning.plan.options.precision == TYPE_FP16 ? "try --precision bf16"
                                                                 : "its weights may have diverged");
    generation->ids[generation->count++] = decision.token;
    generation->stop = decision.stop;
    return STATUS_OK;
}

TokenText generation_newest_text(const Generation *generation) {
    if (generation->stop == STOP_END_TOKEN)
        return (TokenText){"", 0};
    return tokenizer_decode(generation->prompt.tokenizer, generation->ids[generation->count - 1]);
}
