// Where offloaded bytes live: in a file, or in a GPU's pinned host memory.
#pragma once

#include "base/file.h"
#include "device/device.h"

// A zeroed store is closed.
typedef struct {
    Device *device;
    File file;
    char *pinned; // all the bytes; or, between a GPU and a file, the slice on its way
} OffloadStore;

// Reserves `bytes` of zeros in a file in `folder`, or in pinned memory if that is NULL.
Status offload_open(OffloadStore *store, Device *device, const char *folder, int64_t bytes,
                    Error *error);
void offload_close(OffloadStore *store);

typedef enum { DIRECTION_LOAD, DIRECTION_STORE } Direction; // out of the store, or into it

// Queues a copy to or from device memory, on the copy stream.
void offload_queue_copy(OffloadStore *store, Direction direction, int64_t offset, void *memory,
                        int64_t bytes);

// Copies to or from host memory at once. Nothing may be queued meanwhile.
Status offload_copy(const OffloadStore *store, Direction direction, int64_t offset, void *host,
                    int64_t bytes, Error *error);
