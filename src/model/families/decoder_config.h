// Reads what the decoder's families share of their configs. A field that one family obeys is
// ignored in the others, as transformers ignores it.
#pragma once

#include "model/families/decoder.h"

// These stand in for the fields that a config leaves out. A zero is Llama's default.
typedef struct {
    int32_t vocabulary, positions, layers, width, inner_width, heads;
    int32_t kv_heads, head_size;                 // 0 to work them out from the other fields
    bool lacks_inner_width;                      // no layer has a plain MLP
    bool has_plain_heads;                        // those two have no fields
    int32_t bos_token, eos_token, padding_token; // these are always given, as an id or NONE
    bool tied;
    double epsilon;
    const char *epsilon_field, *activation_field, *activation;
} Defaults;

// Describes a Llama without biases or windows, of the config's sizes.
void decoder_read(Config *config, Defaults defaults, Decoder *model);

// Reads "attention_bias", which all four of attention's layers follow.
void decoder_read_attention_bias(Config *config, Decoder *model);

// Reads "sliding_window". Null is none, and so is a fallback of 0.
void decoder_read_window(Config *config, int32_t fallback, Decoder *model);

// Makes all layers slide but each `period`th, or all of them for a period of 0.
void decoder_slide(int32_t period, Decoder *model);

// Reads "sliding_window_pattern", the period of the layers, unless "layer_types" overrules it.
int32_t decoder_read_period(Config *config, int32_t fallback);

// Lets "layer_types" overrule which layers slide. The window must have been read.
void decoder_read_layer_types(Config *config, Decoder *model);

// Has the family describe its decoder, reads its RoPE, and builds it if the config is valid.
void decoder_build(Builder *builder, Config *config, const Family *family);

// Each family's reader.
FamilyReader llama_read, mistral_read, ministral3_read, qwen2_read, qwen3_read, granite_read;
FamilyReader smollm3_read;
FamilyReader gemma_read, gemma2_read, gemma3_read, gemma4_read;
FamilyReader phi3_read, glm4_read, olmo2_read, olmo3_read, gpt_neox_read, cohere2_read;
FamilyReader mixtral_read, qwen2_moe_read, qwen3_moe_read, olmoe_read, gpt_oss_read;
FamilyReader qwen3_5_read, qwen3_5_moe_read;
