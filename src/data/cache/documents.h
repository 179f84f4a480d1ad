// Reads the documents of a stream into chunks. A document is a text file or the text of a row, and
// a long one is cut into passages at places where a cut cannot change the ids.
#pragma once

#include "data/cache/rounds.h"
#include "data/cache/row_chunks.h"
#include "data/read/text_file.h"

typedef struct {
    Range text;        // in its chunk's
    bool starts, ends; // its document
    int64_t line;      // of its row; 0 in a text file

    // Encoding sets these.
    Range ids;         // in its chunk's
    int32_t last_word; // its last token that is no white space; -1 if it has none
} Passage;

typedef struct {
    Bytes text;
    ARRAY(Passage) passages;
    int64_t skipped;     // bad rows
    ARRAY(Error) faults; // of the first SHOWN_FAULTS of those

    // Encoding sets these.
    Ids ids;
    int32_t end_token;
} DocumentChunk;

// Set `request`, and zero the rest.
typedef struct {
    const CacheRequest *request;
    Pool pool;
    TextFile text; // open while a text file is partly read
    Bytes pending; // read of it, and not yet in a chunk

    RecordReader *reader; // of the latest file of rows, as are the rest
    Record row;           // with what is left of its text
    bool has_good_row;
    Error first_fault;
} Documents;

// Does what RoundSteps asks of `read`, for contents that are a DocumentChunk.
Status documents_read(Documents *documents, Encoder *encoder, Chunk *chunk, Error *error);
void documents_close(Documents *documents);
