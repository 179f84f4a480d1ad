// Adding and scaling columns, dropout, and conversions between floats and stored types.
#include "device/cuda/kernels/masks.cuh"
#include "device/cuda/kernels/packs.cuh"

namespace {

// Covers `count` columns from `first` on.
template <typename P> __global__ void add_kernel(OpLaunch launch, int64_t first, int64_t count) {
    const OpAttributes &attributes = launch.attributes;
    Place place = place_in_rows_of<P::size>(count);
    if (place.row >= token_count(launch))
        return;
    int64_t index = place.row * attributes.width + first + place.column;
    int64_t column = first + place.column - attributes.column; // of b
    bool adds = column >= 0 && column < attributes.out_width;
    auto b = P::load_or_zeros(adds ? launch.inputs[1] : nullptr,
                              place.row * attributes.out_width + column);
    auto a = P::load_or_zeros(launch.inputs[0], index);
    P::store(launch.outputs[0], index, a + b * attributes.scale);
}

template <typename P> __global__ void scale_kernel(OpLaunch launch) {
    const OpAttributes &attributes = launch.attributes;
    Place place = place_in_rows_of<P::size>(attributes.out_width);
    if (place.row >= token_count(launch))
        return;
    auto x =
        P::load(launch.inputs[0], place.row * attributes.width + attributes.column + place.column);
    P::store(launch.outputs[0], place.row * attributes.out_width + place.column,
             x * attributes.scale);
}

template <typename P> __global__ void dropout_kernel(OpLaunch launch) {
    Place place = place_in_rows_of<P::size>(launch.attributes.width);
    if (place.row >= token_count(launch))
        return;
    int64_t index = place.row * launch.attributes.width + place.column;
    auto factors = dropout_factors<P::size>(launch, place.row, 0, place.column);
    P::store(launch.outputs[0], index, P::load(launch.inputs[0], index) * factors);
}

template <typename P>
__global__ void to_stored_kernel(void *stored, const float *values, int64_t count) {
    int64_t index = thread_index() * P::size;
    if (index < count)
        P::store(stored, index, P::Fp32::load(values, index));
}

template <typename P>
__global__ void from_stored_kernel(float *values, const void *stored, int64_t count,
                                   bool accumulate) {
    int64_t index = thread_index() * P::size;
    if (index >= count)
        return;
    auto before = P::Fp32::load_or_zeros(accumulate ? values : nullptr, index);
    auto term = P::load(stored, index);
    P::Fp32::store(values, index, accumulate ? before + term : term);
}

template <typename Start> void with_packs_of_columns(const OpLaunch *launch, Start start) {
    const OpAttributes &attributes = launch->attributes;
    with_packs(attributes.fp32 ? TYPE_FP32 : launch->type,
               allow_wide(launch, {attributes.width, attributes.out_width, attributes.column}),
               start);
}

} // namespace

void cuda_add(cudaStream_t stream, const OpLaunch *launch) {
    bool in_place = launch->outputs[0] == launch->inputs[0];
    int64_t first = in_place ? launch->attributes.column : 0;
    int64_t count = in_place ? launch->attributes.out_width : launch->attributes.width;
    with_packs_of_columns(launch, [&](auto packs) {
        launch_threads(stream, add_kernel<decltype(packs)>,
                       token_count(*launch) * count / packs.size, *launch, first, count);
    });
}

void cuda_scale(cudaStream_t stream, const OpLaunch *launch) {
    with_packs_of_columns(launch, [&](auto packs) {
        launch_threads(stream, scale_kernel<decltype(packs)>,
                       token_count(*launch) * launch->attributes.out_width / packs.size, *launch);
    });
}

void cuda_dropout(cudaStream_t stream, const OpLaunch *launch) {
    int64_t width = launch->attributes.width;
    with_packs(launch->type, allow_wide(launch, {width}), [&](auto packs) {
        launch_threads(stream, dropout_kernel<decltype(packs)>,
                       token_count(*launch) * width / packs.size, *launch);
    });
}

void cuda_floats_to_stored(cudaStream_t stream, void *stored, const float *values, DataType type,
                           int64_t count) {
    with_packs(type, allow_wide({stored, values}, {count}), [&](auto packs) {
        launch_threads(stream, to_stored_kernel<decltype(packs)>, count / packs.size, stored,
                       values, count);
    });
}

void cuda_floats_from_stored(cudaStream_t stream, float *values, const void *stored, DataType type,
                             int64_t count, bool accumulate) {
    with_packs(type, allow_wide({stored, values}, {count}), [&](auto packs) {
        launch_threads(stream, from_stored_kernel<decltype(packs)>, count / packs.size, values,
                       stored, count, accumulate);
    });
}
