// Parts travel by broadcast, so no member needs to see another's folder, and none has a name that a
// kill could leave behind.
#include "data/cache/token_exchange.h"

#include "base/size.h"

#include <stdlib.h>
#include <xxhash.h>

enum { BLOCK_SIZE = 4 * MIB };

static Status hash_file(const char *path, char *block, uint64_t *hash, Error *error) {
    File file;
    Status status = file_open(&file, path, error);
    for (int64_t done = 0; status == STATUS_OK && done < file.size; done += BLOCK_SIZE) {
        int64_t size = size_min(BLOCK_SIZE, file.size - done);
        status = file_read(&file, done, block, size, error);
        if (status == STATUS_OK)
            *hash = XXH3_64bits_withSeed(block, (size_t)size, *hash);
    }
    file_close(&file);
    return status;
}

static Status hash_files(const CacheRequest *request, uint64_t *hash, Error *error) {
    const DataFiles *files = &request->files;
    char *block = malloc(BLOCK_SIZE);
    Status status = block ? STATUS_OK : FAIL_NO_MEMORY(error);
    for (int32_t i = 0; status == STATUS_OK && i < files->list.count; i++) {
        const DataFile *file = &files->list.items[i];
        *hash = XXH3_64bits_withSeed(&file->format, sizeof file->format, *hash);
        if (!data_format_holds_tokens(file->format))
            status = hash_file(file->path, block, hash, error);
        progress_advance(request->progress, "comparing files", PROGRESS_ITEMS, i + 1,
                         files->list.count);
    }
    free(block);
    return status;
}

// Files with the same paths and times are the same files. Only copies are read.
Status token_exchange_compare_files(const CacheRequest *request, bool *differ, Error *error) {
    TRY(crew_differs(request->crew, request->files.fingerprint, differ, error));
    if (!*differ)
        return STATUS_OK;
    uint64_t hash = 0;
    TRY(crew_agree(request->crew, hash_files(request, &hash, error), error));
    return crew_differs(request->crew, hash, differ, error);
}

static Status create_whole(NpyFile *whole, const CacheRequest *request, const char *path,
                           Error *error) {
    TRY(npy_create(whole, path, request->options->vocabulary, error));
    cache_file_protect(&whole->file);
    return STATUS_OK;
}

// Member 0's part is the start of its whole.
Status token_exchange_start(NpyFile *part, const CacheRequest *request, const char *path,
                            Error *error) {
    TRY(create_whole(part, request, path, error));
    if (crew_member(request->crew) == 0 || part->file.nameless)
        return STATUS_OK;
    file_close(&part->file);
    return file_create_scratch(&part->file, request->folder, 0, error);
}

typedef struct {
    const CacheRequest *request;
    const NpyFile *part;
    NpyFile *whole; // NULL on a member that does not write
    char *block;
} Join;

static int64_t offset_of(const NpyFile *file, int64_t token) {
    return file->data_offset + token * file->width;
}

static Status pass_part(const Join *join, int32_t sender, Error *error) {
    const Crew *crew = join->request->crew;
    const NpyFile *part = join->part;
    NpyFile *whole = join->whole;
    int64_t count = part->count, most = BLOCK_SIZE / part->width;
    TRY(crew_broadcast(crew, sender, &count, sizeof count, error));
    Status status = STATUS_OK;
    for (int64_t done = 0; done < count; done += most) {
        int64_t taken = size_min(most, count - done), size = taken * part->width;
        if (status == STATUS_OK && crew_member(crew) == sender)
            status = file_read(&part->file, offset_of(part, done), join->block, size, error);
        TRY(crew_agree(crew, status, error));
        TRY(crew_broadcast(crew, sender, join->block, size, error));
        if (!whole)
            continue;
        status = file_write(&whole->file, offset_of(whole, whole->count), join->block, size, error);
        whole->count += taken;
    }
    return crew_agree(crew, status, error);
}

// The parts before `first` are in place.
static Status pass_parts(Join *join, int32_t first, Error *error) {
    const Crew *crew = join->request->crew;
    if (first == crew_size(crew))
        return STATUS_OK;
    join->block = malloc(BLOCK_SIZE);
    Status status = crew_agree(crew, join->block ? STATUS_OK : FAIL_NO_MEMORY(error), error);
    for (int32_t sender = first; status == STATUS_OK && sender < crew_size(crew); sender++) {
        status = pass_part(join, sender, error);
        progress_advance(join->request->progress, "joining tokens", PROGRESS_ITEMS, sender + 1,
                         crew_size(crew));
    }
    free(join->block);
    return status;
}

Status token_exchange_join(NpyFile *part, const CacheRequest *request, const char *path,
                           bool writes, Error *error) {
    const Crew *crew = request->crew;
    bool extends = writes && crew_member(crew) == 0, others_write = false;
    TRY(crew_any(crew, writes && !extends, &others_write, error));
    NpyFile own = {0};
    Join join = {request, part, .whole = extends ? part : writes ? &own : NULL};
    Status status = join.whole == &own ? create_whole(&own, request, path, error) : STATUS_OK;
    status = crew_agree(crew, status, error);
    int64_t count = part->count;
    if (status == STATUS_OK)
        status = pass_parts(&join, others_write ? 0 : 1, error);
    if (status == STATUS_OK && writes)
        status = npy_commit(join.whole, error);
    part->count = count;
    file_close(&own.file);
    return crew_agree(crew, status, error);
}
