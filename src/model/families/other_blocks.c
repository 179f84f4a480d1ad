// Reads the configs of the families with blocks of their own: Phi-3, GLM-4, OLMo, GPT-NeoX and
// Cohere.
#include "model/families/decoder_config.h"

void phi3_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 32064,
                            .positions = 4096,
                            .width = 3072,
                            .inner_width = 8192,
                            .bos_token = 1,
                            .eos_token = 32000,
                            .padding_token = 32000,
                            .epsilon = 1e-5},
                 model);
    model->names.qkv = "qkv_proj";
    model->names.up = "gate_up_proj";
    model->residual_dropout = config_dropout(config, "resid_pdrop", 0);
    config_ignore(config, "embd_pdrop"); // which transformers never applies
    decoder_read_window(config, 0, model);
    decoder_slide(0, model);
}

void glm4_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 151552,
                            .positions = 131072,
                            .layers = 40,
                            .inner_width = 13696,
                            .kv_heads = 2,
                            .head_size = 128,
                            .bos_token = NONE,
                            .eos_token = 151329,
                            .padding_token = 151329,
                            .epsilon = 1.5625e-7},
                 model);
    model->names.up = "gate_up_proj";
    model->names.after_attention = "post_self_attn_layernorm";
    model->names.after_mlp = "post_mlp_layernorm";
    model->qkv_bias = config_flag(config, "attention_bias", true);
}

void olmo2_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 50304,
                            .bos_token = NONE,
                            .eos_token = 50279,
                            .padding_token = 1,
                            .epsilon = 1e-5},
                 model);
    decoder_read_attention_bias(config, model);
    model->names.before_attention = model->names.before_mlp = NULL;
    model->names.after_attention = "post_attention_layernorm";
    model->names.after_mlp = "post_feedforward_layernorm";
    model->head_norm = HEAD_NORM_WHOLE;
}

void olmo3_read(Config *config, Decoder *model) {
    olmo2_read(config, model);
    decoder_read_window(config, 4096, model);
    decoder_slide(4, model);
    decoder_read_layer_types(config, model);
}

void gpt_neox_read(Config *config, Decoder *model) {
    static const Renaming renamings[] = {{"lm_head.", "embed_out."}, {NULL, NULL}};
    decoder_read(config,
                 (Defaults){.vocabulary = 50432,
                            .layers = 44,
                            .width = 6144,
                            .inner_width = 24576,
                            .heads = 64,
                            .has_plain_heads = true,
                            .bos_token = 0,
                            .eos_token = 2,
                            .padding_token = NONE,
                            .epsilon = 1e-5,
                            .epsilon_field = "layer_norm_eps",
                            .activation = "gelu"},
                 model);
    if (model->width % model->heads != 0)
        field_refuse(&config->fields, "hidden_size",
                     "must be a multiple of num_attention_heads, %d", model->heads);
    model->names = (DecoderNames){.root = "gpt_neox",
                                  .embedding = "embed_in",
                                  .final_norm = "final_layer_norm",
                                  .attention = "attention",
                                  .output = "dense",
                                  .qkv = "query_key_value",
                                  .up = "dense_h_to_4h",
                                  .down = "dense_4h_to_h",
                                  .before_attention = "input_layernorm",
                                  .before_mlp = "post_attention_layernorm",
                                  .renamings = renamings};
    model->padding_token = NONE; // its embedding is trained like any other
    model->norm.kind = NORM_LAYER;
    model->norm.bias = model->mlp_bias = model->ungated = model->qkv_by_head = true;
    model->qkv_bias = model->output_bias = config_flag(config, "attention_bias", true);
    model->parallel = config_flag(config, "use_parallel_residual", true);
    model->embedding_dropout = model->residual_dropout =
        config_dropout(config, "hidden_dropout", 0);
}

void cohere2_read(Config *config, Decoder *model) {
    decoder_read(config,
                 (Defaults){.vocabulary = 256000,
                            .positions = 8192,
                            .layers = 40,
                            .width = 8192,
                            .inner_width = 22528,
                            .heads = 64,
                            .bos_token = 5,
                            .eos_token = 255001,
                            .padding_token = 0,
                            .tied = true,
                            .epsilon = 1e-5,
                            .epsilon_field = "layer_norm_eps"},
                 model);
    decoder_read_attention_bias(config, model);
    model->names.before_mlp = NULL;
    model->parallel = true;
    model->norm.kind = NORM_LAYER;
    model->logit_scale = (float)config_factor(config, "logit_scale", 0.0625);
    decoder_read_window(config, 4096, model);
    decoder_slide(decoder_read_period(config, 4), model);
    decoder_read_layer_types(config, model);
    for (int32_t layer = 0; layer < model->layers; layer++)
        model->unrotated[layer] = !model->slides[layer] || model->window == 0;
}
