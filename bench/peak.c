// Measures what this machine's cores can do together, and prints it as JSON: FLOP/s in vector
// instructions, at best and on average, and the bytes a second that a loop over large arrays reads
// or writes. `bench_peak bf16` uses AVX-512's bf16 dot products if it can, but never AMX.
// `bench_peak read` gives only the bytes a second that a loop reads.
#include "base/progress.h"
#include "device/cpu/kernels/vector.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

// The best of many short bursts: whatever disturbs one can only slow it.
enum { FLOP_BURSTS = 200, BYTE_BURSTS = 10 };
enum { CHAINS = 12, ROUNDS = 4 * 1000 * 1000, ARRAY_FLOATS = 64 << 20 };

#ifdef __AVX512BF16__
enum { HAS_BF16 = true };
#else
enum { HAS_BF16 = false };
#endif

INLINE Vector multiply_once(Vector sum, Vector factor, bool bf16) {
#ifdef __AVX512BF16__
    if (bf16)
        return _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)factor);
#endif
    (void)bf16;
    return multiply_add(sum, factor, splat(1));
}

INLINE float multiply_many(float factor, bool bf16) {
    Vector sums[CHAINS];
    for (int i = 0; i < CHAINS; i++)
        sums[i] = splat((float)i);
    for (int round = 0; round < ROUNDS; round++)
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++)
            sums[i] = multiply_once(sums[i], splat(factor), bf16);
    for (int i = 1; i < CHAINS; i++)
        sums[0] += sums[i];
    return lane_sum(sums[0]);
}

// Each thread's factor and result pass through `values`, so that the work stays between the clocks.
static double flops_of_burst(float *values, bool bf16) {
    double flops = 0;
#pragma omp parallel reduction(+ : flops)
    {
        float *own = values + omp_get_thread_num();
        *own = 0.5F;
#pragma omp barrier
        double start = clock_seconds();
        *own = bf16 ? multiply_many(*own, true) : multiply_many(*own, false);
        flops = (bf16 ? 4.0 : 2.0) * LANES * CHAINS * ROUNDS / (clock_seconds() - start);
    }
    return flops;
}

static double bytes_of_burst(float *to, const float *from) {
    double start = clock_seconds();
#pragma omp parallel for
    for (int64_t i = 0; i < ARRAY_FLOATS; i++)
        to[i] += from[i];
    return 3.0 * sizeof(float) * ARRAY_FLOATS / (clock_seconds() - start);
}

// Each thread reads four streams, as a matmul of one row does. They fall on different cache sets.
static double bytes_of_reading(float *arrays) {
    double start = clock_seconds();
#pragma omp parallel
    {
        int64_t stream = 2 * (int64_t)ARRAY_FLOATS / 4 / omp_get_num_threads() / 4096 * 4096 - 272;
        float *own = arrays + 4 * stream * omp_get_thread_num();
        Vector sums[4] = {{0}};
        for (int64_t i = 0; i < stream; i += LANES)
            for (int j = 0; j < 4; j++)
                sums[j] += vector_at(own + j * stream + i);
        *own = lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
    }
    return 2.0 * sizeof(float) * ARRAY_FLOATS / (clock_seconds() - start);
}

// A plan's memory has huge pages too.
static int measure_reading(void) {
    size_t size = 2 * sizeof(float) * ARRAY_FLOATS;
    float *arrays = aligned_alloc(2 * MIB, size);
    if (!arrays)
        return 1;
    madvise(arrays, size, MADV_HUGEPAGE);
    for (int64_t i = 0; i < 2 * (int64_t)ARRAY_FLOATS; i++)
        arrays[i] = 1;
    double bytes = 0;
    for (int burst = 0; burst < 4 * BYTE_BURSTS; burst++)
        bytes = fmax(bytes, bytes_of_reading(arrays));
    free(arrays);
    printf("{\"bytes\": %.0f}\n", bytes);
    return 0;
}

int main(int count, char **arguments) {
    if (count > 1 && strcmp(arguments[1], "read") == 0)
        return measure_reading();
    bool bf16 = HAS_BF16 && count > 1 && strcmp(arguments[1], "bf16") == 0;
    float *arrays = malloc(2 * sizeof(float) * ARRAY_FLOATS);
    if (!arrays)
        return 1;
    for (int64_t i = 0; i < 2 * (int64_t)ARRAY_FLOATS; i++)
        arrays[i] = 1;
    double flops = 0, usual = 0, bytes = 0;
    for (int burst = 0; burst < FLOP_BURSTS; burst++) {
        double rate = flops_of_burst(arrays, bf16);
        flops = fmax(flops, rate);
        usual += rate / FLOP_BURSTS;
    }
    for (int burst = 0; burst < BYTE_BURSTS; burst++)
        bytes = fmax(bytes, bytes_of_burst(arrays, arrays + ARRAY_FLOATS));
    free(arrays);
    printf("{\"flops\": %.0f, \"usual\": [%.0f], \"bytes\": %.0f, \"arithmetic\": \"%s\"}\n", flops,
           usual, bytes, bf16 ? "bf16" : "fp32");
    return 0;
}
