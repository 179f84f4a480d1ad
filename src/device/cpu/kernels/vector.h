// Vectors as wide as the instruction set that this file is compiled for. All that differs between
// instruction sets is here.
#pragma once

#include "device/ops/span.h"

#include <math.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// ISA(name) keeps the copies of an external name apart. X86(name) is an intrinsic at full width.
#if defined(__AVX512F__)
#define ISA(name) name##_avx512
#define X86(name) _mm512_##name
typedef __m512i NativeWords;
enum { LANES = 16, VECTOR_REGISTERS = 32 };
#elif defined(__AVX2__)
#define ISA(name) name##_avx2
#define X86(name) _mm256_##name
typedef __m256i NativeWords;
enum { LANES = 8, VECTOR_REGISTERS = 16 };
#elif defined(__x86_64__)
#define ISA(name) name##_baseline
#define X86(name) _mm_##name
typedef __m128i NativeWords;
enum { LANES = 4, VECTOR_REGISTERS = 16 };
#else
#define ISA(name) name##_baseline
enum { LANES = 4, VECTOR_REGISTERS = 32 };
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES))); // a comparison's result; or integers
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint64_t WordPairs __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Vector splat(float value) {
    return value - (Vector){0};
}

INLINE Vector vector_at(const float *values) {
    Vector vector;
    memcpy(&vector, values, sizeof vector);
    return vector;
}

INLINE void vector_put(float *values, Vector vector) {
    memcpy(values, &vector, sizeof vector);
}

// Lane i holds i.
INLINE Mask lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Mask lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

INLINE Vector choose(Mask mask, Vector yes, Vector no) {
    return (Vector)((mask & (Mask)yes) | (~mask & (Mask)no));
}

// The first `count` lanes of `vector`, and `rest` in the others.
INLINE Vector first_lanes(Vector vector, int64_t count, float rest) {
    return count >= LANES ? vector : choose(lane_numbers() < (int32_t)count, vector, splat(rest));
}

// a·b + c, rounded once where the processor can.
INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(__AVX2__)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// This is multiply_add for a sum that must keep its register. In an unrolled loop GCC would move
// the sums about, and spill one.
INLINE Vector add_product(Vector sum, Vector a, Vector b) {
#if defined(__AVX2__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

// Each word of a and b holds two bf16 values, and both products are added. With AVX-512, the
// processor must have the instruction for it. Elsewhere this is slow, and serves tests.
INLINE Vector add_pair_products(Vector sum, Words a, Words b) {
#if defined(__AVX512F__)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    sum = multiply_add((Vector)(a & 0xffff0000), (Vector)(b & 0xffff0000), sum);
    return multiply_add((Vector)(a << 16), (Vector)(b << 16), sum);
#endif
}

// Gives b if either is NaN.
INLINE Vector greater(Vector a, Vector b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

// Gives b if either is NaN.
INLINE Vector lesser(Vector a, Vector b) {
#ifdef X86
    return X86(min_ps)(a, b);
#else
    return choose(a < b, a, b);
#endif
}

INLINE Vector square_root(Vector vector) {
#ifdef X86
    return X86(sqrt_ps)(vector);
#else
    for (int lane = 0; lane < LANES; lane++)
        vector[lane] = sqrtf(vector[lane]);
    return vector;
#endif
}

INLINE float lane_sum(Vector vector) {
    typedef float Quarter __attribute__((vector_size(16)));
    Quarter quarters[LANES / 4];
    memcpy(quarters, &vector, sizeof vector);
    for (int i = 1; i < LANES / 4; i++)
        quarters[0] += quarters[i];
    return (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
}

// Stores the sums of four vectors' lanes, in fewer instructions than four of lane_sum take.
INLINE void put_lane_sums(float *sums, Vector a, Vector b, Vector c, Vector d) {
#ifdef X86
    Vector ab = X86(unpacklo_ps)(a, b) + X86(unpackhi_ps)(a, b);
    Vector cd = X86(unpacklo_ps)(c, d) + X86(unpackhi_ps)(c, d);
    Vector all = X86(shuffle_ps)(ab, cd, 0x44) + X86(shuffle_ps)(ab, cd, 0xee);
#if defined(__AVX512F__)
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
#elif defined(__AVX2__)
    _mm_storeu_ps(sums, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
#else
    vector_put(sums, all);
#endif
#else
    vector_put(sums, (Vector){lane_sum(a), lane_sum(b), lane_sum(c), lane_sum(d)});
#endif
}

// Takes lanes from two vectors in turn, from lane `first` of each.
INLINE Vector interleave(Vector a, Vector b, int32_t first) {
    Mask sources = (lane_numbers() >> 1) + first + (lane_numbers() & 1) * (int32_t)LANES;
#if defined(__AVX512F__)
    return _mm512_permutex2var_ps(a, (__m512i)sources, b);
#else
    Vector mixed = {0};
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++)
        mixed[lane] = sources[lane] < LANES ? a[sources[lane]] : b[sources[lane] - LANES];
    return mixed;
#endif
}

INLINE void zip(Vector *a, Vector *b) {
    Vector low = interleave(*a, *b, 0);
    *b = interleave(*a, *b, LANES / 2);
    *a = low;
}

// Exchanges a square's rows and columns.
INLINE void transpose(Vector square[LANES]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    Vector fours[LANES]; // each half holds a column of four rows
#pragma GCC unroll 2
    for (int i = 0; i < LANES; i += 4) {
        Vector low = _mm256_unpacklo_ps(square[i], square[i + 1]);
        Vector high = _mm256_unpackhi_ps(square[i], square[i + 1]);
        Vector next_low = _mm256_unpacklo_ps(square[i + 2], square[i + 3]);
        Vector next_high = _mm256_unpackhi_ps(square[i + 2], square[i + 3]);
        fours[i] = _mm256_shuffle_ps(low, next_low, 0x44);
        fours[i + 1] = _mm256_shuffle_ps(low, next_low, 0xee);
        fours[i + 2] = _mm256_shuffle_ps(high, next_high, 0x44);
        fours[i + 3] = _mm256_shuffle_ps(high, next_high, 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        square[i] = _mm256_insertf128_ps(fours[i], _mm256_castps256_ps128(fours[i + 4]), 1);
        square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
#else
    // Each turn shuffles the upper half of the rows into the lower, as one does with cards.
#pragma GCC unroll 4
    for (int turn = 1; turn < LANES; turn *= 2) {
        Vector before[LANES];
        memcpy(before, square, sizeof before);
#pragma GCC unroll 8
        for (int64_t i = 0; i < LANES / 2; i++) {
            Vector upper = before[i], lower = before[i + LANES / 2];
            square[2 * i] = interleave(upper, lower, 0);
            square[2 * i + 1] = interleave(upper, lower, LANES / 2);
        }
    }
#endif
}

// Gives the entries of a table of 16 that the lowest four bits of the lanes name.
INLINE Vector look_up(const float table[16], Mask indices) {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)indices, vector_at(table));
#elif defined(__AVX2__)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(vector_at(table), (__m256i)indices),
                            _mm256_permutevar8x32_ps(vector_at(table + 8), (__m256i)indices),
                            (Vector)((Words)indices << 28));
#else
    Vector entries = {0};
    for (int lane = 0; lane < LANES; lane++)
        entries[lane] = table[indices[lane] & 15];
    return entries;
#endif
}

// The whole product of each pair's low word and the factor.
INLINE WordPairs multiply_low_words(WordPairs pairs, uint32_t factor) {
#ifdef X86
    return (WordPairs)X86(mul_epu32)((NativeWords)pairs, (NativeWords)((Words){0} + factor));
#else
    return (pairs & 0xffffffff) * factor;
#endif
}

// GCC would make several instructions of a plain conversion, here and in high_halves.
INLINE Words words_of(Halves halves) {
#if defined(__AVX512F__)
    return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return __builtin_convertvector(halves, Words);
#endif
}

INLINE Halves high_halves(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __m256i high = (__m256i)(words >> 16);
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(high),
                                    _mm256_extracti128_si256(high, 1));
#else
    return __builtin_convertvector(words >> 16, Halves);
#endif
}

INLINE Vector widen(Halves halves, DataType type) {
    if (type == TYPE_BF16)
        return (Vector)(words_of(halves) << 16);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)halves);
#else
    float values[LANES];
    floats_from_stored(values, &halves, TYPE_FP16, LANES);
    return vector_at(values);
#endif
}

// Rounds as base/floats.h does, except that a subnormal float may become zero.
INLINE Halves narrow(Vector vector, DataType type) {
#if defined(__AVX512F__)
    if (type == TYPE_BF16 && __builtin_cpu_supports("avx512bf16")) {
        Halves rounded; // volatile, or the compiler could run it before the check
        __asm__ volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(vector));
        return rounded;
    }
#endif
    if (type == TYPE_BF16) {
        Words bits = (Words)vector;
        Words rounded = bits + 0x7fff + (bits >> 16 & 1);
        Mask is_nan = (Mask)(bits & 0x7fffffff) > 0x7f800000;
        Words kept = (Words)choose(is_nan, (Vector)(bits | 0x400000), (Vector)rounded);
        return high_halves(kept);
    }
#if defined(__AVX2__)
    return (Halves)X86(cvtps_ph)(vector, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (Halves)vcvt_f16_f32(vector);
#else
    float values[LANES];
    Halves halves;
    vector_put(values, vector);
    floats_to_stored(&halves, values, TYPE_FP16, LANES);
    return halves;
#endif
}

// What is not finite stays as it is.
INLINE Vector round_at_random(Vector x, Noise noise, int64_t first) {
    Words bits = (Words)lane_numbers() + (noise.first + (uint32_t)first);
    NOISE_FROM_NUMBERS(bits, noise.key);
    Mask finite = ((Mask)x & 0x7f800000) != 0x7f800000;
    return choose(finite, (Vector)(((Words)x + bits) & 0xffff0000), x);
}
