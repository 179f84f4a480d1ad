// Reads the sizes, the norm, the activation and the windows of a decoder.
#include "model/families/decoder_config.h"

#include "model/wrapper.h"

static const DecoderNames LLAMA_NAMES = {.root = "model",
                                         .embedding = "embed_tokens",
                                         .final_norm = "norm",
                                         .attention = "self_attn",
                                         .output = "o_proj",
                                         .down = "down_proj",
                                         .before_attention = "input_layernorm",
                                         .before_mlp = "post_attention_layernorm"};

static int32_t read_size(Config *config, const char *name, int32_t own, int32_t llamas,
                         int32_t most) {
    return config_count(config, name, own ? own : llamas, most);
}

static Heads read_heads(Config *config, const Defaults *defaults, const Decoder *model) {
    Fields *fields = &config->fields;
    Heads heads = {.kv_heads = model->heads};
    heads.head_size = defaults->head_size ? defaults->head_size : model->width / model->heads;
    bool is_implied = defaults->has_plain_heads || !field_find(fields, "head_dim");
    if (is_implied && (heads.head_size == 0 || heads.head_size % 2 != 0))
        field_refuse(fields, "hidden_size",
                     "num_attention_heads, %d, must split it into heads of an even size for RoPE",
                     model->heads);
    if (defaults->has_plain_heads)
        return heads;
    if (defaults->kv_heads && !config_is_null(config, "num_key_value_heads"))
        heads.kv_heads = defaults->kv_heads;
    heads.kv_heads = config_count(config, "num_key_value_heads", heads.kv_heads, MAX_HEADS);
    if (model->heads % heads.kv_heads != 0)
        field_refuse(fields, "num_key_value_heads",
                     "its value, %d, must divide num_attention_heads, %d", heads.kv_heads,
                     model->heads);
    heads.head_size = config_count(config, "head_dim", heads.head_size, MAX_SIZE);
    if (heads.head_size % 2 != 0)
        field_refuse(fields, "head_dim", "RoPE needs an even size");
    return heads;
}

void decoder_read(Config *config, Defaults defaults, Decoder *model) {
    ModelFacts *facts = config->facts;
    facts->vocabulary = read_size(config, "vocab_size", defaults.vocabulary, 32000, MAX_SIZE);
    facts->max_positions =
        read_size(config, "max_position_embeddings", defaults.positions, 2048, MAX_POSITIONS);
    facts->tied = config_flag(config, "tie_word_embeddings", defaults.tied);
    config_tokens(config, defaults.bos_token, defaults.eos_token);

    model->facts = *facts;
    model->names = LLAMA_NAMES;
    model->padding_token = config_token(config, "pad_token_id", defaults.padding_token);
    model->layers = read_size(config, "num_hidden_layers", defaults.layers, 32, MAX_LAYERS);
    model->width = read_size(config, "hidden_size", defaults.width, 4096, MAX_SIZE);
    if (defaults.lacks_inner_width)
        config_ignore(config, "intermediate_size");
    else
        model->inner_width =
            read_size(config, "intermediate_size", defaults.inner_width, 11008, MAX_SIZE);
    model->heads = read_size(config, "num_attention_heads", defaults.heads, 32, MAX_HEADS);
    model->by_type[LAYER_FULL] = model->by_type[LAYER_SLIDING] =
        read_heads(config, &defaults, model);
    model->norm.kind = NORM_RMS;
    model->norm.epsilon =
        config_epsilon(config, defaults.epsilon_field ? defaults.epsilon_field : "rms_norm_eps",
                       defaults.epsilon > 0 ? defaults.epsilon : 1e-6);
    model->attention_dropout = config_dropout(config, "attention_dropout", 0);
    model->init_std = config_init_std(config);
    model->activation = config_activation(
        config, defaults.activation_field ? defaults.activation_field : "hidden_act",
        defaults.activation ? defaults.activation : "silu");
}

void decoder_read_attention_bias(Config *config, Decoder *model) {
    model->qkv_bias = model->output_bias = config_flag(config, "attention_bias", false);
}

void decoder_read_window(Config *config, int32_t fallback, Decoder *model) {
    bool is_given = config_find(config, "sliding_window");
    if (is_given || (fallback > 0 && !config_is_null(config, "sliding_window")))
        model->window = config_count(config, "sliding_window", fallback, MAX_POSITIONS);
}

void decoder_slide(int32_t period, Decoder *model) {
    for (int32_t layer = 0; layer < model->layers; layer++)
        model->slides[layer] = period == 0 || (layer + 1) % period != 0;
}

int32_t decoder_read_period(Config *config, int32_t fallback) {
    config_ignore(config, "_sliding_window_pattern");
    if (!config_find(config, "layer_types"))
        return config_count(config, "sliding_window_pattern", fallback, INT32_MAX);
    config_ignore(config, "sliding_window_pattern");
    return fallback;
}

void decoder_read_layer_types(Config *config, Decoder *model) {
    Fields *fields = &config->fields;
    const json_t *types = config_find(config, "layer_types");
    if (types && json_array_size(types) != (size_t)model->layers)
        field_refuse(fields, "layer_types", "must list %d layers", model->layers);
    for (int32_t layer = 0; types && layer < model->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        model->slides[layer] = type && strcmp(type, SLIDING_ATTENTION) == 0;
        if (!model->slides[layer] && !(type && strcmp(type, FULL_ATTENTION) == 0))
            field_refuse(fields, "layer_types",
                         "only \"" FULL_ATTENTION "\" and \"" SLIDING_ATTENTION
                         "\" are supported" OTHER_MODELS);
        if (model->slides[layer] && model->window == 0)
            field_refuse(fields, "layer_types", "no sliding_window is in use");
    }
}

static void read_rope(Builder *builder, Config *config, const RopeRules *rules, Decoder *model) {
    for (LayerType type = 0; type < LAYER_TYPE_COUNT; type++) {
        Heads *heads = &model->by_type[type];
        heads->rope = rope_read(config, rules, type == LAYER_SLIDING, heads->head_size,
                                &builder->graph->pool);
        if (heads->rope.kind != ROPE_LONG)
            continue;
        int64_t *limit = &config->facts->short_length;
        if (*limit > 0 && *limit != (int64_t)heads->rope.original_length)
            field_refuse(&config->fields, "rope_parameters",
                         "longrope must have one original length in all layers" OTHER_MODELS);
        *limit = (int64_t)heads->rope.original_length;
    }
}

void decoder_build(Builder *builder, Config *config, const Family *family) {
    Decoder model = {0};
    family->read(config, &model);
    read_rope(builder, config, &family->rope, &model);
    const Wrapper *wrapper = wrapper_of(config->fields.object);
    if (wrapper) {
        model.names.root = WRAPPED_ROOT;
        model.names.renamings = wrapper->renamings;
    }
    for (int32_t i = 0; wrapper && wrapper->other_modules[i]; i++)
        builder_carry(builder, wrapper->other_modules[i]);
    if (config->fields.status == STATUS_OK)
        decoder_graph(builder, &model);
}
