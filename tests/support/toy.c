// Builds a model from the parts that a ToyShape chooses. In a plain decoder each part reads the one
// before it. In a random DAG the parts come in any order and read any earlier tensors, so tensors
// skip blocks and have several readers, and parameters are shared between blocks.
#include "support/toy.h"

#include "device/cpu/cpu.h"
#include "model/families/mixers.h"
#include "model/tuning.h"

#include <math.h>

static int32_t matrix(Builder *builder, int64_t rows, int64_t columns) {
    return builder_parameter(
        builder, (ParameterSpec){"weight", rows, columns, .initial = {INITIAL_NORMAL, 0.3F}});
}

static int32_t vector(Builder *builder, const char *name, int64_t size, float value) {
    return builder_parameter(builder,
                             (ParameterSpec){name, 0, size, .initial = {INITIAL_CONSTANT, value}});
}

static int32_t linear(Builder *builder, const ToyShape *shape, const char *name, int32_t x,
                      int64_t outputs) {
    OpAttributes attributes = {
        .width = builder_width(builder, x), .out_width = outputs, .inputs_first = !shape->llama};
    builder_enter(builder, MODULE_PLAIN, "%s", name);
    int32_t weight = attributes.inputs_first ? matrix(builder, attributes.width, outputs)
                                             : matrix(builder, outputs, attributes.width);
    int32_t bias = shape->biases ? vector(builder, "bias", outputs, 0) : NONE;
    int32_t y = BUILD_OP(builder, OP_LINEAR, attributes, x, weight, bias);
    builder_leave(builder);
    return y;
}

static int32_t norm(Builder *builder, const ToyShape *shape, const char *name, int32_t x,
                    int32_t *residual) {
    OpAttributes attributes = {.width = shape->width,
                               .norm = shape->llama ? NORM_RMS : NORM_LAYER,
                               .epsilon = 1e-5F,
                               .adds_one = shape->exotic,
                               .scale = shape->exotic ? 0.75F : 0,
                               .dropout = shape->dropout};
    builder_enter(builder, MODULE_PLAIN, "%s", name);
    int32_t weight = vector(builder, "weight", shape->width, shape->exotic ? 0 : 1);
    int32_t bias = shape->llama ? NONE : vector(builder, "bias", shape->width, 0);
    x = BUILD_OP(builder, OP_NORM, attributes, x, *residual, weight, bias);
    builder_leave(builder);
    *residual = builder_result(builder, 1);
    return x;
}

static int32_t join(Builder *builder, const ToyShape *shape, int32_t x, int32_t *residual) {
    OpAttributes sum = {.width = shape->width, .scale = 0.5F, .dropout = shape->dropout};
    x = BUILD_OP(builder, OP_RESIDUAL, sum, x, *residual);
    *residual = builder_result(builder, 1);
    return x;
}

static OpAttributes heads_of(const ToyShape *shape) {
    static const float divisors[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
    Rope exotic = {100,
                   .original_length = TOY_SHORT_LENGTH,
                   .kind = ROPE_LONG,
                   .unrotated = 2,
                   .divisors = divisors,
                   .amplitude = 1.1F,
                   .interleaved = shape->width % 2};
    return (OpAttributes){.heads = shape->heads,
                          .kv_heads = shape->kv_heads,
                          .head_size = shape->head_size,
                          .window = shape->window,
                          .epsilon = 1e-6F,
                          .rope = shape->exotic ? exotic : (Rope){.theta = 100},
                          .cap = shape->exotic ? 2 : 0,
                          .scale = 1 / sqrtf((float)shape->head_size),
                          .dropout = shape->dropout};
}

static int32_t attention(Builder *builder, const ToyShape *shape, int32_t x) {
    OpAttributes heads = heads_of(shape);
    builder_enter(builder, MODULE_PLAIN, "attn");
    DeltaNet net = {shape->kv_heads, shape->heads, shape->head_size, 5, 3};
    if (shape->hybrid)
        x = delta_net_build(builder, &net, x, 1e-2F, (Linear){.init_std = 0.3F});
    OpAttributes gate = {(int64_t)heads.heads * heads.head_size, .activation = ACTIVATION_SIGMOID};
    int32_t qkv =
        linear(builder, shape, "qkv", x, op_qkv_width(&heads) + (shape->hybrid ? gate.width : 0));
    int32_t gates = NONE;
    if (shape->hybrid) {
        qkv = BUILD_OP(builder, OP_SPLIT_GATES, heads, qkv);
        gates = builder_result(builder, 1);
    }
    if (shape->adapter) {
        OpAttributes add = {
            .width = op_qkv_width(&heads), .out_width = 3, .column = 1, .scale = 0.5F};
        int32_t branch = linear(builder, shape, "b", linear(builder, shape, "a", x, 2), 3);
        qkv = BUILD_OP(builder, OP_ADD, add, qkv, branch);
    }
    if (shape->exotic && shape->heads == shape->kv_heads)
        qkv = BUILD_OP(builder, OP_GROUP_QKV, heads, qkv);
    if (shape->qk_norm) {
        int32_t query_weight = vector(builder, "q_norm", shape->head_size, 1);
        int32_t key_weight = vector(builder, "k_norm", shape->head_size, 1);
        qkv = BUILD_OP(builder, OP_QK_NORM, heads, qkv, query_weight, key_weight);
    }
    if (shape->llama)
        qkv = BUILD_OP(builder, OP_ROPE, heads, qkv);
    int32_t sinks = shape->experts ? vector(builder, "sinks", shape->heads, 0.5F) : NONE;
    x = BUILD_OP(builder, OP_ATTENTION, heads, qkv, NONE, NONE, sinks);
    if (shape->hybrid)
        x = BUILD_OP(builder, OP_GATE, gate, x, gates);
    x = linear(builder, shape, "proj", x, shape->width);
    builder_leave(builder);
    return x;
}

static Experts experts_of(const ToyShape *shape) {
    return (Experts){.count = shape->experts,
                     .choices = shape->choices,
                     .inner_width = 7,
                     .activation = shape->llama ? ACTIVATION_SILU : ACTIVATION_CLAMPED,
                     .renormalises = shape->tied,
                     .linear = {shape->biases, !shape->llama, 0.3F},
                     .router = "router",
                     .aux_weight = shape->experts % 2 ? 0.5F : 0};
}

static int32_t latest_tally(const Graph *graph) {
    int32_t tally = NONE;
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->ops.count; op++)
        tally = op->kind == OP_TALLY ? op->outputs[0] : tally;
    return tally;
}

// With experts, the plain MLP is the shared one.
static int32_t mlp(Builder *builder, const ToyShape *shape, int32_t x) {
    OpAttributes attributes = {.width = shape->hidden};
    if (shape->llama && !shape->exotic)
        attributes.activation = ACTIVATION_SILU;
    builder_enter(builder, MODULE_PLAIN, "mlp");
    int32_t input = x;
    x = linear(builder, shape, "up", x, (int64_t)shape->hidden * (shape->llama ? 2 : 1));
    x = BUILD_OP(builder, shape->llama ? OP_GLU : OP_ACTIVATION, attributes, x);
    x = linear(builder, shape, "down", x, shape->width);
    if (shape->experts) {
        Experts experts = experts_of(shape);
        SharedExpert shared = {x, linear(builder, shape, "shared_gate", input, 1)};
        x = experts_build(builder, &experts, input, shared,
                          &(int32_t){latest_tally(builder->graph)});
    }
    builder_leave(builder);
    return x;
}

static int32_t decoder(Builder *builder, const ToyShape *shape, int32_t x) {
    int32_t residual = NONE;
    for (int32_t layer = 0; layer < shape->layers; layer++) {
        builder_enter(builder, MODULE_BLOCK, "h.%d", layer);
        x = attention(builder, shape, norm(builder, shape, "norm1", x, &residual));
        if (shape->exotic) {
            join(builder, shape, x, &residual);
            x = NONE;
        }
        x = mlp(builder, shape, norm(builder, shape, "norm2", x, &residual));
        builder_leave(builder);
    }
    return norm(builder, shape, "norm", x, &residual);
}

static bool one_in(Dice *dice, int32_t chances) {
    return dice_between(dice, 1, chances) == 1;
}

enum { MOST_EXTRAS = 3, MOST_TENSORS = 64 };

// Tensors of the model's width that later parts may read.
typedef struct {
    int32_t tensors[MOST_TENSORS];
    bool read[MOST_TENSORS];
    int32_t count;
} Choices;

typedef struct {
    Builder *builder;
    const ToyShape *shape;
    Dice dice;
    Choices streams, residuals; // in the run's precision, and in fp32
    int32_t table, shared_weight;
} Dag;

static void offer(Choices *choices, int32_t tensor) {
    assert_true(choices->count < MOST_TENSORS);
    choices->tensors[choices->count++] = tensor;
}

static int32_t pick(Dag *dag, Choices *choices) {
    if (choices->count == 0)
        return NONE;
    int32_t last = choices->count - 1;
    int32_t at = one_in(&dag->dice, 3) ? last : dice_between(&dag->dice, 0, last);
    choices->read[at] = true;
    return choices->tensors[at];
}

static int32_t add(Dag *dag, int32_t a, int32_t b, bool fp32) {
    int64_t width = dag->shape->width;
    OpAttributes sum = {.width = width, .out_width = width, .fp32 = fp32, .scale = 0.5F};
    return BUILD_OP(dag->builder, OP_ADD, sum, a, b);
}

// Queries, keys and values are each made from a tensor of their own choice.
static int32_t separate_attention(Dag *dag) {
    static const char *const names[] = {"q", "k", "v"};
    Builder *builder = dag->builder;
    OpAttributes heads = heads_of(dag->shape);
    heads.separate_qkv = true;
    int32_t parts[3];
    builder_enter(builder, MODULE_PLAIN, "attn");
    for (int32_t i = 0; i < 3; i++) {
        OpAttributes alone = {.heads = i ? heads.kv_heads : heads.heads,
                              .head_size = heads.head_size,
                              .rope = heads.rope};
        if (i == 2 && one_in(&dag->dice, 4))
            parts[i] = parts[1];
        else
            parts[i] = linear(builder, dag->shape, names[i], pick(dag, &dag->streams),
                              op_qkv_width(&alone));
        if (i < 2 && dag->shape->llama)
            parts[i] = BUILD_OP(builder, OP_ROPE, alone, parts[i]);
    }
    int32_t x = builder_op(builder, OP_ATTENTION, heads, parts, 3);
    x = linear(builder, dag->shape, "proj", x, dag->shape->width);
    builder_leave(builder);
    return x;
}

// Adds some columns of one tensor to other columns of another.
static int32_t shift_columns(Dag *dag, int32_t from) {
    int32_t width = dag->shape->width, count = dice_between(&dag->dice, 1, width);
    OpAttributes columns = {.width = width, .out_width = count, .scale = 0.75F};
    columns.column = dice_between(&dag->dice, 0, width - count);
    int32_t part = BUILD_OP(dag->builder, OP_SCALE, columns, from);
    columns.column = dice_between(&dag->dice, 0, width - count);
    int32_t to = one_in(&dag->dice, 4) ? NONE : pick(dag, &dag->streams);
    return BUILD_OP(dag->builder, OP_ADD, columns, to, part);
}

static int32_t extra_op(Dag *dag) {
    Builder *builder = dag->builder;
    const ToyShape *shape = dag->shape;
    OpAttributes square = {.width = shape->width,
                           .out_width = shape->width,
                           .vocabulary = shape->vocabulary,
                           .dropout = shape->dropout};
    int32_t x = pick(dag, &dag->streams);
    switch (dice_between(&dag->dice, 0, 6)) {
    case 0:
        return add(dag, x, pick(dag, &dag->streams), false);
    case 1:
        return shift_columns(dag, x);
    case 2:
        return BUILD_OP(builder, OP_DROPOUT, square, x);
    case 3:
        BUILD_OP(builder, OP_DROPOUT, square, x); // nothing reads this, so plans leave it out
        return BUILD_OP(builder, OP_ACTIVATION, square, x);
    case 4:
        return add(dag, BUILD_OP(builder, OP_EMBED, square, dag->table), x, false);
    default:
        if (dag->shared_weight == NONE)
            dag->shared_weight = matrix(builder, shape->width, shape->width);
        return BUILD_OP(builder, OP_LINEAR, square, x, dag->shared_weight);
    }
}

static int32_t dag_norm(Dag *dag, const char *name, int32_t x) {
    int32_t residual = one_in(&dag->dice, 5) ? NONE : pick(dag, &dag->residuals);
    if (residual != NONE && one_in(&dag->dice, 4))
        residual = add(dag, residual, pick(dag, &dag->residuals), true);
    if (dag->shape->exotic && one_in(&dag->dice, 2))
        x = join(dag->builder, dag->shape, x, &residual);
    x = norm(dag->builder, dag->shape, name, x, &residual);
    offer(&dag->residuals, residual);
    return x;
}

enum { PART_NORM1, PART_NORM2, PART_ATTENTION, PART_MLP, NAMED_PARTS };

static int32_t dag_part(Dag *dag, int32_t part) {
    if (part == PART_ATTENTION && one_in(&dag->dice, 2))
        return separate_attention(dag);
    if (part == PART_ATTENTION)
        return attention(dag->builder, dag->shape, pick(dag, &dag->streams));
    if (part == PART_MLP)
        return mlp(dag->builder, dag->shape, pick(dag, &dag->streams));
    if (part < NAMED_PARTS)
        return dag_norm(dag, part == PART_NORM1 ? "norm1" : "norm2", pick(dag, &dag->streams));
    builder_enter(dag->builder, MODULE_PLAIN, "extra%d", part - NAMED_PARTS);
    int32_t y = extra_op(dag);
    builder_leave(dag->builder);
    return y;
}

// The first block has every named part, so that the schedules' globs match. Others may be empty.
static void dag_block(Dag *dag, int32_t layer) {
    int32_t order[NAMED_PARTS + MOST_EXTRAS] = {0};
    int32_t count = NAMED_PARTS + dice_between(&dag->dice, 0, MOST_EXTRAS);
    for (int32_t part = 0; part < count; part++) {
        int32_t at = dice_between(&dag->dice, 0, part);
        order[part] = order[at];
        order[at] = part;
    }
    if (layer > 0)
        count = dice_between(&dag->dice, 0, count);
    builder_enter(dag->builder, MODULE_BLOCK, "h.%d", layer);
    for (int32_t at = 0; at < count; at++)
        offer(&dag->streams, dag_part(dag, order[at]));
    builder_leave(dag->builder);
}

static int32_t random_dag(Builder *builder, const ToyShape *shape, int32_t x, int32_t table) {
    Dag dag = {builder, shape, {shape->wiring, 0}, .table = table, .shared_weight = NONE};
    offer(&dag.streams, x);
    for (int32_t layer = 0; layer < shape->layers; layer++)
        dag_block(&dag, layer);
    x = NONE;
    for (int32_t at = 0; at < dag.streams.count; at++) { // the loss must depend on every parameter
        if (!dag.streams.read[at])
            x = add(&dag, x, dag.streams.tensors[at], false);
    }
    return dag_norm(&dag, "norm", x);
}

static int32_t chosen_rows(Builder *builder, const ToyShape *shape, OpAttributes *table) {
    static const int32_t ids[] = {1, 2, 3, 7, 10};
    if (!shape->chosen_rows)
        return NONE;
    table->chosen_ids = ids;
    table->chosen_count = COUNT_OF(ids);
    return builder_parameter(builder, (ParameterSpec){"chosen", COUNT_OF(ids), shape->width,
                                                      .initial = {INITIAL_NORMAL, 0.2F}});
}

Status toy_build(const ToyShape *shape, Graph *graph, Error *error) {
    Builder started = builder_start(graph, error);
    Builder *builder = &started;
    builder->tuning = &(Tuning){0};
    OpAttributes tables = {
        .width = shape->width, .vocabulary = shape->vocabulary, .positions = TOY_POSITIONS};
    builder_enter(builder, MODULE_PLAIN, "positions");
    int32_t positions = shape->llama ? NONE : matrix(builder, TOY_POSITIONS, shape->width);
    builder_leave(builder);
    builder_enter(builder, MODULE_TABLE, "embed");
    int32_t table = matrix(builder, shape->vocabulary, shape->width);
    int32_t embedding = table, chosen = chosen_rows(builder, shape, &tables);
    int32_t x = BUILD_OP(builder, OP_EMBED, tables, table, positions, chosen);
    builder_leave(builder);
    x = shape->wiring ? random_dag(builder, shape, x, table) : decoder(builder, shape, x);
    Experts experts = experts_of(shape);
    experts_balance(builder, &experts, latest_tally(graph));
    builder_enter(builder, MODULE_TABLE, "head");
    table = shape->tied ? table : matrix(builder, shape->vocabulary, shape->width);
    chosen = shape->tied ? chosen : chosen_rows(builder, shape, &tables);
    if (shape->exotic && shape->objective != OBJECTIVE_REWARD) {
        tables.scale = 0.5F;
        tables.cap = 3;
    }
    builder_output(builder, OUTPUT_LOGITS,
                   BUILD_OP(builder, OP_HEAD_LOGITS, tables, x, table, chosen));
    tables.scores = shape->objective == OBJECTIVE_REWARD;
    int32_t values = BUILD_OP(builder, OP_HEAD_VALUES, tables, x, table, chosen);
    builder_output(builder, OUTPUT_VALUES, values);
    builder_output(
        builder, OUTPUT_LOSS,
        objective_sides(shape->objective) == 2
            ? BUILD_OP(builder, OP_PAIR_LOSS, (OpAttributes){.scale = shape->beta}, values)
            : BUILD_OP(builder, OP_HEAD_LOSS, tables, x, table, chosen));
    builder_leave(builder);

    TRY(builder_finish(builder));
    for (int32_t i = 0; i < graph->parameter_groups.count - 1; i++)
        graph->parameter_groups.items[i].frozen = shape->frozen >> i % 32 & 1;
    if (shape->chosen_rows)
        graph->parameter_groups.items[graph_parameter_group_of(graph, embedding)].frozen = true;
    return shape->quantized ? graph_quantize(graph, error) : STATUS_OK;
}

ToyShape toy_gpt2(void) {
    return (ToyShape){.layers = 4,
                      .width = 24,
                      .hidden = 96,
                      .vocabulary = 101,
                      .heads = 3,
                      .kv_heads = 3,
                      .head_size = 8,
                      .tied = true,
                      .biases = true,
                      .dropout = 0.1F};
}

ToyShape toy_draw_shape(Dice *dice) {
    ToyShape shape = {0};
    shape.layers = dice_between(dice, 1, 5);
    shape.width = dice_between(dice, 9, 40);
    shape.hidden = dice_between(dice, 5, 70);
    shape.vocabulary = dice_between(dice, 11, 140);
    shape.kv_heads = dice_between(dice, 1, 3);
    shape.heads = shape.kv_heads * dice_between(dice, 1, 2);
    shape.head_size = 2 * dice_between(dice, 2, 6);
    shape.window = one_in(dice, 4) ? dice_between(dice, 2, 6) : 0;
    shape.llama = one_in(dice, 2);
    shape.tied = one_in(dice, 2);
    shape.biases = one_in(dice, 2);
    shape.qk_norm = one_in(dice, 4);
    shape.adapter = one_in(dice, 4);
    shape.dropout = one_in(dice, 3) ? 0 : 0.1F;
    if (one_in(dice, 4))
        shape.frozen = one_in(dice, 4) ? UINT32_MAX : dice_bits(dice);
    shape.wiring = one_in(dice, 4) ? 0 : dice_bits(dice);
    shape.chosen_rows = one_in(dice, 4);
    shape.objective = (Objective)((shape.width + shape.hidden) % 4); // classes are like tokens
    shape.exotic = (shape.vocabulary + shape.hidden) % 3 == 0;
    shape.quantized = shape.frozen && shape.width % 3 > 0;
    shape.experts = shape.hidden % 3 == 0 ? 3 + shape.width % 4 : 0;
    shape.choices = 2;
    shape.hybrid = shape.vocabulary % 4 == 0;
    shape.beta = 0.05F; // a margin sums many targets, and their rounding
    return shape;
}

PlanOptions toy_options(int32_t ranks) {
    return (PlanOptions){.training = true,
                         .prediction = OUTPUT_VALUES,
                         .length = TOY_POSITIONS,
                         .batch_rows = ranks,
                         .ranks = ranks,
                         .shard_group = ranks,
                         .sharding = SHARDING_FULL,
                         .micro_batch = 1,
                         .reshard = 1};
}

void toy_draw_arithmetic(Dice *dice, PlanOptions *options) {
    options->length = dice_between(dice, 2, TOY_POSITIONS);
    options->batch_rows = dice_between(dice, 1, 5 * options->ranks);
    options->micro_batch = dice_between(dice, 1, 3);
    options->sharding = one_in(dice, 3) ? SHARDING_FULL : (Sharding)dice_between(dice, 0, 3);
    do
        options->shard_group =
            one_in(dice, 3) ? options->ranks : dice_between(dice, 1, options->ranks);
    while (options->ranks % options->shard_group);
    options->precision = one_in(dice, 3) ? TYPE_FP32 : (DataType)dice_between(dice, 0, 2);
    options->reduce_precision = one_in(dice, 5) ? TYPE_BF16 : TYPE_FP32;
    options->optimizer = (Optimizer)dice_between(dice, 0, 2);
    options->state_precision = (options->length + options->batch_rows) % 3 ? TYPE_FP32 : TYPE_BF16;
}

void toy_draw_schedule(Dice *dice, PlanOptions *options) {
    static const char *const globs[] = {"*.mlp", "*.attn", "h.*", "*", "*.norm?", "h.0", "*.up"};
    options->wrap = (WrapPolicy)dice_between(dice, 0, 3);
    options->wrap_size = (int64_t)1 << dice_between(dice, 0, 14);
    options->wrap_glob = globs[dice_between(dice, 0, COUNT_OF(globs) - 1)];
    options->reshard = !one_in(dice, 3);
    options->forward_prefetch = dice_between(dice, 0, 3);
    options->backward_prefetch = dice_between(dice, 0, 2);
    options->recompute = dice_between(dice, 0, 3);
    options->recompute_blocks = dice_between(dice, 0, 8);
    options->recompute_glob =
        one_in(dice, 4) ? globs[dice_between(dice, 0, COUNT_OF(globs) - 1)] : NULL;
    options->recompute_group = one_in(dice, 3) ? dice_between(dice, 1, 3) : 0;
    options->offload = one_in(dice, 3) ? 0 : dice_between(dice, 0, OFFLOAD_ALL);
}

Target toy_target(int32_t threads) {
    Target target = cpu_target(threads);
    target.slice_elements = 8 * (int64_t)UNIT_ALIGNMENT;
    return target;
}
