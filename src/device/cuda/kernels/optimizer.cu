// The gradient's norm and clipping, the GPU's loop over the optimizer's update, and the start of
// Muon's iteration.
#include "device/clipping.h"
#include "device/cuda/kernels/bodies.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace {

enum {
    SQUARES_BLOCK = 128,
    SQUARES_LANES = SQUARES_BLOCK / WIDE,
    MOST_SQUARES_BLOCKS = 2048,
};

template <typename P>
__global__ void add_squares_kernel(const void *gradient, int64_t count, bool wide,
                                   const StepSettings *settings, ExactSum *sum) {
    __shared__ ExactSum of_block;
    for (unsigned word = threadIdx.x; word < EXACT_SUM_WORDS; word += blockDim.x)
        of_block.words[word] = 0;
    __syncthreads();
    float scale = settings ? settings->inverse_loss_scale : 1;
    ExactTerm pending = {0, 0}; // terms mostly fall in the word of the one before
    int64_t step = int64_t{gridDim.x} * blockDim.x * WIDE, lane = threadIdx.x % WARP;
    for (int64_t index = thread_index() * WIDE; index - lane * WIDE < count; index += step) {
        Floats<WIDE> values;
        if (wide && index + WIDE <= count) {
            values = P::load(gradient, index);
        } else {
#pragma unroll
            for (int i = 0; i < WIDE; i++)
                values[i] =
                    index + i < count
                        ? widen(static_cast<const typename P::Element *>(gradient)[index + i])
                        : 0;
        }
        float squares = 0;
#pragma unroll
        for (int i = 0; i < WIDE; i++)
            squares = fmaf(values[i] * scale, values[i] * scale, squares);
        ExactTerm term = exact_term(join_lanes(squares, Plus{}, SQUARES_LANES));
        if (lane % SQUARES_LANES != 0)
            continue;
        if (term.word != pending.word) {
            add_atomically(&of_block, pending);
            pending = {term.word, 0};
        }
        pending.amount += term.amount;
    }
    add_atomically(&of_block, pending);
    __syncthreads();
    for (unsigned word = threadIdx.x; word < EXACT_SUM_WORDS; word += blockDim.x)
        add_atomically(sum, {word, of_block.words[word]});
}

__global__ void decide_clipping_kernel(const ExactSum *squares, const ExactSum *loss,
                                       const StepSettings *settings, Clipping *clipping) {
    *clipping = clipping_decide(exact_sum_value(squares), exact_sum_value(loss), settings);
}

template <typename P, DataType State>
__global__ void update_kernel(UpdateLaunch launch, Range range) {
    int64_t index = range.begin + thread_index() * P::size;
    if (index < range.end)
        Bodies<P::size>::update_elements(&launch, P::type, State, {index, index + P::size});
}

template <int N, bool Rounds> __global__ void convert_kernel(ConvertLaunch launch, Range range) {
    int64_t index = range.begin + thread_index() * N;
    if (index < range.end)
        Bodies<N>::convert_elements(&launch, Rounds, {index, index + N});
}

__global__ void starting_factor_kernel(Iteration iteration, const StepSettings *settings) {
    *iteration.factor = starting_factor(iteration.squares, iteration.gain, settings);
}

template <typename P>
__global__ void start_iteration_kernel(OrthogonaliseLaunch launch, Iteration iteration) {
    Place at = place_in_rows_of<P::size>(launch.columns);
    if (at.row < launch.rows)
        P::store(iteration.start.data, at.row * iteration.start.stride + at.column,
                 P::load(launch.direction, at.row * launch.columns + at.column) *
                     *iteration.factor);
}

// Calls `start` with wide packs for as many of `count` elements as they can take, and with packs of
// one for the rest.
template <int N, typename Start> void cover(DataType type, bool wide, int64_t count, Start start) {
    int64_t split = wide ? count / N * N : 0;
    with_packs_of<N>(type, [&](auto packs) { start(packs, Range{0, split}); });
    with_packs_of<1>(type, [&](auto packs) { start(packs, Range{split, count}); });
}

// A pack is 16 bytes of each array of state.
template <DataType State> void start_update(cudaStream_t stream, const UpdateLaunch *launch) {
    bool wide = allow_wide({launch->gradient, launch->master, launch->first_moment,
                            launch->second_moment, launch->weights, launch->direction});
    constexpr int size = State == TYPE_FP32 ? WIDE / 2 : WIDE;
    cover<size>(launch->type, wide, launch->count, [&](auto packs, Range range) {
        launch_threads(stream, update_kernel<decltype(packs), State>,
                       range_size(range) / packs.size, *launch, range);
    });
}

} // namespace

void cuda_add_squares(cudaStream_t stream, const void *gradient, DataType type, int64_t count,
                      const StepSettings *settings, ExactSum *sum) {
    with_packs_of<WIDE>(type, [&](auto packs) {
        launch_threads(stream, add_squares_kernel<decltype(packs)>,
                       size_min(divide_up(count, WIDE), int64_t{MOST_SQUARES_BLOCKS} * BLOCK),
                       gradient, count, allow_wide({gradient}), settings, sum);
    });
}

void cuda_decide_clipping(cudaStream_t stream, const ExactSum *squares, const ExactSum *loss,
                          const StepSettings *settings, Clipping *clipping) {
    launch_kernel(stream, decide_clipping_kernel, extent(1), extent(1), squares, loss, settings,
                  clipping);
}

void cuda_update(cudaStream_t stream, const UpdateLaunch *launch) {
    (launch->state_type == TYPE_FP32 ? start_update<TYPE_FP32> : start_update<TYPE_BF16>)(stream,
                                                                                          launch);
}

void cuda_convert(cudaStream_t stream, const ConvertLaunch *launch) {
    bool wide = allow_wide({launch->to, launch->from});
    cover<WIDE>(TYPE_BF16, wide, launch->count, [&](auto packs, Range range) {
        constexpr int size = decltype(packs)::size;
        launch_threads(stream,
                       launch->rounds ? convert_kernel<size, true> : convert_kernel<size, false>,
                       range_size(range) / size, *launch, range);
    });
}

void cuda_start_iteration(cudaStream_t stream, const OrthogonaliseLaunch *launch,
                          const Iteration *iteration) {
    launch_kernel(stream, starting_factor_kernel, extent(1), extent(1), *iteration,
                  launch->settings);
    with_packs(launch->type, allow_wide({launch->direction}, {launch->columns}), [&](auto packs) {
        launch_threads(stream, start_iteration_kernel<decltype(packs)>,
                       launch->rows * launch->columns / packs.size, *launch, *iteration);
    });
}
