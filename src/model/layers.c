// Builds each layer's module, parameters and op, and any adapter beside it.
#include "model/layers.h"

#include "model/tuning.h"

#include <math.h>
#include <stdio.h>

static const Initial ZEROS = {INITIAL_CONSTANT, 0};

int32_t layer_matrix(Builder *builder, int64_t rows, int64_t columns, float init_std) {
    return builder_parameter(
        builder, (ParameterSpec){"weight", rows, columns, .initial = {INITIAL_NORMAL, init_std}});
}

int32_t layer_vector(Builder *builder, const char *name, int64_t width, float value) {
    return builder_parameter(builder,
                             (ParameterSpec){name, 0, width, .initial = {INITIAL_CONSTANT, value}});
}

int32_t layer_buffer(Builder *builder, const char *name, float value) {
    int32_t tensor = layer_vector(builder, name, 1, value);
    if (tensor != NONE)
        builder->graph->parameters.items[builder->graph->parameters.count - 1].is_buffer = true;
    return tensor;
}

// Adds a table to the current module, with any rows that the tuning trains in place of its own.
static void add_table(Builder *builder, TableKind kind, OpAttributes shape, float init_std) {
    Graph *graph = builder->graph;
    TokenTable table = {.parameter = graph->parameters.count, .chosen = NONE};
    layer_matrix(builder, shape.vocabulary, shape.width, init_std);
    Ids ids = builder->tuning->rows.ids[kind];
    if (ids.count > 0) {
        ids_append(&graph->pool, &table.ids, ids.items, ids.count);
        table.chosen = graph->parameters.count;
        ParameterSpec rows = {CHOSEN_ROWS, ids.count, shape.width, .initial = ZEROS};
        if (builder_parameter(builder, rows) != NONE)
            graph->parameters.items[table.chosen].in_adapter = true;
    }
    graph->tables[kind] = table;
}

static int32_t tensor_of(const Builder *builder, int32_t parameter) {
    const Graph *graph = builder->graph;
    if (parameter == NONE || builder->status != STATUS_OK)
        return NONE;
    return graph->parameter_groups.items[graph->parameters.items[parameter].parameter_group].tensor;
}

static OpAttributes with_chosen_ids(OpAttributes shape, const TokenTable *table) {
    shape.chosen_ids = table->ids.items;
    shape.chosen_count = table->ids.count;
    return shape;
}

int32_t layer_embedding(Builder *builder, const char *name, OpAttributes shape, float init_std,
                        int32_t position_table) {
    builder_enter(builder, MODULE_TABLE, "%s", name);
    add_table(builder, TABLE_EMBEDDING, shape, init_std);
    const TokenTable *table = &builder->graph->tables[TABLE_EMBEDDING];
    int32_t h = BUILD_OP(builder, OP_EMBED, with_chosen_ids(shape, table),
                         tensor_of(builder, table->parameter), position_table,
                         tensor_of(builder, table->chosen));
    builder_leave(builder);
    return h;
}

static OpAttributes sum_of(const Builder *builder, Hidden x) {
    return (OpAttributes){.width = builder_width(builder, x.h == NONE ? x.residual : x.h),
                          .scale = x.scale,
                          .dropout = x.dropout};
}

Hidden layer_norm(Builder *builder, const char *name, Hidden x, Norm norm) {
    OpAttributes sum = sum_of(builder, x);
    sum.norm = norm.kind;
    sum.epsilon = norm.epsilon;
    sum.adds_one = norm.adds_one;
    builder_enter(builder, MODULE_PLAIN, "%s", name);
    int32_t weight = layer_vector(builder, "weight", sum.width, norm.adds_one ? 0 : 1);
    int32_t bias = norm.bias ? layer_vector(builder, "bias", sum.width, 0) : NONE;
    int32_t h = BUILD_OP(builder, OP_NORM, sum, x.h, x.residual, weight, bias);
    builder_leave(builder);
    return (Hidden){h, .residual = builder_result(builder, 1)};
}

Hidden layer_residual(Builder *builder, Hidden x, int32_t factor) {
    int32_t h = BUILD_OP(builder, OP_RESIDUAL, sum_of(builder, x), x.h, x.residual, factor);
    return (Hidden){h, .residual = builder_result(builder, 1)};
}

typedef struct {
    char text[256];
} ParameterName;

static ParameterName parameter_name(const Builder *builder, const char *layer, const char *kind) {
    ParameterName name = {""};
    if (builder->status == STATUS_OK)
        snprintf(name.text, sizeof name.text, "%s.%s.%s",
                 builder->graph->modules.items[builder->module].name, layer, kind);
    return name;
}

// A layer's place in an output y, which other layers may share.
typedef struct {
    int32_t weight; // its number among the graph's parameters
    bool inputs_first;
    int64_t column, out_width;
    Routing routing;    // zeros but for a stack
    const char *prefix; // of its adapter's names, or NULL
} Placed;

// The shape of a layer that reads x, and of an addition to it.
static OpAttributes shape_on(const Builder *builder, int32_t x, int64_t out_width,
                             Routing routing) {
    OpAttributes shape = {
        .out_width = out_width, .experts = routing.experts, .copies = routing.choices};
    shape.width = builder_width(builder, x) / op_copies(&shape);
    return shape;
}

static int32_t adapter_factor(Builder *builder, Placed layer, const char *name, int32_t x,
                              int64_t out_width, Initial initial) {
    OpAttributes shape = shape_on(builder, x, out_width, layer.routing);
    builder_enter(builder, MODULE_PLAIN, "%s%s", layer.prefix ? layer.prefix : "", name);
    int32_t weight =
        builder_parameter(builder, (ParameterSpec){"weight", op_matrices(&shape) * out_width,
                                                   shape.width, initial, .stack = shape.experts});
    int32_t y = BUILD_OP(builder, OP_LINEAR, shape, x, weight, NONE, NONE,
                         shape.experts ? layer.routing.ends : NONE);
    builder_leave(builder);
    return y;
}

// Adds the output of a layer's adapter to y. The layer's module must be the current one.
static int32_t adapt(Builder *builder, Placed layer, int32_t x, int32_t y) {
    const Tuning *tuning = builder->tuning;
    int64_t width = shape_on(builder, x, 0, layer.routing).width;
    if (tuning->dropout > 0) {
        OpAttributes dropout = {.width = width, .dropout = (float)tuning->dropout};
        x = BUILD_OP(builder, OP_DROPOUT, dropout, x);
    }
    Initial uniform = {INITIAL_UNIFORM, 1 / sqrtf((float)width)};
    x = adapter_factor(builder, layer, ADAPTER_A, x, tuning->rank, uniform);
    x = adapter_factor(builder, layer, ADAPTER_B, x, layer.out_width, ZEROS);
    builder_adapter(builder, (Adapter){.base = layer.weight,
                                       .inputs_first = layer.inputs_first,
                                       .alpha = tuning->alpha,
                                       .dropout = tuning->dropout});
    OpAttributes add = shape_on(builder, y, layer.out_width, layer.routing);
    add.column = layer.column;
    add.scale = (float)(tuning->alpha / (double)tuning->rank);
    return BUILD_OP(builder, OP_ADD, add, y, x);
}

static bool has_adapter(const Builder *builder, const char *layer) {
    return tuning_adapts(builder->tuning, parameter_name(builder, layer, "weight").text);
}

int32_t layer_linear(Builder *builder, const char *name, int32_t x, int64_t out_width,
                     Linear linear) {
    int64_t width = builder_width(builder, x);
    bool adapted = has_adapter(builder, name);
    Placed placed = {builder->graph->parameters.count, linear.inputs_first, .out_width = out_width};
    builder_enter(builder, MODULE_PLAIN, "%s", name);
    int32_t weight = linear.inputs_first ? layer_matrix(builder, width, out_width, linear.init_std)
                                         : layer_matrix(builder, out_width, width, linear.init_std);
    int32_t bias = linear.bias ? layer_vector(builder, "bias", out_width, 0) : NONE;
    OpAttributes shape = {
        .width = width, .out_width = out_width, .inputs_first = linear.inputs_first};
    int32_t y = BUILD_OP(builder, OP_LINEAR, shape, x, weight, bias);
    if (adapted)
        y = adapt(builder, placed, x, y);
    builder_leave(builder);
    return y;
}

bool layer_stack_has_adapter(Builder *builder, StackedNames names) {
    if (builder->status != STATUS_OK)
        return false;
    ParameterName name;
    snprintf(name.text, sizeof name.text, "%s.%s",
             builder->graph->modules.items[builder->module].name, names.name);
    bool adapts = false;
    builder->status =
        tuning_adapts_stack(builder->tuning, name.text, names.parts, &adapts, builder->error);
    return adapts;
}

int32_t layer_stacked_linear(Builder *builder, StackedNames names, int32_t x, int64_t out_width,
                             Linear linear, Routing routing) {
    OpAttributes shape = shape_on(builder, x, out_width, routing);
    shape.inputs_first = linear.inputs_first;
    Placed placed = {builder->graph->parameters.count,
                     linear.inputs_first,
                     0,
                     out_width,
                     routing,
                     names.adapter};
    char bias_name[64];
    snprintf(bias_name, sizeof bias_name, "%s_bias", names.name);
    ParameterSpec matrices = {names.name,
                              routing.experts * (linear.inputs_first ? shape.width : out_width),
                              linear.inputs_first ? out_width : shape.width,
                              {INITIAL_NORMAL, linear.init_std},
                              routing.experts,
                              .parts = names.parts};
    ParameterSpec biases = {bias_name, 0, routing.experts * out_width, ZEROS,
                            .stack = routing.experts};
    int32_t weight = builder_parameter(builder, matrices);
    int32_t bias = linear.bias ? builder_parameter(builder, biases) : NONE;
    int32_t y = BUILD_OP(builder, OP_LINEAR, shape, x, weight, bias, NONE, routing.ends);
    return layer_stack_has_adapter(builder, names) ? adapt(builder, placed, x, y) : y;
}

// Fuses the parts' weights if `width` is positive, and otherwise their biases.
static int32_t fuse(Builder *builder, const char *name, const Projection *parts, int32_t count,
                    int64_t width, Initial initial) {
    const char *kind = width > 0 ? "weight" : "bias";
    char names[MAX_PROJECTIONS][64];
    ParameterSpec specs[MAX_PROJECTIONS] = {0};
    for (int32_t i = 0; i < count; i++) {
        snprintf(names[i], sizeof names[i], "%s.%s", parts[i].name, kind);
        specs[i] = width > 0
                       ? (ParameterSpec){names[i], parts[i].out_width, width, .initial = initial}
                       : (ParameterSpec){names[i], 0, parts[i].out_width, .initial = initial};
    }
    char fused[64];
    snprintf(fused, sizeof fused, "%s.%s", name, kind);
    return builder_parameter_group(builder, fused, specs, count);
}

// A parameter group is frozen whole or not at all. With LoRA, all the layers' own parameters are.
static bool are_frozen_alike(const Builder *builder, const Projection *parts, int32_t count,
                             const char *kind) {
    int32_t frozen = 0;
    for (int32_t i = 0; i < count; i++)
        frozen +=
            tuning_freezes(builder->tuning, parameter_name(builder, parts[i].name, kind).text);
    return builder->tuning->rank > 0 || frozen == 0 || frozen == count;
}

static int32_t side_by_side(Builder *builder, int32_t x, const Projection *parts, int32_t count,
                            int64_t total_width, Linear linear) {
    OpAttributes place = {.width = total_width, .scale = 1};
    int32_t y = NONE;
    for (const Projection *part = parts; part < parts + count; part++) {
        place.out_width = part->out_width;
        int32_t own = layer_linear(builder, part->name, x, part->out_width, linear);
        y = BUILD_OP(builder, OP_ADD, place, y, own);
        place.column += part->out_width;
    }
    return y;
}

int32_t layer_fused_linear(Builder *builder, const char *name, int32_t x, const Projection *parts,
                           int32_t count, Linear linear) {
    OpAttributes shape = {.width = builder_width(builder, x)};
    for (int32_t i = 0; i < count; i++)
        shape.out_width += parts[i].out_width;
    if (!are_frozen_alike(builder, parts, count, "weight") ||
        (linear.bias && !are_frozen_alike(builder, parts, count, "bias")))
        return side_by_side(builder, x, parts, count, shape.out_width, linear);

    Placed placed = {.weight = builder->graph->parameters.count};
    Initial normal = {INITIAL_NORMAL, linear.init_std};
    int32_t weight = fuse(builder, name, parts, count, shape.width, normal);
    int32_t bias = linear.bias ? fuse(builder, name, parts, count, 0, ZEROS) : NONE;
    int32_t y = BUILD_OP(builder, OP_LINEAR, shape, x, weight, bias);
    for (const Projection *part = parts; part < parts + count; part++) {
        placed.out_width = part->out_width;
        if (has_adapter(builder, part->name)) {
            builder_enter(builder, MODULE_PLAIN, "%s", part->name);
            y = adapt(builder, placed, x, y);
            builder_leave(builder);
        }
        placed.column += part->out_width;
        placed.weight++;
    }
    return y;
}

// A pair's loss is made from its targets' values. Any other is made by the head itself.
static void add_loss(Builder *builder, OpAttributes shape, int32_t x, int32_t weight,
                     int32_t chosen) {
    const Tuning *tuning = builder->tuning;
    bool pairs = objective_sides(tuning->objective) == 2;
    int32_t loss = pairs ? NONE : BUILD_OP(builder, OP_HEAD_LOSS, shape, x, weight, chosen);
    shape.scores = tuning->objective == OBJECTIVE_REWARD;
    int32_t values = BUILD_OP(builder, OP_HEAD_VALUES, shape, x, weight, chosen);
    if (pairs) {
        OpAttributes margin = {.scale = shape.scores ? 1 : (float)tuning->beta};
        loss = BUILD_OP(builder, OP_PAIR_LOSS, margin, values);
    }
    builder_output(builder, OUTPUT_LOSS, loss);
    builder_output(builder, OUTPUT_VALUES, values);
}

// Its rows are classes, not tokens, so the graph's only table is the embedding's.
static void score_head(Builder *builder, int32_t x, float init_std) {
    const Tuning *tuning = builder->tuning;
    OpAttributes shape = {.width = builder_width(builder, x),
                          .vocabulary =
                              tuning->objective == OBJECTIVE_REWARD ? 1 : tuning->classes};
    builder->graph->tables[TABLE_HEAD] = builder->graph->tables[TABLE_EMBEDDING];
    builder_enter(builder, MODULE_PLAIN, "score");
    add_loss(builder, shape, x, layer_matrix(builder, shape.vocabulary, shape.width, init_std),
             NONE);
    builder_leave(builder);
}

void layer_head(Builder *builder, int32_t x, Head head) {
    if (objective_scores(builder->tuning->objective)) {
        score_head(builder, x, head.init_std);
        return;
    }
    OpAttributes shape = {.width = builder_width(builder, x),
                          .vocabulary = head.vocabulary,
                          .scale = head.scale,
                          .cap = head.cap};
    TokenTable *table = &builder->graph->tables[TABLE_HEAD];
    builder_enter(builder, MODULE_TABLE, "lm_head");
    if (head.tied)
        *table = builder->graph->tables[TABLE_EMBEDDING];
    else
        add_table(builder, TABLE_HEAD, shape, head.init_std);
    shape = with_chosen_ids(shape, table);
    int32_t weight = tensor_of(builder, table->parameter);
    int32_t chosen = tensor_of(builder, table->chosen);
    add_loss(builder, shape, x, weight, chosen);
    builder_output(builder, OUTPUT_LOGITS,
                   BUILD_OP(builder, OP_HEAD_LOGITS, shape, x, weight, chosen));
    builder_leave(builder);
}
