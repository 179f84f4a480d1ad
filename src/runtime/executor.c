// One loop over a program's instructions, which hands each to the device or the communicator.
#include "base/progress.h"
#include "base/random.h"
#include "plan/explain.h"
#include "runtime/internal.h"

#include <time.h>

// Events 0 to STREAM_COUNT - 1 join the streams. Programs share the others, as they never overlap.
Status executor_prepare(Runtime *runtime, Error *error) {
    const Plan *plan = runtime->setup.plan;
    int32_t most = runtime->setup.lender ? runtime->setup.lender->event_count : STREAM_COUNT;
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        const Program *program = &plan->programs[kind];
        int32_t *events = runtime->events[kind] = POOL_NEW(&runtime->pool, int32_t, program->count);
        if (!events)
            return FAIL_NO_MEMORY(error);
        int32_t count = STREAM_COUNT;
        for (int32_t at = 0; at < program->count; at++) {
            events[at] = NONE;
            for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
                int32_t awaited = program->items[at].waits[stream];
                if (awaited != NONE && events[awaited] == NONE)
                    events[awaited] = count++;
            }
        }
        most = count > most ? count : most;
    }
    runtime->event_count = most;
    return runtime->setup.device->create_events(runtime->setup.device, most, error);
}

// `launch` comes with what all the ops of a micro-batch have in common.
static void launch_op(Runtime *runtime, const Op *op, const Instruction *instruction,
                      OpLaunch launch) {
    launch.kind = op->kind;
    launch.attributes = op->attributes;
    launch.attributes.dropout_site = instruction->dropout_site;
    launch.workspace = runtime_address(runtime, instruction->workspace);
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++)
        launch.inputs[slot] = runtime_address(runtime, instruction->reads[slot]);
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        launch.outputs[slot] = runtime_address(runtime, instruction->writes[slot]);
        launch.accumulate[slot] = instruction->accumulate[slot];
    }
    runtime->setup.device->launch(runtime->setup.device, &launch);
}

static void queue_collective(Runtime *runtime, const Instruction *instruction) {
    Communicator *communicator = runtime->setup.communicator;
    DataType reduce_dtype = runtime->setup.plan->options.reduce_precision;
    Scratch scratch = {runtime_address(runtime, instruction->workspace),
                       instruction->workspace.bytes};
    void *result = runtime_address(runtime, instruction->writes[0]);
    int64_t count = instruction->writes[0].bytes / type_size(TYPE_FP32);
    if (instruction->opcode == DO_GATHER)
        communicator->gather(communicator, result, runtime_address(runtime, instruction->reads[0]),
                             instruction->reads[0].bytes);
    else if (instruction->opcode == DO_REDUCE)
        communicator->reduce_scatter(communicator, result,
                                     runtime_address(runtime, instruction->writes[1]), count,
                                     instruction->accumulate[0], reduce_dtype, scratch);
    else if (instruction->opcode == DO_REDUCE_REPLICAS)
        communicator->reduce_replicas(communicator, result, count, reduce_dtype, scratch);
    else
        for (int64_t i = 0; i < instruction->writes[0].bytes / (int64_t)sizeof(ExactSum); i++)
            communicator->join_sums(communicator, instruction->rank_group, (ExactSum *)result + i);
}

static void dispatch(Runtime *runtime, const Program *program, const Instruction *instruction,
                     const OpLaunch *common) {
    Device *device = runtime->setup.device;
    Operand from = instruction->reads[0], to = instruction->writes[0];
    switch (instruction->opcode) {
    case DO_OP:
        launch_op(runtime, program_op(program, instruction), instruction, *common);
        break;
    case DO_RELEASE:
        if (runtime->setup.paranoid)
            device->fill(device, runtime_address(runtime, to), NAN_BYTE, to.bytes);
        break;
    case DO_LOAD:
        offload_queue_copy(&runtime->offload, DIRECTION_LOAD, runtime_offset(runtime, from),
                           runtime_address(runtime, to), to.bytes);
        break;
    case DO_STORE:
        offload_queue_copy(&runtime->offload, DIRECTION_STORE, runtime_offset(runtime, to),
                           runtime_address(runtime, from), to.bytes);
        break;
    case DO_ADD_SQUARES:
    case DO_MOMENTUM:
    case DO_UPDATE:
    case DO_ROUND:
    case DO_WIDEN:
        optimizer_launch(runtime, instruction);
        break;
    case DO_TO_OWNERS:
    case DO_FROM_OWNERS:
        rounds_exchange(runtime, instruction);
        break;
    case DO_ORTHOGONALISE:
        rounds_orthogonalise(runtime, instruction);
        break;
    case DO_DECIDE_CLIPPING:
        device->decide_clipping(device, runtime_address(runtime, instruction->reads[0]),
                                runtime_address(runtime, instruction->reads[1]), common->settings,
                                runtime_address(runtime, to));
        break;
    default:
        queue_collective(runtime, instruction);
    }
}

static Status pause_stream(void *argument, Error *error) {
    (void)error;
    nanosleep(argument, NULL);
    return STATUS_OK;
}

// Holds up half of all transfers and a few kernels, for up to a millisecond.
static void delay_at_random(Runtime *runtime, Stream stream) {
    uint64_t key = random_key(0, RANDOM_DELAY, (uint64_t)runtime->setup.rank);
    RandomBlock draw = random_block(key, runtime->delays_drawn++, 0, 0, 0);
    struct timespec pause = {0, draw.words[1] % 1000000};
    if (draw.words[0] % (stream == STREAM_COMPUTE ? 64 : 2) == 0)
        runtime->setup.device->call(runtime->setup.device, stream, pause_stream, &pause,
                                    sizeof pause);
}

static Status note_time(void *argument, Error *error) {
    (void)error;
    **(double **)argument = clock_seconds();
    return STATUS_OK;
}

// Has a stream write down when it gets this far.
static void queue_timestamp(Device *device, Stream stream, double *time) {
    device->call(device, stream, note_time, &time, sizeof time);
}

// Tells a watchdog which instruction may hold this thread up next.
static void announce(Runtime *runtime, ProgramKind kind, int32_t at) {
    const Plan *plan = runtime->setup.plan;
    if (at != NONE)
        activity_set(runtime->setup.activity,
                     instruction_verb(plan, kind, &plan->programs[kind].items[at]));
}

void executor_run(Runtime *runtime, ProgramKind kind, const Batch *batch) {
    Device *device = runtime->setup.device;
    const Plan *plan = runtime->setup.plan;
    const Program *program = &plan->programs[kind];
    const int32_t *events = runtime->events[kind];
    OpLaunch common = {.type = plan->options.precision,
                       .rows = batch->rows,
                       .length = batch->length,
                       .slots = runtime_address(runtime, plan->batch),
                       .host_slots = batch->slots,
                       .settings = runtime_address(runtime, plan->settings)};

    runtime->uses++;
    device->record(device, STREAM_COMPUTE, STREAM_COMPUTE);
    for (Stream stream = STREAM_COMMUNICATE; stream < STREAM_COUNT; stream++)
        device->wait(device, stream, STREAM_COMPUTE);

    int32_t latest[STREAM_COUNT] = {NONE, NONE, NONE};
    for (int32_t at = 0; at < program->count; at++) {
        const Instruction *instruction = &program->items[at];
        for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
            announce(runtime, kind, instruction->waits[stream]);
            if (instruction->waits[stream] != NONE)
                device->wait(device, instruction->stream, events[instruction->waits[stream]]);
        }
        announce(runtime, kind, at);
        latest[instruction->stream] = at;
        if (runtime->setup.paranoid)
            delay_at_random(runtime, instruction->stream);
        TraceSpan *span = runtime->setup.traced ? &runtime->spans[runtime->span_count++] : NULL;
        if (span) {
            *span = (TraceSpan){.program = kind, .instruction = at};
            queue_timestamp(device, instruction->stream, &span->begin);
        }
        dispatch(runtime, program, instruction, &common);
        if (span)
            queue_timestamp(device, instruction->stream, &span->end);
        if (events[at] != NONE)
            device->record(device, instruction->stream, events[at]);
        pulse_beat();
    }

    for (Stream stream = STREAM_COMMUNICATE; stream < STREAM_COUNT; stream++) {
        announce(runtime, kind, latest[stream]);
        device->record(device, stream, (int32_t)stream);
        device->wait(device, STREAM_COMPUTE, (int32_t)stream);
    }
}
