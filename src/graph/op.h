// The operations that models are made of, and the table that describes them.
//
// Activations are row-major [tokens, width]. They and the weights have the run's precision unless
// marked fp32; a weight's gradient is always fp32. "d" marks a gradient, "?" what may be absent.
// `width` and `out_width` are the attributes of those names, and
// qkv = (heads + 2·kv_heads)·head_size: all queries, then all keys, then all values.
#pragma once

#include "base/floats.h"

#include <stdbool.h>

typedef enum {
    // table [vocabulary, width], position_table? [positions, width] → y
    OP_EMBED,
    // dy → dtable?, dposition_table?
    OP_EMBED_BACKWARD,
    // x [width], weight, bias? → y [out_width]
    OP_LINEAR,
    // dy, weight → dx
    OP_LINEAR_BACKWARD,
    // dy, x? (present with dweight) → dweight?, dbias?
    OP_LINEAR_WEIGHT_BACKWARD,
    // x, residual? fp32, gain, bias? → y = norm(sum), sum fp32 = dropout(x) + residual,
    //                                  statistics fp32 [2] (mean or 0, reciprocal deviation)
    OP_NORM,
    // dy, dsum? fp32, sum, statistics, gain → dx?, dresidual? fp32, dgain?, dbias?
    OP_NORM_BACKWARD,
    // x → y
    OP_ACTIVATION,
    // dy, x → dx
    OP_ACTIVATION_BACKWARD,
    // x [2·width]: gate, then up → y [width] = silu(gate)·up
    OP_SWIGLU,
    // dy, x → dx
    OP_SWIGLU_BACKWARD,
    // x [qkv], query_gain [head_size], key_gain → y: RMSNorm of each query and key head
    OP_QK_NORM,
    // dy, x, query_gain, key_gain → dx?, dquery_gain?, dkey_gain?
    OP_QK_NORM_BACKWARD,
    // x [qkv] → y: queries and keys rotated by their slot's position
    OP_ROPE,
    // dy → dx
    OP_ROPE_BACKWARD,
    // x [qkv] → y [heads·head_size], log_sums fp32 [heads] (laid out as the device likes)
    OP_ATTENTION,
    // dy, x, y, log_sums → dx
    OP_ATTENTION_BACKWARD,
    // x, weight [vocabulary, width] → loss, dx?, dweight?
    // Adds each target's cross entropy to `loss`, an ExactSum. The gradients are those of the
    // loss times StepSettings.gradient_scale.
    OP_HEAD_LOSS,
    // x, weight → logits fp32 [vocabulary], of the pass's last slot alone
    OP_HEAD_LOGITS,
    // a? [width], b [out_width] → y = a (or zeros), plus scale·b in the columns from `column` on
    OP_ADD,
    // x [width] → y [out_width] = scale·(x's columns from `column` on)
    OP_SCALE,
    // x → y = dropout(x). It is its own backward op.
    OP_DROPOUT,
    OP_KIND_COUNT
} OpKind;

typedef enum { NORM_LAYER, NORM_RMS } NormKind;

typedef enum {
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU_ERF,
    ACTIVATION_RELU,
    ACTIVATION_SILU,
} ActivationKind;

typedef struct {
    float theta;
    float factor; // of llama3 scaling, which the next three belong to; 0 for none
    float low_frequency_factor, high_frequency_factor, original_length;
} Rope;

// A backward op has the attributes of its forward op.
typedef struct {
    int64_t width, out_width;
    int64_t vocabulary, positions; // embedding, head
    bool has_padding_token;        // embedding: looking this one up gives its row no gradient
    int32_t padding_token;
    bool inputs_first; // linear: the weight is [in, out] (GPT-2), not [out, in]
    bool fp32;         // add, scale: all operands are fp32
    NormKind norm;
    float epsilon;
    ActivationKind activation;
    int32_t heads, kv_heads, head_size;
    int32_t window; // a query sees this many keys, itself included; 0 for all
    Rope rope;
    float scale; // of attention scores; of add and scale
    int64_t column;
    float dropout; // rate: of a norm's or a dropout's x; of attention probabilities
    // In forward order, norms and attentions count up from 0, and dropout ops down from
    // LAST_DROPOUT_SITE, so that adding those changes no other mask.
    uint32_t dropout_site;
} OpAttributes;

enum { LAST_DROPOUT_SITE = 0xffff };
enum { OP_MAX_INPUTS = 5, OP_MAX_OUTPUTS = 4, OP_MAX_BACKWARD = 2 };

typedef struct {
    int64_t width;
    bool fp32;
} TensorShape;

// Where a backward op's operand comes from, in terms of its forward op.
typedef struct {
    enum { FROM_NOWHERE, FROM_INPUT, FROM_OUTPUT, FROM_OUTPUT_GRADIENT } place;
    int32_t slot;
    bool for_first_output; // read only if the backward op's first output is wanted
} OperandSource;

typedef struct {
    OpKind kind;
    OperandSource inputs[OP_MAX_INPUTS];
    int32_t output_count;
    int32_t outputs[OP_MAX_OUTPUTS]; // the forward input that each is the gradient of
} BackwardRule;

typedef struct {
    const char *name;
    // Forward ops: how many outputs, their names, and the shape rule.
    int32_t output_count;
    const char *output_names[OP_MAX_OUTPUTS];
    TensorShape (*output_shape)(const OpAttributes *attributes, int32_t slot);
    // A token's FLOPs in matrix products, in rows of `length`; NULL for none. Only needed work
    // counts (attention's causal half). `outputs` is how many of the op's outputs are present.
    double (*flops)(const OpAttributes *attributes, int64_t length, int32_t outputs);
    BackwardRule backward[OP_MAX_BACKWARD];
    bool passes_gradient; // the first input's gradient is the output's
    bool ends_graph;      // makes the loss and, as further outputs, its inputs' gradients
    // Kernels must allow this output to lie exactly on this input.
    struct {
        bool allowed;
        int32_t output, input;
    } in_place;
} OpDescription;

const OpDescription *op_describe(OpKind kind);

static inline int64_t op_qkv_width(const OpAttributes *attributes) {
    return ((int64_t)attributes->heads + 2 * (int64_t)attributes->kv_heads) * attributes->head_size;
}
