// Plans a generator within the memory that its engine leaves, and fills its micro-batches.
#include "engine/generation/generator.h"

#include "base/text.h"
#include "engine/generation/sampling.h"

#include <inttypes.h>

// Beyond these counts of sequences, a token costs no less, and they only take memory.
enum { MOST_CPU_SEQUENCES = 64, MOST_GPU_SEQUENCES = 256, LEAST_CHUNK = 16 };

// A KV cache of more tokens than this is not kept, or grown, far beyond what a call needs.
enum { SMALL_CACHE = 16384, MOST_EXCESS = 4 };

static bool is_excessive(int64_t tokens, int64_t needed) {
    return tokens > SMALL_CACHE && tokens > MOST_EXCESS * needed;
}

// A search for the best plan that fits.
typedef struct {
    const Engine *engine;
    Plan best;     // its `sequences` is 0 until one fits
    int64_t least; // of the memory that those which did not fit would add to a rank's
    Error *error;
} Fitting;

static int64_t spare_bytes(const Engine *engine) {
    return engine->planning.memory_limit - engine_memory_bytes(engine);
}

// The host copies the logits, and its threads sample from them. One row is part of the overhead.
static int64_t added_bytes(const Engine *engine, const Plan *plan) {
    int64_t rows = engine_on_gpu(engine) ? 0 : plan->options.sequences - 1;
    int32_t vocabulary = (int32_t)engine->model.facts.vocabulary;
    return plan_guest_bytes(plan) + rows * vocabulary * (int64_t)sizeof(float) +
           size_min(rows, engine->planning.threads - 1) * sampling_scratch_bytes(vocabulary);
}

// Keeps the plan as the best, if it fits.
static Status try_plan(Fitting *fitting, PlanOptions options, bool *fits) {
    const Engine *engine = fitting->engine;
    options.length =
        (int32_t)size_min(options.length, (int64_t)options.sequences * options.positions);
    Plan plan;
    TRY(plan_compile(&engine->model.graph, &options, &engine->planning.plan.target, &plan,
                     fitting->error));
    int64_t added = added_bytes(engine, &plan);
    *fits = added <= spare_bytes(engine);
    plan_free(*fits ? &fitting->best : &plan);
    if (*fits)
        fitting->best = plan;
    else
        fitting->least = size_min(fitting->least, added);
    return STATUS_OK;
}

// Looks for the longest chunk with which one sequence fits, and then for the most sequences.
static Status squeeze(Fitting *fitting, PlanOptions options, bool *fits) {
    TRY(try_plan(fitting, options, fits));
    if (*fits)
        return STATUS_OK;
    int32_t too_many = options.sequences + 1;
    options.sequences = 1;
    TRY(try_plan(fitting, options, fits));
    while (!*fits && options.length > LEAST_CHUNK) {
        options.length /= 2;
        TRY(try_plan(fitting, options, fits));
    }
    while (*fits && too_many - fitting->best.options.sequences > 1) {
        options.sequences = (fitting->best.options.sequences + too_many) / 2;
        bool more_fit = false;
        if (options.sequences <= options.length)
            TRY(try_plan(fitting, options, &more_fit));
        too_many = more_fit ? too_many : options.sequences;
    }
    return STATUS_OK;
}

static bool has_whole_weights(const Plan *plan) {
    const PlanOptions *options = &plan->options;
    return !(options->offload & OFFLOAD_PARAMETERS) &&
           (plan->shards == 1 || options->sharding != SHARDING_FULL);
}

// Gathering for every token costs more than the token, so it is the last resort, but for an engine
// that offloads its weights only to generate. A generator that grows leaves room to grow again.
static Status fit(Fitting *fitting, const Generator *old, int64_t sequences, int64_t positions) {
    const Engine *engine = fitting->engine;
    const Plan *lender = &engine->planning.plan;
    PlanOptions options = plan_as_guest(lender);
    options.length = engine_chunk_tokens(engine);
    options.copies_weights =
        !has_whole_weights(lender) &&
        !(engine->purpose == PURPOSE_GENERATE && (lender->options.offload & OFFLOAD_PARAMETERS));
    bool fits = false;
    if (old->runtime) {
        int64_t roomy = positions <= old->positions ? old->positions : positions + positions / 2;
        options.sequences = (int32_t)size_max(sequences, old->count);
        options.positions = (int32_t)size_min(roomy, engine->model.facts.max_positions);
        if (!is_excessive((int64_t)options.sequences * options.positions, sequences * positions))
            TRY(try_plan(fitting, options, &fits));
    }
    options.sequences = (int32_t)sequences;
    options.positions = (int32_t)positions;
    if (!fits)
        TRY(squeeze(fitting, options, &fits));
    if (!fits && options.copies_weights) {
        options.copies_weights = false;
        TRY(squeeze(fitting, options, &fits));
    }
    if (fits)
        return STATUS_OK;
    int64_t least = engine_memory_bytes(engine) + fitting->least;
    return FAIL(fitting->error, STATUS_BAD_INPUT,
                "a text of %" PRId64 " tokens does not fit in memory with its KV cache: a rank has "
                "%s, and the least that would do is %s (--memory-limit %" PRId64
                "MiB); or shorten the prompt, or ask for fewer new tokens",
                positions + 1, text_bytes(engine->planning.memory_limit).text,
                text_bytes(least).text, divide_up(least, MIB));
}

// Takes the plan.
static Status start(Generator *generator, Engine *engine, Plan plan, Error *error) {
    generator_close(generator);
    *generator = (Generator){.engine = engine,
                             .plan = plan,
                             .count = plan.options.sequences,
                             .positions = plan.options.positions,
                             .gathers = plan.shards > 1 && !plan.options.copies_weights &&
                                        !has_whole_weights(plan.options.lender)};
    Pool *pool = &generator->pool;
    generator->slots = POOL_NEW(pool, Slot, plan.options.length);
    generator->logits = POOL_NEW(pool, float, generator->count * engine->model.facts.vocabulary);
    generator->sequences = POOL_NEW(pool, Sequence, generator->count);
    for (int32_t i = 0; !pool->failed && i < generator->count; i++)
        generator->sequences[i].ids.items = POOL_NEW(pool, int32_t, generator->positions);
    TRY(POOL_STATUS(pool, error));
    RuntimeSetup setup = engine_runtime_setup(engine);
    setup.plan = &generator->plan;
    setup.lender = engine->runtime;
    return runtime_create(&setup, &generator->runtime, error);
}

static Status plan_anew(Generator *generator, Engine *engine, const int64_t asked[2],
                        Error *error) {
    Fitting fitting = {engine, .least = INT64_MAX, .error = error};
    Status status = world_agree(engine->world, fit(&fitting, generator, asked[0], asked[1]), error);
    if (status != STATUS_OK) {
        plan_free(&fitting.best);
        return status;
    }
    status = world_agree(engine->world, start(generator, engine, fitting.best, error), error);
    memcpy(generator->asked, asked, sizeof generator->asked);
    if (status != STATUS_OK)
        generator_close(generator);
    return status;
}

Status generator_reserve(Generator *generator, Engine *engine, int64_t sequences, int64_t positions,
                         Error *error) {
    activity_set(engine->world->activity, "planning generation");
    int64_t most = engine_on_gpu(engine) ? MOST_GPU_SEQUENCES : MOST_CPU_SEQUENCES;
    int64_t needs[] = {size_min(size_max(sequences, 1), most), size_max(positions, 1),
                       !generator->runtime || runtime_is_stale(generator->runtime)};
    TRY(engine_alone(
        engine, world_combine(engine->world, COMBINE_MAX, needs, COUNT_OF(needs), error), error));
    bool suits =
        needs[0] <= generator->count && needs[1] <= generator->positions &&
        !is_excessive((int64_t)generator->count * generator->positions, needs[0] * needs[1]);
    bool serves = suits || memcmp(needs, generator->asked, sizeof generator->asked) == 0;
    if (!serves)
        TRY(plan_anew(generator, engine, needs, error));
    else if (!needs[2])
        return STATUS_OK;
    for (int32_t i = 0; i < generator->count; i++)
        generator_set(generator, i, (Ids){0});
    return engine_alone(engine, runtime_refresh(generator->runtime, error), error);
}

void generator_close(Generator *generator) {
    runtime_destroy(generator->runtime);
    plan_free(&generator->plan);
    pool_free(&generator->pool);
    *generator = (Generator){0};
}

// A text that grows or shrinks past the model's short length needs all its keys anew.
static void resize(const Generator *generator, Sequence *text, int32_t count) {
    int64_t limit = generator->engine->model.facts.short_length;
    if ((text->ids.count > limit) != (count > limit))
        text->cached = 0;
    text->ids.count = count;
}

// The last id is always read again, since its logits are gone. A recurrent state cannot go back, so
// it serves only a text that goes on from all that it has read.
void generator_set(Generator *generator, int32_t sequence, Ids ids) {
    Sequence *text = &generator->sequences[sequence];
    int32_t kept = 0;
    while (kept < text->cached && kept + 1 < ids.count && text->ids.items[kept] == ids.items[kept])
        kept++;
    if (kept < text->cached && graph_first_op(&generator->plan.model, OP_DELTA_RULE))
        kept = 0;
    for (int32_t i = kept; i < ids.count; i++)
        text->ids.items[i] = ids.items[i];
    *text = (Sequence){text->ids, kept, .waits = ids.count > 0};
    resize(generator, text, ids.count);
}

void generator_append(Generator *generator, int32_t sequence, int32_t token) {
    Sequence *text = &generator->sequences[sequence];
    text->ids.items[text->ids.count] = token;
    resize(generator, text, text->ids.count + 1);
    text->waits = true;
}

// Sequences that lack a single token come first, so that no prompt holds them up.
static int32_t fill_slots(Generator *generator) {
    int32_t used = 0, room = generator->plan.options.length;
    const float *logits = generator->logits;
    for (int32_t i = 0; i < generator->count; i++)
        generator->sequences[i].logits = NULL;
    for (int32_t turn = 0; turn < 2 * generator->count; turn++) {
        int32_t index = turn % generator->count;
        Sequence *text = &generator->sequences[index];
        if (!text->waits || (turn < generator->count && text->cached + 1 < text->ids.count))
            continue;
        for (; used < room && text->cached < text->ids.count; text->cached++)
            generator->slots[used++] = (Slot){.token = text->ids.items[text->cached],
                                              .target = NO_TARGET,
                                              .position = text->cached,
                                              .example = index,
                                              .reference = (float)text->ids.count};
        if (text->cached < text->ids.count)
            continue;
        generator->slots[used - 1].target = 0; // any target asks for logits
        text->waits = false;
        text->logits = logits;
        logits += generator->engine->model.facts.vocabulary;
    }
    return used;
}

Status generator_advance(Generator *generator, bool *worked, Error *error) {
    Engine *engine = generator->engine;
    Batch batch = {1, fill_slots(generator), generator->slots};
    int64_t most = batch.length;
    if (generator->gathers)
        TRY(engine_alone(engine, world_combine(engine->world, COMBINE_MAX, &most, 1, error),
                         error));
    *worked = most > 0;
    if (!*worked)
        return STATUS_OK;
    if (batch.length == 0) { // a slot of padding serves the other ranks, and spoils one sequence
        generator->slots[batch.length++] = (Slot){.target = NO_TARGET};
        generator->sequences[0].cached = 0;
    }
    TRY(engine_alone(engine, runtime_generate(generator->runtime, &batch, generator->logits, error),
                     error));
    return trace_append_from(engine, generator->runtime, error);
}

Status generator_await(Generator *generator, int32_t sequence, Error *error) {
    bool worked = false;
    while (generator->sequences[sequence].waits)
        TRY(generator_advance(generator, &worked, error));
    return STATUS_OK;
}

Status generator_blame_logits(const Generator *generator, Error *error) {
    bool overflows = generator->plan.options.precision == TYPE_FP16;
    return FAIL(error, STATUS_FAILED, "the logits of %s are not finite; %s",
                generator->engine->options->model,
                overflows ? "try --precision bf16" : "its weights may have diverged");
}
