// The CPU's loops for the router, and for the gradient of the experts' weighted sum.
#include "device/ops/routing.h"

#include "device/cpu/kernels/kernels.h"

#include "device/ops/experts.h"

// A counting sort, in which `ends` first holds where each expert's rows begin.
static void sort_choices(const OpLaunch *launch) {
    int32_t experts = launch->attributes.experts, choices = launch->attributes.choices;
    Route *routes = launch->outputs[1];
    int32_t *ends = launch->outputs[2], *load = launch->outputs[3];
    memset(ends, 0, (size_t)experts * sizeof *ends);
    memset(load, 0, (size_t)experts * sizeof *load);
    for (int64_t i = 0; i < token_count(launch) * choices; i++) {
        ends[routes[i].expert]++;
        load[routes[i].expert] += !is_padding(launch, i / choices);
    }
    for (int32_t expert = 0, before = 0; expert < experts; expert++) {
        before += ends[expert];
        ends[expert] = before - ends[expert];
    }
    for (int64_t i = 0; i < token_count(launch) * choices; i++)
        routes[i].row = ends[routes[i].expert]++;
}

static void for_own(void (*body)(const OpLaunch *, int64_t), const OpLaunch *launch,
                    const Worker *worker, int64_t count) {
    Range own = own_part(worker, count, 1);
    for (int64_t i = own.begin; i < own.end; i++)
        body(launch, i);
}

void ISA(routing)(const OpLaunch *launch, Worker *worker) {
    int64_t tokens = token_count(launch);
    switch (launch->kind) {
    case OP_ROUTE:
        for_own(route_token, launch, worker, tokens);
        await_team();
        if (worker->index == 0)
            sort_choices(launch);
        break;
    case OP_ROUTE_BACKWARD:
        for_own(route_token_backward, launch, worker, tokens);
        break;
    case OP_TALLY:
        for_own(tally_token, launch, worker, tokens);
        await_team();
        for_own(tally_expert, launch, worker, launch->attributes.experts);
        break;
    case OP_TALLY_BACKWARD:
        for_own(tally_token_backward, launch, worker, tokens);
        break;
    default:
        if (worker->index == 0)
            balance(launch, count_targets(launch->slots, tokens));
    }
}

void ISA(combine_backward)(const OpLaunch *launch, Worker *worker) {
    Range tokens = own_tokens(launch, worker);
    Span span = {launch, launch->type, tokens.begin, {0, launch->attributes.width}};
    for (; span.token < tokens.end; span.token++)
        for (int32_t term = 0; term <= launch->attributes.choices; term++)
            combine_backward_weight(span, term, lane_sum(combine_backward_term(span, term)));
}
