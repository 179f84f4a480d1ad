// Adds up what a plan costs: memory by kind, traffic, FLOPs, and time by a simple model.
#include "plan/forecast.h"
#include "plan/passes.h"

#include <math.h>

typedef struct {
    int64_t bytes[MEMORY_KIND_COUNT];
    int64_t total;
} Usage;

static void count_buffer(Usage *usage, const Buffer *buffer, int64_t sign) {
    int64_t bytes = sign * round_up(buffer->bytes, BUFFER_ALIGNMENT);
    usage->bytes[buffer->kind] += bytes;
    usage->total += bytes;
}

// Raises each space's peak to the transient memory at this program's fullest moment. The device's
// transient memory at each instruction goes to `forecasts` unless that is NULL.
static Status find_peaks(Plan *plan, Program *program, Usage peaks[SPACE_COUNT],
                         InstructionForecast *forecasts, Error *error) {
    Lifetime *lifetimes = find_lifetimes(plan, program);
    TRY(POOL_STATUS(&plan->pool, error));
    Usage live[SPACE_COUNT] = {0};
    for (int32_t at = 0; at < program->count; at++) {
        for (int32_t sign = 1; sign >= -1; sign -= 2) { // births, then deaths
            for (int32_t index = 0; index < OPERAND_COUNT; index++) {
                const Operand *operand = operand_at(&program->items[at], index);
                if (!operand->bytes)
                    continue;
                const Buffer *buffer = &plan->buffers.items[operand->buffer];
                Lifetime *lifetime = &lifetimes[operand->buffer];
                int32_t *moment = sign > 0 ? &lifetime->first : &lifetime->last;
                if (buffer->persistent || *moment != at)
                    continue;
                *moment = NONE; // an op that runs in place lists a buffer twice
                count_buffer(&live[buffer->space], buffer, sign);
                if (live[buffer->space].total > peaks[buffer->space].total)
                    peaks[buffer->space] = live[buffer->space];
            }
            if (forecasts && sign > 0)
                memcpy(forecasts[at].memory, live[SPACE_DEVICE].bytes, sizeof forecasts->memory);
        }
    }
    pool_release(&plan->pool, lifetimes);
    return STATUS_OK;
}

static void count_persistent(const Plan *plan, Usage usages[SPACE_COUNT]) {
    for (int32_t i = 0; i < plan->buffers.count; i++) {
        const Buffer *buffer = &plan->buffers.items[i];
        if (buffer->persistent)
            count_buffer(&usages[buffer->space], buffer, 1);
    }
}

static int64_t overhead_bytes(const Plan *plan) {
    const Target *target = &plan->target;
    const Graph *graph = plan->programs[PROGRAM_EVALUATE].graph;
    int64_t most = 0;
    for (int32_t i = 0; target->library_bytes && i < graph->ops.count; i++) {
        const Op *op = &graph->ops.items[i];
        most = size_max(
            most, target->library_bytes(target, op->kind, &op->attributes, plan_tokens(plan)));
    }
    return target->overhead_bytes + most;
}

static Status add_up_memory(Plan *plan, Error *error) {
    Usage peaks[SPACE_COUNT] = {0};
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        TRY(find_peaks(plan, &plan->programs[kind], peaks, NULL, error));
    count_persistent(plan, peaks);
    int64_t *memory = plan->totals.memory;
    memcpy(memory, peaks[SPACE_DEVICE].bytes, sizeof plan->totals.memory);
    memory[MEMORY_UNUSED] =
        size_max(0, plan->space_bytes[SPACE_DEVICE] - peaks[SPACE_DEVICE].total);
    plan->totals.offload_bytes =
        size_max(plan->space_bytes[SPACE_OFFLOAD], peaks[SPACE_OFFLOAD].total);
    if (plan->options.offload_takes_memory)
        memory[MEMORY_OFFLOADED] = plan->totals.offload_bytes;
    memory[MEMORY_OVERHEAD] = overhead_bytes(plan);
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        plan->totals.memory_bytes += memory[kind];
    return STATUS_OK;
}

// Gives the bytes of the whole buffer that a collective or a copy moves, and 0 for a kernel.
static int64_t moved_bytes(const Plan *plan, const Instruction *instruction) {
    int64_t reduce_size = type_size(plan->options.reduce_precision);
    switch (instruction->opcode) {
    case DO_GATHER:
    case DO_LOAD:
    case DO_STORE:
        return instruction->writes[0].bytes;
    case DO_REDUCE:
        return instruction->writes[1].bytes / type_size(TYPE_FP32) * reduce_size;
    case DO_REDUCE_REPLICAS:
        return instruction->writes[0].bytes / type_size(TYPE_FP32) * reduce_size;
    default:
        return 0;
    }
}

// An all-reduce is a reduce-scatter and then an all-gather, so it moves its buffer twice.
static int64_t traffic_bytes(const Plan *plan, const Instruction *instruction) {
    int64_t bytes = moved_bytes(plan, instruction);
    if (instruction->opcode != DO_REDUCE_REPLICAS)
        return bytes;
    return bytes + (plan->target.all_reduce_gathers_fp32 ? instruction->writes[0].bytes : bytes);
}

static double operand_bytes(const Plan *plan, const Operand *operands, int32_t count,
                            double fullness) {
    double bytes = 0;
    for (const Operand *operand = operands; operand < operands + count; operand++) {
        bool by_token = plan->buffers.items[operand->buffer].kind == MEMORY_ACTIVATIONS;
        bytes += (double)operand->bytes * (by_token ? fullness : 1);
    }
    return bytes;
}

// A step's rows need not fill all its micro-batches: `fullness` is how full they are on average.
static InstructionWork kernel_work(const Plan *plan, ProgramKind kind,
                                   const Instruction *instruction, double fullness) {
    const PlanOptions *options = &plan->options;
    InstructionWork work = {.bytes =
                                operand_bytes(plan, instruction->reads, OP_MAX_INPUTS, fullness) +
                                operand_bytes(plan, instruction->writes, OP_MAX_OUTPUTS, fullness)};
    if (instruction->opcode == DO_OP)
        work.flops = fullness * options->micro_batch * options->length *
                     graph_op_flops(&plan->programs[kind].graph->ops.items[instruction->op],
                                    options->length);
    return work;
}

InstructionWork instruction_work(const Plan *plan, ProgramKind kind,
                                 const Instruction *instruction) {
    if (instruction->opcode == DO_RELEASE)
        return (InstructionWork){0};
    if (instruction->stream != STREAM_COMPUTE)
        return (InstructionWork){.bytes = (double)moved_bytes(plan, instruction)};
    return kernel_work(plan, kind, instruction, 1);
}

static double kernel_seconds(const Plan *plan, ProgramKind kind, const Instruction *instruction,
                             double fullness) {
    InstructionWork work = kernel_work(plan, kind, instruction, fullness);
    return plan->target.instruction_seconds + work.bytes / plan->target.memory_bytes_per_second +
           work.flops / plan->target.flops_per_second[plan->options.precision];
}

static double transfer_seconds(const Plan *plan, const Instruction *instruction) {
    const Target *target = &plan->target;
    double bytes = (double)traffic_bytes(plan, instruction);
    if (instruction->stream == STREAM_COPY)
        return target->instruction_seconds + bytes / target->offload_bytes_per_second;
    // A rank already has its own part.
    double sent = instruction->opcode == DO_REDUCE_REPLICAS
                      ? bytes * (1 - (double)plan->shards / plan->options.ranks)
                      : bytes * (1 - 1.0 / plan->shards);
    return target->collective_seconds + sent / target->link_bytes_per_second;
}

// Blends the time that the streams take one after another with the time that they take at once.
static double partly_overlapped(const Plan *plan, double serial, double overlapped) {
    return serial - plan->target.overlap * (serial - overlapped);
}

// Adds `runs` runs of a program to the totals, and notes its times in `forecasts` unless NULL.
static Status add_program(Plan *plan, ProgramKind kind, int32_t runs,
                          InstructionForecast *forecasts, Error *error) {
    Program *program = &plan->programs[kind];
    PlanTotals *totals = &plan->totals;
    double *ends = POOL_NEW(&plan->pool, double, program->count);
    TRY(POOL_STATUS(&plan->pool, error));
    double fullness =
        (double)rows_per_rank(&plan->options) / plan->micro_batches / plan->options.micro_batch;
    double clocks[STREAM_COUNT] = {0};
    double serial = 0;
    double overlapped = 0;
    for (int32_t at = 0; at < program->count; at++) {
        Instruction *instruction = &program->items[at];
        double *clock = &clocks[instruction->stream];
        for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
            if (instruction->waits[stream] != NONE)
                *clock = fmax(*clock, ends[instruction->waits[stream]]);
        }
        double seconds = instruction->opcode == DO_RELEASE ? 0
                         : instruction->stream == STREAM_COMPUTE
                             ? kernel_seconds(plan, kind, instruction, fullness)
                             : transfer_seconds(plan, instruction);
        serial += seconds;
        ends[at] = *clock += seconds;
        overlapped = fmax(overlapped, *clock);
        if (forecasts) {
            forecasts[at].end = partly_overlapped(plan, serial, *clock);
            forecasts[at].start = forecasts[at].end - seconds;
        }

        int64_t *traffic = instruction->stream == STREAM_COPY ? &totals->copied_bytes
                           : instruction->opcode == DO_GATHER ? &totals->gathered_bytes
                                                              : &totals->reduced_bytes;
        int64_t bytes = 0;
        if (!size_multiply(traffic_bytes(plan, instruction), runs, &bytes) ||
            !size_add(*traffic, bytes, traffic))
            *traffic = INT64_MAX;
    }
    totals->seconds += runs * partly_overlapped(plan, serial, overlapped);
    pool_release(&plan->pool, ends);
    return STATUS_OK;
}

static double step_flops(const Plan *plan, ProgramKind kind) {
    const Program *program = &plan->programs[kind];
    double flops = 0;
    for (int32_t at = 0; at < program->count; at++) {
        if (program->items[at].opcode == DO_OP)
            flops += graph_op_flops(&plan->programs[kind].graph->ops.items[program->items[at].op],
                                    plan->options.length);
    }
    return flops * (double)plan->options.batch_rows * plan->options.length;
}

static ProgramKind last_program(const Plan *plan) {
    return plan->options.training
               ? plan_micro_batch_program(plan->micro_batches - 1, plan->micro_batches)
               : PROGRAM_EVALUATE;
}

// Counts a program's runs in a step. An estimate lacks some programs, and the next one then runs in
// their place.
static int32_t runs_of(const Plan *plan, ProgramKind kind) {
    if (!plan->options.training)
        return kind == PROGRAM_EVALUATE ? plan->micro_batches : 0;
    int32_t first_runs = plan->programs[PROGRAM_FIRST].count ? 1 : 0;
    int32_t middle_runs =
        plan->programs[PROGRAM_MIDDLE].count ? plan->micro_batches - 1 - first_runs : 0;
    if (kind == last_program(plan))
        return plan->micro_batches - first_runs - middle_runs;
    if (kind == PROGRAM_FIRST)
        return first_runs;
    return kind == PROGRAM_MIDDLE ? middle_runs : kind == PROGRAM_UPDATE;
}

Status add_up_totals(Plan *plan, Error *error) {
    plan->totals = (PlanTotals){.flops = step_flops(plan, last_program(plan))};
    TRY(add_up_memory(plan, error));
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++)
        if (runs_of(plan, kind) > 0)
            TRY(add_program(plan, kind, runs_of(plan, kind), NULL, error));
    return STATUS_OK;
}

// Adds the rest of what a rank holds to an instruction's transient memory.
static void complete_memory(const Plan *plan, const Usage *persistent, int64_t *memory) {
    memory[MEMORY_OFFLOADED] = plan->totals.memory[MEMORY_OFFLOADED];
    memory[MEMORY_OVERHEAD] = plan->totals.memory[MEMORY_OVERHEAD];
    int64_t used = 0;
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++) {
        memory[kind] += persistent->bytes[kind];
        used += memory[kind];
    }
    memory[MEMORY_UNUSED] = plan->totals.memory_bytes - used;
}

static Status forecast_program(const Plan *plan, ProgramKind kind, ProgramForecast *forecast,
                               Error *error) {
    // The passes write to a plan's pool and totals, so they get a copy with its own.
    Plan copy = *plan;
    copy.pool = (Pool){0};
    copy.totals = (PlanTotals){0};
    Usage peaks[SPACE_COUNT] = {0};
    Status status = find_peaks(&copy, &copy.programs[kind], peaks, forecast->instructions, error);
    if (status == STATUS_OK)
        status = add_program(&copy, kind, 1, forecast->instructions, error);
    forecast->seconds = copy.totals.seconds;
    pool_free(&copy.pool);
    return status;
}

Status plan_forecast(const Plan *plan, Pool *pool, ProgramForecast forecasts[PROGRAM_KIND_COUNT],
                     Error *error) {
    Usage persistent[SPACE_COUNT] = {0};
    count_persistent(plan, persistent);
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        ProgramForecast *forecast = &forecasts[kind];
        *forecast = (ProgramForecast){.runs = runs_of(plan, kind)};
        if (forecast->runs == 0)
            continue;
        forecast->instructions = POOL_NEW(pool, InstructionForecast, plan->programs[kind].count);
        TRY(POOL_STATUS(pool, error));
        TRY(forecast_program(plan, kind, forecast, error));
        for (int32_t at = 0; at < plan->programs[kind].count; at++)
            complete_memory(plan, &persistent[SPACE_DEVICE], forecast->instructions[at].memory);
    }
    return STATUS_OK;
}
