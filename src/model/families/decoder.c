// Builds the decoder's graph from its description.
#include "model/families/decoder.h"

#include "base/size.h"

#include <math.h>

// The graph so far: what later layers read of earlier ones.
typedef struct {
    Builder *builder;
    const Decoder *model;
    int32_t layer;
    int32_t keys[LAYER_TYPE_COUNT], values[LAYER_TYPE_COUNT]; // the latest that are separate
    int32_t layer_inputs;                                     // [layers, layer_input_width]
    int32_t gates;                                            // of the latest attention's output
    int32_t tally;                                            // of the experts so far, or NONE
} Stack;

static Linear linear(const Decoder *model, bool bias) {
    return (Linear){.bias = bias, .init_std = model->init_std};
}

static bool shares_keys(const Stack *stack) {
    return stack->layer >= stack->model->layers - stack->model->sharing_layers;
}

static int32_t rotate(const Stack *stack, OpAttributes heads, int32_t x) {
    return stack->model->unrotated[stack->layer] ? x : BUILD_OP(stack->builder, OP_ROPE, heads, x);
}

static int32_t head_weight(const Stack *stack, const char *name, int32_t size) {
    return layer_vector(stack->builder, name, size, stack->model->norm.adds_one ? 0 : 1);
}

// Makes queries, keys and values by one matmul, as one tensor.
static int32_t fused_heads(Stack *stack, OpAttributes heads, int32_t x) {
    Builder *builder = stack->builder;
    const Decoder *model = stack->model;
    int64_t query_width = (int64_t)heads.heads * heads.head_size * (model->gated ? 2 : 1);
    int64_t kv_width = (int64_t)heads.kv_heads * heads.head_size;
    Projection qkv[] = {{"q_proj", query_width}, {"k_proj", kv_width}, {"v_proj", kv_width}};
    Linear kind = linear(model, model->qkv_bias);
    x = model->names.qkv ? layer_linear(builder, model->names.qkv, x, op_qkv_width(&heads), kind)
                         : layer_fused_linear(builder, "qkv_proj", x, qkv, COUNT_OF(qkv), kind);
    if (model->qkv_by_head)
        x = BUILD_OP(builder, OP_GROUP_QKV, heads, x);
    if (model->gated) {
        x = BUILD_OP(builder, OP_SPLIT_GATES, heads, x);
        stack->gates = builder_result(builder, 1);
    }
    if (model->head_norm == HEAD_NORM_EACH) {
        int32_t query_weight = head_weight(stack, "q_norm.weight", heads.head_size);
        int32_t key_weight = head_weight(stack, "k_norm.weight", heads.head_size);
        x = BUILD_OP(builder, OP_QK_NORM, heads, x, query_weight, key_weight);
    }
    return rotate(stack, heads, x);
}

static int32_t project(const Stack *stack, const char *name, OpAttributes alone, int32_t x) {
    return layer_linear(stack->builder, name, x, op_qkv_width(&alone),
                        linear(stack->model, stack->model->qkv_bias));
}

// Normalises each run of `alone.head_size` columns, all with one weight.
static int32_t norm_each(const Stack *stack, const char *name, OpAttributes alone, int32_t x) {
    builder_enter(stack->builder, MODULE_PLAIN, "%s", name);
    int32_t weight = head_weight(stack, "weight", alone.head_size);
    x = BUILD_OP(stack->builder, OP_QK_NORM, alone, x, weight);
    builder_leave(stack->builder);
    return x;
}

static int32_t norm_and_rotate(const Stack *stack, const char *name, OpAttributes alone,
                               int32_t x) {
    x = stack->model->head_norm == HEAD_NORM_WHOLE
            ? layer_norm(stack->builder, name, (Hidden){x, .residual = NONE}, stack->model->norm).h
            : norm_each(stack, name, alone, x);
    return rotate(stack, alone, x);
}

// Gives the queries, and leaves any new keys and values in the stack.
static int32_t separate_heads(Stack *stack, LayerType type, OpAttributes heads, int32_t x) {
    const Decoder *model = stack->model;
    OpAttributes alone = heads;
    alone.kv_heads = 0;
    int32_t queries = norm_and_rotate(stack, "q_norm", alone, project(stack, "q_proj", alone, x));
    if (shares_keys(stack)) {
        static const char *const unread[] = {"k_proj.", "v_proj.", "k_norm.", "v_norm."};
        for (int32_t i = 0; i < COUNT_OF(unread); i++)
            builder_carry(stack->builder, unread[i]);
        return queries;
    }
    alone.heads = heads.kv_heads;
    alone.rope.query_growth = 0;
    int32_t keys = project(stack, "k_proj", alone, x);
    stack->keys[type] = norm_and_rotate(stack, "k_norm", alone, keys);
    x = model->by_type[type].keys_are_values ? keys : project(stack, "v_proj", alone, x);
    bool normed = model->head_norm == HEAD_NORM_AND_VALUES;
    stack->values[type] = normed ? BUILD_OP(stack->builder, OP_QK_NORM, alone, x) : x;
    return queries;
}

static int32_t attention(Stack *stack, int32_t x) {
    Builder *builder = stack->builder;
    const Decoder *model = stack->model;
    LayerType type = model->slides[stack->layer] ? LAYER_SLIDING : LAYER_FULL;
    OpAttributes heads = {.heads = model->heads,
                          .kv_heads = model->by_type[type].kv_heads,
                          .head_size = model->by_type[type].head_size,
                          .epsilon = model->norm.epsilon,
                          .adds_one = model->norm.adds_one,
                          .rope = model->by_type[type].rope};
    bool fused = model->head_norm == HEAD_NORM_NONE || model->head_norm == HEAD_NORM_EACH;

    builder_enter(builder, MODULE_PLAIN, "%s", model->names.attention);
    x = fused ? fused_heads(stack, heads, x) : separate_heads(stack, type, heads, x);
    heads.separate_qkv = !fused;
    heads.scale =
        model->attention_scale > 0 ? model->attention_scale : (float)(1 / sqrt(heads.head_size));
    heads.cap = model->attention_cap;
    heads.window = type == LAYER_SLIDING ? model->window : 0;
    heads.dropout = model->attention_dropout;
    ParameterSpec each = {
        "sinks", 0, heads.heads, {INITIAL_NORMAL, model->init_std}, .decays = true};
    int32_t sinks = model->sinks ? builder_parameter(builder, each) : NONE;
    x = BUILD_OP(builder, OP_ATTENTION, heads, x, stack->keys[type], stack->values[type], sinks);
    OpAttributes sigmoid = {builder_width(builder, x), .activation = ACTIVATION_SIGMOID};
    if (model->gated)
        x = BUILD_OP(builder, OP_GATE, sigmoid, x, stack->gates);
    x = layer_linear(builder, model->names.output, x, model->width,
                     linear(model, model->output_bias));
    builder_leave(builder);
    return x;
}

static int32_t delta_net(const Stack *stack, int32_t x) {
    const Decoder *model = stack->model;
    builder_enter(stack->builder, MODULE_PLAIN, "linear_attn");
    x = delta_net_build(stack->builder, &model->delta_net, x, model->norm.epsilon,
                        linear(model, false));
    builder_leave(stack->builder);
    return x;
}

static int32_t dense_mlp(const Stack *stack, const char *name, int64_t inner, int32_t x) {
    Builder *builder = stack->builder;
    const Decoder *model = stack->model;
    Projection gate_up[] = {{"gate_proj", inner}, {"up_proj", inner}};
    OpAttributes activation = {.width = inner, .activation = model->activation};
    Linear kind = linear(model, model->mlp_bias);

    builder_enter(builder, MODULE_PLAIN, "%s", name);
    x = model->names.up
            ? layer_linear(builder, model->names.up, x, model->ungated ? inner : 2 * inner, kind)
            : layer_fused_linear(builder, "gate_up_proj", x, gate_up, COUNT_OF(gate_up), kind);
    x = BUILD_OP(builder, model->ungated ? OP_ACTIVATION : OP_GLU, activation, x);
    x = layer_linear(builder, model->names.down, x, model->width, kind);
    builder_leave(builder);
    return x;
}

static int32_t mlp(Stack *stack, int32_t x) {
    Builder *builder = stack->builder;
    const Decoder *model = stack->model;
    if (!model->sparse[stack->layer])
        return dense_mlp(stack, "mlp",
                         shares_keys(stack) ? model->sharing_inner_width : model->inner_width, x);
    SharedExpert shared = {NONE, NONE};
    builder_enter(builder, MODULE_PLAIN, "mlp");
    if (model->experts.shared_width > 0) {
        shared.y = dense_mlp(stack, "shared_expert", model->experts.shared_width, x);
        shared.gate = layer_linear(builder, "shared_expert_gate", x, 1, linear(model, false));
    }
    x = experts_build(builder, &model->experts, x, shared, &stack->tally);
    builder_leave(builder);
    return x;
}

// Each layer's input is its embedding plus its projection of the token's. transformers scales the
// token's embedding before that projection and back after it, which is left out here.
static int32_t all_layer_inputs(const Stack *stack, OpAttributes table, int32_t embedded) {
    Builder *builder = stack->builder;
    const Decoder *model = stack->model;
    OpAttributes each = {.heads = model->layers,
                         .head_size = model->layer_input_width,
                         .epsilon = model->norm.epsilon};
    table.width = op_qkv_width(&each);
    table.vocabulary = model->layer_input_vocabulary;
    OpAttributes add = {table.width, table.width, .scale = (float)sqrt(each.head_size)};

    int32_t x = layer_linear(builder, "per_layer_model_projection", embedded, table.width,
                             linear(model, false));
    x = norm_each(stack, "per_layer_projection_norm", each, x);
    builder_enter(builder, MODULE_TABLE, "embed_tokens_per_layer");
    int32_t weight = layer_matrix(builder, table.vocabulary, table.width, model->init_std);
    x = BUILD_OP(builder, OP_ADD, add, x, BUILD_OP(builder, OP_EMBED, table, weight));
    builder_leave(builder);
    return x;
}

// A gate and the layer's input are laid side by side, as an MLP's gate and up are.
static int32_t layer_input_branch(const Stack *stack, int32_t x) {
    Builder *builder = stack->builder;
    const Decoder *model = stack->model;
    int64_t size = model->layer_input_width;
    OpAttributes own = {model->layers * size, size, .column = stack->layer * size, .scale = 1};
    OpAttributes left = {2 * size, size, .scale = 1};
    OpAttributes right = {2 * size, size, .column = size, .scale = (float)M_SQRT1_2};

    x = layer_linear(builder, "per_layer_input_gate", x, size, linear(model, false));
    x = BUILD_OP(builder, OP_ADD, left, NONE, x);
    x = BUILD_OP(builder, OP_ADD, right, x, BUILD_OP(builder, OP_SCALE, own, stack->layer_inputs));
    x = BUILD_OP(builder, OP_GLU, ((OpAttributes){size, .activation = model->activation}), x);
    return layer_linear(builder, "per_layer_projection", x, model->width, linear(model, false));
}

// Gives what a branch reads, beside the residual stream.
static Hidden branch_input(const Stack *stack, const char *norm, Hidden x) {
    return norm ? layer_norm(stack->builder, norm, x, stack->model->norm)
                : layer_residual(stack->builder, x, NONE);
}

static Hidden branch_output(const Stack *stack, const char *norm, int32_t h, int32_t residual) {
    const Decoder *model = stack->model;
    if (norm)
        h = layer_norm(stack->builder, norm, (Hidden){h, .residual = NONE}, model->norm).h;
    return (Hidden){h, residual, model->residual_scale, model->residual_dropout};
}

static Hidden block(Stack *stack, Hidden x) {
    Builder *builder = stack->builder;
    const Decoder *model = stack->model;
    const DecoderNames *names = &model->names;
    builder_enter(builder, MODULE_BLOCK, "layers.%d", stack->layer);

    x = branch_input(stack, names->before_attention, x);
    int32_t attended =
        model->recurrent[stack->layer] ? delta_net(stack, x.h) : attention(stack, x.h);
    if (model->parallel && names->before_mlp)
        x = branch_input(stack, names->before_mlp, (Hidden){NONE, .residual = x.residual});
    Hidden sum = branch_output(stack, names->after_attention, attended, x.residual);
    if (model->parallel)
        x.residual = layer_residual(builder, sum, NONE).residual;
    else
        x = branch_input(stack, names->before_mlp, sum);
    x = branch_output(stack, names->after_mlp, mlp(stack, x.h), x.residual);

    if (model->layer_input_width > 0) {
        x = branch_input(stack, NULL, x);
        x = branch_output(stack, "post_per_layer_input_norm", layer_input_branch(stack, x.h),
                          x.residual);
    }
    if (model->layer_scalar) {
        x = layer_residual(builder, x, layer_buffer(builder, "layer_scalar", 1));
        x.h = NONE;
    }
    builder_leave(builder);
    return x;
}

void decoder_graph(Builder *builder, const Decoder *model) {
    Stack stack = {builder, model, .keys = {NONE, NONE}, .values = {NONE, NONE}, .tally = NONE};
    OpAttributes table = {.width = model->width,
                          .vocabulary = model->facts.vocabulary,
                          .has_padding_token = model->padding_token != NONE,
                          .padding_token = model->padding_token};
    builder->graph->renamings = model->names.renamings;
    if (model->names.carried)
        builder_carry(builder, model->names.carried);

    builder_enter(builder, MODULE_PLAIN, "%s", model->names.root);
    Hidden x = {layer_embedding(builder, model->names.embedding, table, model->init_std, NONE),
                NONE, model->embedding_scale, model->embedding_dropout};
    if (model->layer_input_width > 0)
        stack.layer_inputs = all_layer_inputs(&stack, table, x.h);
    for (; stack.layer < model->layers; stack.layer++)
        x = block(&stack, x);
    x = layer_norm(builder, model->names.final_norm, x, model->norm);
    builder_leave(builder);
    experts_balance(builder, &model->experts, stack.tally);
    layer_head(builder, x.h,
               (Head){model->facts.vocabulary, model->init_std, model->facts.tied,
                      model->logit_scale, model->logit_cap});
}
