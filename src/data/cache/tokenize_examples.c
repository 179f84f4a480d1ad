// Works in rounds: one thread copies the next rows into chunks; all threads turn them into ids and
// check those; one writes the examples in order.
#include "data/cache/tokenize_examples.h"

#include "base/size.h"
#include "data/cache/example_file.h"
#include "tokenizer/encoders.h"

#include <inttypes.h>
#include <string.h>

enum {
    CHUNK_SIZE = 64 * KIB, // of rows in memory; the last may take a chunk beyond it
    CHUNKS_A_THREAD = 16,  // in a round
};

// Rows that follow each other in one file.
typedef struct {
    Pool pool;
    int32_t file;
    ARRAY(Record) records;
    int64_t size;
    Ids ids; // of the row being encoded
    Bytes examples;
    Status status;
    Error error;
} Chunk;

typedef struct {
    Pool pool;
    const DataFiles *files;
    const DatasetOptions *options;
    Encoders encoders; // closed if there is no text
    Chunk *chunks;
    int32_t chunk_count, chunk_capacity;

    int32_t file;         // the one being read
    RecordReader *reader; // NULL between files
    int64_t earlier_size; // of the files before it
} Job;

Status examples_have_text(const DataFiles *files, RecordFields fields, bool *has_text,
                          Error *error) {
    *has_text = false;
    for (int32_t i = 0; i < files->list.count && !*has_text; i++) {
        const DataFile *file = &files->list.items[i];
        RecordReader *reader = NULL;
        Record first = {0};
        Status status = records_open(&reader, file->path, file->format, fields, error);
        if (status == STATUS_OK)
            status = records_read(reader, &first, error);
        records_close(reader);
        TRY(status);
        *has_text = first.kind != RECORD_IDS;
    }
    return STATUS_OK;
}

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
    if (!ARRAY_PUSH(&chunk->pool, &chunk->records, record))
        return FAIL_NO_MEMORY(error);
    return POOL_STATUS(&chunk->pool, error);
}

static Status read_chunk(Job *job, Chunk *chunk, Error *error) {
    const DataFile *file = &job->files->list.items[job->file];
    *chunk = (Chunk){.file = job->file};
    if (!job->reader)
        TRY(records_open(&job->reader, file->path, file->format, job->options->fields, error));
    while (chunk->size < CHUNK_SIZE) {
        Record record;
        TRY(records_read(job->reader, &record, error));
        if (record.kind == RECORD_END) {
            records_close(job->reader);
            job->reader = NULL;
            job->earlier_size += file->size;
            job->file++;
            break;
        }
        if (record.kind != RECORD_IDS && !job->encoders.tokenizer)
            return FAIL(error, STATUS_BAD_INPUT, "%s changed while it was read", file->path);
        TRY(keep_record(chunk, record, error));
    }
    return STATUS_OK;
}

static Status read_round(Job *job, Error *error) {
    int64_t room = (int64_t)job->chunk_capacity * CHUNK_SIZE;
    job->chunk_count = 0;
    while (job->file < job->files->list.count && job->chunk_count < job->chunk_capacity &&
           room > 0) {
        Chunk *chunk = &job->chunks[job->chunk_count++];
        TRY(read_chunk(job, chunk, error));
        room -= chunk->size;
    }
    return STATUS_OK;
}

static Status add_ids(Chunk *chunk, Tokens tokens) {
    if (!ARRAY_RESERVE(&chunk->pool, &chunk->ids, tokens.count + 1))
        return FAIL_NO_MEMORY(&chunk->error);
    for (int64_t i = 0; i < tokens.count; i++)
        chunk->ids.items[chunk->ids.count++] = tokens.ids[i];
    return STATUS_OK;
}

static Status encode(Encoder *encoder, RecordText text, Tokens *tokens, Error *error) {
    *tokens = (Tokens){0};
    return text.size > 0 ? encoder_encode(encoder, text.bytes, text.size, tokens, error)
                         : STATUS_OK;
}

static Status encode_record(const Tokenizer *tokenizer, Encoder *encoder, const Record *record,
                            Chunk *chunk, int32_t *prompt_size) {
    bool has_prompt = record->kind == RECORD_PROMPT;
    Tokens tokens;
    chunk->ids.count = 0;
    TRY(encode(encoder, has_prompt ? record->prompt : record->text, &tokens, &chunk->error));
    TRY(add_ids(chunk, tokenizer_missing_prefix(tokenizer, tokens)));
    TRY(add_ids(chunk, tokens));
    if (has_prompt) {
        *prompt_size = chunk->ids.count;
        TRY(encode(encoder, record->completion, &tokens, &chunk->error));
        TRY(add_ids(chunk, tokens));
    }
    int32_t end = tokenizer_end_token(tokenizer);
    return add_ids(chunk, (Tokens){&end, 1});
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

static Status add_example(const Job *job, Encoder *encoder, const Record *record, Chunk *chunk) {
    int32_t vocabulary = job->options->vocabulary;
    ExampleHeader header = {
        .line = record->line,
        .file = chunk->file,
        .count = record->id_count,
        .has_labels = record->labels != NULL,
    };
    const int32_t *ids = record->ids;
    bool given = record->kind == RECORD_IDS;
    if (!given) {
        TRY(encode_record(job->encoders.tokenizer, encoder, record, chunk, &header.prompt_size));
        ids = chunk->ids.items;
        header.count = chunk->ids.count;
    }
    TRY(check_ids(ids, header.count, vocabulary, given ? "input_ids" : NULL, &chunk->error));
    if (record->labels)
        TRY(check_ids(record->labels, header.count, vocabulary, "labels", &chunk->error));
    if (!example_serialise(&chunk->pool, &chunk->examples, &header, ids, record->labels))
        return FAIL_NO_MEMORY(&chunk->error);
    return STATUS_OK;
}

static void encode_chunk(const Job *job, Encoder *encoder, Chunk *chunk) {
    for (int32_t i = 0; i < chunk->records.count && chunk->status == STATUS_OK; i++) {
        const Record *record = &chunk->records.items[i];
        chunk->status = add_example(job, encoder, record, chunk);
        if (chunk->status != STATUS_OK)
            error_prefix(&chunk->error, "%s, line %" PRId64,
                         job->files->list.items[chunk->file].path, record->line);
    }
}

static Status finish_round(Job *job, File *out, Error *error) {
#pragma omp parallel for schedule(dynamic) num_threads(job->options->threads)
    for (int32_t i = 0; i < job->chunk_count; i++)
        encode_chunk(job, encoders_own(&job->encoders), &job->chunks[i]);

    for (Chunk *chunk = job->chunks; chunk < job->chunks + job->chunk_count; chunk++) {
        if (chunk->status != STATUS_OK) {
            *error = chunk->error;
            return chunk->status;
        }
        TRY(example_file_append(out, &chunk->examples, error));
        pool_free(&chunk->pool);
    }
    return STATUS_OK;
}

static Status start(Job *job, Error *error) {
    int32_t threads = job->options->threads;
    job->chunks = POOL_NEW(&job->pool, Chunk, (int64_t)threads * CHUNKS_A_THREAD);
    if (!job->chunks)
        return FAIL_NO_MEMORY(error);
    job->chunk_capacity = threads * CHUNKS_A_THREAD;
    if (!job->files->has_text)
        return STATUS_OK;
    return encoders_open(&job->encoders, &job->options->tokenizer, threads, error);
}

static Status run(Job *job, File *out, const Progress *progress, Error *error) {
    const DataFiles *files = job->files;
    int64_t total = 0;
    for (int32_t i = 0; i < files->list.count; i++)
        total += files->list.items[i].size;

    TRY(start(job, error));
    while (job->file < files->list.count) {
        int64_t done = job->earlier_size + (job->reader ? records_offset(job->reader) : 0);
        if (done < total)
            progress_advance(progress, "tokenising", PROGRESS_BYTES, done, total);
        TRY(read_round(job, error));
        TRY(finish_round(job, out, error));
    }
    progress_advance(progress, "tokenising", PROGRESS_BYTES, total, total);
    return STATUS_OK;
}

Status tokenize_examples(const DataFiles *files, const DatasetOptions *options, File *out,
                         const Progress *progress, Error *error) {
    Job job = {.files = files, .options = options};
    Status status = run(&job, out, progress, error);
    for (int32_t i = 0; i < job.chunk_count; i++)
        pool_free(&job.chunks[i].pool);
    encoders_close(&job.encoders);
    records_close(job.reader);
    pool_free(&job.pool);
    return status;
}
