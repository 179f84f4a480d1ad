// Refills a cursor's block, and rewrites CRLF and CR in it.
#include "data/read/cursor.h"

#include "base/pulse.h"

#include <string.h>

Status cursor_open(Cursor *cursor, const char *path, Error *error) {
    cursor_close(cursor);
    *cursor = (Cursor){.line = 1};
    return text_file_open(&cursor->text, path, error);
}

void cursor_close(Cursor *cursor) {
    text_file_close(&cursor->text);
    pool_free(&cursor->pool);
}

static void unify_line_breaks(Cursor *cursor) {
    Bytes *block = &cursor->block;
    int32_t kept = 0;
    for (int32_t i = 0; i < block->count; i++) {
        char byte = block->items[i];
        if (byte == '\r')
            block->items[kept++] = '\n';
        else if (byte != '\n' || !cursor->after_return)
            block->items[kept++] = byte;
        cursor->after_return = byte == '\r';
    }
    block->count = kept;
}

bool cursor_refill(Cursor *cursor) {
    Bytes *block = &cursor->block;
    cursor->at = block->count = 0;
    while (block->count == 0 && cursor->status == STATUS_OK && !text_file_ended(&cursor->text)) {
        cursor->status = text_file_read(&cursor->text, &cursor->pool, block, &cursor->error);
        if (cursor->status != STATUS_OK)
            block->count = 0;
        else if (cursor->after_return || memchr(block->items, '\r', (size_t)block->count))
            unify_line_breaks(cursor);
        pulse_beat();
    }
    return block->count > 0;
}

bool cursor_take_mark(Cursor *cursor) {
    // A block holds whole characters, so the other two bytes are there.
    if (cursor_peek(cursor) != 0xef ||
        memcmp(cursor->block.items + cursor->at, "\xef\xbb\xbf", 3) != 0)
        return false;
    cursor->at += 3;
    cursor->position += 3;
    return true;
}

Status cursor_status(const Cursor *cursor, Status status, Error *error) {
    if (cursor->status == STATUS_OK)
        return status;
    *error = cursor->error;
    return cursor->status;
}
