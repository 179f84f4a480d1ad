// Reads files of examples into chunks of rows that own their texts and ids. A chat arrives there
// as ids and labels, and a bad row is counted and left out.
#pragma once

#include "data/cache/rounds.h"

enum { SHOWN_FAULTS = 5 }; // of the bad rows that are skipped

typedef struct {
    Record record;
    bool unanswered; // it has nothing to say after its prompt
} Row;

typedef ARRAY(Row) Rows;

// Set the pointers, and zero the rest.
typedef struct {
    const CacheRequest *request;
    ExampleOrigins *origins;
    RecordReader *reader; // of the latest file, as are the next four
    int64_t kept, blank;  // rows
    int64_t first_line;
    Error first_fault;
    json_t *chat_names; // that the helper was last given
    char stamp[64];     // the latest that was checked
} RowSource;

// Does what RoundSteps asks of `read`. The chunk's pool holds the rows.
Status row_source_read(RowSource *source, Chunk *chunk, Rows *rows, Error *error);
void row_source_close(RowSource *source);

Status rows_refuse_all_bad(const Error *first, Error *error);
