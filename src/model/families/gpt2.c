// GPT-2: learned positions, LayerNorm before each half of a block, and weights stored [in, out].
#include "model/family.h"
#include "model/layers.h"

#include <math.h>

typedef struct {
    ModelFacts facts;
    int32_t layers, heads;
    int64_t width, inner_width;
    ActivationKind activation;
    float epsilon;
    bool scale_by_head_size, scale_by_layer;
    float embedding_dropout, attention_dropout, residual_dropout;
    float init_std;
    Linear expand, project; // the layers that read the residual stream, and those that add to it
} Gpt2;

static int32_t attention(Builder *builder, const Gpt2 *model, int32_t layer, int32_t x) {
    OpAttributes heads = {.heads = model->heads,
                          .kv_heads = model->heads,
                          .head_size = (int32_t)(model->width / model->heads),
                          .dropout = model->attention_dropout};
    double scale = model->scale_by_head_size ? 1 / sqrt(heads.head_size) : 1;
    heads.scale = (float)(model->scale_by_layer ? scale / (layer + 1) : scale);

    builder_enter(builder, MODULE_PLAIN, "attn");
    x = layer_linear(builder, "c_attn", x, 3 * model->width, model->expand);
    x = BUILD_OP(builder, OP_ATTENTION, heads, x);
    x = layer_linear(builder, "c_proj", x, model->width, model->project);
    builder_leave(builder);
    return x;
}

static int32_t mlp(Builder *builder, const Gpt2 *model, int32_t x) {
    OpAttributes activation = {.width = model->inner_width, .activation = model->activation};
    builder_enter(builder, MODULE_PLAIN, "mlp");
    x = layer_linear(builder, "c_fc", x, model->inner_width, model->expand);
    x = BUILD_OP(builder, OP_ACTIVATION, activation, x);
    x = layer_linear(builder, "c_proj", x, model->width, model->project);
    builder_leave(builder);
    return x;
}

// A norm applies the dropout of whatever came before it: the embedding, or a c_proj.
static Hidden norm(Builder *builder, const Gpt2 *model, const char *name, Hidden x) {
    x.dropout = x.residual == NONE ? model->embedding_dropout : model->residual_dropout;
    return layer_norm(builder, name, x, (Norm){NORM_LAYER, model->epsilon, .bias = true});
}

static Hidden block(Builder *builder, const Gpt2 *model, int32_t layer, Hidden x) {
    builder_enter(builder, MODULE_BLOCK, "h.%d", layer);
    x = norm(builder, model, "ln_1", x);
    x.h = attention(builder, model, layer, x.h);
    x = norm(builder, model, "ln_2", x);
    x.h = mlp(builder, model, x.h);
    builder_leave(builder);
    return x;
}

static int32_t embed(Builder *builder, const Gpt2 *model) {
    OpAttributes shape = {.width = model->width,
                          .vocabulary = model->facts.vocabulary,
                          .positions = model->facts.max_positions};
    builder_enter(builder, MODULE_PLAIN, "wpe");
    int32_t positions = layer_matrix(builder, shape.positions, shape.width, model->init_std);
    builder_leave(builder);
    return layer_embedding(builder, "wte", shape, model->init_std, positions);
}

static void build(Builder *builder, const Gpt2 *model) {
    builder_enter(builder, MODULE_PLAIN, "transformer");
    Hidden x = {embed(builder, model), .residual = NONE};
    for (int32_t layer = 0; layer < model->layers; layer++)
        x = block(builder, model, layer, x);
    x = norm(builder, model, "ln_f", x);
    builder_leave(builder);
    layer_head(builder, x.h,
               (Head){model->facts.vocabulary, model->init_std, .tied = model->facts.tied});
}

// transformers also takes four sizes under the names that other families use, and prefers those.
// Other loaders know only GPT-2's own.
static const char *spelling(Config *config, const char *own, const char *common) {
    const json_t *value = config_find(config, common);
    if (!value)
        return own;
    config_find(config, own);
    config_settle(config, own, json_integer(json_integer_value(value)));
    return common;
}

static Gpt2 read_config(Config *config) {
    const char *positions = spelling(config, "n_positions", "max_position_embeddings");
    const char *layers = spelling(config, "n_layer", "num_hidden_layers");
    const char *heads = spelling(config, "n_head", "num_attention_heads");
    const char *width = spelling(config, "n_embd", "hidden_size");
    config->facts->vocabulary = config_count(config, "vocab_size", 50257, MAX_SIZE);
    config->facts->max_positions = config_count(config, positions, 1024, MAX_SIZE);
    if (config->settled) // the older name, which converters read
        config_settle(config, "n_ctx", json_integer(config->facts->max_positions));
    config->facts->tied = config_flag(config, "tie_word_embeddings", true);
    config_tokens(config, 50256, 50256);

    Gpt2 model = {.facts = *config->facts};
    model.layers = config_count(config, layers, 12, MAX_LAYERS);
    model.heads = config_count(config, heads, 12, MAX_HEADS);
    model.width = config_count(config, width, 768, MAX_SIZE / 4);
    if (model.width % model.heads != 0)
        field_refuse(&config->fields, width, "must be a multiple of %s, %d", heads, model.heads);
    model.inner_width = config_count(config, "n_inner", (int32_t)(4 * model.width), MAX_SIZE);
    model.activation = config_activation(config, "activation_function", "gelu_new");
    model.epsilon = config_epsilon(config, "layer_norm_epsilon", 1e-5);
    // reorder_and_upcast_attn asks for scores in fp32, which they always are.
    model.scale_by_head_size = config_flag(config, "scale_attn_weights", true);
    model.scale_by_layer = config_flag(config, "scale_attn_by_inverse_layer_idx", false);
    model.embedding_dropout = config_dropout(config, "embd_pdrop", 0.1);
    model.attention_dropout = config_dropout(config, "attn_pdrop", 0.1);
    model.residual_dropout = config_dropout(config, "resid_pdrop", 0.1);
    model.init_std = config_init_std(config);
    model.expand = (Linear){.bias = true, .inputs_first = true, .init_std = model.init_std};
    model.project = model.expand;
    model.project.init_std = (float)(model.init_std / sqrt(2.0 * model.layers));
    return model;
}

void gpt2_build(Builder *builder, Config *config) {
    Gpt2 model = read_config(config);
    if (config->fields.status == STATUS_OK)
        build(builder, &model);
}
