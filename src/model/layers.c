// Builds each layer's module, parameters and op.
#include "model/layers.h"

#include <stdio.h>

static int32_t matrix(Builder *builder, int64_t rows, int64_t columns, float deviation) {
    return builder_parameter(builder,
                             (WeightSpec){"weight", rows, columns, initial_normal(deviation)});
}

static int32_t vector(Builder *builder, const char *name, int64_t width, float value) {
    return builder_parameter(builder, (WeightSpec){name, 0, width, initial_constant(value)});
}

Embedding layer_embedding(Builder *builder, const char *name, OpAttributes shape, float deviation,
                          int32_t position_table) {
    builder_enter(builder, MODULE_TABLE, "%s", name);
    int32_t table = matrix(builder, shape.vocabulary, shape.width, deviation);
    int32_t h = BUILD_OP(builder, OP_EMBED, shape, table, position_table).tensors[0];
    builder_leave(builder);
    return (Embedding){table, h};
}

Hidden layer_norm(Builder *builder, const char *name, Hidden x, NormKind kind, float epsilon,
                  float dropout) {
    OpAttributes norm = {
        .width = builder_width(builder, x.h), .norm = kind, .epsilon = epsilon, .dropout = dropout};
    builder_enter(builder, MODULE_PLAIN, "%s", name);
    int32_t gain = vector(builder, "weight", norm.width, 1);
    int32_t bias = kind == NORM_LAYER ? vector(builder, "bias", norm.width, 0) : NONE;
    Outputs outputs = BUILD_OP(builder, OP_NORM, norm, x.h, x.residual, gain, bias);
    builder_leave(builder);
    return (Hidden){outputs.tensors[0], outputs.tensors[1]};
}

int32_t layer_linear(Builder *builder, const char *name, int32_t x, int64_t out_width,
                     Linear linear) {
    int64_t width = builder_width(builder, x);
    builder_enter(builder, MODULE_PLAIN, "%s", name);
    int32_t weight = linear.inputs_first ? matrix(builder, width, out_width, linear.deviation)
                                         : matrix(builder, out_width, width, linear.deviation);
    int32_t bias = linear.bias ? vector(builder, "bias", out_width, 0) : NONE;
    OpAttributes shape = {
        .width = width, .out_width = out_width, .inputs_first = linear.inputs_first};
    int32_t y = BUILD_OP(builder, OP_LINEAR, shape, x, weight, bias).tensors[0];
    builder_leave(builder);
    return y;
}

// The parts' weights if `width` is positive, otherwise their biases.
static int32_t join(Builder *builder, const char *name, const Projection *parts, int32_t count,
                    int64_t width, Initial initial) {
    const char *kind = width > 0 ? "weight" : "bias";
    char names[MAX_PROJECTIONS][64];
    WeightSpec specs[MAX_PROJECTIONS] = {0};
    for (int32_t i = 0; i < count; i++) {
        snprintf(names[i], sizeof names[i], "%s.%s", parts[i].name, kind);
        specs[i] = width > 0 ? (WeightSpec){names[i], parts[i].out_width, width, initial}
                             : (WeightSpec){names[i], 0, parts[i].out_width, initial};
    }
    char joined[64];
    snprintf(joined, sizeof joined, "%s.%s", name, kind);
    return builder_joined_parameter(builder, joined, specs, count);
}

int32_t layer_joined_linear(Builder *builder, const char *name, int32_t x, const Projection *parts,
                            int32_t count, Linear linear) {
    OpAttributes shape = {.width = builder_width(builder, x)};
    for (int32_t i = 0; i < count; i++)
        shape.out_width += parts[i].out_width;
    int32_t weight =
        join(builder, name, parts, count, shape.width, initial_normal(linear.deviation));
    int32_t bias = linear.bias ? join(builder, name, parts, count, 0, initial_constant(0)) : NONE;
    return BUILD_OP(builder, OP_LINEAR, shape, x, weight, bias).tensors[0];
}

void layer_head(Builder *builder, int32_t x, int64_t vocabulary, float deviation,
                int32_t tied_table) {
    OpAttributes shape = {.width = builder_width(builder, x), .vocabulary = vocabulary};
    builder_enter(builder, MODULE_TABLE, "lm_head");
    int32_t table =
        tied_table == NONE ? matrix(builder, vocabulary, shape.width, deviation) : tied_table;
    BUILD_OP(builder, OP_HEAD_LOSS, shape, x, table);
    builder_leave(builder);
}
