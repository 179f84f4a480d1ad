// The only calls into the matrix library.
#include "device/cpu/gemm.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef SHARDLINE_CBLAS

#include <cblas.h>

void gemm_forbid_threads(void) {
#ifdef SHARDLINE_OPENBLAS
    openblas_set_num_threads(1);
#endif
}

bool gemm_has_bf16(void) {
    return false;
}

static bool call_library(const Matmul *matmul) {
    Matrix a = matmul->a, b = matmul->b, c = matmul->c;
    cblas_sgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
                b.transposed ? CblasTrans : CblasNoTrans, (int)matmul->rows, (int)matmul->columns,
                (int)matmul->depth, matmul->scale, a.data, (int)a.stride, b.data, (int)b.stride,
                matmul->accumulate ? 1 : 0, c.data, (int)c.stride);
    return true;
}

#else

#include <oneapi/dnnl/dnnl.h>

#ifdef SHARDLINE_BF16_GEMM
// oneDNN exports this twin of dnnl_sgemm without declaring it; the build checks that it is there.
dnnl_status_t dnnl_gemm_bf16bf16f32(char transpose_a, char transpose_b, dnnl_dim_t rows,
                                    dnnl_dim_t columns, dnnl_dim_t depth, float alpha,
                                    const uint16_t *a, dnnl_dim_t a_stride, const uint16_t *b,
                                    dnnl_dim_t b_stride, float beta, float *c, dnnl_dim_t c_stride);
#endif

void gemm_forbid_threads(void) {
}

bool gemm_has_bf16(void) {
#ifdef SHARDLINE_BF16_GEMM
    unsigned needed = dnnl_cpu_isa_avx512_core_bf16; // later sets, AMX too, include its bits
    return ((unsigned)dnnl_get_effective_cpu_isa() & needed) == needed;
#else
    return false;
#endif
}

static bool call_library(const Matmul *matmul) {
    Matrix a = matmul->a, b = matmul->b, c = matmul->c;
    char transpose_a = a.transposed ? 'T' : 'N';
    char transpose_b = b.transposed ? 'T' : 'N';
    float beta = matmul->accumulate ? 1 : 0;
#ifdef SHARDLINE_BF16_GEMM
    if (a.type == TYPE_BF16)
        return dnnl_gemm_bf16bf16f32(transpose_a, transpose_b, matmul->rows, matmul->columns,
                                     matmul->depth, matmul->scale, a.data, a.stride, b.data,
                                     b.stride, beta, c.data, c.stride) == dnnl_success;
#endif
    return dnnl_sgemm(transpose_a, transpose_b, matmul->rows, matmul->columns, matmul->depth,
                      matmul->scale, a.data, a.stride, b.data, b.stride, beta, c.data,
                      c.stride) == dnnl_success;
}

#endif

// For large depths, oneDNN's sgemm (2.6 and 3.7, at least) points the stack pointer into a heap
// block, where a signal's frame would overwrite its neighbours. So no library runs with signals
// open: one that arrives goes to another thread, or waits for the end of this call.
//
// pthread_sigmask would leave open the signals that glibc sends for setuid and its kin.
bool gemm(const Matmul *matmul) {
    uint64_t all = UINT64_MAX, before = 0;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    bool done = call_library(matmul);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
    return done;
}
