// The GPU's loops over the bodies of the causal convolution. A thread takes one pack of columns
// through a run of tokens, and blocks along y have the runs.
#include "device/cuda/kernels/bodies.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace {

enum { THREADS = BLOCK / 2, WIDE_WINDOW = 4 };

// Wide packs serve one window, since the taps of the longest would not fit in registers.
template <typename P> __device__ int window_of(const OpLaunch &launch) {
    return P::size > 1 ? WIDE_WINDOW : launch.attributes.window;
}

// A union, because a vector cannot be made without a value.
template <typename P> union Taps {
    using Body = Bodies<P::size>;
    static constexpr int room = P::size > 1 ? int{WIDE_WINDOW} : int{MAX_CONVOLUTION};
    typename Body::Tap all[room];

    __device__ Taps(const OpLaunch &launch, int64_t column) {
        const auto *filters = static_cast<const typename P::Element *>(launch.inputs[1]);
        int window = window_of<P>(launch);
#pragma unroll
        for (int back = 0; back < room; back++) {
            auto weight = [&](int i) {
                return back < window ? widen(filters[Body::filter_index(column + i, window, back)])
                                     : 0.0F;
            };
            all[back] = {Body::each(weight), 0.0F, 0.0F};
        }
    }
};

__device__ Range own_run(const OpLaunch &launch) {
    int64_t tokens = token_count(&launch);
    return {tokens * blockIdx.y / gridDim.y, tokens * (blockIdx.y + 1) / gridDim.y};
}

template <typename P, bool Generates>
__global__ void __launch_bounds__(THREADS) convolve_kernel(OpLaunch launch) {
    int64_t column = thread_index() * P::size;
    if (column >= launch.attributes.width)
        return;
    Taps<P> taps(launch, column);
    Range run = own_run(launch);
    for (int64_t token = run.begin; token < run.end; token++)
        Bodies<P::size>::convolve(span_of_pack<P>(launch, token, column), taps.all,
                                  window_of<P>(launch), Generates);
}

// It is a launch of its own, since a sequence's first slots may be in another block's run.
template <typename P> __global__ void renew_history_kernel(OpLaunch launch) {
    Place place = place_in_rows_of<P::size>(launch.attributes.width);
    if (place.row < token_count(&launch))
        Bodies<P::size>::renew_history(span_of_pack<P>(launch, place.row, place.column),
                                       window_of<P>(launch));
}

// The workspace gets each run's part of dfilters.
template <typename P>
__global__ void __launch_bounds__(THREADS) convolve_backward_kernel(OpLaunch launch) {
    using Body = Bodies<P::size>;
    int64_t column = thread_index() * P::size, width = launch.attributes.width;
    if (column >= width)
        return;
    int window = window_of<P>(launch);
    Taps<P> taps(launch, column);
    Range run = own_run(launch);
    int64_t end = size_min(run.end + window - 1, token_count(&launch));
    for (int64_t token = end - 1; token >= run.begin; token--)
        Body::convolve_backward(span_of_pack<P>(launch, token, column), taps.all, window,
                                token < run.end);
    if (!launch.outputs[1])
        return;
    float *part = static_cast<float *>(launch.workspace) + blockIdx.y * width * window;
#pragma unroll
    for (int back = 0; back < taps.room; back++) {
#pragma unroll
        for (int i = 0; i < P::size; i++)
            if (back < window)
                part[Body::filter_index(column + i, window, back)] = taps.all[back].dweight[i];
    }
}

template <typename P> void start_convolution(cudaStream_t stream, const OpLaunch *launch) {
    const OpAttributes &attributes = launch->attributes;
    int64_t tokens = token_count(launch), runs = cuda_column_parts(tokens);
    int64_t packs = attributes.width / P::size;
    dim3 block = extent(threads_for(packs, THREADS));
    dim3 grid = extent(divide_up(packs, block.x), runs);
    if (launch->kind == OP_CONVOLVE_BACKWARD) {
        launch_kernel(stream, convolve_backward_kernel<P>, grid, block, *launch);
        sum_parts(stream, launch, 1, static_cast<const float *>(launch->workspace), runs,
                  attributes.width * attributes.window);
    } else if (attributes.sequences > 0) {
        launch_kernel(stream, convolve_kernel<P, true>, grid, block, *launch);
        launch_threads(stream, renew_history_kernel<P>, tokens * packs, *launch);
    } else {
        launch_kernel(stream, convolve_kernel<P, false>, grid, block, *launch);
    }
}

} // namespace

void cuda_convolve(cudaStream_t stream, const OpLaunch *launch) {
    const OpAttributes &attributes = launch->attributes;
    bool wide = attributes.window == WIDE_WINDOW && allow_wide(launch, {attributes.width});
    with_packs(launch->type, wide,
               [&](auto packs) { start_convolution<decltype(packs)>(stream, launch); });
}
