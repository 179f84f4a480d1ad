// Tokenises data files on several threads and in bounded memory. In each round all threads encode
// some chunks, while the calling thread first writes the chunks before those and reads the next.
//
// The members of a crew each take one stretch of the chunks, by equal parts of the files' stored
// bytes. A member whose stretch begins inside a file reads up to there and encodes nothing, which
// works for any format and compression, and finds the same chunks and lines as the others do.
#pragma once

#include "base/size.h"
#include "data/cache/cache_folder.h"

enum { CHUNK_SIZE = 64 * KIB }; // the usual size of a chunk's input

// A stretch of one file.
typedef struct {
    Pool pool;
    int32_t file;
    const char *path;
    bool starts_file, ends_file;
    bool has_text;  // for examples, whose tokenizer is loaded only if some chunk needs it
    int64_t size;   // of its input in memory
    int64_t offset; // how many of the file's stored bytes were read up to its end
    void *contents; // zeroed at first; the steps keep the input and the ids here
    Status status;  // of its reading or its encoding
    Error error;
} Chunk;

// One thread's means of encoding. Both are NULL until there is text.
typedef struct {
    const Tokenizer *tokenizer;
    Encoder *encoder;
} Worker;

typedef struct {
    void *context;
    size_t contents_size;
    // Fills the chunk's contents, and sets its size, its offset and whether it ends the file.
    Status (*read)(void *context, const Worker *worker, Chunk *chunk, Error *error);
    // Runs on any thread, beside the other steps.
    Status (*encode)(const void *context, const Worker *worker, Chunk *chunk, Error *error);
    Status (*write)(void *context, const Chunk *chunk, Error *error);
    // For a crew: finds whether the chunk can be written with no knowledge of those before it.
    Status (*stands_alone)(const Worker *worker, const Chunk *chunk, bool *alone, Error *error);
} RoundSteps;

// Goes through all the files but token files. The failure is that of the first chunk that has one,
// whatever the threads. In a crew, the status is this member's own: those before the first failure
// finish their stretches, and those after it stop and are `overtaken`.
Status rounds_run(const RoundSteps *steps, const CacheRequest *request, bool *overtaken,
                  Error *error);
