// Matrix products by a library: oneDNN, or a CBLAS.
#pragma once

#include "device/ops/matmul.h"

// Keeps a library that ignores OpenMP's thread count to the calling thread, in all the process.
void gemm_forbid_threads(void);

// Whether both the library and the processor multiply bf16 directly.
bool gemm_has_bf16(void);

// c is fp32; a and b are both fp32, or both bf16 if gemm_has_bf16. The library takes its thread
// count from OpenMP. Returns false if it failed. The thread takes no signal meanwhile, so keep the
// work to a fraction of a second.
bool gemm(const Matmul *matmul);
