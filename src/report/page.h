// An HTML page that needs no script and no other file, and is written atomically.
#pragma once

#include "base/pool.h"

#include <stdio.h>

// A Page must not move between page_begin and page_end.
typedef struct {
    FILE *out; // for the body
    Pool pool;
    Bytes text;
} Page;

Status page_begin(Page *page, const char *title, Error *error);

// Writes the page if `status` is STATUS_OK, and frees it either way. It replaces an earlier page or
// an empty file, any other regular file only if `overwrite`, and nothing else.
Status page_end(Page *page, Status status, const char *path, bool overwrite, Error *error);

// Escapes any bytes as the text of an element or of a quoted attribute.
void page_text(FILE *out, const char *text);
