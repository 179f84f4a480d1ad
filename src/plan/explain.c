// Prints a plan: its units, and each instruction with the tensors that it reads and writes.
#include "plan/explain.h"

#include "base/text.h"

#include <inttypes.h>

const char *memory_kind_name(MemoryKind kind) {
    static const char *const names[] = {"weights",     "master_weights",   "gradients",
                                        "optimizer",   "gathered_weights", "unreduced_gradients",
                                        "activations", "workspace",        "unused",
                                        "offloaded",   "overhead"};
    _Static_assert(COUNT_OF(names) == MEMORY_KIND_COUNT, "every kind has a name");
    return names[kind];
}

const char *program_name(ProgramKind kind) {
    static const char *const names[] = {
        "only micro-batch", "first micro-batch", "middle micro-batch", "last micro-batch",
        "update",           "evaluation",        "prediction",         "prediction with dropout"};
    _Static_assert(COUNT_OF(names) == PROGRAM_KIND_COUNT, "every program has a name");
    return names[kind];
}

const char *stream_name(Stream stream) {
    static const char *const names[STREAM_COUNT] = {"compute", "communicate", "copy"};
    return names[stream];
}

const char *instruction_verb(const Plan *plan, ProgramKind kind, const Instruction *instruction) {
    static const char *const verbs[] = {
        "",       "release",  "gather",      "reduce",        "reduce_replicas",
        "load",   "store",    "add_squares", "join",          "decide",
        "update", "momentum", "to_owners",   "orthogonalise", "from_owners",
        "round",  "widen"};
    _Static_assert(COUNT_OF(verbs) == OPCODE_COUNT, "every opcode has a name");
    if (instruction->opcode == DO_OP)
        return op_describe(program_op(&plan->programs[kind], instruction)->kind)->name;
    return verbs[instruction->opcode];
}

void instruction_label(const Plan *plan, ProgramKind kind, const Instruction *instruction,
                       char *out, size_t capacity) {
    const char *verb = instruction_verb(plan, kind, instruction);
    if (instruction->opcode == DO_OP) {
        const Graph *graph = plan->programs[kind].graph;
        const Op *op = &graph->ops.items[instruction->op];
        const char *module = graph->modules.items[op->module].name;
        snprintf(out, capacity, "%s%s%s%s", instruction->replay ? "replay " : "", verb,
                 *module ? " " : "", module);
        return;
    }
    if (instruction->round != NONE) {
        snprintf(out, capacity, "%s round %d", verb, instruction->round);
        return;
    }
    const Buffer *buffer = &plan->buffers.items[instruction->writes[0].buffer];
    const char *name =
        instruction->unit == NONE ? buffer->name : plan->units.items[instruction->unit].name;
    Opcode opcode = instruction->opcode;
    bool moves = opcode == DO_RELEASE || opcode == DO_LOAD || opcode == DO_STORE;
    if (moves && buffer->kind != MEMORY_ACTIVATIONS)
        snprintf(out, capacity, "%s %s of %s", verb, memory_kind_name(buffer->kind), name);
    else
        snprintf(out, capacity, "%s %s", verb, name);
}

// Names within the op's own module are given relative to it.
static void print_tensor(const Graph *graph, const Op *op, int32_t tensor, FILE *out) {
    const char *module = graph->modules.items[op->module].name;
    const char *name = graph->tensors.items[tensor].name;
    bool gradient = text_starts_with(name, "d(");
    const char *inner = gradient ? name + 2 : name;
    if (*module && text_starts_with(inner, module) && inner[strlen(module)] == '.')
        inner += strlen(module);
    fprintf(out, " %s%s", gradient ? "d(" : "", inner);
}

static void print_operands(const Graph *graph, const Instruction *instruction, FILE *out) {
    const Op *op = &graph->ops.items[instruction->op];
    fputc(':', out);
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
        if (op->inputs[slot] != NONE)
            print_tensor(graph, op, op->inputs[slot], out);
    }
    fputs(" ->", out);
    for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
        if (op->outputs[slot] == NONE)
            continue;
        print_tensor(graph, op, op->outputs[slot], out);
        fputs(instruction->accumulate[slot] ? "+=" : "", out);
    }
}

static void print_instruction(const Plan *plan, ProgramKind kind, int32_t at, FILE *out) {
    const Instruction *instruction = &plan->programs[kind].items[at];
    char label[256];
    instruction_label(plan, kind, instruction, label, sizeof label);
    fprintf(out, "%6d  %-11s  %s", at, stream_name(instruction->stream), label);
    if (instruction->opcode == DO_OP)
        print_operands(plan->programs[kind].graph, instruction, out);
    else if (range_size(instruction->slice))
        fprintf(out, " [%" PRId64 ", %" PRId64 ")", instruction->slice.begin,
                instruction->slice.end);
    else
        fprintf(out, " (%s%s)",
                text_bytes(instruction->writes[instruction->opcode == DO_REDUCE].bytes).text,
                instruction->accumulate[0] ? ", added to earlier micro-batches" : "");
    const char *separator = "; after ";
    for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
        if (instruction->waits[stream] == NONE)
            continue;
        fprintf(out, "%s%d", separator, instruction->waits[stream]);
        separator = " and ";
    }
    fputc('\n', out);
}

static void print_round(const Plan *plan, int32_t index, FILE *out) {
    const Round *round = &plan->rounds.items[index];
    fprintf(out, "\nMuon's round %d: at most %.3g FLOPs on a rank\n", index, round->flops);
    for (int32_t i = 0; i < round->matrices.count; i++) {
        const OwnedMatrix *matrix = &round->matrices.items[i];
        const Parameter *parameter = &plan->model.parameters.items[matrix->parameter];
        fprintf(out, "        %s [", parameter->name);
        if (parameter->stack)
            fprintf(out, "%" PRId64 ", ", parameter->stack);
        fprintf(out, "%" PRId64 ", %" PRId64 "]: rank %d\n", parameter_slice_rows(parameter),
                parameter->columns, matrix->owner);
    }
}

void plan_explain(const Plan *plan, FILE *out) {
    fprintf(out, "units\n");
    for (int32_t i = 0; i < plan->units.count; i++) {
        const Unit *unit = &plan->units.items[i];
        fprintf(out, "%6d  %s: %d parameter groups, %" PRId64 " elements, %" PRId64 " a rank\n", i,
                unit->name, unit->parameter_groups.count, unit->elements, unit->shard_elements);
    }
    for (int32_t i = 0; i < plan->rounds.count; i++)
        print_round(plan, i, out);
    for (ProgramKind kind = 0; kind < PROGRAM_KIND_COUNT; kind++) {
        if (plan->programs[kind].count)
            fprintf(out, "\n%s\n", program_name(kind));
        for (int32_t at = 0; at < plan->programs[kind].count; at++)
            print_instruction(plan, kind, at, out);
    }
}
