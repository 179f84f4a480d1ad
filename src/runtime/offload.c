// Moves offloaded bytes. A host function cannot reach a GPU's memory, so between a GPU and a file
// they pass through one pinned slice, whose uses the copy stream keeps in order.
#include "runtime/offload.h"

#include "base/size.h"

enum { SLICE_BYTES = 16 << 20 };

Status offload_open(OffloadStore *store, Device *device, const char *folder, int64_t bytes,
                    Error *error) {
    *store = (OffloadStore){.device = device};
    if (folder)
        TRY(file_create_scratch(&store->file, folder, bytes, error));
    if (!device->allocate_pinned)
        return folder ? STATUS_OK
                      : FAIL(error, STATUS_BAD_INPUT, "offload from the CPU needs --offload-dir");
    void *pinned = NULL;
    TRY(device->allocate_pinned(device, folder ? size_min(bytes, SLICE_BYTES) : bytes, &pinned,
                                error));
    store->pinned = pinned;
    return STATUS_OK;
}

void offload_close(OffloadStore *store) {
    file_close(&store->file);
}

typedef struct {
    const File *file;
    int64_t offset, bytes;
    void *host;
    bool load;
} FileCopy;

static Status copy_with_file(void *argument, Error *error) {
    const FileCopy *copy = argument;
    Status status = copy->load
                        ? file_read(copy->file, copy->offset, copy->host, copy->bytes, error)
                        : file_write(copy->file, copy->offset, copy->host, copy->bytes, error);
    return status == STATUS_OK ? STATUS_OK : STATUS_FAILED;
}

static void queue_file_copy(OffloadStore *store, int64_t offset, void *host, int64_t bytes,
                            bool load) {
    FileCopy copy = {&store->file, offset, bytes, host, load};
    store->device->call(store->device, STREAM_COPY, copy_with_file, &copy, sizeof copy);
}

void offload_queue_load(OffloadStore *store, int64_t offset, void *memory, int64_t bytes) {
    Device *device = store->device;
    if (!store->pinned) {
        queue_file_copy(store, offset, memory, bytes, true);
    } else if (!store->file.open) {
        device->copy_in(device, STREAM_COPY, memory, store->pinned + offset, bytes);
    } else {
        for (int64_t done = 0; done < bytes; done += SLICE_BYTES) {
            int64_t size = size_min(bytes - done, SLICE_BYTES);
            queue_file_copy(store, offset + done, store->pinned, size, true);
            device->copy_in(device, STREAM_COPY, (char *)memory + done, store->pinned, size);
        }
    }
}

void offload_queue_store(OffloadStore *store, int64_t offset, const void *memory, int64_t bytes) {
    Device *device = store->device;
    if (!store->pinned) {
        queue_file_copy(store, offset, (void *)memory, bytes, false);
    } else if (!store->file.open) {
        device->copy_out(device, STREAM_COPY, store->pinned + offset, memory, bytes);
    } else {
        for (int64_t done = 0; done < bytes; done += SLICE_BYTES) {
            int64_t size = size_min(bytes - done, SLICE_BYTES);
            device->copy_out(device, STREAM_COPY, store->pinned, (const char *)memory + done, size);
            queue_file_copy(store, offset + done, store->pinned, size, false);
        }
    }
}

Status offload_read(const OffloadStore *store, int64_t offset, void *host, int64_t bytes,
                    Error *error) {
    if (store->file.open)
        return file_read(&store->file, offset, host, bytes, error);
    memcpy(host, store->pinned + offset, (size_t)bytes);
    return STATUS_OK;
}

Status offload_write(OffloadStore *store, int64_t offset, const void *host, int64_t bytes,
                     Error *error) {
    if (store->file.open)
        return file_write(&store->file, offset, host, bytes, error);
    memcpy(store->pinned + offset, host, (size_t)bytes);
    return STATUS_OK;
}
