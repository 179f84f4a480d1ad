// Finds the file that holds an offset of the stream, and reads from it.
#include "data/read/token_stream.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/resource.h>

// These are for each of two streams, and libraries that use select() need descriptors below 1024.
enum { MAX_HELD = 256, LIMIT_DIVISOR = 4 };

Status token_stream_append(Pool *pool, TokenStream *stream, const char *path, int64_t first,
                           int64_t count, Error *error) {
    StreamPart part = {path, first, .place = {stream->count, stream->count + count}};
    stream->count += count;
    return ARRAY_PUSH(pool, &stream->parts, part) ? STATUS_OK : FAIL_NO_MEMORY(error);
}

static Status hold(Pool *pool, const TokenStream *stream, StreamPart *part, Error *error) {
    part->held = POOL_NEW(pool, NpyFile, 1);
    return part->held ? token_file_open(part->held, part->path, stream->reading, error)
                      : FAIL_NO_MEMORY(error);
}

Status token_stream_hold(Pool *pool, TokenStream *stream, const char *shared, int32_t siblings,
                         Error *error) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    rlim_t each = limit.rlim_cur / LIMIT_DIVISOR;
    int64_t room = (each < MAX_HELD ? (int64_t)each : MAX_HELD) * 2 / (2 + siblings);
    NpyFile *shared_file = NULL;
    for (int32_t i = 0, others = 0; i < stream->parts.count; i++) {
        StreamPart *part = &stream->parts.items[i];
        if (part->path == shared) {
            part->held = shared_file;
            if (!shared_file)
                TRY(hold(pool, stream, part, error));
            shared_file = part->held;
        } else if (others < room) {
            TRY(hold(pool, stream, part, error));
            others++;
        }
    }
    return STATUS_OK;
}

static int compare_with_part(const void *key, const void *part) {
    int64_t offset = *(const int64_t *)key;
    Range place = ((const StreamPart *)part)->place;
    return (offset >= place.end) - (offset < place.begin);
}

static const StreamPart *find_part(const TokenStream *stream, int64_t offset) {
    return bsearch(&offset, stream->parts.items, (size_t)stream->parts.count, sizeof(StreamPart),
                   compare_with_part);
}

int32_t token_stream_part(const TokenStream *stream, int64_t offset) {
    return (int32_t)(find_part(stream, offset) - stream->parts.items);
}

const char *token_stream_path(const TokenStream *stream, int64_t offset) {
    return find_part(stream, offset)->path;
}

static const char *type_advice(const NpyFile *file, int64_t id) {
    if (file->data_offset > 0)
        return "";
    return file->width > 2 && id > UINT16_MAX
               ? "if its ids are narrower, give --token-type uint16 or the like, and otherwise "
               : "check --token-type, and ";
}

static Status read_file(TokenStream *stream, const StreamPart *part, int64_t first, int64_t count,
                        int64_t *ids, Error *error) {
    const char *path = part->path;
    if (!part->held && stream->open_path != path) {
        file_close(&stream->open.file);
        stream->open_path = NULL;
        TRY(token_file_open(&stream->open, path, stream->reading, error));
        stream->open_path = path;
    }
    const NpyFile *file = part->held ? part->held : &stream->open;
    TRY(npy_read(file, first, count, ids, error));
    for (int64_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= stream->vocabulary)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: the token at offset %" PRId64 " is %" PRId64 ", but the model's "
                        "vocabulary has %d tokens; %swrite the file with the model's own tokenizer",
                        path, first + i, ids[i], stream->vocabulary, type_advice(file, ids[i]));
    return STATUS_OK;
}

Status token_stream_read(TokenStream *stream, int64_t first, int64_t count, int64_t *ids,
                         Error *error) {
    int64_t end = first + count;
    for (int64_t at = first; at < end;) {
        const StreamPart *part = find_part(stream, at);
        int64_t taken = size_min(end, part->place.end) - at;
        TRY(read_file(stream, part, part->first + at - part->place.begin, taken, ids + (at - first),
                      error));
        at += taken;
    }
    return STATUS_OK;
}

void token_stream_close(TokenStream *stream) {
    for (int32_t i = 0; i < stream->parts.count; i++)
        if (stream->parts.items[i].held)
            file_close(&stream->parts.items[i].held->file);
    file_close(&stream->open.file);
    stream->open_path = NULL;
}
