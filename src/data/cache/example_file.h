// A file of tokenised examples, whole and end to end, in the byte order of the machine. It starts
// with its own size. Each example is a header, its ids, and its labels if it has its own.
#pragma once

#include "base/file.h"

enum { FIRST_EXAMPLE_OFFSET = sizeof(int64_t) };

typedef struct {
    int64_t line;        // where it came from, for messages
    int32_t file;        // for messages too: an index into the data's files
    int32_t count;       // of ids
    int32_t prompt_size; // without labels: the ids before the first that is trained
    int32_t has_labels;
} ExampleHeader;

static inline int64_t example_size(const ExampleHeader *header) {
    int64_t numbers = (int64_t)header->count * (header->has_labels ? 2 : 1);
    return (int64_t)sizeof *header + numbers * (int64_t)sizeof(int32_t);
}

// Add to a created file with file_append. Close it, or an opened one, with file_close.
Status example_file_create(File *file, const char *path, Error *error);
Status example_file_commit(File *file, Error *error);
Status example_file_open(File *file, const char *path, Error *error);

// Adds an example to those waiting to be appended. Returns false if memory runs out.
bool example_serialise(Pool *pool, Bytes *examples, const ExampleHeader *header, const int32_t *ids,
                       const int32_t *labels);

Status example_read_header(const File *file, int64_t offset, ExampleHeader *header, Error *error);

// Room for one example.
typedef struct {
    int32_t vocabulary;
    int32_t *ids;
    int32_t *labels; // what is predicted in each id's place, or NO_TARGET; the first always is
} ExampleBuffer;

// Reads the first `count` ids of the example at `offset`, and their labels.
Status example_read(const File *file, int64_t offset, const ExampleHeader *header, int32_t count,
                    const ExampleBuffer *buffer, Error *error);
