// Activations and SwiGLU, forward and backward.
#include "device/cuda/kernels/packs.cuh"

namespace {

struct Point {
    float value, slope;
};

// Of x·σ(u), where u is a function of x.
__device__ Point gated(float x, float u, float u_slope) {
    float sigmoid = __fdividef(1, 1 + exponential(-u));
    return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * u_slope};
}

__device__ Point silu(float x) {
    return gated(x, x, 1);
}

// (1 + tanh u) / 2 = σ(2u)
__device__ Point gelu_tanh(float x) {
    constexpr float linear = 1.5957691216057308F; // 2·sqrt(2/π)
    constexpr float cubic = linear * 0.044715F;
    return gated(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
}

__device__ Point gelu_erf(float x) {
    float below = 0.5F + 0.5F * erff(x * 0.7071067811865476F);
    return {x * below, below + x * 0.3989422804014327F * exponential(-0.5F * x * x)};
}

__device__ Point relu(float x) {
    return {x <= 0 ? 0 : x, x > 0 ? 1.0F : 0.0F}; // a NaN stays one
}

template <bool Slopes, int N, typename Function>
__device__ Floats<N> apply(Floats<N> x, Function function) {
#pragma unroll
    for (int i = 0; i < N; i++)
        x[i] = Slopes ? function(x[i]).slope : function(x[i]).value;
    return x;
}

template <bool Slopes, int N> __device__ Floats<N> activate(ActivationKind kind, Floats<N> x) {
    switch (kind) {
    case ACTIVATION_GELU_TANH:
        return apply<Slopes>(x, gelu_tanh);
    case ACTIVATION_GELU_ERF:
        return apply<Slopes>(x, gelu_erf);
    case ACTIVATION_RELU:
        return apply<Slopes>(x, relu);
    default:
        return apply<Slopes>(x, silu);
    }
}

template <typename P> __global__ void activation_kernel(OpLaunch launch) {
    int64_t index = thread_index() * P::size;
    if (index >= token_count(launch) * launch.attributes.width)
        return;
    ActivationKind kind = launch.attributes.activation;
    if (launch.kind == OP_ACTIVATION) {
        P::store(launch.outputs[0], index, activate<false>(kind, P::load(launch.inputs[0], index)));
    } else {
        auto dy = P::load(launch.inputs[0], index), x = P::load(launch.inputs[1], index);
        P::store(launch.outputs[0], index, dy * activate<true>(kind, x));
    }
}

template <typename P> __global__ void swiglu_kernel(OpLaunch launch) {
    int64_t width = launch.attributes.width;
    Place place = place_in_rows_of<P::size>(width);
    if (place.row >= token_count(launch))
        return;
    int64_t at_y = place.row * width + place.column;
    int64_t at_gate = at_y + place.row * width, at_up = at_gate + width;
    if (launch.kind == OP_SWIGLU) {
        auto gate = P::load(launch.inputs[0], at_gate), up = P::load(launch.inputs[0], at_up);
        P::store(launch.outputs[0], at_y, apply<false>(gate, silu) * up);
    } else {
        auto dy = P::load(launch.inputs[0], at_y);
        auto gate = P::load(launch.inputs[1], at_gate), up = P::load(launch.inputs[1], at_up);
        P::store(launch.outputs[0], at_gate, dy * apply<true>(gate, silu) * up);
        P::store(launch.outputs[0], at_up, dy * apply<false>(gate, silu));
    }
}

} // namespace

void cuda_activation(cudaStream_t stream, const OpLaunch *launch) {
    int64_t count = token_count(*launch) * launch->attributes.width;
    with_packs(launch->type, allow_wide(launch, {count}), [&](auto packs) {
        launch_threads(stream, activation_kernel<decltype(packs)>, count / packs.size, *launch);
    });
}

void cuda_swiglu(cudaStream_t stream, const OpLaunch *launch) {
    int64_t width = launch->attributes.width;
    with_packs(launch->type, allow_wide(launch, {width}), [&](auto packs) {
        launch_threads(stream, swiglu_kernel<decltype(packs)>,
                       token_count(*launch) * width / packs.size, *launch);
    });
}
