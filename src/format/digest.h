// A file's size and 64-bit XXH3 checksum, by which damage to it is noticed.
#pragma once

#include "base/file.h"

typedef struct {
    int64_t bytes;
    uint64_t checksum;
} Digest;

// These read the whole file, in bounded memory.
Status digest_open_file(const File *file, Digest *digest, Error *error);
Status digest_file(const char *path, Digest *digest, Error *error);
Status digest_listed(const char *folder, const char *name, Digest *digest, Error *error);
