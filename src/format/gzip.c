// Feeds a file to zlib's inflate. zlib's own gzread cannot be used: it silently ignores whatever
// follows a member and is not one, so a damaged file would train on only a part of its text.
#include "format/gzip.h"

#include "base/size.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { GZIP_WRAPPER = 16 }; // added to the window's bits

struct Gzip {
    z_stream stream;
    int64_t offset; // after the last byte in `input`
    bool between_members;
    uint8_t input[64 * KIB];
};

Status gzip_open(Gzip **gzip, const File *file, Error *error) {
    *gzip = NULL;
    uint8_t start[2] = {0};
    TRY(file_read(file, 0, start, size_min(file->size, sizeof start), error));
    if (memcmp(start, "\x1f\x8b", sizeof start) != 0)
        return STATUS_OK;
    Gzip *made = calloc(1, sizeof *made);
    if (!made || inflateInit2(&made->stream, MAX_WBITS + GZIP_WRAPPER) != Z_OK) {
        free(made);
        return FAIL_NO_MEMORY(error);
    }
    *gzip = made;
    return STATUS_OK;
}

static Status refill(Gzip *gzip, const File *file, Error *error) {
    int64_t size = size_min(sizeof gzip->input, file->size - gzip->offset);
    TRY(file_read(file, gzip->offset, gzip->input, size, error));
    gzip->offset += size;
    gzip->stream.next_in = gzip->input;
    gzip->stream.avail_in = (uInt)size;
    return STATUS_OK;
}

static Status decompress(Gzip *gzip, const File *file, Error *error) {
    int result = inflate(&gzip->stream, Z_NO_FLUSH);
    gzip->between_members = result == Z_STREAM_END;
    if (gzip->between_members)
        result = inflateReset(&gzip->stream);
    if (result == Z_MEM_ERROR)
        return FAIL_NO_MEMORY(error);
    if (result == Z_BUF_ERROR)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is cut off at byte %" PRId64 ", inside its gzip data; copy it again",
                    file->path, file->size);
    if (result != Z_OK)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has damaged gzip data before byte %" PRId64 " (%s); copy it again",
                    file->path, gzip_offset(gzip), gzip->stream.msg ? gzip->stream.msg : "unknown");
    return STATUS_OK;
}

Status gzip_read(Gzip *gzip, const File *file, void *data, int32_t size, int32_t *filled,
                 Error *error) {
    z_stream *stream = &gzip->stream;
    stream->next_out = data;
    stream->avail_out = (uInt)size;
    while (stream->avail_out > 0) {
        if (stream->avail_in == 0)
            TRY(refill(gzip, file, error));
        if (gzip->between_members && stream->avail_in == 0)
            break;
        if (gzip->between_members && *stream->next_in == 0) { // padding, which gunzip allows too
            stream->next_in++;
            stream->avail_in--;
        } else {
            TRY(decompress(gzip, file, error));
        }
    }
    *filled = size - (int32_t)stream->avail_out;
    return STATUS_OK;
}

int64_t gzip_offset(const Gzip *gzip) {
    return gzip->offset - gzip->stream.avail_in;
}

void gzip_close(Gzip *gzip) {
    if (gzip)
        inflateEnd(&gzip->stream);
    free(gzip);
}
