// The GPU's loops over the bodies of the light ops, of RoPE and of casts. A thread has one pack.
#include "device/cuda/kernels/bodies.cuh"
#include "device/rope.h"

namespace {

// Each op gets a kernel of its own, so that it takes only the registers that its body needs.
template <typename P, OpKind Kind> __global__ void light_kernel(OpLaunch launch, int64_t columns) {
    Place place = place_in_rows_of<P::size>(columns);
    if (place.row >= row_count(&launch))
        return;
#define RUN(op, body)                                                                              \
    if constexpr (Kind == (op))                                                                    \
        Bodies<P::size>::body(span_of_pack<P>(launch, place.row, place.column));
    LIGHT_OPS(RUN)
}

template <typename P> void start_light(cudaStream_t stream, const OpLaunch *launch) {
    int64_t columns = light_op_columns(launch), threads = row_count(launch) * columns / P::size;
#define START(op, body)                                                                            \
    if (launch->kind == (op))                                                                      \
        launch_threads(stream, light_kernel<P, op>, threads, *launch, columns);
    LIGHT_OPS(START)
}

enum { MOST_PAIRS = 128 }; // in one launch of RoPE

// The frequencies come from the host, whose last bit a GPU's pow might not match.
struct Pairs {
    int first, count;
    float frequencies[2][MOST_PAIRS]; // short and long
};

// A block rotates one token, whose heads all use the same sines and cosines.
template <typename P> __global__ void rope_kernel(OpLaunch launch, int heads, Pairs pairs) {
    __shared__ struct alignas(16) { float sines[MOST_PAIRS], cosines[MOST_PAIRS]; } table;
    int thread = static_cast<int>(threadIdx.x), threads = static_cast<int>(blockDim.x);
    const Rope &rope = launch.attributes.rope;
    int32_t position = launch.slots[blockIdx.x].position;
    bool is_long = rope_is_long(&launch, blockIdx.x);
    for (int pair = thread; pair < pairs.count; pair += threads) {
        float sine, cosine;
        sincosf(__fmul_rn(float(position), pairs.frequencies[is_long][pair]), &sine, &cosine);
        table.sines[pair] = sine * rope_amplitude(&rope);
        table.cosines[pair] = cosine * rope_amplitude(&rope);
    }
    __syncthreads();
    typename Bodies<P::size>::Rotation rotation = {float_row(table.cosines, MOST_PAIRS),
                                                   float_row(table.sines, MOST_PAIRS), pairs.first,
                                                   rope_query_factor(&rope, position)};
    for (int index = thread * P::size; index < heads * pairs.count; index += threads * P::size) {
        Span span = span_of_pack<P>(launch, blockIdx.x, pairs.first + index % pairs.count);
        Bodies<P::size>::rope_head(span, index / pairs.count, rotation);
    }
    int copied = pairs.first == 0 && launch.outputs[0] != launch.inputs[0] ? rope.unrotated : 0;
    for (int index = thread * P::size; index < heads * copied; index += threads * P::size)
        Bodies<P::size>::rope_copy_unrotated(span_of_pack<P>(launch, blockIdx.x, index % copied),
                                             index / copied);
}

template <typename To, typename From>
__global__ void cast_kernel(Matrix to, Matrix from, int64_t rows, int64_t columns,
                            bool accumulate) {
    Place place = place_in_rows_of<To::size>(columns);
    if (place.row >= rows)
        return;
    Row target = row_part(row_of(to.data, To::type, to.stride, place.row), 0, columns);
    Row source = row_part(row_of(from.data, From::type, from.stride, place.row), 0, columns);
    Range pack = {place.column, place.column + To::size};
    if (accumulate)
        Bodies<To::size>::add_columns(target, source, pack);
    else
        Bodies<To::size>::copy_columns(target, source, pack);
}

} // namespace

// Wide packs need every width and offset that a body may use to be a multiple of their size.
void cuda_light(cudaStream_t stream, const OpLaunch *launch) {
    const OpAttributes &attributes = launch->attributes;
    bool wide = allow_wide(
        launch, {attributes.width, attributes.out_width, attributes.column, attributes.head_size});
    with_packs(result_type(launch), wide,
               [&](auto packs) { start_light<decltype(packs)>(stream, launch); });
}

void cuda_rope(cudaStream_t stream, const OpLaunch *launch) {
    const OpAttributes &attributes = launch->attributes;
    int all_pairs = op_rope_pairs(&attributes), heads = rope_head_count(launch);
    for (int first = 0; first < all_pairs; first += MOST_PAIRS) {
        Pairs pairs = {first, static_cast<int>(size_min(MOST_PAIRS, all_pairs - first)), {}};
        for (int is_long = 0; is_long <= (attributes.rope.kind == ROPE_LONG); is_long++)
            for (int i = 0; i < pairs.count; i++)
                pairs.frequencies[is_long][i] = rope_frequency(&attributes, first + i, is_long);
        with_packs(
            launch->type, allow_wide(launch, {all_pairs, attributes.head_size}), [&](auto packs) {
                launch_kernel(stream, rope_kernel<decltype(packs)>, extent(token_count(launch)),
                              extent(threads_for(heads * pairs.count / packs.size, BLOCK)), *launch,
                              heads, pairs);
            });
    }
}

void cuda_cast(cudaStream_t stream, Matrix to, Matrix from, int64_t rows, int64_t columns,
               bool accumulate) {
    bool wide = allow_wide({to.data, from.data}, {to.stride, from.stride, columns});
    with_packs(to.type, wide, [&](auto to_packs) {
        using To = decltype(to_packs);
        with_packs_of<To::size>(from.type, [&](auto from_packs) {
            launch_threads(stream, cast_kernel<To, decltype(from_packs)>, rows * columns / To::size,
                           to, from, rows, columns, accumulate);
        });
    });
}
