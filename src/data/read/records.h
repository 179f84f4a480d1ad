// Reads a file of examples (JSON, CSV, TSV, Parquet or Arrow) row by row. Memory depends on the
// longest row, not on the file.
#pragma once

#include "data/read/data_format.h"
#include "data/read/helper.h"
#include "graph/objective.h"

#include <stdint.h>

enum { RECORD_SIZE_LIMIT = 16 << 20, LABEL_IGNORED = -100 }; // the limit is in bytes of a row

#define STAMP_FIELD "tokenizer_stamp"

// These are --text-field, --prompt-field, --completion-field and --label-field. Each is NULL unless
// given.
typedef struct {
    const char *text, *prompt, *completion, *label;
} RecordFields;

typedef struct {
    Objective objective;
    RecordFields fields;
    Names ignored;  // --ignore-fields
    bool templated; // prompts with completions are chats too
    bool streams;   // --stream on: a row is its text, which is not empty, and nothing else
    bool skips_bad; // --bad-rows skip
    bool old_rules; // as in DatasetOptions
    Helper *helper; // for columnar files
} RecordRules;

typedef enum {
    RECORD_END, // of the file
    RECORD_TEXT,
    RECORD_PROMPT, // also from instruction, input and output
    RECORD_PAIR,   // its completion is the chosen one; without a prompt, both are whole texts
    RECORD_IDS,
    RECORD_CHAT, // its text is a line of JSON, as the helper takes it
    RECORD_BAD,  // one to skip; the error has the reason
} RecordKind;

// This is valid UTF-8, which may be empty and may hold NUL.
typedef struct {
    const char *bytes;
    int32_t size;
} RecordText;

enum { MAX_CLASSES = 10000, NO_NUMBER = -1 };

// A row's class, as the row gives it: by number, by name, or both if its file names the numbers.
typedef struct {
    int32_t number; // below MAX_CLASSES, or NO_NUMBER
    char name[124]; // zeros fill the rest
} Label;

// A record's texts and ids last until the next read. Members of other kinds are zero.
typedef struct {
    RecordKind kind;
    int64_t line; // where the row begins, from 1
    RecordText text;
    RecordText prompt, completion, rejected;
    const int32_t *ids;    // none is negative; the caller checks them against the vocabulary
    const int32_t *labels; // NULL, or one for each id: LABEL_IGNORED or not negative
    int32_t id_count;      // may be 0
    RecordText stamp;      // of the tokenizer that made the ids, if the row has one
    const Label *label;    // of a text or a chat, for OBJECTIVE_CLASSIFY
} Record;

typedef struct RecordReader RecordReader;

// The format must be one of examples. What the rules refer to must outlive the reader.
Status records_open(RecordReader **reader, const char *path, DataFormat format, RecordRules rules,
                    Error *error);

// A bad row is refused with its file, line and field, and so is a file with no rows.
Status records_read(RecordReader *reader, Record *record, Error *error);

// The file's own names for the fields that a chat's text calls "messages", "prompt" and
// "completion", as an object. NULL when memory runs out.
json_t *records_chat_names(const RecordReader *reader);

// Adds to the refusal of a row that --bad-rows would skip it, and returns STATUS_BAD_INPUT.
Status records_offer_skipping(Error *error);

// Puts a row's place before the message.
void record_locate(const char *path, DataFormat format, int64_t line, Error *error);

// Returns how many of the file's stored bytes have been read, for progress.
int64_t records_offset(const RecordReader *reader);

void records_close(RecordReader *reader); // NULL is allowed
