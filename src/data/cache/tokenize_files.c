// Works in rounds: one thread cuts the next text into chunks, at places where a cut cannot change
// the ids; all threads encode them; one writes the ids in order.
#include "data/cache/tokenize_files.h"

#include "base/size.h"
#include "base/text.h"
#include "data/read/text_file.h"
#include "tokenizer/encoders.h"

#include <inttypes.h>
#include <string.h>

enum {
    BLOCK_SIZE = 64 * KIB,
    CHUNKS_A_THREAD = 16,   // in a round
    CHUNK_LIMIT = 16 * MIB, // encoding one word takes up to 50 times its size in memory
};

typedef struct {
    Pool pool;
    int32_t file;
    bool starts_file, ends_file;
    char *text;
    int64_t size;
    int32_t *ids;
    int64_t count;
    Status status;
    Error error;
} Chunk;

typedef struct {
    Pool pool;
    const DataFiles *files;
    const DatasetOptions *options;
    Encoders encoders;
    Chunk *chunks;
    int32_t chunk_count, chunk_capacity;

    int32_t file;       // the one being read, or the next to look at
    TextFile text;      // open while a file is partly read
    Bytes pending;      // read, and not yet in a chunk
    int64_t bytes_read; // from all files
} Job;

// Reads on until the pending text can be cut, and says where.
static Status read_to_cut(Job *job, int64_t *cut, Error *error) {
    TextFile *text = &job->text;
    int64_t first_line = text->line;
    for (*cut = 0; *cut == 0;) {
        int64_t searched = job->pending.count;
        int64_t offset = text->offset;
        if (searched > CHUNK_LIMIT)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s, from line %" PRId64 ": more than %s of text without a word break at "
                        "which this tokenizer lets it be divided; split it into smaller files",
                        text->file.path, first_line, text_bytes(CHUNK_LIMIT).text);
        TRY(text_file_read(text, BLOCK_SIZE, &job->pool, &job->pending, error));
        job->bytes_read += text->offset - offset;
        *cut = text_file_ended(text)
                   ? job->pending.count
                   : encoder_find_cut(job->encoders.by_thread[0], job->pending.items,
                                      job->pending.count, searched);
    }
    return STATUS_OK;
}

static Status read_chunk(Job *job, Chunk *chunk, Error *error) {
    chunk->starts_file = !job->text.file.open;
    if (chunk->starts_file)
        TRY(text_file_open(&job->text, job->files->list.items[job->file].path, error));
    TRY(read_to_cut(job, &chunk->size, error));
    chunk->file = job->file;
    chunk->ends_file = text_file_ended(&job->text);
    chunk->text = POOL_NEW(&chunk->pool, char, chunk->size);
    if (!chunk->text)
        return FAIL_NO_MEMORY(error);
    Bytes *pending = &job->pending;
    memcpy(chunk->text, pending->items, (size_t)chunk->size);
    pending->count -= (int32_t)chunk->size;
    memmove(pending->items, pending->items + chunk->size, (size_t)pending->count);
    if (chunk->ends_file) {
        text_file_close(&job->text);
        job->file++;
    }
    return STATUS_OK;
}

static Status read_round(Job *job, Error *error) {
    int64_t room = (int64_t)job->chunk_capacity * BLOCK_SIZE;
    job->chunk_count = 0;
    while (job->file < job->files->list.count && job->chunk_count < job->chunk_capacity &&
           room > 0) {
        if (job->files->list.items[job->file].format != DATA_TEXT) {
            job->file++;
            continue;
        }
        Chunk *chunk = &job->chunks[job->chunk_count++];
        TRY(read_chunk(job, chunk, error));
        room -= chunk->size;
    }
    return STATUS_OK;
}

static Status encode_chunk(const Tokenizer *tokenizer, Encoder *encoder, Chunk *chunk) {
    Tokens tokens;
    TRY((chunk->starts_file ? encoder_encode : encoder_continue)(encoder, chunk->text, chunk->size,
                                                                 &tokens, &chunk->error));
    chunk->ids = POOL_NEW(&chunk->pool, int32_t, tokens.count + 1);
    if (!chunk->ids)
        return FAIL_NO_MEMORY(&chunk->error);
    memcpy(chunk->ids, tokens.ids, (size_t)tokens.count * sizeof *tokens.ids);
    chunk->ids[tokens.count] = tokenizer_end_token(tokenizer);
    chunk->count = tokens.count + chunk->ends_file;
    return STATUS_OK;
}

static void encode_round(Job *job) {
#pragma omp parallel for schedule(dynamic) num_threads(job->options->threads)
    for (int32_t i = 0; i < job->chunk_count; i++) {
        Chunk *chunk = &job->chunks[i];
        chunk->status = encode_chunk(job->encoders.tokenizer, encoders_own(&job->encoders), chunk);
    }
}

static Status write_chunk(const Job *job, const Chunk *chunk, NpyFile *out, int64_t *file_count,
                          Error *error) {
    const char *path = job->files->list.items[chunk->file].path;
    if (chunk->status != STATUS_OK)
        return FAIL(error, chunk->status, "%s: %s", path, chunk->error.message);
    for (int64_t i = 0; i < chunk->count; i++)
        if (chunk->ids[i] >= job->options->vocabulary)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: the %stoken at offset %" PRId64 " is %d, but the model's vocabulary "
                        "has %d tokens; name the model's own tokenizer with --tokenizer",
                        path, chunk->ends_file && i == chunk->count - 1 ? "end " : "",
                        *file_count + i, chunk->ids[i], job->options->vocabulary);
    *file_count += chunk->count;
    return npy_append(out, chunk->ids, chunk->count, error);
}

static Status start(Job *job, Error *error) {
    int32_t threads = job->options->threads;
    job->chunks = POOL_NEW(&job->pool, Chunk, (int64_t)threads * CHUNKS_A_THREAD);
    if (!job->chunks)
        return FAIL_NO_MEMORY(error);
    job->chunk_capacity = threads * CHUNKS_A_THREAD;
    return encoders_open(&job->encoders, &job->options->tokenizer, threads, error);
}

static Status run(Job *job, NpyFile *out, int64_t *counts, const Progress *progress, Error *error) {
    const DataFiles *files = job->files;
    int64_t total = 0;
    for (int32_t i = 0; i < files->list.count; i++)
        total += files->list.items[i].format == DATA_TEXT ? files->list.items[i].size : 0;

    TRY(start(job, error));
    while (job->file < files->list.count) {
        if (job->bytes_read < total)
            progress_advance(progress, "tokenising", PROGRESS_BYTES, job->bytes_read, total);
        TRY(read_round(job, error));
        encode_round(job);
        for (Chunk *chunk = job->chunks; chunk < job->chunks + job->chunk_count; chunk++) {
            TRY(write_chunk(job, chunk, out, &counts[chunk->file], error));
            pool_free(&chunk->pool);
        }
    }
    progress_advance(progress, "tokenising", PROGRESS_BYTES, total, total);
    return STATUS_OK;
}

Status tokenize_files(const DataFiles *files, const DatasetOptions *options, NpyFile *out,
                      int64_t *counts, const Progress *progress, Error *error) {
    Job job = {.files = files, .options = options};
    Status status = run(&job, out, counts, progress, error);
    for (int32_t i = 0; i < job.chunk_count; i++)
        pool_free(&job.chunks[i].pool);
    encoders_close(&job.encoders);
    text_file_close(&job.text);
    pool_free(&job.pool);
    return status;
}
