// A thread works on a pack of neighbouring elements, held as floats. Each kernel is a template over
// the stored type and the pack's size: wide packs move 16 bytes at a time, and packs of one element
// serve any width and alignment.
#pragma once

#include "device/cuda/kernels/kernels.h"
#include "device/cuda/kernels/launch.cuh"

#include <initializer_list>
#include <type_traits>

enum { WARP = 32, BLOCK = 256, WIDE = 8 };

template <int N> struct Floats {
    float values[N];

    __device__ float &operator[](int index) {
        return values[index];
    }
    __device__ float operator[](int index) const {
        return values[index];
    }
};

__device__ inline float widen(float value) {
    return value;
}
__device__ inline float widen(__nv_bfloat16 value) {
    return __bfloat162float(value);
}
__device__ inline float widen(__half value) {
    return __half2float(value);
}

__device__ inline void narrow(float &stored, float value) {
    stored = value;
}
__device__ inline void narrow(__nv_bfloat16 &stored, float value) {
    stored = __float2bfloat16_rn(value);
}
__device__ inline void narrow(__half &stored, float value) {
    stored = __float2half_rn(value);
}

// nvcc 13.0 splits a plain assignment into four stores in some kernels.
__device__ inline void store_at_once(uint4 *place, uint4 words) {
#ifdef __CUDA_ARCH__
    __stwb(place, words);
#else
    memcpy(place, &words, sizeof words);
#endif
}

// Indices count elements, and are multiples of N.
template <typename T, int N> struct Packs {
    static constexpr int size = N;
    static constexpr DataType type = std::is_same_v<T, float>    ? TYPE_FP32
                                     : std::is_same_v<T, __half> ? TYPE_FP16
                                                                 : TYPE_BF16;
    using Element = T;
    using Values = Floats<N>;
    using Fp32 = Packs<float, N>;

    struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Stored {
        T elements[N];
    };

    struct alignas(Stored) Words {
        std::conditional_t<sizeof(Stored) % 4 == 0, uint32_t, uint16_t>
            words[(sizeof(Stored) + 3) / 4];
    };

    __device__ static Values widened(const Stored &stored) {
        Values values;
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = widen(stored.elements[i]);
        return values;
    }

    __device__ static Values load(const void *array, int64_t index) {
        Stored stored = *reinterpret_cast<const Stored *>(static_cast<const T *>(array) + index);
        return widened(stored);
    }

    // Only the load is conditional, so the thread can issue its next before it waits for this one.
    __device__ static Values load_or_zeros(const void *array, int64_t index) {
        Words words = {};
        if (array)
            words = *reinterpret_cast<const Words *>(static_cast<const T *>(array) + index);
        Stored stored;
        memcpy(&stored, &words, sizeof stored);
        return widened(stored);
    }

    __device__ static void store(void *array, int64_t index, const Values &values) {
        Stored stored;
#pragma unroll
        for (int i = 0; i < N; i++)
            narrow(stored.elements[i], values[i]);
        T *place = static_cast<T *>(array) + index;
        if constexpr (sizeof stored < sizeof(uint4)) {
            *reinterpret_cast<Stored *>(place) = stored;
        } else {
            uint4 words[sizeof stored / sizeof(uint4)];
            memcpy(words, &stored, sizeof stored);
#pragma unroll
            for (size_t i = 0; i < sizeof stored / sizeof(uint4); i++)
                store_at_once(reinterpret_cast<uint4 *>(place) + i, words[i]);
        }
    }
};

template <int N> __device__ Floats<N> operator+(Floats<N> a, const Floats<N> &b) {
#pragma unroll
    for (int i = 0; i < N; i++)
        a[i] += b[i];
    return a;
}

template <int N> __device__ Floats<N> operator+(Floats<N> a, float b) {
#pragma unroll
    for (int i = 0; i < N; i++)
        a[i] += b;
    return a;
}

template <int N> __device__ Floats<N> operator-(Floats<N> a, float b) {
#pragma unroll
    for (int i = 0; i < N; i++)
        a[i] -= b;
    return a;
}

template <int N> __device__ Floats<N> operator*(Floats<N> a, const Floats<N> &b) {
#pragma unroll
    for (int i = 0; i < N; i++)
        a[i] *= b[i];
    return a;
}

template <int N> __device__ Floats<N> operator*(Floats<N> a, float b) {
#pragma unroll
    for (int i = 0; i < N; i++)
        a[i] *= b;
    return a;
}

template <int N> __device__ float total(const Floats<N> &a) {
    float sum = a[0];
#pragma unroll
    for (int i = 1; i < N; i++)
        sum += a[i];
    return sum;
}

// The hardware's own power of two. Its error grows with |x|, where the result no longer matters.
__device__ inline float exponential(float x) {
    return exp2f(x * 1.4426950408889634F);
}

// A cap of 0 is none.
__device__ inline float soft_cap(float x, float cap) {
    return cap > 0 ? cap * tanhf(__fdividef(x, cap)) : x;
}

// Gives soft_cap's slope from its result. It is 0 for -∞, which stands for what is masked.
__device__ inline float soft_cap_slope(float capped, float cap) {
    float ratio = __fdividef(capped, cap);
    return cap > 0 ? fmaxf(1 - ratio * ratio, 0) : 1;
}

// The calling thread's index among the threads of all blocks along x.
__device__ inline int64_t thread_index() {
    return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Where the calling thread's pack lies when each thread has one of a matrix's packs.
struct Place {
    int64_t row, column;
};

template <int N> __device__ Place place_in_rows_of(int64_t width) {
    int64_t index = thread_index() * N;
    return {index / width, index % width};
}

// Calls `start` with a value of the Packs type that has size N.
template <int N, typename Start> void with_packs_of(DataType type, Start start) {
    if (type == TYPE_FP32)
        start(Packs<float, N>{});
    else if (type == TYPE_BF16)
        start(Packs<__nv_bfloat16, N>{});
    else
        start(Packs<__half, N>{});
}

template <int N = WIDE, typename Start> void with_packs(DataType type, bool wide, Start start) {
    if (wide)
        with_packs_of<N>(type, start);
    else
        with_packs_of<1>(type, start);
}

inline bool allow_wide(std::initializer_list<const void *> arrays,
                       std::initializer_list<int64_t> widths = {}) {
    bool wide = true;
    for (const void *array : arrays)
        wide &= reinterpret_cast<uintptr_t>(array) % 16 == 0;
    for (int64_t width : widths)
        wide &= width % WIDE == 0;
    return wide;
}

inline bool allow_wide(const OpLaunch *launch, std::initializer_list<int64_t> widths) {
    bool wide = allow_wide({launch->workspace}, widths);
    for (const void *input : launch->inputs)
        wide &= allow_wide({input});
    for (const void *output : launch->outputs)
        wide &= allow_wide({output});
    return wide;
}

inline dim3 extent(int64_t x, int64_t y = 1, int64_t z = 1) {
    return dim3(static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z));
}

// Gives a block a thread for each pack, in whole warps, but no more than `most`.
inline int64_t threads_for(int64_t packs, int64_t most) {
    return size_min(round_up(packs, WARP), most);
}

// Starts at least `threads` threads along x.
template <typename Kernel, typename... Arguments>
void launch_threads(cudaStream_t stream, Kernel kernel, int64_t threads, Arguments... arguments) {
    if (threads > 0)
        launch_kernel(stream, kernel, extent(divide_up(threads, BLOCK)),
                      extent(threads_for(threads, BLOCK)), arguments...);
}
