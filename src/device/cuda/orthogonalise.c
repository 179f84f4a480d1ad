// Queues Muon's iteration for one matrix.
#include "device/ops/orthogonalise.h"

#include "device/cuda/composed.h"
#include "device/cuda/kernels/kernels.h"
#include "device/cuda/matmul.h"

void cuda_orthogonalise(CudaContext *context, const OrthogonaliseLaunch *launch) {
    cudaStream_t stream = context->stream;
    int64_t rows = launch->rows, columns = launch->columns;
    Iteration iteration = iteration_lay_out(launch);
    Matrix direction = matrix_of(launch->direction, launch->type, columns);
    cuda_check(context, cudaMemsetAsync(iteration.squares, 0, sizeof(ExactSum), stream),
               "clear a sum on the GPU");
    cuda_cast(stream, matrix_of(iteration.widened, TYPE_FP32, columns), direction, rows, columns,
              false);
    cuda_add_squares(stream, iteration.widened, TYPE_FP32, rows * columns, NULL, iteration.squares);
    cuda_start_iteration(stream, launch, &iteration);
    for (int32_t index = 0; index < MUON_MATMULS; index++) {
        IterationMatmul next = iteration_matmul(launch, index);
        if (next.addend.data)
            cuda_cast(stream, next.matmul.c, next.addend, next.matmul.rows, next.matmul.columns,
                      false);
        cuda_check(context, cudaGetLastError(), "launch Muon's iteration on the GPU");
        cuda_multiply(context, next.matmul);
    }
    cuda_cast(stream, direction, iteration.result, rows, columns, false);
}
