// Streams a file through XXH3.
#include "format/digest.h"

#include "base/size.h"

#include <stdlib.h>
#include <xxhash.h>

enum { BLOCK_BYTES = 1 << 20 };

static Status hash_blocks(const File *file, XXH3_state_t *state, char *block, Digest *digest,
                          Error *error) {
    XXH3_64bits_reset(state);
    for (int64_t offset = 0; offset < file->size; offset += BLOCK_BYTES) {
        int64_t bytes = size_min(BLOCK_BYTES, file->size - offset);
        TRY(file_read(file, offset, block, bytes, error));
        XXH3_64bits_update(state, block, (size_t)bytes);
    }
    *digest = (Digest){file->size, XXH3_64bits_digest(state)};
    return STATUS_OK;
}

Status digest_open_file(const File *file, Digest *digest, Error *error) {
    XXH3_state_t *state = XXH3_createState();
    char *block = malloc(BLOCK_BYTES);
    Status status =
        state && block ? hash_blocks(file, state, block, digest, error) : FAIL_NO_MEMORY(error);
    free(block);
    XXH3_freeState(state);
    return status;
}

Status digest_file(const char *path, Digest *digest, Error *error) {
    File file;
    TRY(file_open(&file, path, error));
    Status status = digest_open_file(&file, digest, error);
    file_close(&file);
    return status;
}

Status digest_listed(const char *folder, const char *name, Digest *digest, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    return digest_file(path, digest, error);
}
