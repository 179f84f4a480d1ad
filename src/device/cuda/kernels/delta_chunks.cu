// The gradients of the delta rule's queries, keys and decays, which need S and D together at every
// token. A block has a band of rows in one chunk, and PARTS lanes divide the chunk's tokens. A
// thread takes one element at a time through its tokens and back, so its history fits in registers
// and the sums over columns are the thread's own. See delta.cuh.
#include "device/cuda/kernels/delta.cuh"

namespace {

enum {
    CHUNK = CUDA_DELTA_CHUNK,
    BAND = CUDA_DELTA_BAND,
    THREADS = BAND * PARTS,
    OWN = CHUNK / PARTS, // a thread's tokens
    COLUMNS = 16,        // between barriers
    // These are padded to spread over the banks.
    PART_STRIDE = OWN + 4,
    COLUMN_STRIDE = PARTS * PART_STRIDE + 4,
};

static_assert(THREADS == CHUNK, "each token has a thread that loads its gate");

using Series = Floats<OWN>; // a number for each of a thread's tokens

struct alignas(16) Stage {
    float updates[COLUMNS][COLUMN_STRIDE], dys[COLUMNS][COLUMN_STRIDE], dvs[COLUMNS][COLUMN_STRIDE];
    float states[COLUMNS][BAND], dstates[COLUMNS][BAND];
    float dlog_decays[THREADS / WARP][CHUNK];
    DeltaGate gates[CHUNK];
};

__device__ Stage &shared_stage() {
    __shared__ Stage stage;
    return stage;
}

// Tokens past the last are zeros, which add to no gradient.
struct Task {
    int64_t first_token;
    int count; // of tokens
    int band, bands;
};

__device__ Task own_task(const Delta &delta) {
    int bands = delta.key_size / BAND, block = static_cast<int>(blockIdx.x);
    int64_t first = int64_t{block / bands} * CHUNK;
    return {first, static_cast<int>(size_min(CHUNK, token_count(&delta.launch) - first)),
            block % bands, bands};
}

// The thread's row within the band.
__device__ int own_row() {
    return static_cast<int>(threadIdx.x / WARP * NEIGHBOURS + threadIdx.x % NEIGHBOURS);
}

__device__ Series own_series(const float *column) {
    return Packs<float, OWN>::load(column, own_part() * PART_STRIDE);
}

template <typename T>
__device__ void fill_stage(Stage &stage, const Delta &delta, const Task &task, int head,
                           int first_column) {
    const T *dy = static_cast<const T *>(delta.launch.inputs[4]);
    int last = delta.launch.attributes.value_size - 1, thread = static_cast<int>(threadIdx.x);
    // Loads are clamped and not skipped, so that many can be on their way at once.
    int own = thread % COLUMNS, column = static_cast<int>(size_min(first_column + own, last));
#pragma unroll 8
    for (int i = 0; i < CHUNK * COLUMNS / THREADS; i++) {
        int t = (i * THREADS + thread) / COLUMNS, place = t / OWN * PART_STRIDE + t % OWN;
        int64_t at = delta.values_at(task.first_token + size_min(t, task.count - 1), head) + column;
        float miss = delta.misses[at], dupdate = delta.dupdates[at], gradient = widen(dy[at]);
        bool exists = t < task.count;
        stage.updates[own][place] = exists ? stage.gates[t].beta * miss : 0;
        stage.dvs[own][place] = exists ? stage.gates[t].beta * dupdate : 0;
        stage.dys[own][place] = exists ? gradient : 0;
    }
#pragma unroll
    for (int i = 0; i < COLUMNS * BAND / THREADS; i++) {
        own = (i * THREADS + thread) / BAND;
        column = static_cast<int>(size_min(first_column + own, last));
        int64_t at =
            delta.column_at(task.first_token, head, column) + task.band * BAND + thread % BAND;
        stage.states[own][thread % BAND] = delta.states[at];
        stage.dstates[own][thread % BAND] = delta.dstates[at];
    }
}

// How much is left of what crosses other parts' tokens to reach the thread's.
struct Decays {
    float before, after;  // from the chunk's two ends
    float between[PARTS]; // from the part whose number differs in these bits
};

__device__ Decays decays_around(const Series &decays) {
    float of_parts[PARTS] = {1};
#pragma unroll
    for (int t = 0; t < OWN; t++)
        of_parts[0] *= decays[t];
#pragma unroll
    for (int flip = 1; flip < PARTS; flip++)
        of_parts[flip] = __shfl_xor_sync(ALL_LANES, of_parts[0], flip * NEIGHBOURS);
    int own = own_part();
    auto product_to = [&](int end) {
        float product = 1;
#pragma unroll
        for (int flip = 1; flip < PARTS; flip++) {
            int other = own ^ flip;
            if ((own < other && other < end) || (end < other && other < own))
                product *= of_parts[flip];
        }
        return product;
    };
    Decays around = {product_to(-1), product_to(PARTS), {}};
#pragma unroll
    for (int flip = 1; flip < PARTS; flip++)
        around.between[flip] = product_to(own ^ flip);
    return around;
}

// A thread's row of the queries and keys, and the numbers of the head that it is working on.
struct Work {
    Series queries, keys, dqueries, dkeys;
    Series decays, dlog_decays;
    Decays around;

    // `state` and `dstate` are the element's at the two ends of the chunk.
    __device__ void add_column(const Series &updates, const Series &dys, const Series &dvs,
                               float state, float dstate) {
        // Both recurrences are linear, so each part can first find what its own tokens add.
        float added = 0, dadded = 0;
#pragma unroll
        for (int t = 0; t < OWN; t++) {
            int u = OWN - 1 - t;
            added = added * decays[t] + keys[t] * updates[t];
            dadded = (dadded + queries[u] * dys[u] - keys[u] * dvs[u]) * decays[u];
        }
        state *= around.before;
        dstate *= around.after;
#pragma unroll
        for (int flip = 1; flip < PARTS; flip++) {
            bool is_earlier = own_part() < (own_part() ^ flip);
            float theirs =
                __shfl_xor_sync(ALL_LANES, is_earlier ? added : dadded, flip * NEIGHBOURS);
            if (is_earlier)
                dstate += around.between[flip] * theirs;
            else
                state += around.between[flip] * theirs;
        }
        Series decayed;
#pragma unroll
        for (int t = 0; t < OWN; t++) {
            decayed[t] = state * decays[t];
            state = decayed[t] + keys[t] * updates[t];
            dqueries[t] += state * dys[t];
        }
#pragma unroll
        for (int t = OWN - 1; t >= 0; t--) {
            dstate += queries[t] * dys[t];
            dkeys[t] = dkeys[t] + dstate * updates[t] - decayed[t] * dvs[t];
            dstate -= keys[t] * dvs[t];
            dlog_decays[t] += dstate * decayed[t];
            dstate *= decays[t];
        }
    }
};

// Sums over the band's rows.
__device__ void store_dlog_decays(Stage &stage, const Delta &delta, const Task &task, int head,
                                  const Series &own) {
#pragma unroll
    for (int t = 0; t < OWN; t++) {
        float sum = join_lanes(own[t], Plus{}, NEIGHBOURS);
        if (threadIdx.x % NEIGHBOURS == 0)
            stage.dlog_decays[threadIdx.x / WARP][own_part() * OWN + t] = sum;
    }
    __syncthreads();
    int t = static_cast<int>(threadIdx.x);
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < THREADS / WARP; warp++)
        sum += stage.dlog_decays[warp][t];
    int64_t index = (task.first_token + t) * delta.launch.attributes.heads + head;
    if (t < task.count)
        delta.dlog_decays[index * task.bands + task.band] = sum;
}

template <typename T>
__device__ void add_head(Work &work, const Delta &delta, const Task &task, int head) {
    const OpAttributes &attributes = delta.launch.attributes;
    Stage &stage = shared_stage();
    int64_t token = task.first_token + size_min(threadIdx.x, task.count - 1);
    stage.gates[threadIdx.x] = delta.gates[token * attributes.heads + head];
    __syncthreads();
#pragma unroll
    for (int t = 0; t < OWN; t++)
        work.decays[t] = stage.gates[own_part() * OWN + t].decay;
    work.around = decays_around(work.decays);
    work.dlog_decays = {};
    for (int first = 0; first < attributes.value_size; first += COLUMNS) {
        fill_stage<T>(stage, delta, task, head, first);
        __syncthreads();
        int count = static_cast<int>(size_min(COLUMNS, attributes.value_size - first));
#pragma unroll 1
        for (int j = 0; j < count; j++)
            work.add_column(own_series(stage.updates[j]), own_series(stage.dys[j]),
                            own_series(stage.dvs[j]), stage.states[j][own_row()],
                            stage.dstates[j][own_row()]);
        __syncthreads();
    }
    store_dlog_decays(stage, delta, task, head, work.dlog_decays);
}

// Blocks along y are key heads. No other thread reads the units that a thread overwrites.
template <typename T> __global__ void __launch_bounds__(THREADS) chunks_kernel(Delta delta) {
    const OpAttributes &attributes = delta.launch.attributes;
    Task task = own_task(delta);
    int kv_head = static_cast<int>(blockIdx.y), sharers = attributes.heads / attributes.kv_heads;
    int first = own_part() * OWN, row = task.band * BAND + own_row();
    Work work = {};
#pragma unroll
    for (int t = 0; t < OWN; t++) {
        if (first + t < task.count) {
            const float *units = delta.units_of(task.first_token + first + t, kv_head);
            work.queries[t] = units[row];
            work.keys[t] = units[delta.key_size + row];
        }
    }
    for (int head = kv_head * sharers; head < (kv_head + 1) * sharers; head++)
        add_head<T>(work, delta, task, head);
#pragma unroll
    for (int t = 0; t < OWN; t++) {
        if (first + t < task.count) {
            float *dunits = delta.units_of(task.first_token + first + t, kv_head);
            dunits[row] = work.dqueries[t];
            dunits[delta.key_size + row] = work.dkeys[t];
        }
    }
}

} // namespace

void differentiate_delta_chunks(cudaStream_t stream, const Delta &delta) {
    int64_t chunks = divide_up(token_count(&delta.launch), CHUNK);
    dim3 grid = extent(chunks * (delta.key_size / BAND), delta.launch.attributes.kv_heads);
    with_packs_of<1>(delta.launch.type, [&](auto packs) {
        launch_kernel(stream, chunks_kernel<typename decltype(packs)::Element>, grid,
                      extent(THREADS), delta);
    });
}
