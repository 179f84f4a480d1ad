// The delta rule's recurrences, token by token. A block has some columns of one head's state in
// its registers, and PARTS lanes divide a column's rows. See delta.cuh.
#include "device/cuda/kernels/delta.cuh"

namespace {

enum {
    THREADS = 128,
    OWN = 2, // a thread's columns
    COLUMNS = THREADS / PARTS * OWN,
    STEPS = 8,     // tokens between barriers, during which the next ones are on their way
    STRETCH = 256, // tokens for each block, before its ends move to those of examples
};

// A replay is the backward op's forward sweep.
enum Sweep { FORWARD, REPLAY, REVERSE };

using Quads = Packs<float, 4>;
using Quad = Floats<4>;

template <int KEYS> struct Stage {
    Quads::Stored units[STEPS][2 * KEYS / 4];
    float values[STEPS][COLUMNS]; // v, or in reverse dy
    DeltaGate gates[STEPS];
    bool is_start[STEPS];
    float parts_of_y[STEPS][PARTS][COLUMNS + NEIGHBOURS * OWN]; // padded to spread over the banks
};

template <int KEYS> __device__ Stage<KEYS> &shared_stage() {
    __shared__ Stage<KEYS> stage;
    return stage;
}

struct Task {
    Range tokens;
    int head, first_column;
    int64_t index; // of the stretch or the sequence

    __device__ int64_t count() const {
        return tokens.end - tokens.begin;
    }
};

// The first token of the example that has this one.
__device__ int64_t example_start(const OpLaunch &launch, int64_t token) {
    int64_t tokens = token_count(&launch);
    return token < tokens ? token - launch.slots[token].position : tokens;
}

// The whole block must call it. The range is empty if the sequence has no slots.
__device__ Range slots_of_sequence(const OpLaunch &launch, int64_t sequence) {
    __shared__ Range found;
    if (threadIdx.x == 0)
        found = {0, 0};
    __syncthreads();
    int64_t tokens = token_count(&launch);
    for (int64_t token = threadIdx.x; token < tokens; token += THREADS) {
        if (launch.slots[token].example != sequence)
            continue;
        if (token == 0 || launch.slots[token - 1].example != sequence)
            found.begin = token;
        if (token + 1 == tokens || launch.slots[token + 1].example != sequence)
            found.end = token + 1;
    }
    __syncthreads();
    return found;
}

// A block has whole examples, or in generation one sequence's slots.
__device__ Task own_task(const OpLaunch &launch, bool generates) {
    int heads = launch.attributes.heads;
    int groups = static_cast<int>(divide_up(launch.attributes.value_size, COLUMNS));
    int block = static_cast<int>(blockIdx.x);
    int64_t index = block / groups / heads;
    Range tokens = generates ? slots_of_sequence(launch, index)
                             : Range{example_start(launch, index * STRETCH),
                                     example_start(launch, (index + 1) * STRETCH)};
    return {tokens, block / groups % heads, block % groups * COLUMNS, index};
}

// Steps past the end repeat the last token, so that fetching needs no conditions.
template <Sweep Way> __device__ int64_t token_at(const Task &task, int64_t step) {
    step = size_min(step, task.count() - 1);
    return Way == REVERSE ? task.tokens.end - 1 - step : task.tokens.begin + step;
}

// A thread's share of a stage. Nothing is computed from it until it is put there, so the thread
// does not wait for it before then.
template <typename T, int KEYS, Sweep Way> struct Fetched {
    enum { ROW = 2 * KEYS / 4, QUADS = STEPS * ROW / THREADS, VALUES = STEPS * COLUMNS / THREADS };

    Quads::Stored units[QUADS];
    T values[VALUES];
    DeltaGate gate;
    int32_t position;

    __device__ void fetch(const Delta &delta, const Task &task, int64_t first_step) {
        const OpAttributes &attributes = delta.launch.attributes;
        int kv_head = task.head / (attributes.heads / attributes.kv_heads);
#pragma unroll
        for (unsigned i = 0; i < QUADS; i++) {
            unsigned index = i * THREADS + threadIdx.x;
            const float *row =
                delta.units_of(token_at<Way>(task, first_step + index / ROW), kv_head);
            units[i] = reinterpret_cast<const Quads::Stored *>(row)[index % ROW];
        }
        const T *source = static_cast<const T *>(delta.launch.inputs[Way == REVERSE ? 4 : 0]);
        int64_t column =
            size_min(task.first_column + threadIdx.x % COLUMNS, attributes.value_size - 1);
#pragma unroll
        for (unsigned i = 0; i < VALUES; i++) {
            int64_t token = token_at<Way>(task, first_step + (i * THREADS + threadIdx.x) / COLUMNS);
            values[i] = source[column + (Way == REVERSE ? delta.values_at(token, task.head)
                                                        : delta.inputs_at(token, task.head))];
        }
        int64_t token = token_at<Way>(task, first_step + threadIdx.x % STEPS);
        gate = delta.gates[token * attributes.heads + task.head];
        position = delta.launch.slots[token].position;
    }

    __device__ void put(Stage<KEYS> &stage) const {
#pragma unroll
        for (unsigned i = 0; i < QUADS; i++) {
            unsigned index = i * THREADS + threadIdx.x;
            stage.units[index / ROW][index % ROW] = units[i];
        }
#pragma unroll
        for (unsigned i = 0; i < VALUES; i++) {
            unsigned index = i * THREADS + threadIdx.x;
            stage.values[index / COLUMNS][index % COLUMNS] = widen(values[i]);
        }
        if (threadIdx.x < STEPS) {
            stage.gates[threadIdx.x] = gate;
            stage.is_start[threadIdx.x] = position == 0;
        }
    }
};

// The first of the thread's columns among the block's.
__device__ int own_column() {
    return static_cast<int>(threadIdx.x / WARP * NEIGHBOURS + threadIdx.x % NEIGHBOURS) * OWN;
}

// A thread's rows of a column, a query or a key. The parts take four rows each, in turn.
template <int KEYS> struct Rows {
    enum { QUADS = KEYS / PARTS / 4 };

    Quad quads[QUADS];

    __device__ static int first_row(int quad) {
        return (quad * PARTS + own_part()) * 4;
    }

    __device__ static Rows from(const void *all) {
        Rows rows;
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            rows.quads[i] = Quads::load(all, first_row(i));
        return rows;
    }

    __device__ void store(float *all) const {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            Quads::store(all, first_row(i), quads[i]);
    }

    __device__ float dot(const Rows &other) const {
        Quad sums = quads[0] * other.quads[0];
#pragma unroll
        for (int i = 1; i < QUADS; i++)
            sums = sums + quads[i] * other.quads[i];
        return total(sums);
    }

    __device__ void scale(float factor) {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            quads[i] = quads[i] * factor;
    }

    __device__ void add(const Rows &other, float factor) {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            quads[i] = quads[i] + other.quads[i] * factor;
    }
};

// A thread's part of S or of D. Columns past a head's last repeat it, and are never stored.
template <int KEYS> struct State {
    Rows<KEYS> columns[OWN];

    // Calls `visit` with each element, and its place in the sequence's state.
    template <typename Visit>
    __device__ void pair_with_sequence(const OpLaunch &launch, const Task &task, Visit visit) {
        int rows = launch.attributes.head_size, width = launch.attributes.value_size;
        float *kept = static_cast<float *>(launch.outputs[1]) +
                      (task.index * launch.attributes.heads + task.head) * rows * width;
#pragma unroll
        for (int i = 0; i < KEYS / PARTS; i++) {
#pragma unroll
            for (int j = 0; j < OWN; j++) {
                int row = Rows<KEYS>::first_row(i / 4) + i % 4;
                int column = task.first_column + own_column() + j;
                if (row < rows && column < width)
                    visit(columns[j].quads[i / 4][i % 4], kept[row * width + column]);
            }
        }
    }

    __device__ void keep(float *all, const Delta &delta, const Task &task, int64_t token) const {
#pragma unroll
        for (int j = 0; j < OWN; j++) {
            int column = task.first_column + own_column() + j;
            if (column < delta.launch.attributes.value_size)
                columns[j].store(all + delta.column_at(token, task.head, column));
        }
    }

    // Gives each whole column's dot product. The columns' shuffles overlap, since the next token
    // waits for them.
    __device__ Floats<OWN> recall(const Rows<KEYS> &key) const {
        Floats<OWN> sums;
#pragma unroll
        for (int j = 0; j < OWN; j++)
            sums[j] = columns[j].dot(key);
#pragma unroll
        for (int distance = NEIGHBOURS; distance < WARP; distance *= 2) {
#pragma unroll
            for (int j = 0; j < OWN; j++)
                sums[j] += __shfl_xor_sync(ALL_LANES, sums[j], distance);
        }
        return sums;
    }

    // Returns the misses.
    __device__ Floats<OWN> advance(const Stage<KEYS> &stage, int step) {
        Rows<KEYS> key = Rows<KEYS>::from(stage.units[step] + KEYS / 4);
        DeltaGate gate = stage.gates[step];
        Floats<OWN> recalled = recall(key), misses;
#pragma unroll
        for (int j = 0; j < OWN; j++) {
            misses[j] = stage.values[step][own_column() + j] - gate.decay * recalled[j];
            columns[j].scale(gate.decay);
            columns[j].add(key, gate.beta * misses[j]);
        }
        return misses;
    }

    // Returns the dupdates.
    __device__ Floats<OWN> retreat(const Stage<KEYS> &stage, int step) {
        Rows<KEYS> query = Rows<KEYS>::from(stage.units[step]);
        Rows<KEYS> key = Rows<KEYS>::from(stage.units[step] + KEYS / 4);
        DeltaGate gate = stage.gates[step];
#pragma unroll
        for (int j = 0; j < OWN; j++)
            columns[j].add(query, stage.values[step][own_column() + j]);
        Floats<OWN> dupdates = recall(key);
#pragma unroll
        for (int j = 0; j < OWN; j++) {
            columns[j].add(key, -gate.beta * dupdates[j]);
            columns[j].scale(gate.decay);
        }
        return dupdates;
    }
};

__device__ void store_values(float *all, const Delta &delta, const Task &task, int64_t token,
                             Floats<OWN> values) {
    int column = task.first_column + own_column();
    float *own = all + delta.values_at(token, task.head) + column;
#pragma unroll
    for (int j = 0; j < OWN; j++)
        if (own_part() == 0 && column + j < delta.launch.attributes.value_size)
            own[j] = values[j];
}

// The state is cleared between examples, since a decay of 0 would not stop a NaN.
template <int KEYS, Sweep Way>
__device__ void take_step(State<KEYS> &state, Stage<KEYS> &stage, int step, const Delta &delta,
                          const Task &task, int64_t token) {
    if (Way != REVERSE && stage.is_start[step])
        state = {};
    if constexpr (Way == FORWARD) {
        state.advance(stage, step);
        Rows<KEYS> query = Rows<KEYS>::from(stage.units[step]);
#pragma unroll
        for (int j = 0; j < OWN; j++)
            stage.parts_of_y[step][own_part()][own_column() + j] = state.columns[j].dot(query);
    } else if constexpr (Way == REPLAY) {
        if (token % CUDA_DELTA_CHUNK == 0)
            state.keep(delta.states, delta, task, token);
        store_values(delta.misses, delta, task, token, state.advance(stage, step));
    } else {
        if ((token + 1) % CUDA_DELTA_CHUNK == 0 || token + 1 == token_count(&delta.launch))
            state.keep(delta.dstates, delta, task, token);
        store_values(delta.dupdates, delta, task, token, state.retreat(stage, step));
        if (stage.is_start[step])
            state = {};
    }
}

template <typename T, int KEYS>
__device__ void store_y(const Stage<KEYS> &stage, int steps, const Delta &delta, const Task &task,
                        int64_t first_token) {
    int own = static_cast<int>(threadIdx.x % COLUMNS), column = task.first_column + own;
    if (column >= delta.launch.attributes.value_size)
        return;
    T *y = static_cast<T *>(delta.launch.outputs[0]);
    for (int step = static_cast<int>(threadIdx.x / COLUMNS); step < steps;
         step += THREADS / COLUMNS) {
        float sum = 0;
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            sum += stage.parts_of_y[step][part][own];
        narrow(y[delta.values_at(first_token + step, task.head) + column], sum);
    }
}

template <typename T, int KEYS, Sweep Way> __device__ void scan(const Delta &delta) {
    bool generates = Way == FORWARD && delta.launch.attributes.sequences > 0;
    Task task = own_task(delta.launch, generates);
    int64_t count = task.count();
    if (count <= 0)
        return;
    Stage<KEYS> &stage = shared_stage<KEYS>();
    Fetched<T, KEYS, Way> next;
    next.fetch(delta, task, 0);
    State<KEYS> state = {};
    if (generates)
        state.pair_with_sequence(delta.launch, task, [](float &own, float &kept) { own = kept; });
    for (int64_t done = 0; done < count; done += STEPS) {
        next.put(stage);
        __syncthreads();
        next.fetch(delta, task, done + STEPS);
        int steps = static_cast<int>(size_min(STEPS, count - done));
        int64_t first = token_at<Way>(task, done);
        for (int step = 0; step < steps; step++)
            take_step<KEYS, Way>(state, stage, step, delta, task,
                                 Way == REVERSE ? first - step : first + step);
        __syncthreads();
        if constexpr (Way == FORWARD)
            store_y<T>(stage, steps, delta, task, first);
    }
    if (generates)
        state.pair_with_sequence(delta.launch, task, [](float &own, float &kept) { kept = own; });
}

// On a multiprocessor. Left to itself, ptxas spills registers to fit more.
template <int KEYS> constexpr int least_blocks = KEYS > 128 ? 2 : 3;

template <typename T, int KEYS>
__global__ void __launch_bounds__(THREADS, least_blocks<KEYS>) scan_kernel(Delta delta) {
    scan<T, KEYS, FORWARD>(delta);
}

template <typename T, int KEYS>
__global__ void __launch_bounds__(THREADS, least_blocks<KEYS>) scan_both_ways_kernel(Delta delta) {
    if (blockIdx.y == 0)
        scan<T, KEYS, REPLAY>(delta);
    else
        scan<T, KEYS, REVERSE>(delta);
}

template <typename T, int KEYS = MAX_DELTA_HEAD>
void start_scan(cudaStream_t stream, const Delta &delta) {
    if constexpr (KEYS > CUDA_DELTA_LEAST_KEYS) {
        if (delta.key_size < KEYS)
            return start_scan<T, KEYS / 2>(stream, delta);
    }
    const OpAttributes &attributes = delta.launch.attributes;
    int64_t stretches = divide_up(token_count(&delta.launch), STRETCH);
    int64_t each = attributes.heads * divide_up(attributes.value_size, COLUMNS);
    if (delta.launch.kind == OP_DELTA_RULE)
        launch_kernel(stream, scan_kernel<T, KEYS>,
                      extent(each * (attributes.sequences > 0 ? attributes.sequences : stretches)),
                      extent(THREADS), delta);
    else
        launch_kernel(stream, scan_both_ways_kernel<T, KEYS>, extent(each * stretches, 2),
                      extent(THREADS), delta);
}

} // namespace

void scan_delta_rule(cudaStream_t stream, const Delta &delta) {
    with_packs_of<1>(delta.launch.type, [&](auto packs) {
        start_scan<typename decltype(packs)::Element>(stream, delta);
    });
}
