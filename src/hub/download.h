// Downloads one file and checks it by its size and hash, resuming where an earlier try stopped.
#pragma once

#include "hub/http.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef struct {
    const char *url;
    const char *name; // for messages
    int64_t size;     // -1 if it is not known
    // In hex: the SHA-256 or SHA-1 of the bytes, or git's SHA-1 of them as a blob. Or NULL.
    const char *hash;
    const char *path;      // appears only when whole and checked; its folder must exist
    const char *lock_path; // processes that share it share the download
    long patience_seconds;
    int32_t retries; // how many in a row may bring no new bytes
    const Progress *progress;
} Download;

// Does nothing if `path` is there with the right size.
Status download_file(Http *http, const Download *download, Error *error);
