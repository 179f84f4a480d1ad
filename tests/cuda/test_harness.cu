// The harness notices faults that are planted here, and lets their correct twins pass.
#include "device/cuda/kernels/launch.cuh"

#include <cublasLt.h>
#include <functional>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

extern "C" {
#include "support/check.h"
}

namespace {

enum { COUNT = 4096 };

cudaStream_t stream, other_stream;
float *memory, *pinned;

// Runs some code, and all that it queues, in a process of its own. No words mean no violation.
void expect(const char *words, const std::function<void()> &code) {
    int ends[2], status;
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
        cudaStreamCreateWithFlags(&other_stream, cudaStreamNonBlocking);
        cudaMalloc(&memory, COUNT * sizeof(float));
        cudaHostAlloc(&pinned, COUNT * sizeof(float), 0);
        code();
        cudaDeviceSynchronize();
        _exit(0);
    }
    close(ends[1]);
    char said[512] = "";
    assert_true(read(ends[0], said, sizeof said - 1) >= 0);
    close(ends[0]);
    assert_int_equal(waitpid(child, &status, 0), child);
    if (words ? !strstr(said, words) : *said)
        fail_msg("expected \"%s\", and got \"%s\"", words ? words : "", said);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == (words ? HARNESS_VIOLATION : 0));
}

float fetch(int index) {
    cudaMemcpyAsync(pinned, memory + index, sizeof(float), cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return *pinned;
}

// Counts a block's threads, with its first `shuffling` at the shuffles and `waiting` at the
// barrier.
__global__ void count_threads(float *total, unsigned shuffling, unsigned waiting) {
    __shared__ float sums[2];
    float sum = 1;
    for (unsigned flip = 16; flip > 0 && threadIdx.x < shuffling; flip /= 2)
        sum += __shfl_xor_sync(~0U, sum, flip);
    sums[threadIdx.x / 32] = sum;
    if (threadIdx.x < waiting)
        __syncthreads();
    if (threadIdx.x == 0)
        *total = sums[0] + sums[1];
}

__global__ void copy_vector(float *values, int from) {
    *reinterpret_cast<float4 *>(values) = *reinterpret_cast<float4 *>(values + from);
}

void launches_keep_to_their_limits(void **) {
    expect("a block of", [] { launch_kernel(stream, copy_vector, 1, 1025, memory, 0); });
    expect("a grid of", [] { launch_kernel(stream, copy_vector, 0, 1, memory, 0); });
    expect("a grid of", [] { launch_kernel(stream, copy_vector, dim3(1, 65536), 1, memory, 0); });
    expect("default stream", [] { launch_kernel(nullptr, copy_vector, 1, 1, memory, 0); });
}

void kernels_keep_to_their_memory(void **) {
    static float4 host;
    expect(nullptr, [] { launch_kernel(stream, copy_vector, 1, 1, memory, COUNT - 4); });
    expect("outside its", [] { launch_kernel(stream, copy_vector, 1, 1, memory, COUNT); });
    expect("misaligned", [] { launch_kernel(stream, copy_vector, 1, 1, memory, 2); });
    expect("argument", [] { launch_kernel(stream, copy_vector, 1, 1, &host.x, 0); });
}

void threads_must_meet(void **) {
    expect("divergent shuffle",
           [] { launch_kernel(stream, count_threads, 1, 64, memory, 60, 64); });
    expect("divergent shuffle",
           [] { launch_kernel(stream, count_threads, 1, 60, memory, 64, 64); });
    expect("divergent barrier",
           [] { launch_kernel(stream, count_threads, 1, 64, memory, 64, 32); });
}

// Whether a check holds under every one of several seeds.
void expect_always(bool always, const std::function<bool()> &check) {
    expect(always ? nullptr : "a wrong result", [&] {
        for (uint64_t seed = 0; seed < 12; seed++) {
            harness_seed(seed);
            REQUIRE(check(), "a wrong result");
        }
    });
}

void a_missing_barrier_shows(void **) {
    for (unsigned waiting : {0U, 64U})
        expect_always(waiting, [=] {
            launch_kernel(stream, count_threads, 1, 64, memory, 64, waiting);
            return fetch(0) == 64;
        });
}

void a_missing_wait_shows(void **) {
    for (bool waits : {false, true})
        expect_always(waits, [=] {
            cudaEvent_t filled;
            cudaEventCreateWithFlags(&filled, cudaEventDisableTiming);
            cudaMemsetAsync(memory, 1, sizeof(float), stream);
            cudaDeviceSynchronize();
            cudaMemsetAsync(memory, 0, sizeof(float), other_stream);
            cudaEventRecord(filled, other_stream);
            if (waits)
                cudaStreamWaitEvent(stream, filled, 0);
            return fetch(0) == 0;
        });
}

void the_host_keeps_out_of_device_memory(void **) {
    static float pageable;
    static const cudaHostFn_t touch = [](void *) { *memory = 1; };
    expect_always(true, [] { return isnan(fetch(7)); });
    expect("host code touched", [] { touch(nullptr); });
    expect("host code touched", [] {
        launch_kernel(stream, copy_vector, 1, 1, memory, 0);
        cudaLaunchHostFunc(stream, touch, nullptr);
    });
    expect("inside a host function", [] {
        cudaLaunchHostFunc(
            stream, [](void *) { cudaGetLastError(); }, nullptr);
    });
    expect("pinned", [] { cudaMemcpyAsync(memory, &pageable, 4, cudaMemcpyHostToDevice, stream); });
    expect("direction", [] { cudaMemcpyAsync(memory, pinned, 4, cudaMemcpyDeviceToHost, stream); });
    expect("a fill", [] { cudaMemsetAsync(memory + 1, 0, COUNT * sizeof(float), stream); });
}

struct Matmul {
    cudaDataType input = CUDA_R_32F, output = CUDA_R_32F;
    int64_t leading = 8;
    int result_at = 128;
    int32_t bias_type = -1;
};

void multiply(Matmul matmul) {
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t in, out;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t choice;
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &memory, 8);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
                                   &matmul.bias_type, 4);
    cublasLtMatrixLayoutCreate(&in, matmul.input, 8, 8, matmul.leading);
    cublasLtMatrixLayoutCreate(&out, matmul.output, 8, 8, 8);
    cublasLtMatmulPreferenceCreate(&preference);
    int found;
    cublasLtMatmulAlgoGetHeuristic(handle, operation, in, in, out, out, preference, 1, &choice,
                                   &found);
    float one = 1, *result = memory + matmul.result_at;
    cublasLtMatmul(handle, operation, &one, memory, in, memory, in, &one, result, out, result, out,
                   &choice.algo, nullptr, 0, stream);
}

void matmuls_keep_to_the_manual(void **) {
    expect(nullptr, [] { multiply({.input = CUDA_R_16BF}); });
    expect("combination of types", [] { multiply({.output = CUDA_R_16F}); });
    expect("in 16 bits", [] { multiply({.input = CUDA_R_16F, .output = CUDA_R_16F}); });
    expect("leading dimension", [] { multiply({.leading = 7}); });
    expect("less aligned", [] { multiply({.result_at = 132}); });
    expect("overlaps", [] { multiply({.result_at = 0}); });
    expect("a bias", [] { multiply({.input = CUDA_R_16BF, .bias_type = CUDA_R_16BF}); });
}

// Two processes gather 8 elements from each, or rank 1 another count.
void gather(int second_gpu, size_t second_count, int shard_at) {
    ncclUniqueId id;
    ncclComm_t comm;
    ncclGetUniqueId(&id);
    int rank = fork() == 0;
    cudaSetDevice(rank ? second_gpu : 0);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    ncclCommInitRankConfig(&comm, 2, id, rank, nullptr);
    size_t count = rank ? second_count : 8;
    ncclAllGather(memory + shard_at + rank * count, memory, count, ncclFloat32, comm, stream);
}

void collectives_must_match(void **) {
    expect(nullptr, [] { gather(1, 8, 0); });
    expect("do not match", [] { gather(1, 9, 0); });
    expect("not in place", [] { gather(1, 8, 1); });
    expect("share a GPU", [] { gather(0, 8, 0); });
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test(launches_keep_to_their_limits),
        cmocka_unit_test(kernels_keep_to_their_memory),
        cmocka_unit_test(threads_must_meet),
        cmocka_unit_test(a_missing_barrier_shows),
        cmocka_unit_test(a_missing_wait_shows),
        cmocka_unit_test(the_host_keeps_out_of_device_memory),
        cmocka_unit_test(matmuls_keep_to_the_manual),
        cmocka_unit_test(collectives_must_match),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
