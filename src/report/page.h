// An HTML page that needs no script and no other file, and is written atomically.
#pragma once

#include "base/pool.h"

#include <stdio.h>

enum { PAGE_LINE_COLOURS = 20 }; // the classes l0, l1 and so on

// A page about one plan or run may replace either kind. A comparison replaces only a comparison.
typedef enum { PAGE_OF_ONE, PAGE_OF_COMPARISON } PageKind;

// A Page must not move between page_begin and page_end.
typedef struct {
    FILE *out; // for the body
    PageKind kind;
    Pool pool;
    Bytes text;
} Page;

Status page_begin(Page *page, PageKind kind, const char *title, Error *error);

// Writes the page if `status` is STATUS_OK, and frees it either way. It replaces an earlier page or
// an empty file, any other regular file only if `overwrite`, and nothing else.
Status page_end(Page *page, Status status, const char *path, bool overwrite, Error *error);

// Refuses what page_end would not replace.
Status page_check_place(const char *path, PageKind kind, bool overwrite, Error *error);

// Escapes any bytes as the text of an element or of a quoted attribute.
void page_text(FILE *out, const char *text);
