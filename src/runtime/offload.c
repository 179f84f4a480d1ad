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

Status offload_copy(const OffloadStore *store, Direction direction, int64_t offset, void *host,
                    int64_t bytes, Error *error) {
    bool load = direction == DIRECTION_LOAD;
    if (store->file.open)
        return load ? file_read(&store->file, offset, host, bytes, error)
                    : file_write(&store->file, offset, host, bytes, error);
    char *stored = store->pinned + offset;
    memcpy(load ? host : stored, load ? stored : host, (size_t)bytes);
    return STATUS_OK;
}

typedef struct {
    const OffloadStore *store;
    Direction direction;
    int64_t offset;
    void *host;
    int64_t bytes;
} FileCopy;

static Status copy_with_file(void *argument, Error *error) {
    const FileCopy *copy = argument;
    Status status =
        offload_copy(copy->store, copy->direction, copy->offset, copy->host, copy->bytes, error);
    return status == STATUS_OK ? STATUS_OK : STATUS_FAILED;
}

static void queue_file_copy(Device *device, FileCopy copy) {
    device->call(device, STREAM_COPY, copy_with_file, &copy, sizeof copy);
}

void offload_queue_copy(OffloadStore *store, Direction direction, int64_t offset, void *memory,
                        int64_t bytes) {
    Device *device = store->device;
    if (!store->pinned) {
        queue_file_copy(device, (FileCopy){store, direction, offset, memory, bytes});
    } else if (!store->file.open && direction == DIRECTION_LOAD) {
        device->copy_in(device, STREAM_COPY, memory, store->pinned + offset, bytes);
    } else if (!store->file.open) {
        device->copy_out(device, STREAM_COPY, store->pinned + offset, memory, bytes);
    } else {
        for (int64_t done = 0; done < bytes; done += SLICE_BYTES) {
            int64_t size = size_min(bytes - done, SLICE_BYTES);
            if (direction == DIRECTION_STORE)
                device->copy_out(device, STREAM_COPY, store->pinned, (char *)memory + done, size);
            queue_file_copy(device,
                            (FileCopy){store, direction, offset + done, store->pinned, size});
            if (direction == DIRECTION_LOAD)
                device->copy_in(device, STREAM_COPY, (char *)memory + done, store->pinned, size);
        }
    }
}
