// The workspace of the delta rule's CUDA kernels. kernels/delta.cuh says what each array holds.
#pragma once

#include "base/size.h"
#include "graph/op.h"
#include "graph/target.h"

enum {
    CUDA_DELTA_CHUNK = 128, // tokens between the states that the backward op keeps
    CUDA_DELTA_BAND = 16,   // rows of a state that one block takes through a chunk
    CUDA_DELTA_LEAST_KEYS = 32,
};

// Queries, keys and a state's rows are padded with zeros to a size that has a kernel.
static inline int32_t cuda_delta_key_size(const OpAttributes *attributes) {
    int32_t size = CUDA_DELTA_LEAST_KEYS;
    while (size < attributes->head_size)
        size *= 2;
    return size;
}

// Offsets in floats. The workspace starts with the units, and a forward op's ends with the gates.
typedef struct {
    int64_t gates, misses, dupdates, states, dstates, dlog_decays, rate_terms, bias_terms, end;
} CudaDeltaScratch;

static inline CudaDeltaScratch cuda_delta_scratch(OpKind kind, const OpAttributes *attributes,
                                                  int64_t tokens) {
    int64_t line = BUFFER_ALIGNMENT / 4, keys = cuda_delta_key_size(attributes);
    int64_t heads = attributes->heads, kept = kind == OP_DELTA_RULE_BACKWARD ? tokens : 0;
    int64_t numbers = round_up(kept * heads, line), values = numbers * attributes->value_size;
    int64_t states = divide_up(kept, CUDA_DELTA_CHUNK) * heads * attributes->value_size * keys;
    CudaDeltaScratch at;
    at.gates = tokens * attributes->kv_heads * 2 * keys;
    at.misses = at.gates + round_up(2 * tokens * heads, line);
    at.dupdates = at.misses + values;
    at.states = at.dupdates + values;
    at.dstates = at.states + states;
    at.dlog_decays = at.dstates + states;
    at.rate_terms = at.dlog_decays + numbers * (keys / CUDA_DELTA_BAND);
    at.bias_terms = at.rate_terms + numbers;
    at.end = at.bias_terms + numbers;
    return at;
}

static inline int64_t cuda_delta_scratch_bytes(OpKind kind, const OpAttributes *attributes,
                                               int64_t rows, int64_t length) {
    return 4 * cuda_delta_scratch(kind, attributes, rows * length).end;
}
