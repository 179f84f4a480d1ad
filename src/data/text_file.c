// Finds a text file's encoding by its byte-order mark, and checks and converts its characters.
#include "data/text_file.h"

#include "base/size.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

enum { LONGEST_CHARACTER = 4 }; // in bytes, in both encodings

static Status read_mark(TextFile *text, Error *error) {
    const File *file = &text->file;
    uint8_t start[4] = {1, 1, 1, 1};
    TRY(file_read(file, 0, start, size_min(file->size, sizeof start), error));
    if (memcmp(start, "\xff\xfe\0\0", 4) == 0 || memcmp(start, "\0\0\xfe\xff", 4) == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s is in UTF-32; save it as UTF-8", file->path);
    text->encoding = memcmp(start, "\xff\xfe", 2) == 0   ? ENCODING_UTF16_LITTLE
                     : memcmp(start, "\xfe\xff", 2) == 0 ? ENCODING_UTF16_BIG
                                                         : ENCODING_UTF8;
    text->offset = text->encoding != ENCODING_UTF8 ? 2 : memcmp(start, "\xef\xbb\xbf", 3) ? 0 : 3;
    text->line = 1;
    if (text_file_ended(text))
        return FAIL(error, STATUS_BAD_INPUT, "%s is empty; fill it or leave it out", file->path);
    return STATUS_OK;
}

Status text_file_open(TextFile *text, const char *path, Error *error) {
    TRY(file_open(&text->file, path, error));
    Status status = read_mark(text, error);
    if (status != STATUS_OK)
        file_close(&text->file);
    return status;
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
                text->file.path, text->line, text->offset, cause);
}

Status text_file_read(TextFile *text, int32_t block_size, Pool *pool, Bytes *out, Error *error) {
    int64_t remaining = text->file.size - text->offset;
    int64_t size = size_min(block_size, remaining);
    // The stored bytes go far enough ahead that the converted ones, at most 3 for 2, stay behind.
    if (!ARRAY_RESERVE(pool, out, 2 * size))
        return FAIL_NO_MEMORY(error);
    uint8_t *converted = (uint8_t *)out->items + out->count;
    uint8_t *stored = converted + size;
    TRY(file_read(&text->file, text->offset, stored, size, error));

    // A character that may reach beyond this block waits for the next.
    int64_t stop = size == remaining ? size : size - LONGEST_CHARACTER + 1;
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
    text->offset += at;
    text->line = line;
    out->count = (int32_t)(converted - (uint8_t *)out->items);
    return at < stop ? refuse_character(text, length > 0, error) : STATUS_OK;
}
