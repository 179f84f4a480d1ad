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
    if (unit_of(runtime, parameter_group)->whole[kind])
        return (Range){
            0, range_size(plan_parameter_group_range(runtime->setup.plan, parameter_group))};
    return runtime_shard_range(runtime, parameter_group, runtime->shard);
}

Range runtime_held_range(const Runtime *runtime, int32_t parameter_group) {
    return home_range(runtime, parameter_group, STATE_WEIGHTS);
}

// Copies elements from the staging buffer to their home if `inward`, and otherwise back.
static Status transfer(Runtime *runtime, StateKind kind, int32_t parameter_group, Range elements,
                       bool inward, Error *error) {
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    const Unit *unit = unit_of(runtime, parameter_group);
    int64_t size = plan_state_size(plan, kind);
    int64_t first = plan->places[parameter_group].offset + elements.begin -
                    (unit->whole[kind] ? 0 : runtime->shard * unit->shard_elements);
    int64_t offset = runtime_offset(runtime, unit->homes[kind]) + first * size;
    int64_t bytes = range_size(elements) * size;
    if (plan->buffers.items[unit->homes[kind].buffer].space == SPACE_OFFLOAD)
        return inward ? offload_write(&runtime->offload, offset, runtime->staging, bytes, error)
                      : offload_read(&runtime->offload, offset, runtime->staging, bytes, error);
    if (inward)
        device->upload(device, runtime->arena + offset, runtime->staging, bytes);
    else
        device->download(device, runtime->staging, runtime->arena + offset, bytes);
    return STATUS_OK;
}

static DataType state_type(const Runtime *runtime, StateKind kind) {
    return kind == STATE_WEIGHTS ? runtime->setup.plan->options.precision : TYPE_FP32;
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
                         state_type(runtime, kind), range_size(chunk));
        TRY(transfer(runtime, kind, parameter_group, chunk, true, error));
    }
    return STATUS_OK;
}

Status runtime_write_weights(Runtime *runtime, int32_t parameter_group, Range elements,
                             const float *values, Error *error) {
    TRY(check_range(runtime, parameter_group, elements,
                    runtime_held_range(runtime, parameter_group), error));
    TRY(write_home(runtime, STATE_WEIGHTS, parameter_group, elements, values, error));
    if (state_type(runtime, STATE_WEIGHTS) != TYPE_FP32 &&
        !unit_of(runtime, parameter_group)->frozen)
        TRY(write_home(runtime, STATE_MASTER, parameter_group, elements, values, error));
    return runtime->setup.device->finish(runtime->setup.device, error);
}

// Gives the elements for which this rank is the one to keep a kind of state.
static Range owned_range(const Runtime *runtime, int32_t parameter_group, StateKind kind) {
    if (unit_of(runtime, parameter_group)->homes[kind].bytes == 0)
        return (Range){0, 0};
    return runtime_shard_range(runtime, parameter_group, runtime->shard);
}

Status runtime_write_state(Runtime *runtime, StateKind kind, int32_t parameter_group,
                           Range elements, const float *values, Error *error) {
    if (kind == STATE_MASTER)
        return runtime_write_weights(runtime, parameter_group, elements, values, error);
    TRY(check_range(runtime, parameter_group, elements, owned_range(runtime, parameter_group, kind),
                    error));
    TRY(write_home(runtime, kind, parameter_group, elements, values, error));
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
    for (int64_t begin = elements.begin; begin < elements.end; begin += STAGING_ELEMENTS) {
        Range chunk = {begin, size_min(begin + STAGING_ELEMENTS, elements.end)};
        TRY(transfer(runtime, kind, parameter_group, chunk, false, error));
        floats_from_stored(values + (begin - elements.begin), runtime->staging,
                           state_type(runtime, kind), range_size(chunk));
    }
    return runtime->setup.device->finish(runtime->setup.device, error);
}
