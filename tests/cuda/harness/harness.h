// A pretend GPU: the CUDA runtime, cuBLASLt and NCCL under their real headers, on the host.
//
// Breaking a documented rule, or using what is not modelled, prints "CUDA harness: " and the rule,
// and ends the process with HARNESS_VIOLATION. These variables describe the machine:
//
//   HARNESS_GPUS          how many there are (2)
//   HARNESS_DRIVER        the CUDA version that the driver supports (the headers'); 0 for no driver
//   HARNESS_CAPABILITY    80 for compute capability 8.0 (90)
//   HARNESS_MEMORY_MIB    of each (4096)
//   HARNESS_TAKEN_MIB     of each, by other processes (0)
//   HARNESS_SEED          decides the order of streams, blocks and threads (0)
//   HARNESS_NCCL_FAILS_AT the collective, from 1 in each communicator, at which rank 1
//                         hangs with an asynchronous error
//   HARNESS_FOLDER        holds NCCL's messages, of which a failed job leaves some (/dev/shm)
#pragma once

#include <cuda_runtime_api.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { HARNESS_VIOLATION = 70 };

__attribute__((noreturn, format(printf, 1, 2))) void harness_violation(const char *format, ...);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : harness_violation(__VA_ARGS__))

// Streams run only while the host waits. Six seeds in a row give three streams every ranking.
void harness_seed(uint64_t seed);

typedef struct {
    int64_t stalls; // kernels launched after the host had waited for queued work, or polled it
    int64_t nccl_operations;
    int64_t allocations; // of device and pinned memory, not yet freed
} HarnessCounts;

extern HarnessCounts harness_counts;

// The rest is for kernels.

typedef struct {
    dim3 grid, block;
    const void *function;
    void (*run)(void *closure); // one thread
    void (*release)(void *closure);
    void *closure;
} HarnessKernel;

cudaError_t harness_launch(const HarnessKernel *kernel, cudaStream_t stream);
void harness_check_argument(const void *pointer);

typedef struct {
    uint3 thread, block;
    dim3 block_size, grid_size;
} HarnessPlace;

extern HarnessPlace harness_place;

uint32_t harness_lane(void);

// `line` tells one call in the source from another.
void harness_barrier(int line);
uint64_t harness_shuffle(uint32_t mask, uint64_t value, uint32_t source_lane, int line);
uint32_t harness_ballot(uint32_t mask, int vote, int line);

#ifdef __cplusplus
}
#endif
