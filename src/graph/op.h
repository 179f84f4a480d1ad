// The operations that models are made of. The op table in op.c gives each one's operands, with
// their sizes and types; a "d" before a name there marks a gradient. A fused qkv row holds all
// queries, then all keys, then all values.
#pragma once

#include "graph/shape.h"

// These numbers are part of graph_hash, which checkpoints depend on, so a new op goes at the end.
typedef enum {
    // The token's row of `table`, plus the position's row of `position_table`. Here and in the
    // head, the rows of `chosen` stand in for those of the table that `chosen_ids` names.
    OP_EMBED,
    OP_EMBED_BACKWARD,
    // x·weight + bias. With `total_width`, it is `addend` plus scale·x·weight in the columns from
    // `column` on, as if OP_ADD had followed; the backward ops then read those columns of dy.
    // With `experts`, weight and bias are stacks, and each expert's serve its own run of rows.
    OP_LINEAR,
    OP_LINEAR_BACKWARD,
    OP_LINEAR_WEIGHT_BACKWARD,
    // sum = op_scale·dropout(x) + residual, and out = norm(sum). The statistics are the mean or 0,
    // and 1 / the standard deviation.
    OP_NORM,
    OP_NORM_BACKWARD,
    OP_ACTIVATION,
    OP_ACTIVATION_BACKWARD,
    OP_GLU, // activation(gate)·up, where x holds gate and then up
    OP_GLU_BACKWARD,
    // RMSNorm of each query and key head in a fused qkv, or with `kv_heads` 0 of each head in any
    // tensor. An absent weight is all ones.
    OP_QK_NORM,
    OP_QK_NORM_BACKWARD,
    // It rotates the queries and keys of a fused qkv by their slot's position. With `kv_heads` 0,
    // it rotates a tensor of queries or of keys alone.
    OP_ROPE,
    OP_ROPE_BACKWARD,
    // Without `separate_qkv`, k and v are absent, q is the fused qkv, and so it is with their
    // gradients. A device lays out log_sums as it likes. A head's sink is one more logit in its
    // softmax, which has no value.
    OP_ATTENTION,
    OP_ATTENTION_BACKWARD,
    // It adds each target's terms to the sums of `loss`; see LossSum. The gradients are those
    // of the total times StepSettings.gradient_scale.
    OP_HEAD_LOSS,
    OP_HEAD_LOGITS, // a row for each slot that has a target, up to op_logit_rows
    OP_ADD,         // a (or zeros), plus scale·b in the columns from `column` on
    OP_SCALE,       // scale·(`out_width` of x's columns, from `column` on)
    OP_DROPOUT,     // its own backward op
    // Each target's log-probability, or with `scores` its logit, and 0 where there is no target.
    OP_HEAD_VALUES,
    OP_HEAD_VALUES_BACKWARD,
    // As OP_HEAD_LOSS, with the term -log sigmoid(scale·(margin - reference)) for each pair.
    OP_PAIR_LOSS,
    // It puts each slot's key and value into the cache, at its position in the sequence that its
    // `example` numbers, and attends to that sequence up to there. See device/attention.h.
    OP_CACHED_ATTENTION,
    // OP_NORM's sum without the norm, times `factor`, a parameter that is never trained. `out` is
    // the sum in the run's precision.
    OP_RESIDUAL,
    OP_RESIDUAL_BACKWARD,
    OP_GROUP_QKV, // makes a fused qkv of a row in which each head has its query, key and value
    OP_GROUP_QKV_BACKWARD,
    // It chooses each token's most probable experts, and sorts all those choices by expert. `ends`
    // says where each expert's run of them ends, and `load` counts those that are not padding's.
    OP_ROUTE,
    OP_ROUTE_BACKWARD,
    OP_DISPATCH, // copies each token to the rows of its choices
    // The sum of a token's rows, each times its weight, plus sigmoid(gate)·shared. An absent weight
    // or gate stands for a factor of 1.
    OP_COMBINE,
    OP_COMBINE_BACKWARD,
    // Adds a layer's load, and then each expert's sum of probabilities, to earlier layers'.
    OP_TALLY,
    OP_TALLY_BACKWARD,
    // A tally's auxiliary loss: experts · Σ (mean load · mean probability). The gradient is that of
    // the loss times `scale`, the micro-batch's targets and StepSettings.balance_scale.
    OP_BALANCE,
    OP_SPLIT_GATES, // takes the gates out of a fused qkv, in which one follows each query head
    OP_SPLIT_GATES_BACKWARD,
    OP_GATE, // x·activation(gate), where that is SiLU or the sigmoid
    OP_GATE_BACKWARD,
    // SiLU of each column's causal convolution over `window` tokens of one example. A filter's last
    // element is for the token itself. In generation, a slot goes on with the sequence that its
    // `example` numbers, and a sequence's slots lie together and in order. Its state is its latest
    // `window` inputs, the oldest first, and counts as zeros at position 0.
    OP_CONVOLVE,
    OP_CONVOLVE_BACKWARD,
    // The gated delta rule. x has `kv_heads` queries and as many keys of `head_size`, and then
    // `heads` values of `value_size`. Neighbouring values share a query and a key, which are
    // divided by √(their squares' sum + 1e-6), and the query by √head_size. `gates` has each head's
    // b, then its a. A head's state S [head_size, value_size] is zeros before position 0, and then
    //   S ← exp(-exp(log_rate)·softplus(a + bias))·S;  S ← S + sigmoid(b)·k·(v - Sᵀk)ᵀ;  out = Sᵀq
    // Generation keeps S, with slots as for OP_CONVOLVE.
    OP_DELTA_RULE,
    OP_DELTA_RULE_BACKWARD,
    OP_KIND_COUNT
} OpKind;

typedef enum {
    // Each target's weight times: its cross entropy, plus StepSettings.z_loss times the logits'
    // squared log-sum-exp.
    LOSS_TOTAL,
    LOSS_CROSS_ENTROPY,
    LOSS_CORRECT, // counts the targets with the greatest logit, or the pairs above their reference
    LOSS_SUM_COUNT
} LossSum;

typedef enum { NORM_LAYER, NORM_RMS } NormKind;

typedef enum {
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU_ERF,
    ACTIVATION_RELU,
    ACTIVATION_SILU,
    ACTIVATION_SIGMOID, // for OP_GATE alone
    // For OP_GLU alone, whose gates and ups then alternate. With the gate at most GLU_LIMIT, and up
    // within ± that, it gives gate·sigmoid(1.702·gate)·(up + 1).
    ACTIVATION_CLAMPED,
} ActivationKind;

enum { GLU_LIMIT = 7 };

// device/rope.h has each kind's frequencies.
typedef enum { ROPE_PLAIN, ROPE_LINEAR, ROPE_YARN, ROPE_LONG } RopeKind;

typedef struct {
    float theta;
    float factor; // of the scaling. ROPE_PLAIN has llama3's, with the next three, unless this is 0.
    float low, high; // where the blend begins and ends: llama3's two factors, or YaRN's two pairs
    float original_length;
    RopeKind kind;
    int32_t unrotated;   // the elements at a head's end that pass unchanged
    int32_t still_pairs; // the last pairs, whose frequency is 0
    const float
        *divisors;      // ROPE_LONG: [short or long, pairs]; in host memory, which the graph owns
    float amplitude;    // of the sines and cosines; 0 for 1
    float query_growth; // queries grow by this times ln(1 + ⌊position / original_length⌋)
    bool interleaved;   // a pair is two neighbours, and not half of the rotated elements apart
} Rope;

enum { NF4_MOST_PARTS = 3 }; // q, k and v

enum { MAX_EXPERTS = 4096, MAX_CONVOLUTION = 8, MAX_DELTA_HEAD = 256 };

// One of a token's choices, and its place among all that are sorted by expert and then by token.
typedef struct {
    int32_t expert, row;
} Route;

// A backward op has the attributes of its forward op.
typedef struct {
    int64_t width, out_width;
    int64_t vocabulary, positions; // embedding, head; cached attention: a sequence's room
    bool has_padding_token;        // embedding: looking this one up gives its row no gradient
    int32_t padding_token;
    bool inputs_first; // linear: the weight is [in, out] (GPT-2), not [out, in]
    bool fp32;         // add, scale: all operands are fp32; linear: its output is
    bool separate_qkv; // attention: q, k and v are three tensors
    bool scores;       // head's values: they are logits, without the softmax
    bool adds_one;     // norms: they multiply by 1 + weight
    NormKind norm;
    float epsilon;
    ActivationKind activation;
    int32_t heads, kv_heads, head_size;
    int32_t window; // a query sees this many keys, itself included; 0 for all
    Rope rope;
    float scale; // of attention scores; of add and scale; of a pair's margin; see also op_scale
    float cap;   // unless 0, attention's scaled scores or the logits become cap·tanh(x / cap)
    int64_t column;
    int64_t total_width; // linear: that of the tensor that it adds to, or 0
    float dropout;       // the probability of dropping an element of x, or an attention weight
    // In forward order, norms, residuals and attentions count up from 0, and dropout ops down from
    // LAST_DROPOUT_SITE, so that adding those changes no other mask.
    uint32_t dropout_site;
    const int32_t *chosen_ids; // embedding, head: ascending; in host memory, which the graph owns
    int32_t chosen_count;
    int32_t first_token; // embedding: that of the table's first row. It passes over other tokens.
    int32_t sequences;   // in every op of a plan that generates, the most at once; otherwise 0
    // linear: zeros, or the weight is in NF4. These are then the outputs of each parameter in it,
    // whose blocks begin anew. Only a lone parameter may be [in, out], or a stack.
    int32_t nf4_rows[NF4_MOST_PARTS];
    int32_t experts, choices; // of a router: all, and those of each token
    int32_t copies;           // linear, glu, add, scale: a token has so many rows; 0 for 1
    int32_t expert;           // linear in NF4: the one matrix of a stack that is used
    int32_t value_size;       // delta rule
    bool renormalises;        // route: a token's weights add up to 1
} OpAttributes;

enum { LAST_DROPOUT_SITE = 0xffff };
enum { OP_MAX_INPUTS = 8, OP_MAX_OUTPUTS = 4, OP_MAX_BACKWARD = 2 };

typedef enum {
    OPERAND_ACTIVATION, // per token, in the run's precision
    OPERAND_FP32,       // per token
    OPERAND_EITHER,     // per token, in fp32 if the attribute `fp32` is set
    OPERAND_SAVED,      // per token, in fp32, and has no gradient: only the backward op reads it
    OPERAND_PARAMETER,  // fixed, in the run's precision, unless it is a matrix in NF4
    OPERAND_GRADIENT,   // a parameter's: fixed, in fp32, and may be added to
    OPERAND_FIXED_FP32,
    OPERAND_SUM,
    OPERAND_STATE, // fixed, in the run's precision; an output that the op changes in place
    OPERAND_FP32_STATE,
    OPERAND_INDICES,       // per token, in int32
    OPERAND_FIXED_INDICES, // in int32
} OperandForm;

// An operand's elements, in terms of its op's attributes.
typedef enum {
    DIM_NONE,
    DIM_ONE,
    DIM_TWO,
    DIM_LOSS_SUMS,
    DIM_WIDTH,
    DIM_TWO_WIDTHS,
    DIM_OUT_WIDTH,
    DIM_BIAS,   // out_width, or none with a total_width
    DIM_ADDEND, // total_width
    DIM_TOTAL,  // total_width if there is one, or else out_width
    DIM_MATRIX,
    DIM_LOGITS,         // [op_logit_rows, vocabulary]
    DIM_TABLE,          // [vocabulary, width]
    DIM_POSITION_TABLE, // [positions, width]
    DIM_CHOSEN,         // [chosen_count, width]
    DIM_HEADS,
    DIM_HEAD,
    DIM_ALL_HEADS,
    DIM_QKV,
    DIM_Q,
    DIM_KV,
    DIM_CACHE,
    DIM_EXPERTS,
    DIM_TALLY,
    DIM_CHOICES,
    DIM_ROUTES,
    DIM_CHOICE_ROWS, // [choices, width]
    DIM_GATED_QKV,
    DIM_FILTERS, // [width, window]
    DIM_HISTORY, // [sequences, window, width]
    DIM_DELTA_QKV,
    DIM_DELTA_GATES,
    DIM_DELTA_VALUES,
    DIM_DELTA_STATE, // [sequences, heads, head_size, value_size]
} OperandSize;

typedef enum {
    PRESENT_ALWAYS,
    PRESENT_MAYBE,
    PRESENT_WITH_FIRST_OUTPUT,
    PRESENT_IF_SIZED, // exactly when the attributes give it elements
} Presence;

// What an op requires of one input or output. It is zeroed for a slot that the op does not use.
typedef struct {
    const char *name;
    OperandForm form;
    OperandSize size;
    Presence presence;
    bool is_report; // an output that the host reads after each micro-batch of a step
} OperandRule;

// Where a backward op's input comes from, in terms of its forward op.
typedef struct {
    enum { FROM_NOWHERE, FROM_INPUT, FROM_OUTPUT, FROM_OUTPUT_GRADIENT } place;
    int32_t slot;
} OperandSource;

typedef struct {
    OpKind kind;
    OperandSource inputs[OP_MAX_INPUTS];
    int32_t output_count;
    int32_t outputs[OP_MAX_OUTPUTS]; // the forward input that each is the gradient of
} BackwardRule;

// Kernels must allow this output to lie exactly on this input.
typedef struct {
    bool allowed;
    int32_t output, input;
} InPlace;

// This input, if it is present, is added to the first output, and so has that output's gradient.
typedef struct {
    bool exists;
    int32_t input;
} Addend;

typedef struct {
    const char *name;
    OperandRule inputs[OP_MAX_INPUTS], outputs[OP_MAX_OUTPUTS];
    // Says what is wrong with attributes that kernels cannot follow, or gives NULL. May be NULL.
    const char *(*find_fault)(const OpAttributes *attributes);
    // A token's FLOPs in matmuls, in rows of `length`; NULL for none. Only needed work counts
    // (attention's causal half). In the head, each gradient that is present costs this again,
    // but for that of chosen rows.
    double (*flops)(const OpAttributes *attributes, int64_t length);
    BackwardRule backward[OP_MAX_BACKWARD];
    Addend addend;
    bool makes_gradients; // its outputs after the first are its inputs' gradients
    InPlace in_place;
} OpDescription;

const OpDescription *op_describe(OpKind kind);

// The shape has no elements if the op has no such operand.
TensorShape operand_shape(const OperandRule *rule, const OpAttributes *attributes);

static inline bool operand_is_required(const OperandRule *rule, const OpAttributes *attributes) {
    return (rule->presence == PRESENT_ALWAYS || rule->presence == PRESENT_IF_SIZED) &&
           operand_shape(rule, attributes).elements > 0;
}

static inline bool operand_is_state(OperandForm form) {
    return form == OPERAND_STATE || form == OPERAND_FP32_STATE;
}

// These work by chunks of targets, so that logits never exist whole.
static inline bool op_is_chunked_head(OpKind kind) {
    return kind == OP_HEAD_LOSS || kind == OP_HEAD_VALUES || kind == OP_HEAD_VALUES_BACKWARD;
}

// The factor on the x of a norm or a residual, and on the head's logits, where 0 stands for 1.
HOST_DEVICE static inline float op_scale(const OpAttributes *attributes) {
    return attributes->scale != 0 ? attributes->scale : 1;
}

// What a norm adds to its weight, which is zeros if absent. Adding -0 changes no bit.
HOST_DEVICE static inline float op_weight_offset(const OpAttributes *attributes,
                                                 const void *weight) {
    return attributes->adds_one || !weight ? 1.0F : -0.0F;
}

HOST_DEVICE static inline int32_t op_rope_pairs(const OpAttributes *attributes) {
    return (attributes->head_size - attributes->rope.unrotated) / 2;
}

static inline bool op_is_quantized(const OpAttributes *attributes) {
    return attributes->nf4_rows[0] > 0;
}

// The width of a linear op's output, and of its backward ops' dy.
static inline int64_t op_total_width(const OpAttributes *attributes) {
    return attributes->total_width ? attributes->total_width : attributes->out_width;
}

HOST_DEVICE static inline int64_t op_copies(const OpAttributes *attributes) {
    return attributes->copies ? attributes->copies : 1;
}

// The matrices in a linear op's weight.
static inline int64_t op_matrices(const OpAttributes *attributes) {
    return attributes->experts ? attributes->experts : 1;
}

// The width of the delta rule's x.
HOST_DEVICE static inline int64_t op_delta_width(const OpAttributes *attributes) {
    return 2 * (int64_t)attributes->kv_heads * attributes->head_size +
           (int64_t)attributes->heads * attributes->value_size;
}

static inline int64_t op_logit_rows(const OpAttributes *attributes) {
    return attributes->sequences > 1 ? attributes->sequences : 1;
}

HOST_DEVICE static inline int64_t op_qkv_width(const OpAttributes *attributes) {
    return ((int64_t)attributes->heads + 2 * (int64_t)attributes->kv_heads) * attributes->head_size;
}
