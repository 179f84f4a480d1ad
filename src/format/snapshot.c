// Copies files into the store and out of it, in bounded memory.
#include "format/snapshot.h"

#include "base/listing.h"
#include "base/size.h"

static Status copy_bytes(const File *from, int64_t source, const File *to, int64_t target,
                         int64_t bytes, Error *error) {
    enum { BLOCK_BYTES = 1 << 20 };
    Pool pool = {0};
    char *block = POOL_NEW(&pool, char, size_min(bytes, BLOCK_BYTES) + 1);
    Status status = POOL_STATUS(&pool, error);
    for (int64_t done = 0; status == STATUS_OK && done < bytes; done += BLOCK_BYTES) {
        int64_t size = size_min(bytes - done, BLOCK_BYTES);
        status = file_read(from, source + done, block, size, error);
        if (status == STATUS_OK)
            status = file_write(to, target + done, block, size, error);
    }
    pool_free(&pool);
    return status;
}

static Status store(Snapshot *snapshot, const char *folder, const char *name, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    SnapshotFile entry = {.name = name, .offset = snapshot->store.size};
    TRY(digest_file(path, &entry.digest, error));
    if (!ARRAY_PUSH(&snapshot->pool, &snapshot->files, entry))
        return FAIL_NO_MEMORY(error);
    snapshot->store.size += entry.digest.bytes;
    File file;
    TRY(file_open(&file, path, error));
    Status status = copy_bytes(&file, 0, &snapshot->store, entry.offset, entry.digest.bytes, error);
    file_close(&file);
    return status;
}

Status snapshot_take(Snapshot *snapshot, const char *folder, const char *place, Error *error) {
    *snapshot = (Snapshot){0};
    Names names;
    TRY(folder_list(&snapshot->pool, folder, &names, error));
    TRY(file_create_scratch(&snapshot->store, place, 0, error));
    for (int32_t index = 0; index < names.count; index++)
        TRY(store(snapshot, folder, names.items[index], error));
    return file_sync(&snapshot->store, error); // a network file system reports a full disk only now
}

void snapshot_close(Snapshot *snapshot) {
    file_close(&snapshot->store);
    pool_free(&snapshot->pool);
    *snapshot = (Snapshot){0};
}

Status snapshot_restore(const Snapshot *snapshot, const SnapshotFile *file, const char *folder,
                        Error *error) {
    char path[PATH_MAX];
    TRY(listed_path_prepare(path, folder, file->name, error));
    File copy;
    Status status = file_create(&copy, path, error);
    if (status == STATUS_OK)
        status = copy_bytes(&snapshot->store, file->offset, &copy, 0, file->digest.bytes, error);
    if (status == STATUS_OK)
        status = file_commit(&copy, error);
    file_close(&copy);
    return status;
}
