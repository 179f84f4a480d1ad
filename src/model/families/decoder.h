// The one decoder that serves every family but GPT-2. A family describes it by filling this in.
#pragma once

#include "model/families/mixers.h"
#include "model/family.h"

// The modules' names in transformers. They also say which modules there are: one that may be NULL
// is then left out.
typedef struct {
    const char *root, *embedding, *final_norm;
    const char *attention, *output;
    const char *qkv; // one layer that is fused in the files too; NULL for q_proj, k_proj and v_proj
    const char *up;  // likewise for gate_proj and up_proj; or the only layer of an MLP without gate
    const char *down;
    // The norms on either side of each branch, inside the residual. Each may be NULL.
    const char *before_attention, *after_attention, *before_mlp, *after_mlp;
    const Renaming *renamings; // as in Graph
    const char *carried;       // a module in the files that is never read, as in Graph; or NULL
} DecoderNames;

typedef enum { LAYER_FULL, LAYER_SLIDING, LAYER_TYPE_COUNT } LayerType;

// What may differ between full and sliding layers.
typedef struct {
    int32_t kv_heads, head_size;
    Rope rope;
    bool keys_are_values; // there is no v_proj: values are the keys before their norm
} Heads;

typedef enum {
    HEAD_NORM_NONE,
    HEAD_NORM_EACH,       // of each query and key head
    HEAD_NORM_WHOLE,      // of all queries, and of all keys
    HEAD_NORM_AND_VALUES, // as HEAD_NORM_EACH, and of each value head without a weight
} HeadNorm;

struct Decoder {
    ModelFacts facts;
    DecoderNames names;
    int32_t padding_token; // or NONE
    int32_t layers, width;
    Norm norm;
    float init_std;
    bool parallel; // both branches read the block's input; without `before_mlp`, through one norm

    int32_t heads;
    Heads by_type[LAYER_TYPE_COUNT];
    int32_t window;             // of sliding layers; 0 for none
    bool slides[MAX_LAYERS];    // the sliding layers
    bool unrotated[MAX_LAYERS]; // the layers without RoPE
    HeadNorm head_norm;
    bool qkv_bias, output_bias;
    bool qkv_by_head;       // in `names.qkv`, each head has its query, key and value in turn
    int32_t sharing_layers; // the last so many read the latest keys and values of their type
    bool gated;             // q_proj also makes a gate for each head's output
    bool sinks;

    bool recurrent[MAX_LAYERS]; // the layers with the delta net in place of attention
    DeltaNet delta_net;

    bool sparse[MAX_LAYERS]; // the layers with experts in place of the MLP
    Experts experts;

    int32_t inner_width, sharing_inner_width; // the second is that of the sharing layers
    ActivationKind activation;
    bool ungated, mlp_bias;

    // Each layer may have an embedding of its own, which gates a third branch.
    int32_t layer_input_width, layer_input_vocabulary;
    bool layer_scalar; // a block's output is multiplied by a stored number

    // A scale of 0 stands for 1, or in attention for 1 / √head_size. A cap of 0 is none.
    float embedding_scale, residual_scale, attention_scale, logit_scale;
    float attention_cap, logit_cap;
    float embedding_dropout, attention_dropout, residual_dropout;
};

void decoder_graph(Builder *builder, const Decoder *model);
