// The gated delta rule's order of kernels, and those that work on each token alone: the norms and
// gates before the recurrences, and their gradients afterwards. See delta.cuh.
#include "device/cuda/kernels/delta.cuh"

namespace {

template <typename T> __device__ float input_at(const Delta &delta, int slot, int64_t index) {
    return widen(static_cast<const T *>(delta.launch.inputs[slot])[index]);
}

template <typename T>
__device__ void set_output(const Delta &delta, int slot, int64_t index, float value) {
    if (delta.launch.outputs[slot])
        narrow(static_cast<T *>(delta.launch.outputs[slot])[index], value);
}

__device__ float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

// Warps take `units` [tokens, kv_heads, q or k] in order. The backward op turns the gradient that
// has replaced a unit into dx.
template <typename T, bool Backward> __global__ void units_kernel(Delta delta) {
    const OpAttributes &attributes = delta.launch.attributes;
    int64_t index = thread_index() / WARP, token = index / (2 * attributes.kv_heads);
    if (token >= token_count(&delta.launch))
        return;
    int lane = static_cast<int>(threadIdx.x % WARP), size = attributes.head_size;
    bool is_key = index % 2;
    int64_t head = index / 2 % attributes.kv_heads + (is_key ? attributes.kv_heads : 0);
    int64_t first = token * op_delta_width(&attributes) + head * size;
    float *unit = delta.units + index * delta.key_size;
    float squares = 0, along = 0;
#pragma unroll 4
    for (int i = lane; i < size; i += WARP) {
        float x = input_at<T>(delta, 0, first + i);
        squares += x * x;
        if (Backward)
            along += x * unit[i];
    }
    squares = join_lanes(squares, Plus{}) + 1e-6F;
    float factor = 1 / sqrtf(is_key ? squares : squares * static_cast<float>(size));
    if constexpr (Backward) {
        along = join_lanes(along, Plus{}) / squares;
        for (int i = lane; i < size; i += WARP)
            set_output<T>(delta, 0, first + i,
                          factor * (unit[i] - along * input_at<T>(delta, 0, first + i)));
    } else {
        for (int i = lane; i < delta.key_size; i += WARP)
            unit[i] = i < size ? factor * input_at<T>(delta, 0, first + i) : 0;
    }
}

struct RawGate {
    int64_t b_at, a_at; // in gates and dgates
    float b, log_decay;
    float slope; // of log_decay by a
};

template <typename T> __device__ RawGate read_gate(const Delta &delta, int64_t token, int head) {
    int heads = delta.launch.attributes.heads;
    int64_t b_at = 2 * token * heads + head, a_at = b_at + heads;
    float rate = expf(input_at<T>(delta, 2, head));
    float a = input_at<T>(delta, 1, a_at) + input_at<T>(delta, 3, head);
    float softplus = a > 20 ? a : log1pf(expf(a));
    return {b_at, a_at, input_at<T>(delta, 1, b_at), -rate * softplus, -rate * sigmoid(a)};
}

template <typename T> __global__ void gates_kernel(Delta delta) {
    Place place = place_in_rows_of<1>(delta.launch.attributes.heads);
    if (place.row >= token_count(&delta.launch))
        return;
    RawGate gate = read_gate<T>(delta, place.row, static_cast<int>(place.column));
    bool is_start = delta.launch.slots[place.row].position == 0;
    delta.gates[thread_index()] = {is_start ? 0 : expf(gate.log_decay), sigmoid(gate.b)};
}

// Warps take [tokens, heads] in order, and make the gradients of the values and the gates.
template <typename T> __global__ void gates_backward_kernel(Delta delta) {
    const OpAttributes &attributes = delta.launch.attributes;
    int64_t index = thread_index() / WARP, token = index / attributes.heads;
    if (token >= token_count(&delta.launch))
        return;
    int lane = static_cast<int>(threadIdx.x % WARP), bands = delta.key_size / CUDA_DELTA_BAND;
    int head = static_cast<int>(index % attributes.heads);
    float beta = delta.gates[index].beta, dbeta = 0;
    for (int j = lane; j < attributes.value_size; j += WARP) {
        int64_t at = delta.values_at(token, head) + j;
        dbeta += delta.dupdates[at] * delta.misses[at];
        set_output<T>(delta, 0, delta.inputs_at(token, head) + j, beta * delta.dupdates[at]);
    }
    dbeta = join_lanes(dbeta, Plus{});
    static_assert(MAX_DELTA_HEAD / CUDA_DELTA_BAND <= WARP, "each band has a lane");
    bool counts = lane < bands && delta.launch.slots[token].position > 0;
    float dlog_decay = join_lanes(counts ? delta.dlog_decays[index * bands + lane] : 0, Plus{});
    if (lane > 0)
        return;
    RawGate gate = read_gate<T>(delta, token, head);
    set_output<T>(delta, 1, gate.b_at, dbeta * beta * sigmoid(-gate.b));
    set_output<T>(delta, 1, gate.a_at, dlog_decay * gate.slope);
    delta.rate_terms[index] = dlog_decay * gate.log_decay;
    delta.bias_terms[index] = dlog_decay * gate.slope;
}

Delta divide_workspace(const OpLaunch *launch) {
    CudaDeltaScratch at =
        cuda_delta_scratch(launch->kind, &launch->attributes, token_count(launch));
    float *floats = static_cast<float *>(launch->workspace);
    return {*launch,
            cuda_delta_key_size(&launch->attributes),
            floats,
            reinterpret_cast<DeltaGate *>(floats + at.gates),
            floats + at.misses,
            floats + at.dupdates,
            floats + at.states,
            floats + at.dstates,
            floats + at.dlog_decays,
            floats + at.rate_terms,
            floats + at.bias_terms};
}

template <typename T> void start_delta_rule(cudaStream_t stream, const OpLaunch *launch) {
    Delta delta = divide_workspace(launch);
    int64_t tokens = token_count(launch), heads = launch->attributes.heads;
    int64_t units = tokens * launch->attributes.kv_heads * 2;
    launch_threads(stream, units_kernel<T, false>, units * WARP, delta);
    launch_threads(stream, gates_kernel<T>, tokens * heads, delta);
    scan_delta_rule(stream, delta);
    if (launch->kind == OP_DELTA_RULE)
        return;
    differentiate_delta_chunks(stream, delta);
    launch_threads(stream, units_kernel<T, true>, units * WARP, delta);
    launch_threads(stream, gates_backward_kernel<T>, tokens * heads * WARP, delta);
    sum_parts(stream, launch, 2, delta.rate_terms, tokens, heads);
    sum_parts(stream, launch, 3, delta.bias_terms, tokens, heads);
}

} // namespace

void cuda_delta_rule(cudaStream_t stream, const OpLaunch *launch) {
    with_packs_of<1>(launch->type, [&](auto packs) {
        start_delta_rule<typename decltype(packs)::Element>(stream, launch);
    });
}
