// A file of tokenised examples, whole and end to end, in the byte order of the machine. It starts
// with its own size and the examples' origins. Each example is a header, its ids, its labels if
// it has its own, and its class's Label if it has one. The sides of a pair are two examples in
// turn.
#pragma once

#include "base/file.h"
#include "base/size.h"
#include "data/dataset.h"

enum { FIRST_EXAMPLE_OFFSET = sizeof(int64_t) + sizeof(ExampleOrigins) };

enum {
    EXAMPLE_HAS_LABELS = 1,
    EXAMPLE_IS_TEXT = 2,
    EXAMPLE_UNANSWERED = 4, // its completion is empty
    EXAMPLE_HAS_CLASS = 8,
};

typedef struct {
    int64_t line;        // where it came from, for messages
    int32_t file;        // for messages too: an index into the data's files
    int32_t count;       // of ids
    int32_t prompt_size; // without labels: the ids before the first that is trained
    int32_t flags;
} ExampleHeader;

static inline int64_t example_size(const ExampleHeader *header) {
    int64_t numbers = (int64_t)header->count * (header->flags & EXAMPLE_HAS_LABELS ? 2 : 1);
    return (int64_t)sizeof *header + numbers * (int64_t)sizeof(int32_t) +
           (header->flags & EXAMPLE_HAS_CLASS ? (int64_t)sizeof(Label) : 0);
}

// Add to a created file with file_append. Close it, or an opened one, with file_close.
Status example_file_create(File *file, const char *path, Error *error);
Status example_file_commit(File *file, const ExampleOrigins *origins, Error *error);
Status example_file_open(File *file, const char *path, ExampleOrigins *origins, Error *error);

// Adds an example to those waiting to be appended. Returns false if memory runs out.
bool example_serialise(Pool *pool, Bytes *examples, const ExampleHeader *header, const int32_t *ids,
                       const int32_t *labels, const Label *class);

Status example_read_header(const File *file, int64_t offset, ExampleHeader *header, Error *error);
Status example_read_class(const File *file, int64_t offset, const ExampleHeader *header,
                          Label *class, Error *error);

// Room for one example.
typedef struct {
    int32_t vocabulary;
    int32_t *ids;
    int32_t *labels; // what is predicted in each id's place, or NO_TARGET; the first always is
} ExampleBuffer;

// Reads a stretch of the ids of the example at `offset`, and their labels.
Status example_read(const File *file, int64_t offset, const ExampleHeader *header, Range stretch,
                    const ExampleBuffer *buffer, Error *error);
