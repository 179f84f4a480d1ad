// Chooses the options that were left to the planner: the fastest plan within a memory limit.
//
// Each choice has values from the fastest to the leanest. A branch of the search ends when even its
// leanest plan is too large, or even its fastest is no better than the best so far.
#include "base/text.h"
#include "plan/passes.h"

#include <inttypes.h>
#include <math.h>

typedef enum {
    CHOOSE_MICRO_BATCH,
    CHOOSE_RESHARD,
    CHOOSE_FORWARD_PREFETCH,
    CHOOSE_BACKWARD_PREFETCH,
    CHOOSE_RECOMPUTE,
    CHOOSE_BLOCKS,
    CHOICE_COUNT
} Choice;

typedef struct {
    PlanOptions options;
    PlanTotals totals;
} Candidate;

typedef struct {
    const Graph *graph;
    const Target *target;
    int32_t block_count;
    bool must_recompute;    // the user named the modules to recompute
    bool must_offload;      // nothing fits without offload
    int64_t budget;         // for estimates, which know nothing of gaps in the arena
    int64_t offload_budget; // for estimates of the offloaded bytes
    Candidate best, leanest;
    ARRAY(Candidate) known; // neighbouring branches have extremes in common
    Pool pool;
    Error *error;
} Search;

static int32_t *value_of(PlanOptions *options, Choice choice) {
    int32_t *const values[CHOICE_COUNT] = {&options->micro_batch,      &options->reshard,
                                           &options->forward_prefetch, &options->backward_prefetch,
                                           &options->recompute,        &options->recompute_blocks};
    return values[choice];
}

// Each micro-batch moves all weights and gradients once more. With this many rows that takes 2% of
// the time of its matmuls, so more would only take memory. The micro-batch's size changes rounding,
// so this must not depend on recomputation, wrapping or offload, unless the limit decides the size
// anyway. Offloaded state moves far more slowly.
static int64_t enough_rows(const Search *search, const PlanOptions *options) {
    if (options->unpacked || search->must_offload)
        return INT64_MAX;
    const Target *target = search->target;
    double moving = 16 / target->memory_bytes_per_second + // seconds for a parameter
                    (options->ranks > 1 ? 12 / target->link_bytes_per_second : 0);
    double row = 6.0 * options->length / target->flops_per_second[options->precision];
    return (int64_t)ceil(moving / (0.02 * row));
}

// Steps through a choice's values: the fastest after AUTO, then each leaner one, and AUTO again
// after the last.
static int32_t next_value(const Search *search, const PlanOptions *options, Choice choice,
                          int32_t value) {
    int64_t rows = rows_per_rank(options);
    switch (choice) {
    case CHOOSE_MICRO_BATCH: // only sizes that divide the rows as evenly as their count allows
        if (value == AUTO)
            value = (int32_t)size_min(size_min(rows, enough_rows(search, options)),
                                      size_max(1, (1 << 24) / options->length)) +
                    1;
        return value == 1 ? AUTO : (int32_t)divide_up(rows, divide_up(rows, value - 1));
    case CHOOSE_RESHARD:
        return value == AUTO ? 0 : value == 0 ? 1 : AUTO;
    case CHOOSE_FORWARD_PREFETCH:
        return value == AUTO ? 1 : value == 1 ? 0 : AUTO;
    case CHOOSE_BACKWARD_PREFETCH:
        return value == AUTO ? PREFETCH_PRE : value == PREFETCH_PRE ? PREFETCH_OFF : AUTO;
    case CHOOSE_RECOMPUTE:
        if (value == AUTO)
            return search->must_recompute ? RECOMPUTE_SELECTIVE : RECOMPUTE_NONE;
        if (value == RECOMPUTE_NONE)
            return RECOMPUTE_SELECTIVE;
        return value == RECOMPUTE_SELECTIVE ? RECOMPUTE_NON_REENTRANT : AUTO;
    default: // the ends only: see choose_blocks
        return value == AUTO ? 0 : value == 0 && search->block_count ? search->block_count : AUTO;
    }
}

static bool same_choices(PlanOptions *a, PlanOptions *b) {
    for (Choice choice = 0; choice < CHOICE_COUNT; choice++) {
        if (*value_of(a, choice) != *value_of(b, choice))
            return false;
    }
    return a->offload == b->offload;
}

static bool fits(const Search *search, const Candidate *candidate) {
    return candidate->totals.memory_bytes <= search->budget &&
           candidate->totals.offload_bytes <= search->offload_budget;
}

// Estimates the options with every open choice at its fastest or its leanest value.
static Status try_options(Search *search, PlanOptions options, bool lean, Candidate *candidate) {
    for (Choice choice = 0; choice < CHOICE_COUNT; choice++) {
        int32_t *value = value_of(&options, choice);
        if (*value != AUTO)
            continue;
        int32_t next = next_value(search, &options, choice, AUTO);
        do {
            *value = next;
            next = next_value(search, &options, choice, next);
        } while (lean && next != AUTO);
    }
    if (!search->must_recompute && options.recompute_blocks == 0)
        options.recompute = RECOMPUTE_NONE;

    *candidate = (Candidate){.options = options};
    int32_t at = 0;
    while (at < search->known.count && !same_choices(&search->known.items[at].options, &options))
        at++;
    if (at < search->known.count) {
        candidate->totals = search->known.items[at].totals;
    } else {
        TRY(plan_estimate(search->graph, &options, search->target, &candidate->totals,
                          search->error));
        ARRAY_PUSH(&search->pool, &search->known, *candidate);
    }
    const PlanTotals *totals = &candidate->totals;
    if (fits(search, candidate) && totals->seconds < search->best.totals.seconds)
        search->best = *candidate;
    if (totals->memory_bytes < search->leanest.totals.memory_bytes)
        search->leanest = *candidate;
    return POOL_STATUS(&search->pool, search->error);
}

// Ties, which differ only in the rounding of their sums, are not worth exploring.
static bool could_win(const Search *search, const Candidate *fastest) {
    return fastest->totals.seconds * (1 + 1e-9) < search->best.totals.seconds;
}

// Finds the fewest recomputed blocks that fit, between a count that does not and one that does.
// Memory falls almost in proportion, so most guesses interpolate; every third halves, in case it
// does not, and so do all where only the offloaded bytes are too many.
static Status choose_blocks(Search *search, PlanOptions options, Candidate few, Candidate many) {
    for (int32_t guesses = 1;; guesses++) {
        int32_t low = few.options.recompute_blocks;
        int32_t span = many.options.recompute_blocks - low;
        if (span <= 1 || !could_win(search, &few))
            return STATUS_OK;
        double part = guesses % 3 == 0 || few.totals.memory_bytes <= search->budget
                          ? 0.5
                          : (double)(few.totals.memory_bytes - search->budget) /
                                (double)(few.totals.memory_bytes - many.totals.memory_bytes);
        options.recompute_blocks = low + (int32_t)fmin(ceil(part * span), span - 1);
        Candidate middle;
        TRY(try_options(search, options, false, &middle));
        *(fits(search, &middle) ? &many : &few) = middle;
    }
}

// Finds the least micro-batch that is too large whatever else is chosen, given that one row is not.
static Status bound_micro_batch(Search *search, PlanOptions options, int32_t *bound) {
    *bound = next_value(search, &options, CHOOSE_MICRO_BATCH, AUTO) + 1;
    for (int32_t fitting = 1; *bound - fitting > 1;) {
        int32_t middle = fitting + (*bound - fitting) / 2;
        options.micro_batch = next_value(search, &options, CHOOSE_MICRO_BATCH, middle + 1);
        Candidate leanest;
        TRY(try_options(search, options, true, &leanest));
        *(fits(search, &leanest) ? &fitting : bound) = middle;
    }
    return STATUS_OK;
}

// `hopeless` is set if nothing here could be faster than the best so far.
static Status explore(Search *search, PlanOptions options, bool *hopeless) {
    Candidate fastest;
    Candidate leanest;
    TRY(try_options(search, options, false, &fastest));
    *hopeless = !could_win(search, &fastest);
    if (*hopeless)
        return STATUS_OK;
    TRY(try_options(search, options, true, &leanest));
    if (!fits(search, &leanest))
        return STATUS_OK;

    Choice choice = 0;
    while (choice < CHOOSE_BLOCKS && *value_of(&options, choice) != AUTO)
        choice++;
    if (choice == CHOOSE_BLOCKS)
        return choose_blocks(search, options, fastest, leanest);
    int32_t *value = value_of(&options, choice);
    if (choice == CHOOSE_MICRO_BATCH)
        TRY(bound_micro_batch(search, options, value));
    bool stop = false;
    while (!stop && (*value = next_value(search, &options, choice, *value)) != AUTO)
        TRY(explore(search, options, &stop));
    return STATUS_OK;
}

// Prefetching never costs time, but a target without overlap rates it the same but for rounding.
static Status prefetch_if_it_fits(Search *search, PlanOptions asked) {
    for (Choice choice = CHOOSE_FORWARD_PREFETCH; choice <= CHOOSE_BACKWARD_PREFETCH; choice++) {
        if (*value_of(&asked, choice) != AUTO)
            continue;
        Candidate eager = search->best;
        *value_of(&eager.options, choice) = AUTO;
        TRY(try_options(search, eager.options, false, &eager));
        if (fits(search, &eager))
            search->best = eager;
    }
    return STATUS_OK;
}

static int64_t state_bytes(const PlanTotals *totals) {
    return totals->memory[MEMORY_WEIGHTS] + totals->memory[MEMORY_MASTER] +
           totals->memory[MEMORY_GRADIENTS] + totals->memory[MEMORY_OPTIMIZER];
}

static Status find_best(Search *search, PlanOptions options, bool may_offload) {
    static const int32_t offloads[] = {0,
                                       OFFLOAD_OPTIMIZER,
                                       OFFLOAD_ACTIVATIONS,
                                       OFFLOAD_OPTIMIZER | OFFLOAD_ACTIVATIONS,
                                       OFFLOAD_OPTIMIZER | OFFLOAD_PARAMETERS,
                                       OFFLOAD_ALL};
    search->best.totals.seconds = INFINITY;
    search->must_offload = false;
    bool open = options.offload == AUTO;
    bool hopeless = false;
    for (int32_t i = 0; i < (open && may_offload ? COUNT_OF(offloads) : 1); i++) {
        if (open)
            options.offload = options.training ? offloads[i] : offloads[i] & OFFLOAD_PARAMETERS;
        // Once a plan fits, state is not worth offloading for under a hundredth of the memory.
        bool futile = (options.offload & ~OFFLOAD_ACTIVATIONS) &&
                      !isinf(search->best.totals.seconds) &&
                      !(search->best.options.offload & ~OFFLOAD_ACTIVATIONS) &&
                      state_bytes(&search->best.totals) < search->budget / 100;
        if (!futile)
            TRY(explore(search, options, &hopeless));
        search->must_offload |= isinf(search->best.totals.seconds);
    }
    if (isinf(search->best.totals.seconds))
        return STATUS_OK;
    TRY(prefetch_if_it_fits(search, options));
    if (options.reshard != AUTO)
        return STATUS_OK;

    // The cost model cannot tell one percent apart, while resharding saves a model's worth.
    Candidate best = search->best;
    Candidate resharded = best;
    resharded.options.reshard = 1;
    TRY(try_options(search, resharded.options, false, &resharded));
    if (resharded.totals.seconds <= 1.01 * best.totals.seconds &&
        resharded.totals.memory_bytes < best.totals.memory_bytes)
        search->best = resharded;
    return prefetch_if_it_fits(search, options); // resharding may have made room
}

static Status refuse(const Plan *least, int64_t limit, Error *error) {
    const PlanOptions *options = &least->options;
    const int64_t *memory = least->totals.memory;
    // Only what takes a tenth of the memory is worth a word.
    int64_t notable = (least->totals.memory_bytes - memory[MEMORY_OVERHEAD]) / 10;
    bool by_state = state_bytes(&least->totals) > notable;
    bool by_tokens = memory[MEMORY_ACTIVATIONS] + memory[MEMORY_WORKSPACE] > notable;
    bool by_units = memory[MEMORY_GATHERED] + memory[MEMORY_UNREDUCED] > notable;
    bool replays =
        options->recompute == RECOMPUTE_REENTRANT || options->recompute == RECOMPUTE_NON_REENTRANT;
    const struct {
        bool helps;
        const char *change;
    } changes[] = {
        {true, "a higher --memory-limit"},
        {by_state && options->sharding == SHARDING_FULL, "more ranks"},
        {by_state && options->sharding != SHARDING_FULL, "--sharding full"},
        {by_state && options->shard_group < options->ranks, "a larger --shard-group"},
        {(by_state || by_tokens) && options->offload != OFFLOAD_ALL &&
             !options->offload_takes_memory,
         "--offload all"},
        {options->offload_takes_memory, "an --offload-dir on a disk, not in memory"},
        {by_units && options->wrap == WRAP_ROOT, "--wrap block"},
        {by_units && options->wrap == WRAP_BLOCK, "smaller units (--wrap size:N)"},
        {by_units && !options->reshard, "--reshard-after-forward on"},
        {by_tokens && options->micro_batch > 1, "a smaller --micro-batch"},
        {by_tokens && options->training && !replays, "--recompute non-reentrant"},
        {by_tokens && replays && !options->recompute_group, "--recompute-group N"},
        {by_tokens, options->sequences ? "a lower --max-new-tokens" : "a shorter --seq-len"},
    };
    char advice[512] = "";
    for (int32_t i = 0; i < COUNT_OF(changes); i++) {
        if (changes[i].helps)
            text_append(advice, sizeof advice, "%s%s", *advice ? ", " : "", changes[i].change);
    }
    return FAIL(error, STATUS_BAD_INPUT,
                "the plan does not fit in memory: a rank has %s, and the least that would do is "
                "%s (--memory-limit %" PRId64 "MiB). What would help: %s",
                text_bytes(limit).text, text_bytes(least->totals.memory_bytes).text,
                divide_up(least->totals.memory_bytes, MIB), advice);
}

static Status compile_best(Search *search, const PlanOptions *options, bool may_offload,
                           Plan *plan) {
    int64_t limit = search->budget, offload_limit = search->offload_budget;
    for (;;) {
        TRY(find_best(search, *options, may_offload));
        bool found = !isinf(search->best.totals.seconds);
        const Candidate *chosen = found ? &search->best : &search->leanest;
        TRY(plan_compile(search->graph, &chosen->options, search->target, plan, search->error));
        int64_t excess = plan->totals.memory_bytes - limit;
        int64_t offload_excess = plan->totals.offload_bytes - offload_limit;
        if (excess <= 0 && offload_excess <= 0)
            return STATUS_OK;
        // Gaps in an arena took it over the limit: leave room for as many, and search again.
        if (excess > 0)
            search->budget = chosen->totals.memory_bytes - excess;
        if (offload_excess > 0)
            search->offload_budget = chosen->totals.offload_bytes - offload_excess;
        Status status = found ? STATUS_OK : refuse(plan, limit, search->error);
        plan_free(plan);
        TRY(status);
    }
}

Status plan_search(const Graph *graph, const PlanOptions *options, const Target *target,
                   int64_t memory_limit, bool may_offload, Plan *plan, Error *error) {
    *plan = (Plan){0};
    Search search = {.graph = graph,
                     .target = target,
                     .block_count = graph_block_count(graph),
                     .budget = memory_limit,
                     .offload_budget = options->offload_limit ? options->offload_limit : INT64_MAX,
                     .leanest.totals.memory_bytes = INT64_MAX,
                     .error = error};
    PlanOptions open = *options;
    if (!open.training && open.recompute == AUTO)
        open.recompute = RECOMPUTE_NONE;
    search.must_recompute =
        open.recompute != AUTO || open.recompute_glob || open.recompute_blocks != AUTO;
    if (search.must_recompute && open.recompute_blocks == AUTO)
        open.recompute_blocks = search.block_count;
    Status status = compile_best(&search, &open, may_offload, plan);
    pool_free(&search.pool);
    return status;
}
