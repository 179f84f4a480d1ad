// Token files, or stretches of them, joined end to end and read at any offset.
#pragma once

#include "base/size.h"
#include "data/read/token_file.h"

typedef struct {
    const char *path;
    int64_t first; // in the file
    Range place;   // in the stream
    NpyFile *held; // or NULL
} StreamPart;

// Set `vocabulary` and `reading`, and zero the rest. Besides the files that it holds, a stream
// keeps the latest one open.
typedef struct {
    int32_t vocabulary;
    TokenReading reading;
    int64_t count; // of tokens
    ARRAY(StreamPart) parts;
    const char *open_path;
    NpyFile open;
} TokenStream;

// The path is not copied, and must outlive the stream.
Status token_stream_append(Pool *pool, TokenStream *stream, const char *path, int64_t first,
                           int64_t count, Error *error);

// Keeps files open until the stream is closed, so that they may be moved or deleted: `shared`, a
// path that many parts may have, or NULL; and as many others as the limit on open files suits,
// with `siblings` as in DatasetOptions.
Status token_stream_hold(Pool *pool, TokenStream *stream, const char *shared, int32_t siblings,
                         Error *error);

int32_t token_stream_part(const TokenStream *stream, int64_t offset); // its index
const char *token_stream_path(const TokenStream *stream, int64_t offset);

// Refuses an id outside the vocabulary. Allocates nothing.
Status token_stream_read(TokenStream *stream, int64_t first, int64_t count, int64_t *ids,
                         Error *error);

void token_stream_close(TokenStream *stream);
