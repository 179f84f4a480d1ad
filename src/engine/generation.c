// Rank 0 chooses each token and when to stop, so that hosts which round differently still agree.
#include "engine/generation.h"

#include "engine/sampling.h"

static void append(Generation *generation, int32_t token) {
    generation->slots[generation->count] = (Slot){token, NO_TARGET, generation->count, 0};
    generation->count++;
}

static Status start(Generation *generation, Error *error) {
    const Inputs *inputs = &generation->run->inputs;
    Pool *pool = &generation->pool;
    generation->slots = POOL_NEW(pool, Slot, inputs->options->seq_len + 1);
    generation->logits = POOL_NEW(pool, float, inputs->facts.vocabulary);
    TRY(POOL_STATUS(pool, error));
    for (int32_t i = 0; i < inputs->prompt.ids.count; i++)
        append(generation, inputs->prompt.ids.items[i]);
    return STATUS_OK;
}

Status generation_open(Generation *generation, Run *run, Error *error) {
    *generation = (Generation){.run = run};
    return world_agree(run->world, start(generation, error), error);
}

void generation_close(Generation *generation) {
    pool_free(&generation->pool);
}

typedef struct {
    int32_t token;
    StopReason stop;
} Decision;

static Decision decide(const Generation *generation) {
    const Inputs *inputs = &generation->run->inputs;
    const Options *options = inputs->options;
    int64_t made = generation->count - inputs->prompt.ids.count;
    int32_t token = sampling_choose(generation->logits, (int32_t)inputs->facts.vocabulary,
                                    options->temperature, (uint64_t)options->seed, made);
    if (token == tokenizer_end_token(inputs->prompt.tokenizer) ||
        token_list_has(&inputs->prompt.end_tokens, token))
        return (Decision){token, STOP_END_TOKEN};
    if (made + 1 == options->max_new_tokens)
        return (Decision){token, STOP_TOKEN_LIMIT};
    bool full = generation->count + 1 == inputs->facts.max_positions;
    return (Decision){token, full ? STOP_MODEL_LENGTH : STOP_NOT_YET};
}

Status generation_advance(Generation *generation, Error *error) {
    Run *run = generation->run;
    Batch batch = {1, generation->count, generation->slots};
    TRY(run_predict(run, &batch, generation->logits, error));
    Decision decision = decide(generation);
    activity_set(run->world->activity, "choosing a token");
    TRY(world_broadcast(run->world, 0, &decision, sizeof decision, error));
    if (decision.token < 0)
        return FAIL(error, STATUS_FAILED, "the logits of %s are not finite; %s",
                    run->options->model,
                    run->options->precision == TYPE_FP16 ? "try --precision bf16"
                                                         : "its weights may have diverged");
    append(generation, decision.token);
    generation->stop = decision.stop;
    return STATUS_OK;
}

TokenText generation_newest_text(const Generation *generation) {
    if (generation->stop == STOP_END_TOKEN)
        return (TokenText){"", 0};
    return tokenizer_decode(generation->run->inputs.prompt.tokenizer,
                            generation->slots[generation->count - 1].token);
}
