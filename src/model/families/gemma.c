// Reads the configs of the four generations of Gemma.
#include "model/families/decoder_config.h"
#include "model/wrapper.h"

#include <math.h>
#include <stdio.h>

#define BIDIRECTIONAL "use_bidirectional_attention"

static void read_any_gemma(Config *config, Defaults defaults, Decoder *model) {
    defaults.head_size = 256;
    defaults.bos_token = 2;
    defaults.eos_token = 1;
    defaults.padding_token = 0;
    defaults.tied = true;
    defaults.activation = "gelu_pytorch_tanh";
    decoder_read(config, defaults, model);
    decoder_read_attention_bias(config, model);
    model->embedding_scale = (float)sqrt(model->width);
    model->norm.adds_one = true;
    const char *sides = json_text(config->fields.object, BIDIRECTIONAL);
    if (!sides || strcmp(sides, "vision") != 0) // among images alone
        config_forbid(config, BIDIRECTIONAL, "attention to later tokens is");
}

void gemma_read(Config *config, Decoder *model) {
    read_any_gemma(config,
                   (Defaults){.vocabulary = 256000,
                              .positions = 8192,
                              .layers = 28,
                              .width = 3072,
                              .inner_width = 24576,
                              .heads = 16,
                              .kv_heads = 16},
                   model);
    config_ignore(config, "hidden_activation");
}

// From Gemma 2 on, each branch has a norm on either side, and most layers slide.
static void read_later_gemma(Config *config, Defaults defaults, int32_t window, int32_t period,
                             Decoder *model) {
    defaults.width = 2304;
    defaults.inner_width = 9216;
    defaults.heads = 8;
    defaults.kv_heads = 4;
    defaults.activation_field = "hidden_activation";
    read_any_gemma(config, defaults, model);
    config_ignore(config, "hidden_act");
    model->names.after_attention = "post_attention_layernorm";
    model->names.before_mlp = "pre_feedforward_layernorm";
    model->names.after_mlp = "post_feedforward_layernorm";
    decoder_read_window(config, window, model);
    decoder_slide(period, model);
    decoder_read_layer_types(config, model);
}

static float read_attention_scale(Config *config) {
    return (float)(1 / sqrt(config_count(config, "query_pre_attn_scalar", 256, MAX_SIZE)));
}

void gemma2_read(Config *config, Decoder *model) {
    Defaults defaults = {.vocabulary = 256000, .positions = 8192, .layers = 26};
    read_later_gemma(config, defaults, 4096, 2, model);
    model->attention_scale = read_attention_scale(config);
    model->attention_cap = config_cap(config, "attn_logit_softcapping", 50);
    model->logit_cap = config_cap(config, "final_logit_softcapping", 30);
}

// transformers never applies the cap on attention here, nor in a wrapper that on the logits.
void gemma3_read(Config *config, Decoder *model) {
    Defaults defaults = {.vocabulary = 262208, .positions = 131072, .layers = 26};
    read_later_gemma(config, defaults, 4096, decoder_read_period(config, 6), model);
    model->head_norm = HEAD_NORM_EACH;
    model->attention_scale = read_attention_scale(config);
    config_ignore(config, "attn_logit_softcapping");
    if (wrapper_of(config->fields.object))
        config_ignore(config, "final_logit_softcapping");
    else
        model->logit_cap = config_cap(config, "final_logit_softcapping", 0);
}

static Heads read_layer_heads(Fields *layer, const char *kv_field, const char *size_field,
                              const Decoder *model, Heads heads) {
    heads.head_size = (int32_t)field_integer(layer, size_field, heads.head_size, 2, MAX_SIZE);
    if (heads.head_size % 2 != 0)
        field_refuse(layer, size_field, "RoPE needs an even size");
    if (kv_field)
        heads.kv_heads = (int32_t)field_integer(layer, kv_field, heads.kv_heads, 1, MAX_HEADS);
    if (model->heads % heads.kv_heads != 0 && kv_field)
        field_refuse(layer, kv_field, "must divide num_attention_heads, %d", model->heads);
    return heads;
}

// Gives one layer's entry, or NULL. Its number may have leading zeros.
static const json_t *layer_entry(const json_t *entries, int32_t layer) {
    for (int digits = 1; digits <= 5; digits++) {
        char key[16];
        snprintf(key, sizeof key, "%0*d", digits, layer);
        if (json_object_get(entries, key))
            return json_object_get(entries, key);
    }
    return NULL;
}

// transformers needs all layers of a type to have the same heads.
static void read_per_layer_config(Config *config, Decoder *model) {
    Fields *top = &config->fields;
    const json_t *entries = config_find(config, PER_LAYER_CONFIG);
    const Heads usual = model->by_type[LAYER_FULL];
    bool seen[LAYER_TYPE_COUNT] = {false}, understood = !entries || json_is_object(entries);
    size_t used = 0;
    for (int32_t layer = 0; layer < model->layers; layer++) {
        Fields own = {layer_entry(entries, layer), top->file, PER_LAYER_CONFIG, top->status,
                      top->error};
        Heads heads = read_layer_heads(&own, "num_key_value_heads", "head_dim", model, usual);
        top->status = own.status;
        int known = !!field_find(&own, "head_dim") + !!field_find(&own, "num_key_value_heads");
        Heads *of_type = &model->by_type[model->slides[layer]];
        bool alike = heads.head_size == of_type->head_size && heads.kv_heads == of_type->kv_heads;
        understood &=
            (size_t)known == json_object_size(own.object) && (alike || !seen[model->slides[layer]]);
        seen[model->slides[layer]] = true;
        *of_type = heads;
        used += own.object != NULL;
    }
    if (!understood || used != json_object_size(entries))
        field_refuse(top, PER_LAYER_CONFIG,
                     "it may only give head_dim and num_key_value_heads to the model's layers, "
                     "alike in all those of one type" OTHER_MODELS);
}

// The two older fields count only where there is no "per_layer_config".
static void read_full_heads(Config *config, Decoder *model) {
    bool keys_are_values = config_flag(config, "attention_k_eq_v", false);
    Heads *full = &model->by_type[LAYER_FULL];
    if (json_object_get(config->fields.object, PER_LAYER_CONFIG)) {
        config_ignore(config, "global_head_dim");
        config_ignore(config, "num_global_key_value_heads");
        read_per_layer_config(config, model);
    } else {
        config_find(config, "num_global_key_value_heads");
        full->head_size = config_count(config, "global_head_dim", 512, MAX_SIZE);
        *full =
            read_layer_heads(&config->fields, keys_are_values ? "num_global_key_value_heads" : NULL,
                             "global_head_dim", model, *full);
    }
    full->keys_are_values = keys_are_values;
}

static void read_sharing_layers(Config *config, Decoder *model) {
    model->sharing_layers = config_integer(config, "num_kv_shared_layers", 0, 0, model->layers);
    bool has_keys[LAYER_TYPE_COUNT] = {false};
    for (int32_t layer = 0; layer < model->layers; layer++) {
        has_keys[model->slides[layer]] |= layer < model->layers - model->sharing_layers;
        if (!has_keys[model->slides[layer]])
            field_refuse(&config->fields, "num_kv_shared_layers",
                         "layer %d then has no earlier layer of its type to share with", layer);
    }
    bool doubled = config_flag(config, "use_double_wide_mlp", false);
    model->sharing_inner_width = (doubled ? 2 : 1) * model->inner_width;
}

static void read_layer_inputs(Config *config, Decoder *model) {
    const char *name = "vocab_size_per_layer_input";
    model->layer_input_width =
        config_integer(config, "hidden_size_per_layer_input", 256, 0, MAX_SIZE);
    model->layer_input_vocabulary = config_integer(config, name, 262144, 0, MAX_SIZE);
    if (model->layer_input_width > 0 && model->layer_input_vocabulary < model->facts.vocabulary)
        field_refuse(&config->fields, name,
                     "each of the %d tokens needs a per-layer embedding, and none can be added; "
                     "train one of the tokenizer's unused tokens instead",
                     (int32_t)model->facts.vocabulary);
}

void gemma4_read(Config *config, Decoder *model) {
    Defaults defaults = {.vocabulary = 262144, .positions = 131072, .layers = 30};
    read_later_gemma(config, defaults, 512, 6, model);
    config_forbid(config, "enable_moe_block", "experts are");
    model->slides[model->layers - 1] = false; // whatever the config says
    model->norm.adds_one = false;
    model->head_norm = HEAD_NORM_AND_VALUES;
    model->attention_scale = 1;
    model->logit_cap = config_cap(config, "final_logit_softcapping", 0);
    model->layer_scalar = true;
    read_full_heads(config, model);
    read_sharing_layers(config, model);
    read_layer_inputs(config, model);
}
