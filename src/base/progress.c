// Passes progress on to whoever listens.
#include "base/progress.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

void progress_advance(const Progress *progress, const char *task, ProgressUnit unit, int64_t done,
                      int64_t total) {
    if (!progress || !progress->advance)
        return;
    char escaped[256];
    text_escape(escaped, sizeof escaped, task);
    progress->advance(progress->context, escaped, unit, done, total);
}

void progress_note(const Progress *progress, const char *format, ...) {
    if (!progress || !progress->note)
        return;
    char line[1024];
    char escaped[sizeof line];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    text_escape(escaped, sizeof escaped, line);
    progress->note(progress->context, escaped);
}

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
