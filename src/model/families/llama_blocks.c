// Reads the configs of the families whose block is Llama's: Mistral, Qwen, Granite and SmolLM3.
#include "model/families/decoder_config.h"
#include "model/wrapper.h"

void llama_read(Config *config, Decoder *model) {
    decoder_read(config, (Defaults){.bos_token = 1, .eos_token = 2, .padding_token = NONE}, model);
    decoder_read_attention_bias(config, model);
    model->mlp_bias = config_flag(config, "mlp_bias", false);
}

// transformers takes a "mistral" with layer_types for a "ministral", unless it is in a wrapper.
void mistral_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.positions = 131072,
                            .inner_width = 14336,
                            .kv_heads = 8,
                            .bos_token = 1,
                            .eos_token = 2,
                            .padding_token = NONE},
                 model);
    decoder_read_window(config, 4096, model);
    decoder_slide(0, model);
    const json_t *object = config->fields.object;
    if (!wrapper_of(object) || strcmp(json_text(object, "model_type"), "mistral") != 0)
        decoder_read_layer_types(config, model);
}

void ministral3_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 131072,
                            .positions = 262144,
                            .layers = 34,
                            .inner_width = 14336,
                            .kv_heads = 8,
                            .head_size = config_is_null(config, "head_dim") ? 0 : 128,
                            .bos_token = 1,
                            .eos_token = 2,
                            .padding_token = 11,
                            .epsilon = 1e-5},
                 model);
    decoder_read_window(config, 0, model);
    decoder_slide(0, model);
}

static void read_qwen(Config *config, int32_t head_size, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 151936,
                            .positions = 32768,
                            .inner_width = 22016,
                            .kv_heads = 32,
                            .head_size = head_size,
                            .bos_token = NONE,
                            .eos_token = NONE,
                            .padding_token = NONE},
                 model);
    if (config_flag(config, "use_sliding_window", false))
        decoder_read_window(config, 4096, model);
    int32_t first = config_integer(config, "max_window_layers", 28, 0, INT32_MAX);
    for (int32_t layer = first; layer < model->layers; layer++)
        model->slides[layer] = true;
    decoder_read_layer_types(config, model);
}

void qwen2_read(Config *config, Decoder *model) {
    read_qwen(config, 0, model);
    model->qkv_bias = true;
}

void qwen3_read(Config *config, Decoder *model) {
    read_qwen(config, 128, model);
    decoder_read_attention_bias(config, model);
    model->head_norm = HEAD_NORM_EACH;
}

void granite_read(Config *config, Decoder *model) {
    llama_read(config, model);
    model->embedding_scale = (float)config_factor(config, "embedding_multiplier", 1);
    model->attention_scale = (float)config_factor(config, "attention_multiplier", 1);
    model->residual_scale = (float)config_factor(config, "residual_multiplier", 1);
    model->logit_scale = (float)(1 / config_factor(config, "logits_scaling", 1));
}

// Despite its name, "no_rope_layers" has 1 for a layer with RoPE.
static void read_unrotated_layers(Config *config, Decoder *model) {
    int32_t period = config_count(config, "no_rope_layer_interval", 4, INT32_MAX);
    const json_t *listed = config_find(config, "no_rope_layers");
    if (listed)
        config_ignore(config, "no_rope_layer_interval");
    for (int32_t layer = 0; layer < model->layers; layer++) {
        int32_t rotates =
            listed ? json_id(json_array_get(listed, (size_t)layer)) : (layer + 1) % period;
        if (rotates < 0)
            field_refuse(&config->fields, "no_rope_layers", "must list 0 or 1 for %d layers",
                         model->layers);
        model->unrotated[layer] = rotates == 0;
    }
}

void smollm3_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 128256,
                            .positions = 32768,
                            .layers = 36,
                            .width = 2048,
                            .heads = 16,
                            .kv_heads = 4,
                            .bos_token = 128000,
                            .eos_token = 128001,
                            .padding_token = 128004,
                            .tied = true},
                 model);
    decoder_read_attention_bias(config, model);
    model->mlp_bias = config_flag(config, "mlp_bias", false);
    read_unrotated_layers(config, model);
    if (config_flag(config, "use_sliding_window", false))
        decoder_read_window(config, 0, model);
    memcpy(model->slides, model->unrotated, sizeof model->slides);
    decoder_read_layer_types(config, model);
}
