// Finds a text file's encoding by its byte-order mark, and checks and converts its characters.
#include "data/read/text_file.h"

#include "base/size.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

// Fills less than `size` only at the file's end.
static Status read_bytes(TextFile *text, uint8_t *bytes, int32_t size, int32_t *filled,
                         Error *error) {
    if (text->gzip) {
        TRY(gzip_read(text->gzip, &text->file, bytes, size, filled, error));
        text->offset = gzip_offset(text->gzip);
        return STATUS_OK;
    }
    *filled = (int32_t)size_min(size, text->file.size - text->offset);
    TRY(file_read(&text->file, text->offset, bytes, *filled, error));
    text->offset += *filled;
    return STATUS_OK;
}

static void hold(TextFile *text, const uint8_t *bytes, int64_t count) {
    memcpy(text->held, bytes, (size_t)count);
    text->held_count = (int32_t)count;
}

static Status read_mark(TextFile *text, Error *error) {
    const File *file = &text->file;
    uint8_t start[LONGEST_CHARACTER] = {1, 1, 1, 1};
    int32_t size = 0;
    TRY(gzip_open(&text->gzip, file, error));
    TRY(read_bytes(text, start, sizeof start, &size, error));
    if (memcmp(start, "\xff\xfe\0\0", 4) == 0 || memcmp(start, "\0\0\xfe\xff", 4) == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s is in UTF-32; save it as UTF-8", file->path);
    text->encoding = memcmp(start, "\xff\xfe", 2) == 0   ? ENCODING_UTF16_LITTLE
                     : memcmp(start, "\xfe\xff", 2) == 0 ? ENCODING_UTF16_BIG
                                                         : ENCODING_UTF8;
    text->position = text->encoding != ENCODING_UTF8 ? 2 : memcmp(start, "\xef\xbb\xbf", 3) ? 0 : 3;
    hold(text, start + text->position, size - text->position);
    if (text_file_ended(text))
        return FAIL(error, STATUS_BAD_INPUT, "%s is empty; fill it or leave it out", file->path);
    return STATUS_OK;
}

Status text_file_open(TextFile *text, const char *path, Error *error) {
    *text = (TextFile){.line = 1};
    TRY(file_open(&text->file, path, error));
    Status status = read_mark(text, error);
    if (status != STATUS_OK)
        text_file_close(text);
    return status;
}

void text_file_close(TextFile *text) {
    gzip_close(text->gzip);
    text->gzip = NULL;
    file_close(&text->file);
}

// Returns the character's size in bytes, or a negative number if it is broken.
static int64_t decode_utf16(const uint8_t *bytes, int64_t size, bool big_endian, int32_t *point) {
    if (size < 2)
        return -1;
    *point = bytes[!big_endian] << 8 | bytes[big_endian];
    if (*point < 0xd800 || *point > 0xdfff)
        return 2;
    int32_t low = size < 4 ? 0 : bytes[2 + !big_endian] << 8 | bytes[2 + big_endian];
    if (*point > 0xdbff || low < 0xdc00 || low > 0xdfff)
        return -1;
    *point = 0x10000 + ((*point - 0xd800) << 10) + (low - 0xdc00);
    return 4;
}

static Status refuse_character(const TextFile *text, bool is_nul, Error *error) {
    const char *cause =
        is_nul ? "a NUL byte, so this is binary data, or UTF-16 without a byte-order mark; leave "
                 "the file out, or save it as UTF-8"
        : text->encoding == ENCODING_UTF8
            ? "not valid UTF-8; if this is text in another encoding, convert it, as with "
              "iconv -f WINDOWS-1252 -t UTF-8"
            : "broken or cut-off UTF-16; save the file again as UTF-8";
    return FAIL(error, STATUS_BAD_INPUT, "%s, line %" PRId64 " (byte %" PRId64 "): %s",
                text->file.path, text->line, text->position, cause);
}

Status text_file_read(TextFile *text, int32_t block_size, Pool *pool, Bytes *out, Error *error) {
    int64_t room = (int64_t)block_size + LONGEST_CHARACTER;
    // The stored bytes go far enough ahead that the converted ones, at most 3 for 2, stay behind.
    if (!ARRAY_RESERVE(pool, out, 2 * room))
        return FAIL_NO_MEMORY(error);
    uint8_t *converted = (uint8_t *)out->items + out->count;
    uint8_t *stored = converted + room;
    int32_t filled = 0;
    memcpy(stored, text->held, (size_t)text->held_count);
    TRY(read_bytes(text, stored + text->held_count, block_size, &filled, error));
    int64_t size = (int64_t)text->held_count + filled;

    // A character that may reach the end of this block waits for the next.
    int64_t stop = filled < block_size ? size : size - LONGEST_CHARACTER;
    Encoding encoding = text->encoding;
    int64_t line = text->line;
    int64_t at = 0;
    int32_t point = 0;
    int64_t length = 1;
    for (; at < stop; at += length) {
        point = stored[at];
        length = encoding != ENCODING_UTF8
                     ? decode_utf16(stored + at, size - at, encoding == ENCODING_UTF16_BIG, &point)
                 : point < 0x80 ? 1
                                : utf8proc_iterate(stored + at, size - at, &point);
        if (length < 0 || point == 0)
            break;
        line += point == '\n';
        if (point < 0x80)
            *converted++ = (uint8_t)point;
        else
            converted += utf8proc_encode_char(point, converted);
    }
    text->position += at;
    text->line = line;
    out->count = (int32_t)(converted - (uint8_t *)out->items);
    if (at < stop)
        return refuse_character(text, length > 0, error);
    hold(text, stored + at, size - at);
    return STATUS_OK;
}
