// Downloads one file whose size and hash are known, resuming where an earlier try stopped.
#pragma once

#include "base/progress.h"
#include "format/http.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef struct {
    const char *url;
    const char *name; // for messages
    int64_t size;
    const char *hash;      // in hex: the SHA-256 of the bytes, or git's SHA-1 of them as a blob
    const char *path;      // appears only when whole and checked; its folder must exist
    const char *lock_path; // processes that share it share the download
    long patience_seconds;
    const Progress *progress;
} Download;

// Does nothing if `path` is there with the right size.
Status download_file(Http *http, const Download *download, Error *error);
