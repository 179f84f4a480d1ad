// The one shape that Llama, Mistral, Qwen2 and Qwen3 share. Only their configs differ.
#pragma once

#include "graph/builder.h"
#include "model/config.h"

typedef struct {
    ModelFacts facts;
    int32_t padding_token; // or NONE
    int32_t layers;
    int32_t width, inner_width;
    int32_t heads, kv_heads, head_size;
    Rope rope;
    float epsilon;
    float attention_dropout;
    float init_std;
    bool qkv_bias, output_bias, mlp_bias;
    bool qk_norm;
    int32_t window;            // 0 for none
    bool windowed[MAX_LAYERS]; // the layers that use it
} Llama;

void llama_graph(Builder *builder, const Llama *model);
