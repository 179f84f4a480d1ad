// Reads the configs of Llama, Mistral, Qwen2 and Qwen3. A field that one of them obeys is ignored
// in the others, as transformers ignores it.
#include "model/family.h"
#include "model/llama.h"

// These stand in for the fields that a config leaves out. A zero is worked out from other fields.
typedef struct {
    int32_t vocabulary, positions, inner_width, kv_heads, head_size;
    int32_t bos_token, eos_token;
} Defaults;

static void read_heads(Config *config, const Defaults *defaults, Llama *model) {
    Fields *fields = &config->fields;
    model->heads = config_count(config, "num_attention_heads", 32, MAX_HEADS);
    bool ungrouped = !defaults->kv_heads || config_is_null(config, "num_key_value_heads");
    model->kv_heads = config_count(config, "num_key_value_heads",
                                   ungrouped ? model->heads : defaults->kv_heads, MAX_HEADS);
    if (model->heads % model->kv_heads != 0)
        field_refuse(fields, "num_key_value_heads",
                     "its value, %d, must divide num_attention_heads, %d", model->kv_heads,
                     model->heads);
    int32_t implied = defaults->head_size ? defaults->head_size : model->width / model->heads;
    if (!field_find(fields, "head_dim") && (implied == 0 || implied % 2 != 0))
        field_refuse(fields, "hidden_size",
                     "num_attention_heads, %d, must split it into heads of an even size for RoPE",
                     model->heads);
    model->head_size = config_count(config, "head_dim", implied, MAX_SIZE);
    if (model->head_size % 2 != 0)
        field_refuse(fields, "head_dim", "RoPE needs an even size");
}

static Llama read_shared(Config *config, Defaults defaults) {
    ModelFacts *facts = config->facts;
    facts->vocabulary = config_count(config, "vocab_size", defaults.vocabulary, MAX_SIZE);
    facts->max_positions =
        config_count(config, "max_position_embeddings", defaults.positions, MAX_POSITIONS);
    facts->tied = config_flag(config, "tie_word_embeddings", false);
    config_tokens(config, defaults.bos_token, defaults.eos_token);

    Llama model = {.facts = *facts, .padding_token = config_token(config, "pad_token_id", NONE)};
    model.layers = config_count(config, "num_hidden_layers", 32, MAX_LAYERS);
    model.width = config_count(config, "hidden_size", 4096, MAX_SIZE);
    model.inner_width = config_count(config, "intermediate_size", defaults.inner_width, MAX_SIZE);
    read_heads(config, &defaults, &model);
    model.rope = config_rope(config);
    model.epsilon = config_epsilon(config, "rms_norm_eps", 1e-6);
    model.attention_dropout = config_dropout(config, "attention_dropout", 0);
    model.init_std = config_init_std(config);
    const char *activation = config_text(config, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        field_refuse(&config->fields, "hidden_act", "only \"silu\" is supported");
    return model;
}

static int32_t read_window(Config *config) {
    if (config_is_null(config, "sliding_window"))
        return 0;
    return config_count(config, "sliding_window", 4096, MAX_POSITIONS);
}

// The window applies from layer `first` on, unless "layer_types" lists the layers.
static void read_windowed_layers(Config *config, int64_t first, Llama *model) {
    Fields *fields = &config->fields;
    const json_t *types = config_find(config, "layer_types");
    if (types && json_array_size(types) != (size_t)model->layers)
        field_refuse(fields, "layer_types", "must list %d layers", model->layers);
    for (int32_t layer = 0; layer < model->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        bool sliding = type && strcmp(type, "sliding_attention") == 0;
        if (types && !sliding && !(type && strcmp(type, "full_attention") == 0))
            field_refuse(fields, "layer_types",
                         "only \"full_attention\" and \"sliding_attention\" are supported");
        if (sliding && model->window == 0)
            field_refuse(fields, "layer_types", "no sliding_window is in use");
        model->windowed[layer] = types ? sliding : layer >= first;
    }
}

static void read_qwen_window(Config *config, Llama *model) {
    if (config_flag(config, "use_sliding_window", false))
        model->window = read_window(config);
    int64_t first = config_integer(config, "max_window_layers", 28, 0, INT32_MAX);
    read_windowed_layers(config, first, model);
}

static void build_if_valid(Builder *builder, const Config *config, const Llama *model) {
    if (config->fields.status == STATUS_OK)
        llama_graph(builder, model);
}

void llama_build(Builder *builder, Config *config) {
    Llama model = read_shared(config, (Defaults){.vocabulary = 32000,
                                                 .positions = 2048,
                                                 .inner_width = 11008,
                                                 .bos_token = 1,
                                                 .eos_token = 2});
    model.qkv_bias = model.output_bias = config_flag(config, "attention_bias", false);
    model.mlp_bias = config_flag(config, "mlp_bias", false);
    build_if_valid(builder, config, &model);
}

void mistral_build(Builder *builder, Config *config) {
    Llama model = read_shared(config, (Defaults){.vocabulary = 32000,
                                                 .positions = 131072,
                                                 .inner_width = 14336,
                                                 .kv_heads = 8,
                                                 .bos_token = 1,
                                                 .eos_token = 2});
    model.window = read_window(config);
    read_windowed_layers(config, 0, &model);
    build_if_valid(builder, config, &model);
}

static Defaults qwen_defaults(int32_t head_size) {
    return (Defaults){.vocabulary = 151936,
                      .positions = 32768,
                      .inner_width = 22016,
                      .kv_heads = 32,
                      .head_size = head_size,
                      .bos_token = NONE,
                      .eos_token = NONE};
}

void qwen2_build(Builder *builder, Config *config) {
    Llama model = read_shared(config, qwen_defaults(0));
    model.qkv_bias = true;
    read_qwen_window(config, &model);
    build_if_valid(builder, config, &model);
}

void qwen3_build(Builder *builder, Config *config) {
    Llama model = read_shared(config, qwen_defaults(128));
    model.qkv_bias = model.output_bias = config_flag(config, "attention_bias", false);
    model.qk_norm = true;
    read_qwen_window(config, &model);
    build_if_valid(builder, config, &model);
}
