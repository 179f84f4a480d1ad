// Linear layers and the head as matmuls. Each states its forward matmul, and the gradients follow.
#include "device/ops/matmul.h"

// da = dc·bᵀ
static Matmul gradient_of_a(Matmul forward, Matrix dc, Matrix da, bool accumulate) {
    Matrix b = transpose_of(forward.b);
    return (Matmul){forward.rows, forward.depth, forward.columns, dc,  b,
                    da,           forward.scale, accumulate,      NULL};
}

// db = aᵀ·dc. It is stored as b is, so for a transposed b this makes dcᵀ·a instead.
static Matmul gradient_of_b(Matmul forward, Matrix dc, Matrix db, bool accumulate) {
    bool turned = forward.b.transposed;
    return (Matmul){.rows = turned ? forward.columns : forward.depth,
                    .columns = turned ? forward.depth : forward.columns,
                    .depth = forward.rows,
                    .a = transpose_of(turned ? dc : forward.a),
                    .b = turned ? forward.a : dc,
                    .c = db,
                    .scale = forward.scale,
                    .accumulate = accumulate};
}

// The columns that a linear op makes, in its output or in that output's gradient.
static Matrix own_columns(const OpLaunch *launch, const void *y) {
    const OpAttributes *attributes = &launch->attributes;
    return matrix_from(matrix_of(y, result_type(launch), op_total_width(attributes)), 0,
                       attributes->total_width ? attributes->column : 0);
}

// y = x·weight + bias, or y += scale·x·weight
static Matmul linear_forward(const OpLaunch *launch, const void *x, const void *weight, void *y,
                             const void *bias) {
    int64_t width = launch->attributes.width, out_width = launch->attributes.out_width;
    bool adds = launch->attributes.total_width > 0;
    return (Matmul){.rows = token_count(launch),
                    .columns = out_width,
                    .depth = width,
                    .a = matrix_of(x, launch->type, width),
                    .b = launch->attributes.inputs_first
                             ? matrix_of(weight, launch->type, out_width)
                             : transpose_of(matrix_of(weight, launch->type, width)),
                    .c = own_columns(launch, y),
                    .scale = adds ? launch->attributes.scale : 1,
                    .accumulate = adds,
                    .bias = bias};
}

// The head's input or output for a table's rows from `row` on.
static Matrix table_from(const OpLaunch *launch, const void *table, DataType type, int64_t row) {
    return matrix_from(matrix_of(table, type, launch->attributes.width), row, 0);
}

// logits = scale·x·weightᵀ, where the weight is the head's input `slot` from `row` on.
static Matmul head_forward(const OpLaunch *launch, const HeadChunk *chunk, Range entries, int slot,
                           int64_t row) {
    return (Matmul){.rows = chunk->count,
                    .columns = range_size(entries),
                    .depth = launch->attributes.width,
                    .a = chunk->x,
                    .b = transpose_of(table_from(launch, launch->inputs[slot], launch->type, row)),
                    .c = matrix_from(chunk->logits, 0, entries.begin),
                    .scale = op_scale(&launch->attributes)};
}

bool next_logit_run(const OpLaunch *launch, LogitRun *run) {
    int64_t tokens = token_count(launch), at = run->tokens.end;
    run->row += range_size(run->tokens);
    while (at < tokens && launch->host_slots[at].target == NO_TARGET)
        at++;
    run->tokens.begin = at;
    int64_t end = size_min(tokens, at + op_logit_rows(&launch->attributes) - run->row);
    while (at < end && launch->host_slots[at].target != NO_TARGET)
        at++;
    run->tokens.end = at;
    return range_size(run->tokens) > 0;
}

HeadChunk logits_chunk(const OpLaunch *launch) {
    LogitRun run = {0};
    while (next_logit_run(launch, &run))
        continue;
    return (HeadChunk){.count = run.row,
                       .x = matrix_of(launch->workspace, launch->type, launch->attributes.width),
                       .logits =
                           matrix_of(launch->outputs[0], TYPE_FP32, launch->attributes.vocabulary)};
}

Matmul linear_matmul(const OpLaunch *launch) {
    const void *const *inputs = launch->inputs;
    void *output = launch->outputs[0];
    if (launch->kind == OP_LINEAR)
        return linear_forward(launch, inputs[0], inputs[1], output, inputs[2]);
    Matrix dy = own_columns(launch, inputs[0]);
    if (launch->kind == OP_LINEAR_BACKWARD) {
        Matmul forward = linear_forward(launch, NULL, inputs[1], NULL, NULL);
        return gradient_of_a(forward, dy, matrix_of(output, launch->type, forward.a.stride),
                             inputs[2] != NULL);
    }
    Matmul forward = linear_forward(launch, inputs[1], NULL, NULL, NULL);
    return gradient_of_b(forward, dy, matrix_of(output, TYPE_FP32, forward.b.stride),
                         launch->accumulate[0]);
}

AddendCopy linear_addend_copy(const OpLaunch *launch) {
    if (launch->kind == OP_LINEAR_WEIGHT_BACKWARD)
        return (AddendCopy){0};
    bool forward = launch->kind == OP_LINEAR;
    const void *from = launch->inputs[forward ? 3 : 2];
    const void *to = from && from != launch->outputs[0] ? launch->outputs[0] : NULL;
    int64_t width = forward ? launch->attributes.total_width : launch->attributes.width;
    return (AddendCopy){matrix_of(to, launch->type, width), matrix_of(from, launch->type, width),
                        width};
}

// Gives the start of an expert's part of an operand: its rows, or its matrix of a stack.
static void *part_of(const OpLaunch *own, const OperandRule *rule, const void *data, int64_t row) {
    TensorShape shape = operand_shape(rule, &own->attributes);
    if (!data || shape.type == ELEMENT_NF4) // an expert may begin within a block
        return (void *)data;
    return (char *)data +
           (shape.per_token ? row : own->attributes.expert) * tensor_bytes(shape, own->type, 1);
}

OpLaunch expert_launch(const OpLaunch *launch, const int32_t *ends, int32_t expert) {
    const OpDescription *description = op_describe(launch->kind);
    int32_t first = expert > 0 ? ends[expert - 1] : 0;
    OpLaunch own = *launch;
    own.attributes.experts = own.attributes.copies = 0;
    own.attributes.expert = expert;
    own.rows = 1;
    own.length = ends[expert] - first;
    for (int32_t slot = 0; slot < 4; slot++)
        own.inputs[slot] = part_of(&own, &description->inputs[slot], launch->inputs[slot], first);
    for (int32_t slot = 0; slot < 2; slot++)
        own.outputs[slot] =
            part_of(&own, &description->outputs[slot], launch->outputs[slot], first);
    return own;
}

int64_t idle_expert_bytes(const OpLaunch *expert, int32_t slot) {
    const OperandRule *rule = &op_describe(expert->kind)->outputs[slot];
    bool clears = expert->outputs[slot] && !expert->accumulate[slot];
    return clears ? tensor_bytes(operand_shape(rule, &expert->attributes), expert->type, 0) : 0;
}

static HeadMatmuls matmuls_of_rows(const OpLaunch *launch, const HeadChunk *chunk, Range entries,
                                   int slot, int64_t row, bool adds_to_dx) {
    Matmul logits = head_forward(launch, chunk, entries, slot, row);
    Matrix dlogits = matrix_from(chunk->dlogits, 0, entries.begin);
    Matrix dx = launch->outputs[1] ? chunk->dx : (Matrix){0};
    Matrix dweight = table_from(launch, launch->outputs[slot + 1], TYPE_FP32, row);
    bool adds_to_dweight = launch->accumulate[slot + 1] || !chunk->is_first;
    return (HeadMatmuls){logits, gradient_of_a(logits, dlogits, dx, adds_to_dx),
                         gradient_of_b(logits, dlogits, dweight, adds_to_dweight)};
}

HeadMatmuls head_matmuls(const OpLaunch *launch, const HeadChunk *chunk, Range entries) {
    bool follows = entries.begin > 0 || launch->attributes.chosen_count > 0;
    return matmuls_of_rows(launch, chunk, entries, 1, entries.begin, follows);
}

HeadMatmuls chosen_matmuls(const OpLaunch *launch, const HeadChunk *chunk, ChosenRun run) {
    return matmuls_of_rows(launch, chunk, run.entries, 2, run.row, run.row > 0);
}
