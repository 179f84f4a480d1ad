// Adds up what a plan costs: memory by kind, traffic, FLOPs, and time by a simple model.
#include "plan/forecast.h"
#include "plan/passes.h"

#include <math.h>

// Notes the buffers that are held during each instruction, with all offloaded ones as
// MEMORY_OFFLOADED. `forecasts` has one entry to spare.
static void forecast_memory(const Plan *plan, const Program *program, const Lifetime *lifetimes,
                            InstructionForecast *forecasts) {
    for (int32_t i = 0; i < plan->buffers.count; i++) {
        const Buffer *buffer = &plan->buffers.items[i];
        Lifetime life = buffer->persistent ? (Lifetime){0, program->count - 1} : lifetimes[i];
        if (life.first == NONE)
            continue;
        MemoryKind kind = buffer->space == SPACE_OFFLOAD ? MEMORY_OFFLOADED : buffer->kind;
        forecasts[life.first].memory[kind] += round_up(buffer->bytes, BUFFER_ALIGNMENT);
        forecasts[life.last + 1].memory[kind] -= round_up(buffer->bytes, BUFFER_ALIGNMENT);
    }
    for (int32_t at = 1; at < program->count; at++) {
        for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
            forecasts[at].memory[kind] += forecasts[at - 1].memory[kind];
    }
}

// Adds up the kinds before `end`. Those before MEMORY_UNUSED are the buffers in the arena.
static int64_t sum_memory(const int64_t *memory, MemoryKind end) {
    int64_t bytes = 0;
    for (MemoryKind kind = 0; kind < end; kind++)
        bytes += memory[kind];
    return bytes;
}

// Fills in the rest of what a rank holds beside some buffers in its arena.
static void complete_memory(const Plan *plan, int64_t overhead, int64_t *memory) {
    memory[MEMORY_UNUSED] =
        size_max(0, plan->space_bytes[SPACE_DEVICE] - sum_memory(memory, MEMORY_UNUSED));
    memory[MEMORY_OFFLOADED] = plan->options.offload_takes_memory ? plan->totals.offload_bytes : 0;
    memory[MEMORY_OVERHEAD] = overhead;
}

static int64_t overhead_bytes(const Plan *plan) {
    const Target *target = &plan->target;
    const Graph *graph = plan->programs[PROGRAM_EVALUATE].graph;
    int64_t most = 0;
    for (int32_t i = 0; target->library_bytes && i < graph->ops.count; i++) {
        const Op *op = &graph->ops.items[i];
        most = size_max(most, target->library_bytes(target, op->kind, &op->attributes,
                                                    plan->options.precision, plan_tokens(plan)));
    }
    return target->overhead_bytes + most;
}

// Gives the bytes of the whole buffer that a collective or a copy moves, and otherwise 0.
static int64_t moved_bytes(const Plan *plan, const Instruction *instruction) {
    int64_t reduce_size = type_size(plan->options.reduce_precision);
    switch (instruction->opcode) {
    case DO_GATHER:
    case DO_LOAD:
    case DO_STORE:
        return instruction->writes[0].bytes;
    case DO_TO_OWNERS:
    case DO_FROM_OWNERS:
        return size_max(instruction->reads[0].bytes, instruction->writes[0].bytes);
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
static InstructionWork find_work(const Plan *plan, const Program *program,
                                 const Instruction *instruction, double fullness) {
    const PlanOptions *options = &plan->options;
    if (instruction->opcode == DO_RELEASE || instruction->stream != STREAM_COMPUTE)
        return (InstructionWork){.bytes = (double)moved_bytes(plan, instruction)};
    InstructionWork work = {.bytes =
                                operand_bytes(plan, instruction->reads, OP_MAX_INPUTS, fullness) +
                                operand_bytes(plan, instruction->writes, OP_MAX_OUTPUTS, fullness)};
    if (instruction->opcode == DO_OP) {
        const Op *op = program_op(program, instruction);
        work.flops =
            fullness * options->micro_batch * options->length * graph_op_flops(op, options->length);
        if (op_is_quantized(&op->attributes) && work.flops > 0) // it is widened, and read again
            work.bytes += 2.0 * (double)(op_matrices(&op->attributes) * op->attributes.width *
                                         op->attributes.out_width * type_size(options->precision));
    }
    if (instruction->opcode == DO_ORTHOGONALISE)
        work.flops = plan->rounds.items[instruction->round].flops;
    return work;
}

InstructionWork instruction_work(const Plan *plan, ProgramKind kind,
                                 const Instruction *instruction) {
    return find_work(plan, &plan->programs[kind], instruction, 1);
}

// Muon's iteration has about a copy beside each matmul, for each of a rank's matrices.
static double kernel_count(const Plan *plan, const Instruction *instruction) {
    if (instruction->opcode != DO_ORTHOGONALISE)
        return 1;
    int64_t matrices =
        divide_up(plan->rounds.items[instruction->round].matrices.count, plan->shards);
    return 2.0 * MUON_MATMULS * (double)matrices;
}

static double instruction_seconds(const Plan *plan, const Program *program,
                                  const Instruction *instruction) {
    const PlanOptions *options = &plan->options;
    const Target *target = &plan->target;
    if (instruction->opcode == DO_RELEASE)
        return 0;
    if (instruction->stream == STREAM_COMPUTE) {
        double fullness =
            (double)rows_per_rank(options) / plan->micro_batches / options->micro_batch;
        InstructionWork work = find_work(plan, program, instruction, fullness);
        return kernel_count(plan, instruction) * target->instruction_seconds +
               work.bytes / target->memory_bytes_per_second +
               work.flops / target->flops_per_second[options->precision];
    }
    double bytes = (double)traffic_bytes(plan, instruction);
    if (instruction->stream == STREAM_COPY)
        return target->instruction_seconds + bytes / target->offload_bytes_per_second;
    // A rank already has its own part.
    double sent = instruction->opcode == DO_REDUCE_REPLICAS
                      ? bytes * (1 - (double)plan->shards / options->ranks)
                      : bytes * (1 - 1.0 / plan->shards);
    return target->collective_seconds + sent / target->link_bytes_per_second;
}

// Blends the time that the streams take one after another with the time that they take at once.
static double partly_overlapped(const Plan *plan, double serial, double overlapped) {
    return serial - plan->target.overlap * (serial - overlapped);
}

static Status forecast_program(const Plan *plan, const Program *program, Pool *pool,
                               ProgramForecast *forecast, Error *error) {
    InstructionForecast *forecasts = POOL_NEW(pool, InstructionForecast, program->count + 1);
    Lifetime *lifetimes = find_lifetimes(plan, program, pool);
    double *ends = POOL_NEW(pool, double, program->count); // if the streams overlapped fully
    TRY(POOL_STATUS(pool, error));
    forecast_memory(plan, program, lifetimes, forecasts);
    double clocks[STREAM_COUNT] = {0};
    double serial = 0;
    double overlapped = 0;
    for (int32_t at = 0; at < program->count; at++) {
        const Instruction *instruction = &program->items[at];
        double *clock = &clocks[instruction->stream];
        for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
            if (instruction->waits[stream] != NONE)
                *clock = fmax(*clock, ends[instruction->waits[stream]]);
        }
        double seconds = instruction_seconds(plan, program, instruction);
        serial += seconds;
        ends[at] = *clock += seconds;
        overlapped = fmax(overlapped, *clock);
        forecasts[at].end = partly_overlapped(plan, serial, *clock);
        forecasts[at].start = forecasts[at].end - seconds;
    }
    *forecast =
        (ProgramForecast){program->runs, partly_overlapped(plan, serial, overlapped), forecasts};
    return STATUS_OK;
}

static void add_traffic(Plan *plan, const Instruction *instruction, int32_t runs) {
    int64_t *traffic = instruction->stream == STREAM_COPY ? &plan->totals.copied_bytes
                       : instruction_reduces(instruction) ? &plan->totals.reduced_bytes
                                                          : &plan->totals.gathered_bytes;
    int64_t bytes = 0;
    if (!size_multiply(traffic_bytes(plan, instruction), runs, &bytes) ||
        !size_add(*traffic, bytes, traffic))
        *traffic = INT64_MAX;
}

// The totals keep the buffers of the fullest moment in any program.
Status add_costs(Pass *pass, Error *error) {
    Plan *plan = pass->plan;
    PlanTotals *totals = &plan->totals;
    const Program *program = pass->program;
    ProgramForecast forecast;
    TRY(forecast_program(plan, program, &pass->pool, &forecast, error));
    double flops = 0; // for each token
    for (int32_t at = 0; at < program->count; at++) {
        const Instruction *instruction = &program->items[at];
        const int64_t *memory = forecast.instructions[at].memory;
        if (sum_memory(memory, MEMORY_UNUSED) > sum_memory(totals->memory, MEMORY_UNUSED))
            memcpy(totals->memory, memory, sizeof totals->memory);
        totals->offload_bytes = size_max(totals->offload_bytes, memory[MEMORY_OFFLOADED]);
        add_traffic(plan, instruction, program->runs);
        if (instruction->opcode == DO_OP)
            flops += graph_op_flops(program_op(program, instruction), plan->options.length);
    }
    totals->seconds += program->runs * forecast.seconds;
    if (program->runs > 0 &&
        pass->kind != PROGRAM_UPDATE) // a step's micro-batches run the same ops
        totals->flops = flops * (double)plan->options.batch_rows * plan->options.length;
    return STATUS_OK;
}

void finish_totals(Plan *plan) {
    PlanTotals *totals = &plan->totals;
    totals->offload_bytes = size_max(totals->offload_bytes, plan->space_bytes[SPACE_OFFLOAD]);
    complete_memory(plan, overhead_bytes(plan), totals->memory);
    totals->memory_bytes = sum_memory(totals->memory, MEMORY_KIND_COUNT);
}

Status plan_forecast(const Plan *plan, Pool *pool, ProgramForecast forecasts[PROGRAM_KIND_COUNT],
                     Error *error) {
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        const Program *program = &plan->programs[kind];
        forecasts[kind] = (ProgramForecast){0};
        if (program->runs == 0)
            continue;
        TRY(forecast_program(plan, program, pool, &forecasts[kind], error));
        for (int32_t at = 0; at < program->count; at++)
            complete_memory(plan, plan->totals.memory[MEMORY_OVERHEAD],
                            forecasts[kind].instructions[at].memory);
    }
    return STATUS_OK;
}
