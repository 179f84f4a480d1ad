// What the kernels of the gated delta rule share. With D for the gradient of the state S, a token
// does this to one head, where q and k are normalised:
//
//   forwards                        backwards
//   S ← decay·S                     D ← D + q·dyᵀ          dq = (S after the token)·dy
//   miss = v - Sᵀk                  dupdate = Dᵀk          dv = beta·dupdate
//   update = beta·miss              dk = D·update - (S decayed)·dv
//   S ← S + k·updateᵀ               D ← D - k·dvᵀ          dlog_decay = Σ D∘(S decayed)
//   y = Sᵀq                         D ← decay·D
//
// Neither S nor D depends on the other, and nor does one column on another, so delta_scan.cu runs
// both at once, by columns. Once the misses and dupdates are known, no element depends on another.
// So delta_chunks.cu can make S and D again by rows, in all chunks at once, for the other sums.
#pragma once

#include "device/cuda/kernels/reduce.cuh"

// A warp is PARTS runs of NEIGHBOURS lanes. Neighbours read the same shared memory, which it then
// serves to them at once.
enum { PARTS = 8, NEIGHBOURS = WARP / PARTS };

__device__ inline int own_part() {
    return static_cast<int>(threadIdx.x % WARP / NEIGHBOURS);
}

struct alignas(8) DeltaGate {
    float decay; // 0 at position 0
    float beta;
};

struct Delta {
    OpLaunch launch;
    int key_size;       // padded
    float *units;       // [tokens, kv_heads, q or k, key_size]; their gradients replace them
    DeltaGate *gates;   // [tokens, heads]
    float *misses;      // [tokens, heads, value_size]. From here on, only for the backward op.
    float *dupdates;    // likewise
    float *states;      // [chunks, heads, value_size, key_size]: S before each chunk
    float *dstates;     // likewise, D after each chunk
    float *dlog_decays; // [tokens, heads, bands]
    float *rate_terms;  // [tokens, heads], of dlog_rates
    float *bias_terms;  // likewise, of dbiases

    __device__ float *units_of(int64_t token, int kv_head) const {
        return units + (token * launch.attributes.kv_heads + kv_head) * 2 * key_size;
    }

    // The index of a head's first value in y, dy, the misses and the dupdates.
    __device__ int64_t values_at(int64_t token, int head) const {
        return (token * launch.attributes.heads + head) * launch.attributes.value_size;
    }

    // Likewise in x and dx.
    __device__ int64_t inputs_at(int64_t token, int head) const {
        const OpAttributes &attributes = launch.attributes;
        return (token + 1) * op_delta_width(&attributes) -
               int64_t{attributes.heads - head} * attributes.value_size;
    }

    // The index of a column in the states and the dstates, for the chunk that has this token.
    __device__ int64_t column_at(int64_t token, int head, int column) const {
        return (values_at(token / CUDA_DELTA_CHUNK, head) + column) * key_size;
    }
};

// Makes y, and any sequences' states. For the backward op it makes the misses, dupdates, states
// and dstates.
void scan_delta_rule(cudaStream_t stream, const Delta &delta);

// Makes the gradients of the units, and the dlog_decays.
void differentiate_delta_chunks(cudaStream_t stream, const Delta &delta);
