// The layers that families are assembled from. Each opens a module of the given name, which holds
// its parameters and its op. Linear layers and tables obey the builder's tuning.
#pragma once

#include "graph/builder.h"

// This is what goes from one layer to the next. The residual stream is scale·dropout(h) + residual,
// but that sum is left to the next norm, which forms it on its way.
typedef struct {
    int32_t h;        // NONE if the residual is all of it
    int32_t residual; // NONE before the first norm
    float scale;      // 0 for 1
    float dropout;
} Hidden;

// These add a parameter to the current module. A matrix is named "weight", and a buffer is one
// number that is never trained.
int32_t layer_matrix(Builder *builder, int64_t rows, int64_t columns, float init_std);
int32_t layer_vector(Builder *builder, const char *name, int64_t width, float value);
int32_t layer_buffer(Builder *builder, const char *name, float value);

// `shape` gives vocabulary, width and positions. `position_table` may be NONE.
int32_t layer_embedding(Builder *builder, const char *name, OpAttributes shape, float init_std,
                        int32_t position_table);

typedef struct {
    NormKind kind;
    float epsilon;
    bool bias;
    bool adds_one; // to its weight, which therefore starts at 0
} Norm;

// Returns the normalised sum, and the sum as the new residual.
Hidden layer_norm(Builder *builder, const char *name, Hidden x, Norm norm);

// Returns the sum as both, times the buffer `factor` unless that is NONE. It opens no module.
Hidden layer_residual(Builder *builder, Hidden x, int32_t factor);

typedef struct {
    bool bias;
    bool inputs_first; // the weight is [in, out]
    float init_std;
} Linear;

int32_t layer_linear(Builder *builder, const char *name, int32_t x, int64_t out_width,
                     Linear linear);

typedef struct {
    const char *name;
    int64_t out_width;
} Projection;

enum { MAX_PROJECTIONS = 3 };

// Computes several [out, in] layers on one input as one matmul. They keep their own names in files,
// so this one stays in the current module, and `name` only names the parameter groups. Layers of
// which only some are frozen get a matmul each.
int32_t layer_fused_linear(Builder *builder, const char *name, int32_t x, const Projection *parts,
                           int32_t count, Linear linear);

// What all the layers of one block's experts share.
typedef struct {
    int32_t experts, choices;
    int32_t ends; // OP_ROUTE's
} Routing;

typedef struct {
    const char *name;         // of the weight; the bias has "_bias" after it
    const char *const *parts; // as in Parameter
    const char *adapter;      // what goes before an adapter's names: "" or ends with a dot
} StackedNames;

bool layer_stack_has_adapter(Builder *builder, StackedNames names);

// Gives each of x's rows its expert's layer. The parameters lie in the current module.
int32_t layer_stacked_linear(Builder *builder, StackedNames names, int32_t x, int64_t out_width,
                             Linear linear, Routing routing);

typedef struct {
    int64_t vocabulary;
    float init_std;
    bool tied;        // it reads the embedding's table
    float scale, cap; // of the logits, as in OpAttributes; a score head has neither
} Head;

// Adds "lm_head", or "score" if the tuning's objective scores, and declares the graph's outputs:
// that objective's loss, the targets' values and, without scores, the logits.
void layer_head(Builder *builder, int32_t x, Head head);
