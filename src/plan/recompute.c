// Lists a micro-batch's ops in running order, with a replay of each recomputed region before that
// region's backward ops. It decides nothing about memory: a tensor that is replayed simply has no
// reader between its last use in the forward pass and its replay.
#include "plan/passes.h"

#include <stdlib.h>

typedef struct {
    int32_t first_op, end_op;
    Recompute mode;
    bool outer;
} Region;

typedef struct {
    Pass *pass; // its program is built from the end, so that what later ops read is known
    const Graph *graph;
    ARRAY(Region) regions;
    bool *needed; // by tensor: a listed op reads it, and no listed op before that writes it
} Listing;

// Regions are sorted by where they end. Of those that end together, the innermost comes first.
static int compare_regions(const void *left, const void *right) {
    const Region *a = left;
    const Region *b = right;
    if (a->end_op != b->end_op)
        return a->end_op - b->end_op;
    return a->first_op != b->first_op ? b->first_op - a->first_op : a->outer - b->outer;
}

static Status find_regions(Listing *listing, Error *error) {
    Pool *pool = &listing->pass->pool;
    const PlanOptions *options = &listing->pass->plan->options;
    const Graph *graph = listing->graph;
    Recompute mode = (Recompute)options->recompute;
    bool *selected = POOL_NEW(pool, bool, graph->modules.count);
    TRY(POOL_STATUS(pool, error));
    if (options->recompute_glob)
        TRY(select_modules(graph, "--recompute-modules", options->recompute_glob, selected, error));

    int32_t block_count = graph_block_count(graph);
    int32_t blocks = 0;
    Region outer = {.mode = mode == RECOMPUTE_REENTRANT ? mode : RECOMPUTE_NON_REENTRANT,
                    .outer = true};
    for (int32_t i = 0; i < graph->modules.count; i++) {
        const Module *module = &graph->modules.items[i];
        bool is_block = module->kind == MODULE_BLOCK;
        if (!options->recompute_glob)
            selected[i] = is_block && blocks < options->recompute_blocks;
        if (selected[i] && mode != RECOMPUTE_NONE && module->first_op < module->end_op)
            ARRAY_PUSH(pool, &listing->regions,
                       (Region){module->first_op, module->end_op, mode, false});
        blocks += is_block;
        if (!is_block || options->recompute_group == 0)
            continue;
        if ((blocks - 1) % options->recompute_group == 0)
            outer.first_op = module->first_op;
        outer.end_op = module->end_op;
        if (blocks % options->recompute_group == 0 || blocks == block_count)
            ARRAY_PUSH(pool, &listing->regions, outer);
    }
    if (listing->regions.count)
        qsort(listing->regions.items, (size_t)listing->regions.count, sizeof(Region),
              compare_regions);
    return STATUS_OK;
}

static void prepend(Listing *listing, int32_t index, int32_t phase) {
    const Op *op = &listing->graph->ops.items[index];
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        if (op->outputs[slot] != NONE)
            listing->needed[op->outputs[slot]] = false;
    }
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
        if (op->inputs[slot] != NONE)
            listing->needed[op->inputs[slot]] = true;
    }
    Instruction instruction = new_instruction(DO_OP, NONE);
    instruction.op = index;
    instruction.dropout_site = op->attributes.dropout_site;
    instruction.phase = phase;
    instruction.replay = phase > 0 && index < listing->graph->forward_count;
    ARRAY_PUSH(&listing->pass->plan->pool, listing->pass->program, instruction);
}

static bool is_replayed(const Listing *listing, const Op *op, Recompute mode) {
    const OpDescription *description = op_describe(op->kind);
    if (description->makes_gradients || (mode == RECOMPUTE_SELECTIVE && description->flops))
        return false;
    bool needed = mode == RECOMPUTE_REENTRANT;
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++)
        needed |= op->outputs[slot] != NONE && listing->needed[op->outputs[slot]];
    return needed;
}

// Backward in time is forward through the model: op 0's backward ops run last.
static void prepend_backward_pass(Listing *listing) {
    const Graph *graph = listing->graph;
    int32_t backward = graph->ops.count - 1;
    int32_t next_region = 0;
    int32_t differentiated = NONE; // the latest op that has backward ops
    for (int32_t origin = 0; origin < graph->forward_count; origin++) {
        while (backward >= graph->forward_count && graph->ops.items[backward].origin == origin) {
            prepend(listing, backward--, 1);
            differentiated = origin;
        }
        for (; next_region < listing->regions.count; next_region++) {
            Region region = listing->regions.items[next_region];
            if (region.end_op != origin + 1)
                break;
            if (differentiated < region.first_op) // no gradient reaches the region
                continue;
            for (int32_t index = origin; index >= region.first_op; index--) {
                if (is_replayed(listing, &graph->ops.items[index], region.mode))
                    prepend(listing, index, region.outer ? 2 + next_region : 1);
            }
        }
    }
}

Status order_ops(Pass *pass, Error *error) {
    Program *program = pass->program;
    const Graph *graph = program->graph;
    Listing listing = {pass, graph, .needed = POOL_NEW(&pass->pool, bool, graph->tensors.count)};
    TRY(POOL_STATUS(&pass->pool, error));
    if (pass->kind < PROGRAM_EVALUATE) {
        TRY(find_regions(&listing, error));
        prepend_backward_pass(&listing);
    }
    for (int32_t index = graph->forward_count - 1; index >= 0; index--)
        prepend(&listing, index, 0);
    for (int32_t low = 0, high = program->count - 1; low < high; low++, high--) {
        Instruction swapped = program->items[low];
        program->items[low] = program->items[high];
        program->items[high] = swapped;
    }
    return STATUS_OK;
}
