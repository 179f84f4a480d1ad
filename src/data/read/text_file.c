// Converts a text file to UTF-8 with iconv, from the encoding that its byte-order mark names.
#include "data/read/text_file.h"

#include "base/size.h"

#include <inttypes.h>
#include <string.h>

// Fills less than `size` only at the end of the file.
static Status read_bytes(TextFile *text, char *bytes, int32_t size, int32_t *filled, Error *error) {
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

static void hold(TextFile *text, const char *bytes, int64_t count) {
    memcpy(text->held, bytes, (size_t)count);
    text->held_count = (int32_t)count;
}

static Status read_mark(TextFile *text, Error *error) {
    const File *file = &text->file;
    char start[LONGEST_CHARACTER] = {1, 1, 1, 1};
    int32_t size = 0;
    TRY(gzip_open(&text->gzip, file, error));
    TRY(read_bytes(text, start, sizeof start, &size, error));
    if (memcmp(start, "\xff\xfe\0\0", 4) == 0 || memcmp(start, "\0\0\xfe\xff", 4) == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s is in UTF-32; save it as UTF-8", file->path);
    bool big_endian = memcmp(start, "\xfe\xff", 2) == 0;
    text->utf16 = big_endian || memcmp(start, "\xff\xfe", 2) == 0;
    text->position = text->utf16 ? 2 : memcmp(start, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    hold(text, start + text->position, size - text->position);
    if (text_file_ended(text))
        return FAIL(error, STATUS_BAD_INPUT, "%s is empty; fill it or leave it out", file->path);
    const char *encoding = big_endian ? "UTF-16BE" : text->utf16 ? "UTF-16LE" : "UTF-8";
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return FAIL_ERRNO(error, STATUS_FAILED, "iconv cannot read %s as %s", file->path, encoding);
    text->converter = converter;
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
    if (text->converter)
        iconv_close(text->converter);
    text->converter = NULL;
    gzip_close(text->gzip);
    text->gzip = NULL;
    file_close(&text->file);
}

static Status refuse_character(const TextFile *text, bool is_nul, Error *error) {
    const char *cause =
        is_nul ? "a NUL byte, so this is binary data, or UTF-16 without a byte-order mark; leave "
                 "the file out, or save it as UTF-8"
        : text->utf16 ? "broken or cut-off UTF-16; save the file again as UTF-8"
                      : "not valid UTF-8; if this is text in another encoding, convert it, as with "
                        "iconv -f WINDOWS-1252 -t UTF-8";
    return FAIL(error, STATUS_BAD_INPUT, "%s, line %" PRId64 " (byte %" PRId64 "): %s",
                text->file.path, text->line, text->position, cause);
}

// Counts lines up to the first character that iconv lets through and text may not hold: a NUL, or
// one beyond U+10FFFF. Returns its place, or `end`.
static char *count_lines(TextFile *text, char *at, const char *end) {
    int64_t lines = 0;
    for (; at < end && *at; at++) {
        if ((uint8_t)*at >= 0xf4 && ((uint8_t)at[0] << 8 | (uint8_t)at[1]) >= 0xf490)
            break;
        lines += *at == '\n';
    }
    text->line += lines;
    return at;
}

// Converts as far as it can, and returns how many stored bytes that took. Moves `*end` back to
// where the result ends.
static int64_t convert(const TextFile *text, char *stored, int64_t size, char *result, char **end) {
    size_t left = (size_t)size, room = (size_t)(*end - result);
    iconv(text->converter, &stored, &left, &result, &room);
    *end = result;
    return size - (int64_t)left;
}

Status text_file_read(TextFile *text, int32_t block_size, Pool *pool, Bytes *out, Error *error) {
    int64_t room = (int64_t)block_size + LONGEST_CHARACTER;
    // The stored bytes lie behind room for the result, which has at most 3 bytes for 2.
    if (!ARRAY_RESERVE(pool, out, 3 * room))
        return FAIL_NO_MEMORY(error);
    char *result = out->items + out->count;
    char *stored = result + 2 * room;
    int32_t filled = 0;
    memcpy(stored, text->held, (size_t)text->held_count);
    TRY(read_bytes(text, stored + text->held_count, block_size, &filled, error));
    int64_t size = (int64_t)text->held_count + filled;

    // Unless the file has ended, the block's last character waits for the next block.
    bool more = filled == block_size;
    char *end = stored;
    int64_t used = convert(text, stored, size - more, result, &end);
    char *valid_end = count_lines(text, result, end);
    bool unfit = valid_end < end, is_nul = unfit && *valid_end == '\0';
    if (unfit) // converting again up to that character tells where it is stored
        used = convert(text, stored, size, result, &valid_end);
    text->position += used;
    out->count += (int32_t)(valid_end - result);
    if (unfit || size - used > (more ? LONGEST_CHARACTER : 0))
        return refuse_character(text, is_nul, error);
    hold(text, stored + used, size - used);
    return STATUS_OK;
}
