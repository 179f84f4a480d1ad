// Reads a text file block by block as valid UTF-8, whether it is stored so or as UTF-16.
#pragma once

#include "base/file.h"
#include "data/buffer.h"

typedef enum { ENCODING_UTF8, ENCODING_UTF16_LITTLE, ENCODING_UTF16_BIG } Encoding;

// Closed with file_close(&text.file).
typedef struct {
    File file;
    Encoding encoding;
    int64_t offset; // of the first byte not yet read
    int64_t line;   // that byte's, from 1
} TextFile;

// Passes over a byte-order mark. Refuses a file with no text.
Status text_file_open(TextFile *text, const char *path, Error *error);

// Appends the whole characters among the next `block_size` bytes (at least 4). Line breaks stay as
// they are. Broken characters and NUL bytes are refused.
Status text_file_read(TextFile *text, int32_t block_size, Pool *pool, Bytes *out, Error *error);

static inline bool text_file_ended(const TextFile *text) {
    return text->offset == text->file.size;
}
