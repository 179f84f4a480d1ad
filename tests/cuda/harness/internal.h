// What the parts of the harness share.
#pragma once

#include "base/floats.h"
#include "base/size.h"
#include "harness.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { GARBAGE = 0xff }; // a NaN in every type, and -1

int64_t setting(const char *name, int64_t otherwise);
void *zeros(size_t bytes); // never NULL
uint32_t draw(uint32_t bound);

// Every function of the three libraries starts with this.
void enter(const char *function);
#define ENTER() enter(__func__)
extern bool in_host_function, host_has_waited;
extern _Thread_local int current_gpu;

// The harness's own view of a range of device memory, or of pinned memory too. `what` names the
// range in the violation if it does not lie within one allocation.
char *device_view(const void *pointer, size_t bytes, const char *what);
void expose_device_memory(bool exposed);

// Queues work, and later frees its argument. Work that returns false is tried again.
typedef bool (*Work)(void *argument);
void enqueue(cudaStream_t stream, Work work, void *argument);
void wait_for_all_streams(void);

static inline bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}
