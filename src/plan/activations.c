// Gives activations their buffers, sends those that wait for the backward pass to offload, and lets
// an op overwrite an input that nothing else will read.
#include "plan/passes.h"

Status bind_activations(Pass *pass, Error *error) {
    Plan *plan = pass->plan;
    const PlanOptions *options = &plan->options;
    const Graph *graph = pass->program->graph;
    // This holds each tensor's latest copy. Those of parameters and their gradients stay absent.
    Operand *latest = POOL_NEW(&pass->pool, Operand, graph->tensors.count);
    TRY(POOL_STATUS(&pass->pool, error));
    memcpy(latest, plan->ports, (size_t)plan->model.tensors.count * sizeof *latest);
    for (int32_t at = 0; at < pass->program->count; at++) {
        Instruction *instruction = &pass->program->items[at];
        const Op *op = &graph->ops.items[instruction->op];
        for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
            if (op->inputs[slot] != NONE)
                instruction->reads[slot] = latest[op->inputs[slot]];
        }
        for (int32_t slot = 0; slot < OP_MAX_OUTPUTS; slot++) {
            if (op->outputs[slot] == NONE)
                continue;
            const Tensor *tensor = &graph->tensors.items[op->outputs[slot]];
            Buffer buffer = {.name = tensor->name,
                             .kind = MEMORY_ACTIVATIONS,
                             .bytes = plan_tensor_bytes(plan, tensor)};
            if (tensor->role == TENSOR_ACTIVATION)
                latest[op->outputs[slot]] = add_buffer(plan, buffer);
            instruction->writes[slot] = latest[op->outputs[slot]];
        }
        Buffer workspace = {.name = "workspace", .kind = MEMORY_WORKSPACE};
        workspace.bytes =
            plan->target.workspace_bytes(&plan->target, op->kind, &op->attributes,
                                         options->precision, options->micro_batch, options->length);
        if (workspace.bytes)
            instruction->workspace = add_buffer(plan, workspace);
    }
    return STATUS_OK;
}

// Stores `operand` after instruction `from`, and returns the copy that is loaded for `to`.
static Operand round_trip(Pass *pass, Operand operand, int32_t from, int32_t to, int32_t window) {
    Buffer buffer = pass->plan->buffers.items[operand.buffer];
    Operand loaded = add_buffer(pass->plan, buffer);
    buffer.space = SPACE_OFFLOAD;
    Operand away = add_buffer(pass->plan, buffer);
    Instruction store = new_move(DO_STORE, NONE, operand, away);
    store.linger = window;
    insert_later(pass, from + 1, 0, store);
    insert_later(pass, to - window, 1, new_move(DO_LOAD, NONE, away, loaded));
    return loaded;
}

Status offload_activations(Pass *pass, Error *error) {
    const Plan *plan = pass->plan;
    if (!(plan->options.offload & OFFLOAD_ACTIVATIONS))
        return STATUS_OK;
    typedef struct {
        Operand copy; // absent before its first use
        int32_t last_use;
    } Whereabouts;
    Whereabouts *all = POOL_NEW(&pass->pool, Whereabouts, plan->buffers.count);
    TRY(POOL_STATUS(&pass->pool, error));
    Program *program = pass->program;
    int32_t window = block_op_count(program->graph);
    for (int32_t at = 0; at < program->count; at++) {
        for (int32_t index = 0; index < OPERAND_COUNT; index++) {
            Operand *operand = &program->items[at].operands[index];
            if (!operand->bytes || plan->buffers.items[operand->buffer].kind != MEMORY_ACTIVATIONS)
                continue;
            Whereabouts *known = &all[operand->buffer];
            // Within two windows, the load would begin before the store had freed anything.
            if (!known->copy.bytes)
                known->copy = *operand;
            else if (at - known->last_use > 2 * window &&
                     program->items[known->last_use].phase != program->items[at].phase)
                known->copy = round_trip(pass, known->copy, known->last_use, at, window);
            known->last_use = at;
            *operand = known->copy;
        }
    }
    return STATUS_OK;
}

static bool may_overwrite(const Plan *plan, const Instruction *instruction, int32_t input,
                          int32_t output) {
    Operand read = instruction->reads[input], write = instruction->writes[output];
    for (int32_t slot = 0; slot < OP_MAX_INPUTS; slot++) {
        const Operand *other = &instruction->reads[slot];
        if (slot != input && other->bytes && other->buffer == read.buffer)
            return false;
    }
    // The graph's inputs and outputs must stay where the host looks for them.
    const Buffer *buffers = plan->buffers.items;
    return read.bytes && read.bytes == write.bytes && !buffers[read.buffer].persistent &&
           !buffers[write.buffer].persistent;
}

Status run_in_place(Pass *pass, Error *error) {
    Program *program = pass->program;
    Lifetime *lifetimes = find_lifetimes(pass->plan, program, &pass->pool);
    Operand *replacements = POOL_NEW(&pass->pool, Operand, pass->plan->buffers.count);
    TRY(POOL_STATUS(&pass->pool, error));
    for (int32_t at = 0; at < program->count; at++) {
        Instruction *instruction = &program->items[at];
        if (instruction->opcode == DO_OP) {
            InPlace rule = op_describe(program_op(program, instruction)->kind)->in_place;
            Operand read = instruction->reads[rule.input];
            if (rule.allowed && may_overwrite(pass->plan, instruction, rule.input, rule.output) &&
                lifetimes[read.buffer].last == at)
                replacements[instruction->writes[rule.output].buffer] =
                    replacements[read.buffer].bytes ? replacements[read.buffer] : read;
        }
        for (int32_t index = 0; index < OPERAND_COUNT; index++) {
            Operand *operand = &instruction->operands[index];
            if (operand->bytes && replacements[operand->buffer].bytes)
                *operand = replacements[operand->buffer];
        }
    }
    return STATUS_OK;
}
