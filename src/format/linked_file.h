// A large file that is written once, and then stands in many folders as hard links.
#pragma once

#include "format/digest.h"

#include <time.h>

// A zeroed one holds nothing. It stays readable when all its names are gone.
typedef struct {
    File file;
    Digest digest;
    struct timespec modified;
} LinkedFile;

// Takes an open file over, in place of any earlier one, even if it fails.
Status linked_file_take(LinkedFile *linked, File *file, Digest digest, Error *error);
Status linked_file_open(LinkedFile *linked, const char *path, Digest digest, Error *error);
void linked_file_close(LinkedFile *linked);

typedef enum {
    CHECK_IF_TOUCHED, // its bytes are read only if its time of modification has changed
    CHECK_BYTES,
} FileCheck;

// Says whether it holds a file that still matches its digest.
Status linked_file_check(LinkedFile *linked, FileCheck check, bool *intact, Error *error);

// Gives the file one more name, durably. `made` is false if it cannot have that one, as on another
// disk or on one without links.
Status linked_file_link(LinkedFile *linked, const char *path, bool *made, Error *error);

// Links it, or else copies it. Later links are then to the copy.
Status linked_file_place(LinkedFile *linked, const char *path, Error *error);
