// The kernels between tiled attention's matmuls: moving heads to and from their groups, and the
// softmax of a tile with its masks.
#include "device/cuda/kernels/masks.cuh"
#include "device/cuda/kernels/reduce.cuh"

namespace {

// Says where a thread's pack lies in the groups' array, and in the tokens' matrix (-1 for padding).
struct HeadPlaces {
    bool exists;
    int64_t grouped, plain;
};

// Blocks along y are groups.
template <int N>
__device__ HeadPlaces head_places(const OpLaunch &launch, const CudaGroups &groups,
                                  const CudaHeads &heads) {
    const OpAttributes &attributes = launch.attributes;
    Place place = place_in_rows_of<N>(groups.shape.head_size);
    int64_t group = groups.first + blockIdx.y, position = place.row / heads.per_group;
    int64_t token = group / attributes.kv_heads * launch.length + position;
    int64_t head = group % attributes.kv_heads * heads.per_group + place.row % heads.per_group;
    int64_t row = blockIdx.y * groups.shape.length * heads.per_group + place.row;
    bool real = position < launch.length && place.column < attributes.head_size;
    return {position < groups.shape.length, row * groups.shape.head_size + place.column,
            real ? token * heads.stride + head * attributes.head_size + place.column : -1};
}

template <typename P>
__global__ void group_kernel(OpLaunch launch, CudaGroups groups, CudaHeads heads, void *grouped,
                             const void *plain) {
    HeadPlaces at = head_places<P::size>(launch, groups, heads);
    if (at.exists)
        P::store(grouped, at.grouped, P::load_or_zeros(at.plain >= 0 ? plain : nullptr, at.plain));
}

template <typename P>
__global__ void ungroup_kernel(OpLaunch launch, CudaGroups groups, CudaHeads heads, void *plain,
                               const float *grouped) {
    HeadPlaces at = head_places<P::size>(launch, groups, heads);
    if (at.plain >= 0)
        P::store(plain, at.plain, P::Fp32::load(grouped, at.grouped));
}

// The row of a tile that a warp works on. Keys count from the tile's first.
struct Query {
    int64_t start; // of the row, in the tile's arrays
    int64_t token, head, log_sum;
    int begin, end;    // the keys that it sees: none if it is padding
    int example_begin; // the key at position 0
    int first, width;  // the lane's first key, and the tile's count of them
    bool exists;

    __device__ bool sees(int key) const {
        return key >= begin && key < end;
    }

    __device__ bool sees_pack(int key) const {
        return key + WIDE > begin && key < end;
    }
};

enum { WARP_KEYS = WARP * WIDE };

__device__ Query this_query(const OpLaunch &launch, const CudaGroups &groups,
                            const CudaTile &tile) {
    const OpAttributes &attributes = launch.attributes;
    int64_t sharers = groups.shape.sharers, index = thread_index() / WARP;
    int64_t rows = (tile.queries.end - tile.queries.begin) * sharers;
    int64_t group = groups.first + blockIdx.y, row = group / attributes.kv_heads;
    int64_t place = tile.queries.begin + index / sharers; // in the micro-batch's row
    Query query = {};
    query.exists = index < rows;
    query.width = static_cast<int>(tile.keys.end - tile.keys.begin);
    query.first = static_cast<int>(threadIdx.x % WARP * WIDE);
    query.start = (blockIdx.y * rows + index) * query.width;
    query.token = row * launch.length + place;
    query.head = group % attributes.kv_heads * sharers + index % sharers;
    query.log_sum = (row * attributes.heads + query.head) * launch.length + place;
    if (query.exists && place < launch.length) {
        int seen = launch.slots[query.token].position + 1;
        query.end = static_cast<int>(place + 1 - tile.keys.begin);
        query.example_begin = query.end - seen;
        query.begin =
            query.end - (attributes.window && attributes.window < seen ? attributes.window : seen);
    }
    return query;
}

// Gives zero for the keys that the query does not see, whatever the array holds there.
__device__ Floats<WIDE> load_seen(const Query &query, const float *array, int key) {
    auto values = Packs<float, WIDE>::load(array, query.start + key);
#pragma unroll
    for (int i = 0; i < WIDE; i++)
        values[i] = query.sees(key + i) ? values[i] : 0;
    return values;
}

// The scores take their cap where they lie, before they are scaled. A lane reads only its own.
__device__ void cap_scores(const OpLaunch &launch, const Query &query, float *scores) {
    float cap = launch.attributes.cap / launch.attributes.scale;
    for (int key = query.first; cap > 0 && key < query.end; key += WARP_KEYS) {
        auto values = load_seen(query, scores, key);
#pragma unroll
        for (int i = 0; i < WIDE; i++)
            values[i] = soft_cap(values[i], cap);
        Packs<float, WIDE>::store(scores, query.start + key, values);
    }
}

__device__ Floats<WIDE> cap_slopes(const OpLaunch &launch, const Query &query, const float *scores,
                                   int key) {
    auto values = load_seen(query, scores, key);
#pragma unroll
    for (int i = 0; i < WIDE; i++)
        values[i] = soft_cap_slope(values[i] * launch.attributes.scale, launch.attributes.cap);
    return values;
}

// Gives e^(scale·score - shift), and zero for the keys that the query does not see.
__device__ Floats<WIDE> powers(const Query &query, const float *scores, int key, float scale,
                               float shift) {
    auto values = Packs<float, WIDE>::load(scores, query.start + key);
#pragma unroll
    for (int i = 0; i < WIDE; i++)
        values[i] = query.sees(key + i) ? exponential(fmaf(scale, values[i], -shift)) : 0;
    return values;
}

__device__ Floats<WIDE> factors_of(const OpLaunch &launch, const Query &query, int key) {
    return dropout_factors<WIDE>(launch, query.token, query.head, key - query.example_begin);
}

template <typename P>
__global__ void softmax_kernel(OpLaunch launch, CudaGroups groups, CudaTile tile) {
    Query query = this_query(launch, groups, tile);
    if (!query.exists)
        return;
    cap_scores(launch, query, tile.scores);
    float scale = launch.attributes.scale, greatest = -INFINITY, sum = 0;
    for (int key = query.first; key < query.end; key += WARP_KEYS) {
        auto scores = Packs<float, WIDE>::load(tile.scores, query.start + key);
#pragma unroll
        for (int i = 0; i < WIDE; i++)
            greatest = query.sees(key + i) ? fmaxf(greatest, scale * scores[i]) : greatest;
    }
    greatest = join_lanes(greatest, Greater{});
    for (int key = query.first; key < query.end; key += WARP_KEYS)
        sum += total(powers(query, tile.scores, key, scale, greatest));
    sum = join_lanes(sum, Plus{});
    for (int key = query.first; key < query.width; key += WARP_KEYS) {
        Floats<WIDE> weights = {};
        if (query.sees_pack(key))
            weights = powers(query, tile.scores, key, scale, greatest) * (1 / sum) *
                      factors_of(launch, query, key);
        P::store(tile.weights, query.start + key, weights);
    }
    if (query.first == 0 && query.end > 0)
        tile.log_sums[query.log_sum] = greatest + logf(sum);
}

template <typename P>
__global__ void softmax_backward_kernel(OpLaunch launch, CudaGroups groups, CudaTile tile) {
    Query query = this_query(launch, groups, tile);
    if (!query.exists)
        return;
    cap_scores(launch, query, tile.scores);
    float scale = launch.attributes.scale;
    float log_sum = query.end > 0 ? tile.log_sums[query.log_sum] : 0;
    float expected = 0; // the mean of the probabilities' gradients
    for (int key = query.first; key < query.width; key += WARP_KEYS) {
        Floats<WIDE> weights = {};
        if (query.sees_pack(key)) {
            weights =
                powers(query, tile.scores, key, scale, log_sum) * factors_of(launch, query, key);
            expected += total(weights * load_seen(query, tile.dweights, key));
        }
        P::store(tile.weights, query.start + key, weights);
    }
    expected = join_lanes(expected, Plus{});
    for (int key = query.first; key < query.width; key += WARP_KEYS) {
        Floats<WIDE> dscores = {};
        if (query.sees_pack(key))
            dscores =
                powers(query, tile.scores, key, scale, log_sum) *
                (load_seen(query, tile.dweights, key) * factors_of(launch, query, key) - expected);
        if (query.sees_pack(key) && launch.attributes.cap > 0)
            dscores = dscores * cap_slopes(launch, query, tile.scores, key);
        P::store(tile.dscores, query.start + key, dscores);
    }
}

// Starts `threads` threads for each group.
template <typename Kernel, typename... More>
void launch_on_groups(cudaStream_t stream, Kernel kernel, int64_t threads, const OpLaunch *launch,
                      const CudaGroups *groups, More... more) {
    launch_kernel(stream, kernel, extent(divide_up(threads, BLOCK), groups->count),
                  extent(threads_for(threads, BLOCK)), *launch, *groups, more...);
}

} // namespace

void cuda_group_heads(cudaStream_t stream, const OpLaunch *launch, const CudaGroups *groups,
                      CudaHeads heads, void *grouped, const void *plain) {
    with_packs(launch->type, allow_wide(launch, {launch->attributes.head_size}), [&](auto packs) {
        launch_on_groups(stream, group_kernel<decltype(packs)>,
                         groups->shape.keys * heads.per_group / packs.size, launch, groups, heads,
                         grouped, plain);
    });
}

void cuda_ungroup_heads(cudaStream_t stream, const OpLaunch *launch, const CudaGroups *groups,
                        CudaHeads heads, void *plain, const float *grouped) {
    with_packs(launch->type, allow_wide(launch, {launch->attributes.head_size}), [&](auto packs) {
        launch_on_groups(stream, ungroup_kernel<decltype(packs)>,
                         groups->shape.keys * heads.per_group / packs.size, launch, groups, heads,
                         plain, grouped);
    });
}

void cuda_softmax(cudaStream_t stream, const OpLaunch *launch, const CudaGroups *groups,
                  const CudaTile *tile) {
    with_packs_of<WIDE>(launch->type, [&](auto packs) {
        using P = decltype(packs);
        auto kernel = launch->kind == OP_ATTENTION ? softmax_kernel<P> : softmax_backward_kernel<P>;
        launch_on_groups(stream, kernel, range_size(tile->queries) * groups->shape.sharers * WARP,
                         launch, groups, *tile);
    });
}
