// Moves parameters' state in and out of its homes, wherever the plan has put them.
#include "runtime/internal.h"

#include <inttypes.h>

static const Unit *unit_of(const Runtime *runtime, int32_t parameter_group) {
    const Plan *plan = runtime->setup.plan;
    return &plan->units.items[plan->places[parameter_group].unit];
}

Range runtime_shard_range(const Runtime *runtime, int32_t parameter_group, int32_t shard) {
    int64_t size = unit_of(runtime, parameter_group)->shard_elements;
    Range all = plan_parameter_group_range(runtime->setup.plan, parameter_group);
    Range part = range_intersect(all, (Range){shard * size, (shard + 1) * size});
    return range_size(part) ? range_shift(part, -all.begin) : (Range){0, 0};
}

// Gives the elements of a parameter group that are in one kind of state's home.
static Range home_range(const Runtime *runtime, int32_t parameter_group, StateKind kind) {
    const Unit *unit = unit_of(runtime, parameter_group);
    if (!unit->homes[kind].bytes)
        return (Range){0, 0};
    if (unit->whole[kind])
        return (Range){0, plan_parameter_group_size(runtime->setup.plan, parameter_group)};
    return runtime_shard_range(runtime, parameter_group, runtime->shard);
}

Range runtime_held_range(const Runtime *runtime, int32_t parameter_group) {
    return home_range(runtime, parameter_group, STATE_WEIGHTS);
}

// Stores `host` in some elements' home, or loads it from there.
static Status transfer(Runtime *runtime, StateKind kind, int32_t parameter_group, Range elements,
                       Direction direction, void *host, Error *error) {
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    const Unit *unit = unit_of(runtime, parameter_group);
    int64_t size = plan_state_size(plan, kind);
    int64_t first = plan->places[parameter_group].offset + elements.begin -
                    (unit->whole[kind] ? 0 : runtime->shard * unit->shard_elements);
    int64_t offset = runtime_offset(runtime, unit->homes[kind]) + first * size;
    int64_t bytes = range_size(elements) * size;
    if (plan->buffers.items[unit->homes[kind].buffer].space == SPACE_OFFLOAD)
        return offload_copy(&runtime->offload, direction, offset, host, bytes, error);
    if (direction == DIRECTION_STORE)
        device->upload(device, runtime->arena + offset, host, bytes);
    else
        device->download(device, host, runtime->arena + offset, bytes);
    return STATUS_OK;
}

// Gives the elements for which this rank is the one to keep a kind of state.
static Range owned_range(const Runtime *runtime, int32_t parameter_group, StateKind kind) {
    return range_intersect(home_range(runtime, parameter_group, kind),
                           runtime_shard_range(runtime, parameter_group, runtime->shard));
}

static Status check_range(const Runtime *runtime, int32_t parameter_group, Range elements,
                          Range allowed, Error *error) {
    if (range_size(range_intersect(elements, allowed)) == range_size(elements))
        return STATUS_OK;
    return FAIL(error, STATUS_FAILED,
                "this rank does not hold elements %" PRId64 " to %" PRId64 " of %s", elements.begin,
                elements.end,
                runtime->setup.plan->model.parameter_groups.items[parameter_group].name);
}

// Writes the part of `elements` that this home has room for.
static Status write_home(Runtime *runtime, StateKind kind, int32_t parameter_group, Range elements,
                         const float *values, Error *error) {
    Range kept = range_intersect(elements, home_range(runtime, parameter_group, kind));
    for (int64_t begin = kept.begin; begin < kept.end; begin += STAGING_ELEMENTS) {
        Range chunk = {begin, size_min(begin + STAGING_ELEMENTS, kept.end)};
        floats_to_stored(runtime->staging, values + (begin - elements.begin),
                         plan_state_type(runtime->setup.plan, kind), range_size(chunk));
        TRY(transfer(runtime, kind, parameter_group, chunk, DIRECTION_STORE, runtime->staging,
                     error));
    }
    return STATUS_OK;
}

Status runtime_write_state(Runtime *runtime, StateKind kind, int32_t parameter_group,
                           Range elements, const float *values, Error *error) {
    runtime->uses++;
    bool weights = kind == STATE_MASTER;
    Range allowed = weights ? runtime_held_range(runtime, parameter_group)
                            : owned_range(runtime, parameter_group, kind);
    TRY(check_range(runtime, parameter_group, elements, allowed, error));
    if (weights)
        TRY(write_home(runtime, STATE_WEIGHTS, parameter_group, elements, values, error));
    if (!weights || plan_has_master(runtime->setup.plan))
        TRY(write_home(runtime, kind, parameter_group, elements, values, error));
    return runtime->setup.device->finish(runtime->setup.device, error);
}

Status runtime_write_quantized(Runtime *runtime, int32_t parameter_group, Range elements,
                               const void *stored, Error *error) {
    runtime->uses++;
    TRY(check_range(runtime, parameter_group, elements,
                    runtime_held_range(runtime, parameter_group), error));
    TRY(transfer(runtime, STATE_WEIGHTS, parameter_group, elements, DIRECTION_STORE, (void *)stored,
                 error));
    return runtime->setup.device->finish(runtime->setup.device, error);
}

Status runtime_spread_weights(Runtime *runtime, Error *error) {
    const Plan *plan = runtime->setup.plan;
    Communicator *communicator = runtime->setup.communicator;
    for (int32_t i = 0; i < plan->units.count; i++) {
        const Unit *unit = &plan->units.items[i];
        if (plan->shards == 1 || !unit->whole[STATE_WEIGHTS])
            continue;
        char *whole = runtime_address(runtime, unit->homes[STATE_WEIGHTS]);
        int64_t bytes = unit->shard_elements * plan_state_size(plan, STATE_WEIGHTS);
        communicator->gather(communicator, whole, whole + runtime->shard * bytes, bytes);
    }
    return runtime->setup.device->finish(runtime->setup.device, error);
}

Status runtime_read_state(Runtime *runtime, StateKind kind, int32_t parameter_group, Range elements,
                          float *values, Error *error) {
    if (kind == STATE_MASTER && unit_of(runtime, parameter_group)->frozen)
        kind = STATE_WEIGHTS;
    TRY(check_range(runtime, parameter_group, elements, owned_range(runtime, parameter_group, kind),
                    error));
    bool widens = plan_state_type(runtime->setup.plan, kind) != TYPE_FP32;
    if (!widens && range_size(elements) > 0)
        TRY(transfer(runtime, kind, parameter_group, elements, DIRECTION_LOAD, values, error));
    for (int64_t begin = elements.begin; widens && begin < elements.end;
         begin += STAGING_ELEMENTS) {
        Range chunk = {begin, size_min(begin + STAGING_ELEMENTS, elements.end)};
        TRY(transfer(runtime, kind, parameter_group, chunk, DIRECTION_LOAD, runtime->staging,
                     error));
        floats_from_stored(values + (begin - elements.begin), runtime->staging,
                           plan_state_type(runtime->setup.plan, kind), range_size(chunk));
    }
    return runtime->setup.device->finish(runtime->setup.device, error);
}
