// A chunk has one passage of a text file, or as many of rows as fill it.
#include "data/cache/documents.h"

#include "base/text.h"
#include "tokenizer/unicode.h"

#include <inttypes.h>
#include <string.h>

enum { CHUNK_LIMIT = 16 * MIB }; // encoding one word takes up to 50 times its size in memory

static Status add_passage(Chunk *chunk, const char *text, int64_t size, Passage passage,
                          Error *error) {
    DocumentChunk *contents = chunk->contents;
    passage.text = (Range){contents->text.count, contents->text.count + size};
    bytes_append(&chunk->pool, &contents->text, text, size);
    ARRAY_PUSH(&chunk->pool, &contents->passages, passage);
    chunk->size += size + (int64_t)sizeof passage;
    return POOL_STATUS(&chunk->pool, error);
}

// Reads on until the pending text can be cut, and says where.
static Status read_to_cut(Documents *documents, Encoder *encoder, int64_t *cut, Error *error) {
    TextFile *text = &documents->text;
    Bytes *pending = &documents->pending;
    int64_t first_line = text->line;
    for (*cut = 0; *cut == 0;) {
        int64_t searched = pending->count;
        if (searched > CHUNK_LIMIT)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s, from line %" PRId64 ": more than %s of text without a word break at "
                        "which this tokenizer lets it be divided; split it into smaller files",
                        text->file.path, first_line, text_bytes(CHUNK_LIMIT).text);
        TRY(text_file_read(text, &documents->pool, pending, error));
        *cut = text_file_ended(text)
                   ? pending->count
                   : encoder_find_cut(encoder, pending->items, pending->count, searched);
    }
    return STATUS_OK;
}

static Status read_text(Documents *documents, Encoder *encoder, Chunk *chunk, Error *error) {
    if (chunk->starts_file)
        TRY(text_file_open(&documents->text, chunk->path, error));
    int64_t cut = 0;
    TRY(read_to_cut(documents, encoder, &cut, error));
    chunk->offset = documents->text.offset;
    chunk->ends_file = text_file_ended(&documents->text);
    Bytes *pending = &documents->pending;
    TRY(add_passage(chunk, pending->items, cut,
                    (Passage){.starts = chunk->starts_file, .ends = chunk->ends_file}, error));
    pending->count -= (int32_t)cut;
    memmove(pending->items, pending->items + cut, (size_t)pending->count);
    if (chunk->ends_file)
        text_file_close(&documents->text);
    return STATUS_OK;
}

static Status take_from_row(Record *row, bool starts, Encoder *encoder, Chunk *chunk,
                            Error *error) {
    RecordText text = row->text;
    int64_t from = CHUNK_SIZE;
    while (from < text.size && !starts_character(text.bytes[from]))
        from++;
    int64_t cut = from < text.size ? encoder_find_cut(encoder, text.bytes, text.size, from) : 0;
    int32_t size = cut > 0 ? (int32_t)cut : text.size;
    row->text = (RecordText){text.bytes + size, text.size - size};
    return add_passage(chunk, text.bytes, size,
                       (Passage){.starts = starts, .ends = size == text.size, .line = row->line},
                       error);
}

static Status skip_row(Documents *documents, Chunk *chunk, Error *error) {
    DocumentChunk *contents = chunk->contents;
    if (!*documents->first_fault.message)
        documents->first_fault = *error;
    if (++contents->skipped <= SHOWN_FAULTS)
        ARRAY_PUSH(&chunk->pool, &contents->faults, *error);
    chunk->size += (int64_t)sizeof(Passage);
    return POOL_STATUS(&chunk->pool, error);
}

static Status read_rows(Documents *documents, Encoder *encoder, Chunk *chunk, Error *error) {
    const CacheRequest *request = documents->request;
    Record *row = &documents->row;
    if (chunk->starts_file) {
        records_close(documents->reader);
        documents->has_good_row = false;
        documents->first_fault = (Error){""};
        TRY(records_open(&documents->reader, chunk->path,
                         request->files.list.items[chunk->file].format,
                         dataset_record_rules(request->options), error));
    }
    while (chunk->size < CHUNK_SIZE && !chunk->ends_file) {
        bool starts = row->text.size == 0;
        if (starts)
            TRY(records_read(documents->reader, row, error));
        chunk->ends_file = row->kind == RECORD_END;
        bool is_document = row->kind == RECORD_TEXT && row->text.size > 0;
        documents->has_good_row |= is_document;
        if (row->kind == RECORD_BAD)
            TRY(skip_row(documents, chunk, error));
        else if (is_document)
            TRY(take_from_row(row, starts, encoder, chunk, error));
        else // an empty text has nothing to train, and corpora of lines have many
            chunk->size += (int64_t)sizeof(Passage);
    }
    chunk->offset = records_offset(documents->reader);
    if (!chunk->ends_file || documents->has_good_row)
        return STATUS_OK;
    return *documents->first_fault.message
               ? rows_refuse_all_bad(&documents->first_fault, error)
               : FAIL(error, STATUS_BAD_INPUT,
                      "%s has only empty texts; leave it out, or name another field with "
                      "--text-field",
                      chunk->path);
}

Status documents_read(Documents *documents, Encoder *encoder, Chunk *chunk, Error *error) {
    bool is_text = documents->request->files.list.items[chunk->file].format == DATA_TEXT;
    return (is_text ? read_text : read_rows)(documents, encoder, chunk, error);
}

void documents_close(Documents *documents) {
    text_file_close(&documents->text);
    records_close(documents->reader);
    pool_free(&documents->pool);
}
