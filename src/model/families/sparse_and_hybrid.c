// Reads the configs of the families with routed experts or a delta net.
#include "model/families/decoder_config.h"

#include "base/text.h"

#define LOCAL_EXPERTS "num_local_experts"
#define ALL_EXPERTS "num_experts"

static const char *const GATE_UP_PARTS[] = {"gate_proj", "up_proj", NULL};
static const char *const DOWN_PARTS[] = {"down_proj", NULL};

typedef struct {
    const char *field, *alias; // of the count; the alias may be NULL
    int32_t count, choices;
    double aux_weight;
} ExpertDefaults;

// transformers takes either name, and does not always save the one that it was given.
static int32_t read_expert_count(Config *config, ExpertDefaults defaults) {
    const json_t *own = config_find(config, defaults.field);
    const json_t *other = defaults.alias ? config_find(config, defaults.alias) : NULL;
    if (own && other && !json_equal(own, other))
        field_refuse(&config->fields, defaults.alias,
                     "\"%s\" is the same field, and gives another value", defaults.field);
    return config_count(config, other ? defaults.alias : defaults.field, defaults.count,
                        MAX_EXPERTS);
}

// Gives every layer experts of the MLP's width, whose weights add up to 1.
static void read_experts(Config *config, ExpertDefaults defaults, Decoder *model) {
    Experts *experts = &model->experts;
    *experts = (Experts){.count = read_expert_count(config, defaults),
                         .inner_width = model->inner_width,
                         .activation = model->activation,
                         .renormalises = true,
                         .linear = {.init_std = model->init_std},
                         .router = "gate",
                         .gate_up_parts = GATE_UP_PARTS,
                         .down_parts = DOWN_PARTS};
    experts->choices = config_count(config, "num_experts_per_tok", defaults.choices, MAX_EXPERTS);
    if (experts->choices > experts->count)
        field_refuse(&config->fields, "num_experts_per_tok",
                     "its value, %d, is more than the %d experts", experts->choices,
                     experts->count);
    double weight = config_real(config, "router_aux_loss_coef", defaults.aux_weight, 0, 1e3);
    if (config_flag(config, ROUTER_LOGITS_FIELD, false))
        experts->aux_weight = (float)weight;
    else
        config_ignore(config, "router_aux_loss_coef");
    memset(model->sparse, true, sizeof model->sparse);
}

void mixtral_read(Config *config, Decoder *model) {
    static const char *const gate_up[] = {"w1", "w3", NULL}, *const down[] = {"w2", NULL};
    static const Renaming older_names[] = {{".mlp.", ".block_sparse_moe."}, {NULL, NULL}};
    decoder_read(config,
                 (Defaults){.positions = 131072,
                            .inner_width = 14336,
                            .kv_heads = 8,
                            .bos_token = 1,
                            .eos_token = 2,
                            .padding_token = NONE,
                            .epsilon = 1e-5},
                 model);
    decoder_read_window(config, 0, model);
    decoder_slide(0, model);
    read_experts(config, (ExpertDefaults){LOCAL_EXPERTS, ALL_EXPERTS, 8, 2, 1e-3}, model);
    model->experts.gate_up_parts = gate_up;
    model->experts.down_parts = down;
    model->names.renamings = older_names;
    if (config_real(config, "router_jitter_noise", 0, 0, 1) > 0)
        field_refuse(&config->fields, "router_jitter_noise",
                     "jitter is not supported; give --set router_jitter_noise=0" OTHER_MODELS);
}

static void read_dense_layers(Config *config, Decoder *model) {
    int32_t period = config_count(config, "decoder_sparse_step", 1, INT32_MAX);
    for (int32_t layer = 0; layer < model->layers; layer++)
        model->sparse[layer] = (layer + 1) % period == 0;
    const json_t *dense = config_find(config, "mlp_only_layers");
    bool valid = !dense || json_is_array(dense);
    for (size_t i = 0; i < json_array_size(dense); i++) {
        int32_t layer = json_id(json_array_get(dense, i));
        valid &= layer >= 0;
        if (layer >= 0 && layer < model->layers)
            model->sparse[layer] = false;
    }
    if (!valid)
        field_refuse(&config->fields, "mlp_only_layers", "must list the numbers of layers");
}

static void read_qwen_moe(Config *config, Defaults defaults, ExpertDefaults experts,
                          int32_t expert_width, Decoder *model) {
    defaults.vocabulary = 151936;
    defaults.positions = 32768;
    defaults.layers = 24;
    defaults.width = 2048;
    defaults.bos_token = defaults.eos_token = defaults.padding_token = NONE;
    decoder_read(config, defaults, model);
    if (config_flag(config, "use_sliding_window", false))
        decoder_read_window(config, 4096, model);
    read_experts(config, experts, model);
    model->experts.inner_width =
        config_count(config, "moe_intermediate_size", expert_width, MAX_SIZE);
    model->experts.renormalises = config_flag(config, "norm_topk_prob", false);
    read_dense_layers(config, model);
}

// Unlike in Qwen2, every other layer slides, and only among the first ones.
void qwen2_moe_read(Config *config, Decoder *model) {
    read_qwen_moe(config, (Defaults){.inner_width = 5632, .heads = 16, .kv_heads = 16},
                  (ExpertDefaults){ALL_EXPERTS, NULL, 60, 4, 1e-3}, 1408, model);
    model->experts.shared_width =
        config_count(config, "shared_expert_intermediate_size", 5632, MAX_SIZE);
    model->qkv_bias = config_flag(config, "qkv_bias", true);
    int32_t end = config_integer(config, "max_window_layers", 28, 0, INT32_MAX);
    for (int32_t layer = 0; layer < model->layers && layer < end; layer += 2)
        model->slides[layer] = true;
    decoder_read_layer_types(config, model);
}

void qwen3_moe_read(Config *config, Decoder *model) {
    read_qwen_moe(config, (Defaults){.inner_width = 6144, .kv_heads = 4},
                  (ExpertDefaults){ALL_EXPERTS, LOCAL_EXPERTS, 128, 8, 1e-3}, 768, model);
    decoder_read_attention_bias(config, model);
    decoder_slide(0, model);
    config_ignore(config, "max_window_layers");
    model->head_norm = HEAD_NORM_EACH;
}

void olmoe_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 50304,
                            .positions = 4096,
                            .layers = 16,
                            .width = 2048,
                            .inner_width = 2048,
                            .heads = 16,
                            .bos_token = NONE,
                            .eos_token = 50279,
                            .padding_token = 1,
                            .epsilon = 1e-5},
                 model);
    decoder_read_attention_bias(config, model);
    config_forbid(config, "clip_qkv", "clipping queries, keys and values is");
    model->head_norm = HEAD_NORM_WHOLE;
    read_experts(config, (ExpertDefaults){ALL_EXPERTS, LOCAL_EXPERTS, 64, 8, 1e-2}, model);
    model->experts.renormalises = config_flag(config, "norm_topk_prob", false);
}

// The softmax of the chosen logits is the softmax of all, renormalised.
void gpt_oss_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 201088,
                            .positions = 131072,
                            .layers = 36,
                            .width = 2880,
                            .inner_width = 2880,
                            .heads = 64,
                            .kv_heads = 8,
                            .head_size = 64,
                            .bos_token = NONE,
                            .eos_token = NONE,
                            .padding_token = NONE,
                            .epsilon = 1e-5},
                 model);
    model->qkv_bias = model->output_bias = config_flag(config, "attention_bias", true);
    model->sinks = true;
    decoder_read_window(config, 128, model);
    decoder_slide(2, model);
    decoder_read_layer_types(config, model);
    read_experts(config, (ExpertDefaults){LOCAL_EXPERTS, ALL_EXPERTS, 128, 4, 1e-3}, model);
    Experts *experts = &model->experts;
    experts->router = "router";
    experts->activation = ACTIVATION_CLAMPED;
    experts->linear.bias = experts->linear.inputs_first = true;
    experts->gate_up_parts = experts->down_parts = NULL;
    config_ignore(config, "hidden_act");
    config_ignore(config, "swiglu_limit");
    config_ignore(config, "experts_per_token");
}

static void read_recurrent_layers(Config *config, Decoder *model) {
    static const char *const recurrent[] = {"linear_attention", "mamba", "conv", NULL};
    static const char *const full[] = {FULL_ATTENTION, "attention", NULL};
    const json_t *types = config_find(config, "layer_types");
    int32_t period = 1;
    if (types)
        config_ignore(config, "full_attention_interval");
    else
        period = config_count(config, "full_attention_interval", 4, INT32_MAX);
    if (types && json_array_size(types) != (size_t)model->layers)
        field_refuse(&config->fields, "layer_types", "must list %d layers", model->layers);
    for (int32_t layer = 0; layer < model->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        model->recurrent[layer] = type ? text_is_among(type, recurrent) : (layer + 1) % period != 0;
        if (types && !model->recurrent[layer] && !(type && text_is_among(type, full)))
            field_refuse(&config->fields, "layer_types",
                         "only \"" FULL_ATTENTION
                         "\" and \"linear_attention\" are supported" OTHER_MODELS);
    }
}

static void read_delta_net(Config *config, DeltaNet *net) {
    net->key_heads = config_count(config, "linear_num_key_heads", 16, MAX_HEADS);
    net->value_heads = config_count(config, "linear_num_value_heads", 32, MAX_HEADS);
    net->key_size = config_count(config, "linear_key_head_dim", 128, MAX_DELTA_HEAD);
    net->value_size = config_count(config, "linear_value_head_dim", 128, MAX_DELTA_HEAD);
    net->window = config_count(config, "linear_conv_kernel_dim", 4, MAX_CONVOLUTION);
    if (net->value_heads % net->key_heads != 0)
        field_refuse(&config->fields, "linear_num_key_heads",
                     "its value, %d, must divide linear_num_value_heads, %d", net->key_heads,
                     net->value_heads);
}

static void read_qwen3_5(Config *config, Defaults defaults, Decoder *model) {
    defaults.vocabulary = 248320;
    defaults.positions = 32768;
    defaults.heads = 16;
    defaults.head_size = 256;
    defaults.bos_token = defaults.eos_token = defaults.padding_token = NONE;
    decoder_read(config, defaults, model);
    decoder_read_attention_bias(config, model);
    model->names.carried = "mtp.";
    model->norm.adds_one = model->gated = true;
    model->head_norm = HEAD_NORM_EACH;
    read_recurrent_layers(config, model);
    read_delta_net(config, &model->delta_net);
    if (model->activation != ACTIVATION_SILU)
        field_refuse(&config->fields, "hidden_act",
                     "the delta net's convolution supports only silu" OTHER_MODELS);
    config_ignore(config, "attn_output_gate");
    config_ignore(config, "mlp_only_layers");
    config_ignore(config, "mtp_num_hidden_layers");
}

void qwen3_5_read(Config *config, Decoder *model) {
    read_qwen3_5(config, (Defaults){.inner_width = 12288, .kv_heads = 4}, model);
}

void qwen3_5_moe_read(Config *config, Decoder *model) {
    read_qwen3_5(config,
                 (Defaults){.layers = 40, .width = 2048, .kv_heads = 2, .lacks_inner_width = true},
                 model);
    read_experts(config, (ExpertDefaults){ALL_EXPERTS, NULL, 256, 8, 1e-3}, model);
    model->experts.inner_width = config_count(config, "moe_intermediate_size", 512, MAX_SIZE);
    model->experts.shared_width =
        config_count(config, "shared_expert_intermediate_size", 512, MAX_SIZE);
}
