// Moves parameters' state in and out of its homes, wherever the plan has put them.
#include "runtime/internal.h"

#include <inttypes.h>

static const Unit *unit_of(const Runtime *runtime, int32_t parameter) {
    const Plan *plan = runtime->setup.plan;
    return &plan->units.items[plan->places[parameter].unit];
}

Range runtime_share_range(const Runtime *runtime, int32_t parameter, int32_t share) {
    int64_t size = unit_of(runtime, parameter)->share_elements;
    Range all = plan_parameter_range(runtime->setup.plan, parameter);
    Range part = range_intersect(all, (Range){share * size, (share + 1) * size});
    return range_size(part) ? range_shift(part, -all.begin) : (Range){0, 0};
}

// The elements of a parameter that are in one kind of state's home.
static Range home_range(const Runtime *runtime, int32_t parameter, StateKind kind) {
    if (unit_of(runtime, parameter)->whole[kind])
        return (Range){0, range_size(plan_parameter_range(runtime->setup.plan, parameter))};
    return runtime_share_range(runtime, parameter, runtime->share);
}

Range runtime_held_range(const Runtime *runtime, int32_t parameter) {
    return home_range(runtime, parameter, STATE_WEIGHTS);
}

// Between the staging buffer and the home.
static Status transfer(Runtime *runtime, StateKind kind, int32_t parameter, Range elements,
                       bool inward, Error *error) {
    const Plan *plan = runtime->setup.plan;
    Device *device = runtime->setup.device;
    const Unit *unit = unit_of(runtime, parameter);
    int64_t size = plan_state_size(plan, kind);
    int64_t first = plan->places[parameter].offset + elements.begin -
                    (unit->whole[kind] ? 0 : runtime->share * unit->share_elements);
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

static Status check_range(const Runtime *runtime, int32_t parameter, Range elements, Range allowed,
                          Error *error) {
    if (range_size(range_intersect(elements, allowed)) == range_size(elements))
        return STATUS_OK;
    return FAIL(error, STATUS_FAILED,
                "this rank does not hold elements %" PRId64 " to %" PRId64 " of %s", elements.begin,
                elements.end, runtime->setup.plan->evaluation.parameters.items[parameter].name);
}

// Writes the part of `elements` that this home has room for.
static Status write_home(Runtime *runtime, StateKind kind, int32_t parameter, Range elements,
                         const float *values, Error *error) {
    Range kept = range_intersect(elements, home_range(runtime, parameter, kind));
    for (int64_t begin = kept.begin; begin < kept.end; begin += STAGING_ELEMENTS) {
        Range chunk = {begin, size_min(begin + STAGING_ELEMENTS, kept.end)};
        floats_to_stored(runtime->staging, values + (begin - elements.begin),
                         state_type(runtime, kind), range_size(chunk));
        TRY(transfer(runtime, kind, parameter, chunk, true, error));
    }
    return STATUS_OK;
}

Status runtime_write_weights(Runtime *runtime, int32_t parameter, Range elements,
                             const float *values, Error *error) {
    TRY(check_range(runtime, parameter, elements, runtime_held_range(runtime, parameter), error));
    TRY(write_home(runtime, STATE_WEIGHTS, parameter, elements, values, error));
    if (state_type(runtime, STATE_WEIGHTS) != TYPE_FP32 && !unit_of(runtime, parameter)->frozen)
        TRY(write_home(runtime, STATE_MASTER, parameter, elements, values, error));
    return runtime->setup.device->finish(runtime->setup.device, error);
}

// The elements for which this rank is the one to keep a kind of state.
static Range owned_range(const Runtime *runtime, int32_t parameter, StateKind kind) {
    if (unit_of(runtime, parameter)->homes[kind].bytes == 0)
        return (Range){0, 0};
    return runtime_share_range(runtime, parameter, runtime->share);
}

Status runtime_write_state(Runtime *runtime, StateKind kind, int32_t parameter, Range elements,
                           const float *values, Error *error) {
    if (kind == STATE_MASTER)
        return runtime_write_weights(runtime, parameter, elements, values, error);
    TRY(check_range(runtime, parameter, elements, owned_range(runtime, parameter, kind), error));
    TRY(write_home(runtime, kind, parameter, elements, values, error));
    return runtime->setup.device->finish(runtime->setup.device, error);
}

Status runtime_spread_weights(Runtime *runtime, Error *error) {
    const Plan *plan = runtime->setup.plan;
    Communicator *communicator = runtime->setup.communicator;
    for (int32_t i = 0; i < plan->units.count; i++) {
        const Unit *unit = &plan->units.items[i];
        if (plan->shares == 1 || !unit->whole[STATE_WEIGHTS])
            continue;
        char *whole = runtime_address(runtime, unit->homes[STATE_WEIGHTS]);
        int64_t bytes = unit->share_elements * plan_state_size(plan, STATE_WEIGHTS);
        communicator->gather(communicator, whole, whole + runtime->share * bytes, bytes);
    }
    return runtime->setup.device->finish(runtime->setup.device, error);
}

Status runtime_read_state(Runtime *runtime, StateKind kind, int32_t parameter, Range elements,
                          float *values, Error *error) {
    if (kind == STATE_MASTER && unit_of(runtime, parameter)->frozen)
        kind = STATE_WEIGHTS;
    TRY(check_range(runtime, parameter, elements, owned_range(runtime, parameter, kind), error));
    for (int64_t begin = elements.begin; begin < elements.end; begin += STAGING_ELEMENTS) {
        Range chunk = {begin, size_min(begin + STAGING_ELEMENTS, elements.end)};
        TRY(transfer(runtime, kind, parameter, chunk, false, error));
        floats_from_stored(values + (begin - elements.begin), runtime->staging,
                           state_type(runtime, kind), range_size(chunk));
    }
    return runtime->setup.device->finish(runtime->setup.device, error);
}
