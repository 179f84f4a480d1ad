// Matmuls by a library, which is oneDNN or a CBLAS.
#pragma once

#include "device/ops/matmul.h"

// Keeps a library that ignores OpenMP's thread count to the calling thread, in the whole process.
void gemm_forbid_threads(void);

// Whether both the library and the processor multiply bf16 directly.
bool gemm_has_bf16(void);

// c is fp32; a and b are both fp32, or both bf16 if gemm_has_bf16. The caller adds any bias. The
// library takes its thread count from OpenMP. The calling thread takes no signal meanwhile, so keep
// the work to a fraction of a second. Returns false if the library failed.
bool gemm(const Matmul *matmul);
