// The constants of Muon, which are those of torch.optim.Muon, and what its iteration costs.
#pragma once

#include "base/floats.h"
#include "base/size.h"

#define MUON_MOMENTUM 0.95
#define MUON_EPSILON 1e-7

// A Newton-Schulz step is X ← a·X + (b·G + c·G²)·X, where G = X·Xᵀ.
#define MUON_A 3.4445
#define MUON_B (-4.7750)
#define MUON_C 2.0315
enum { MUON_STEPS = 5, MUON_MATMULS = 3 * MUON_STEPS };

// The type that directions are stored in. They carry no loss scale, so fp16's range is too small.
HOST_DEVICE static inline DataType muon_type(DataType precision) {
    return precision == TYPE_FP32 ? TYPE_FP32 : TYPE_BF16;
}

// G is taken over the shorter side.
static inline double muon_flops(int64_t rows, int64_t columns) {
    double side = (double)size_min(rows, columns), length = (double)size_max(rows, columns);
    return MUON_STEPS * side * side * (4 * length + 2 * side);
}
