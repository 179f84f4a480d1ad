// Divides Muon's work into rounds, and gives each matrix of a round to one rank of the shard group.
//
// Ranks wait for each other at the end of a round, so each round is balanced by itself. One that
// has as many equal blocks as there are ranks is balanced exactly, and gives a rank one block's
// matrices to hold.
#include "graph/muon.h"
#include "plan/passes.h"

#include <math.h>
#include <stdlib.h>

static Status find_largest_block(const Plan *plan, Pool *pool, int64_t *largest, Error *error) {
    const Graph *graph = &plan->model;
    int64_t *elements = POOL_NEW(pool, int64_t, graph->modules.count);
    TRY(POOL_STATUS(pool, error));
    *largest = 0;
    for (int32_t i = 0; i < graph->parameter_groups.count; i++) {
        if (!plan->units.items[plan->places[i].unit].muon)
            continue;
        int64_t *block = &elements[graph_block_of_matrices(graph, i)];
        *block += graph->parameter_groups.items[i].elements;
        *largest = size_max(*largest, *block);
    }
    return STATUS_OK;
}

// A round takes whole units, until it has `enough` elements.
static Status group_units(Plan *plan, int64_t enough, Error *error) {
    int64_t taken = 0;
    for (int32_t i = 0; i < plan->units.count; i++) {
        Unit *unit = &plan->units.items[i];
        if (!unit->muon)
            continue;
        if (taken == 0 && !ARRAY_PUSH(&plan->pool, &plan->rounds, (Round){0}))
            return FAIL_NO_MEMORY(error);
        unit->round = plan->rounds.count - 1;
        Round *round = &plan->rounds.items[unit->round];
        unit->direction_offset = round->direction_elements;
        round->direction_elements += unit->shard_elements;
        for (int32_t k = 0; k < unit->parameter_groups.count; k++)
            taken += plan->model.parameter_groups.items[unit->parameter_groups.items[k]].elements;
        taken = taken < enough ? taken : 0;
    }
    return STATUS_OK;
}

static Status list_matrices(Plan *plan, Error *error) {
    for (int32_t i = 0; i < plan->model.parameters.count; i++) {
        const Parameter *parameter = &plan->model.parameters.items[i];
        const Unit *unit = plan_unit_of(plan, parameter);
        OwnedMatrix matrix = {.parameter = i,
                              .flops =
                                  (double)parameter_slices(parameter) *
                                  muon_flops(parameter_slice_rows(parameter), parameter->columns)};
        if (unit->muon)
            ARRAY_PUSH(&plan->pool, &plan->rounds.items[unit->round].matrices, matrix);
    }
    return POOL_STATUS(&plan->pool, error);
}

static int compare_matrices(const void *left, const void *right) {
    const OwnedMatrix *a = left;
    const OwnedMatrix *b = right;
    if (a->flops != b->flops)
        return a->flops > b->flops ? -1 : 1;
    return a->parameter - b->parameter;
}

typedef struct {
    double flops;
    int64_t elements;
} Load;

// The costliest matrix that is left goes to the rank with the least work.
static Status choose_owners(const Plan *plan, Round *round, Pool *pool, Error *error) {
    int32_t owners = (int32_t)size_min(plan->shards, round->matrices.count);
    Load *loads = POOL_NEW(pool, Load, owners);
    TRY(POOL_STATUS(pool, error));
    OwnedMatrix *matrices = round->matrices.items;
    qsort(matrices, (size_t)round->matrices.count, sizeof *matrices, compare_matrices);
    for (OwnedMatrix *matrix = matrices; matrix < matrices + round->matrices.count; matrix++) {
        const Parameter *parameter = &plan->model.parameters.items[matrix->parameter];
        for (int32_t rank = 1; rank < owners; rank++)
            matrix->owner = loads[rank].flops < loads[matrix->owner].flops ? rank : matrix->owner;
        Load *load = &loads[matrix->owner];
        matrix->offset = plan->shards > 1 ? load->elements
                                          : plan_unit_of(plan, parameter)->direction_offset +
                                                plan_parameter_range(plan, parameter).begin;
        load->flops += matrix->flops;
        load->elements += round_up(parameter_elements(parameter), UNIT_ALIGNMENT);
        round->flops = fmax(round->flops, load->flops);
        round->matrix_elements = size_max(round->matrix_elements, load->elements);
    }
    return STATUS_OK;
}

static Status form_with(Plan *plan, Pool *pool, Error *error) {
    int64_t block = 0, enough = 0;
    TRY(find_largest_block(plan, pool, &block, error));
    TRY(group_units(plan, size_multiply(block, plan->shards, &enough) ? enough : INT64_MAX, error));
    TRY(list_matrices(plan, error));
    for (int32_t i = 0; i < plan->rounds.count; i++)
        TRY(choose_owners(plan, &plan->rounds.items[i], pool, error));
    return STATUS_OK;
}

Status form_rounds(Plan *plan, Error *error) {
    if (plan->options.optimizer != OPTIMIZER_MUON)
        return STATUS_OK;
    Pool pool = {0};
    Status status = form_with(plan, &pool, error);
    pool_free(&pool);
    return status;
}
