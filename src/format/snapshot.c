// Copies files into the store and out of it, in bounded memory.
#include "format/snapshot.h"

#include "base/listing.h"
#include "base/size.h"

static Status append_range(File *to, const File *from, int64_t offset, int64_t bytes,
                           Error *error) {
    char block[64 * KIB];
    for (int64_t done = 0; done < bytes; done += (int64_t)sizeof block) {
        int64_t size = size_min(bytes - done, sizeof block);
        TRY(file_read(from, offset + done, block, size, error));
        TRY(file_append(to, block, size, error));
    }
    return STATUS_OK;
}

static Status store(Snapshot *snapshot, const char *folder, const char *name, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    SnapshotFile entry = {.name = name, .offset = snapshot->store.size};
    TRY(digest_file(path, &entry.digest, error));
    if (!ARRAY_PUSH(&snapshot->pool, &snapshot->files, entry))
        return FAIL_NO_MEMORY(error);
    File file;
    TRY(file_open(&file, path, error));
    Status status = append_range(&snapshot->store, &file, 0, entry.digest.bytes, error);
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
    TRY(file_create(&copy, path, error));
    Status status = append_range(&copy, &snapshot->store, file->offset, file->digest.bytes, error);
    return file_finish(&copy, status, error);
}
