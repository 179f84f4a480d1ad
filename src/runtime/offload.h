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

// These queue copies to and from device memory, on the copy stream.
void offload_queue_load(OffloadStore *store, int64_t offset, void *memory, int64_t bytes);
void offload_queue_store(OffloadStore *store, int64_t offset, const void *memory, int64_t bytes);

// These copy to and from host memory at once, and require that nothing is queued.
Status offload_read(const OffloadStore *store, int64_t offset, void *host, int64_t bytes,
                    Error *error);
Status offload_write(OffloadStore *store, int64_t offset, const void *host, int64_t bytes,
                     Error *error);
