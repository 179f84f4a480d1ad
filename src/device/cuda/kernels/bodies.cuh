// The bodies in device/ops/ as a GPU thread runs them. They are included as members of a template,
// after the definitions that device/ops/span.h lists, so each exists for every size of pack.
#pragma once

#include "device/cuda/kernels/masks.cuh"
#include "device/ops/span.h"

template <int LANES> struct Bodies {
    // Unlike the operators of Floats, these never fuse, so packs of all sizes give the same bits.
    struct Vector {
        Floats<LANES> lanes;

        __device__ Vector(Floats<LANES> values) : lanes(values) {
        }
        __device__ Vector(float value) : Vector(each([=](int) { return value; })) {
        }
        __device__ float operator[](int i) const {
            return lanes[i];
        }
        __device__ friend Vector operator+(Vector a, Vector b) {
            return a.lanes + b.lanes;
        }
        __device__ friend Vector operator-(Vector a, Vector b) {
            return each([&](int i) { return a[i] - b[i]; });
        }
        __device__ friend Vector operator*(Vector a, Vector b) {
            return each([&](int i) { return __fmul_rn(a[i], b[i]); });
        }
        __device__ friend Vector operator/(Vector a, Vector b) {
            return each([&](int i) { return a[i] / b[i]; });
        }
    };

    template <typename Function> INLINE Floats<LANES> each(Function of_lane) {
        Floats<LANES> values;
#pragma unroll
        for (int i = 0; i < LANES; i++)
            values[i] = of_lane(i);
        return values;
    }

    INLINE Vector splat(float value) {
        return value;
    }

    INLINE void zip(Vector *a, Vector *b) {
        auto element = [first = *a, second = *b](int i) { return (i % 2 ? second : first)[i / 2]; };
        *a = each(element);
        *b = each([&](int i) { return element(LANES + i); });
    }

    INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
        return each([&](int i) { return fmaf(a[i], b[i], c[i]); });
    }

    INLINE Vector square_root(Vector x) {
        return each([&](int i) { return sqrtf(x[i]); });
    }

    INLINE Vector exponential(Vector x) {
        return each([&](int i) { return ::exponential(x[i]); });
    }

    INLINE Vector sigmoid(Vector x) {
        return each([&](int i) { return __fdividef(1, 1 + ::exponential(-x[i])); });
    }

    INLINE Vector unit_step(Vector x) {
        return each([&](int i) { return x[i] > 0 ? 1.0F : 0.0F; });
    }

    INLINE Vector normal_distribution(Vector x, Vector) {
        return each([&](int i) { return fmaf(0.5F, erff(x[i] * 0.7071067811865476F), 0.5F); });
    }

    // What is not finite stays as it is.
    INLINE Vector round_at_random(Vector x, Noise noise, int64_t first) {
        return each([&](int i) {
            uint32_t bits = noise.first + static_cast<uint32_t>(first + i);
            NOISE_FROM_NUMBERS(bits, noise.key);
            return fabsf(x[i]) < INFINITY ? float_from_bits((float_bits(x[i]) + bits) & 0xffff0000)
                                          : x[i];
        });
    }

    // Widths are multiples of LANES, so a vector lies wholly inside its row or wholly outside. A
    // row's type is a constant wherever these two are inlined.
    INLINE Vector load(Row row, int64_t column) {
        const void *data = column < row.width ? row.data : nullptr;
        if (row.type == TYPE_FP32)
            return Packs<float, LANES>::load_or_zeros(data, column);
        if (row.type == TYPE_BF16)
            return Packs<__nv_bfloat16, LANES>::load_or_zeros(data, column);
        return Packs<__half, LANES>::load_or_zeros(data, column);
    }

    INLINE void store(Row row, int64_t column, Vector x) {
        if (column >= row.width)
            return;
        if (row.type == TYPE_FP32)
            Packs<float, LANES>::store(row.data, column, x.lanes);
        else if (row.type == TYPE_BF16)
            Packs<__nv_bfloat16, LANES>::store(row.data, column, x.lanes);
        else
            Packs<__half, LANES>::store(row.data, column, x.lanes);
    }

    INLINE float first_element(Row row) {
        return Bodies<1>::load(row, 0)[0];
    }

    struct RowMask {
        const OpLaunch *launch;
        int64_t token;
    };

    INLINE RowMask row_mask(const OpLaunch *launch, int64_t token) {
        return {launch, token};
    }

    INLINE Vector apply_mask(const RowMask *mask, int64_t column, Vector x) {
        return x * dropout_factors<LANES>(*mask->launch, mask->token, 0, column);
    }

#include "device/ops/convolution.h"
#include "device/ops/heads.h"
#include "device/ops/light.h"
#include "device/ops/update.h"
};

// The span of a thread that has the pack at this column.
template <typename P>
__device__ Span span_of_pack(const OpLaunch &launch, int64_t token, int64_t column) {
    return {&launch, P::type, token, {column, column + P::size}};
}
