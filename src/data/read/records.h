// Reads a file of examples (JSON Lines, a JSON array, CSV or TSV) row by row. Memory depends on the
// longest row, not on the file.
#pragma once

#include "base/error.h"
#include "data/read/data_format.h"

#include <stdint.h>

enum { RECORD_SIZE_LIMIT = 16 << 20, LABEL_IGNORED = -100 }; // the limit is in bytes of a row

// These are --text-field, --prompt-field and --completion-field. Each is NULL unless given.
typedef struct {
    const char *text, *prompt, *completion;
} RecordFields;

typedef enum {
    RECORD_END, // of the file
    RECORD_TEXT,
    RECORD_PROMPT, // also from instruction, input and output
    RECORD_IDS,
} RecordKind;

// This is valid UTF-8, which may be empty and may hold NUL.
typedef struct {
    const char *bytes;
    int32_t size;
} RecordText;

// A record's texts and ids last until the next read. Members of other kinds are zero.
typedef struct {
    RecordKind kind;
    int64_t line; // where the row begins, from 1
    RecordText text;
    RecordText prompt, completion;
    const int32_t *ids;    // none is negative; the caller checks them against the vocabulary
    const int32_t *labels; // NULL, or one for each id: LABEL_IGNORED or not negative
    int32_t id_count;      // may be 0
} Record;

typedef struct RecordReader RecordReader;

// The format must be one of examples. The names in `fields` must outlive the reader.
Status records_open(RecordReader **reader, const char *path, DataFormat format, RecordFields fields,
                    Error *error);

// Every row of a file is of one kind. A bad row is refused with its file, line and field, and so is
// a file with no rows.
Status records_read(RecordReader *reader, Record *record, Error *error);

// Returns how many of the file's stored bytes have been read, for progress.
int64_t records_offset(const RecordReader *reader);

void records_close(RecordReader *reader); // NULL is allowed
