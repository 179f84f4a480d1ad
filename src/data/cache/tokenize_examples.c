// Copies the rows of files of examples into chunks, turns them into ids, and checks those.
#include "data/cache/tokenize.h"

#include "data/cache/example_file.h"
#include "data/cache/rounds.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    ARRAY(Record) records;
    Ids ids; // of the row being encoded
    Bytes examples;
} RowChunk;

typedef struct {
    const CacheRequest *request;
    RecordReader *reader; // of the latest file
    File *out;
} RowStream;

static const void *keep(Chunk *chunk, const void *data, int32_t count, size_t size) {
    void *copy = count > 0 && data ? pool_allocate(&chunk->pool, count, size) : NULL;
    if (copy)
        memcpy(copy, data, (size_t)count * size);
    chunk->size += count * (int64_t)size;
    return copy;
}

static Status keep_record(Chunk *chunk, Record record, Error *error) {
    record.text.bytes = keep(chunk, record.text.bytes, record.text.size, 1);
    record.prompt.bytes = keep(chunk, record.prompt.bytes, record.prompt.size, 1);
    record.completion.bytes = keep(chunk, record.completion.bytes, record.completion.size, 1);
    record.ids = keep(chunk, record.ids, record.id_count, sizeof *record.ids);
    record.labels = keep(chunk, record.labels, record.id_count, sizeof *record.labels);
    chunk->size += (int64_t)sizeof record;
    RowChunk *rows = chunk->contents;
    ARRAY_PUSH(&chunk->pool, &rows->records, record);
    return POOL_STATUS(&chunk->pool, error);
}

static Status read_chunk(void *context, const Worker *worker, Chunk *chunk, Error *error) {
    RowStream *stream = context;
    if (chunk->starts_file) {
        records_close(stream->reader);
        const CacheRequest *request = stream->request;
        DataFormat format = request->files.list.items[chunk->file].format;
        TRY(records_open(&stream->reader, chunk->path, format, request->options->fields, error));
    }
    while (chunk->size < CHUNK_SIZE) {
        Record record;
        TRY(records_read(stream->reader, &record, error));
        chunk->ends_file = record.kind == RECORD_END;
        if (chunk->ends_file)
            break;
        if (record.kind != RECORD_IDS && !worker->tokenizer)
            return FAIL(error, STATUS_BAD_INPUT, "%s changed while it was read", chunk->path);
        TRY(keep_record(chunk, record, error));
    }
    chunk->offset = records_offset(stream->reader);
    return STATUS_OK;
}

// Appends a text's ids. The text that opens an example also gets the tokenizer's prefix.
static Status add_text(const Worker *worker, RecordText text, bool opens, Chunk *chunk,
                       Error *error) {
    Ids *ids = &((RowChunk *)chunk->contents)->ids;
    Tokens tokens = {0};
    if (text.size > 0)
        TRY(encoder_encode(worker->encoder, text.bytes, text.size, &tokens, error));
    Tokens prefix = opens ? tokenizer_missing_prefix(worker->tokenizer, tokens) : (Tokens){0};
    ids_append(&chunk->pool, ids, prefix.ids, prefix.count);
    ids_append(&chunk->pool, ids, tokens.ids, tokens.count);
    return POOL_STATUS(&chunk->pool, error);
}

static Status encode_record(const Worker *worker, const Record *record, Chunk *chunk,
                            int32_t *prompt_size, Error *error) {
    RowChunk *rows = chunk->contents;
    bool has_prompt = record->kind == RECORD_PROMPT;
    rows->ids.count = 0;
    TRY(add_text(worker, has_prompt ? record->prompt : record->text, true, chunk, error));
    if (has_prompt) {
        *prompt_size = rows->ids.count;
        TRY(add_text(worker, record->completion, false, chunk, error));
    }
    ARRAY_PUSH(&chunk->pool, &rows->ids, tokenizer_end_token(worker->tokenizer));
    return POOL_STATUS(&chunk->pool, error);
}

// `field` is NULL for ids that the tokenizer gave.
static Status check_ids(const int32_t *ids, int32_t count, int32_t vocabulary, const char *field,
                        Error *error) {
    for (int32_t i = 0; i < count; i++) {
        if (ids[i] < vocabulary)
            continue;
        if (field)
            return FAIL(error, STATUS_BAD_INPUT,
                        "\"%s\" has %d at offset %d, but the model's vocabulary has %d tokens; "
                        "write the file with the model's own tokenizer",
                        field, ids[i], i, vocabulary);
        return FAIL(error, STATUS_BAD_INPUT,
                    "the %stoken at offset %d is %d, but the model's vocabulary has %d tokens; "
                    "name the model's own tokenizer with --tokenizer",
                    i == count - 1 ? "end " : "", i, ids[i], vocabulary);
    }
    return STATUS_OK;
}

static Status add_example(const Worker *worker, int32_t vocabulary, const Record *record,
                          Chunk *chunk, Error *error) {
    RowChunk *rows = chunk->contents;
    ExampleHeader header = {
        .line = record->line,
        .file = chunk->file,
        .count = record->id_count,
        .has_labels = record->labels != NULL,
    };
    const int32_t *ids = record->ids;
    bool given = record->kind == RECORD_IDS;
    if (!given) {
        TRY(encode_record(worker, record, chunk, &header.prompt_size, error));
        ids = rows->ids.items;
        header.count = rows->ids.count;
    }
    TRY(check_ids(ids, header.count, vocabulary, given ? "input_ids" : NULL, error));
    if (record->labels)
        TRY(check_ids(record->labels, header.count, vocabulary, "labels", error));
    if (!example_serialise(&chunk->pool, &rows->examples, &header, ids, record->labels))
        return FAIL_NO_MEMORY(error);
    return STATUS_OK;
}

static Status encode_chunk(const void *context, const Worker *worker, Chunk *chunk, Error *error) {
    const RowStream *stream = context;
    const RowChunk *rows = chunk->contents;
    for (int32_t i = 0; i < rows->records.count; i++) {
        const Record *record = &rows->records.items[i];
        Status status =
            add_example(worker, stream->request->options->vocabulary, record, chunk, error);
        if (status != STATUS_OK) {
            error_prefix(error, "%s, line %" PRId64, chunk->path, record->line);
            return status;
        }
    }
    return STATUS_OK;
}

static Status write_chunk(void *context, const Chunk *chunk, Error *error) {
    const RowStream *stream = context;
    const RowChunk *rows = chunk->contents;
    return file_append(stream->out, rows->examples.items, rows->examples.count, error);
}

Status tokenize_examples(const CacheRequest *request, File *out, Error *error) {
    RowStream stream = {request, .out = out};
    RoundSteps steps = {&stream, sizeof(RowChunk), read_chunk, encode_chunk, write_chunk};
    Status status = rounds_run(&steps, request, error);
    records_close(stream.reader);
    return status;
}
