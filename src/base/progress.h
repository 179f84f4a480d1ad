// How library code, which never prints, tells its caller about slow work and things worth knowing.
#pragma once

#include "base/error.h"

#include <stdint.h>

typedef enum { PROGRESS_BYTES, PROGRESS_ITEMS } ProgressUnit;

// Either function may be NULL, and so may a pointer to a Progress.
typedef struct {
    void *context;
    void (*advance)(void *context, const char *task, ProgressUnit unit, int64_t done,
                    int64_t total);
    void (*note)(void *context, const char *line);
} Progress;

// A task ends with a call in which `done` equals `total`. Both escape control characters.
void progress_advance(const Progress *progress, const char *task, ProgressUnit unit, int64_t done,
                      int64_t total);
void progress_note(const Progress *progress, const char *format, ...) PRINTF_LIKE(2);

double clock_seconds(void); // monotonic
