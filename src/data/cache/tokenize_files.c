// Cuts text files into chunks at places where a cut cannot change the ids, and encodes those.
#include "data/cache/tokenize_files.h"

#include "base/text.h"
#include "data/cache/rounds.h"
#include "data/read/text_file.h"

#include <inttypes.h>
#include <string.h>

enum { CHUNK_LIMIT = 16 * MIB }; // encoding one word takes up to 50 times its size in memory

typedef struct {
    char *text;
    int32_t *ids;
    int64_t count;
} TextChunk;

typedef struct {
    Pool pool;
    int32_t vocabulary;
    TextFile text; // open while a file is partly read
    Bytes pending; // read, and not yet in a chunk
    NpyFile *out;
    int64_t *counts;
} TextStream;

// Reads on until the pending text can be cut, and says where.
static Status read_to_cut(TextStream *stream, Encoder *encoder, int64_t *cut, Error *error) {
    TextFile *text = &stream->text;
    Bytes *pending = &stream->pending;
    int64_t first_line = text->line;
    for (*cut = 0; *cut == 0;) {
        int64_t searched = pending->count;
        if (searched > CHUNK_LIMIT)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s, from line %" PRId64 ": more than %s of text without a word break at "
                        "which this tokenizer lets it be divided; split it into smaller files",
                        text->file.path, first_line, text_bytes(CHUNK_LIMIT).text);
        TRY(text_file_read(text, CHUNK_SIZE, &stream->pool, pending, error));
        *cut = text_file_ended(text)
                   ? pending->count
                   : encoder_find_cut(encoder, pending->items, pending->count, searched);
    }
    return STATUS_OK;
}

static Status read_chunk(void *context, const Worker *worker, Chunk *chunk, Error *error) {
    TextStream *stream = context;
    TextChunk *contents = chunk->contents;
    if (chunk->starts_file)
        TRY(text_file_open(&stream->text, chunk->path, error));
    TRY(read_to_cut(stream, worker->encoder, &chunk->size, error));
    chunk->offset = stream->text.offset;
    chunk->ends_file = text_file_ended(&stream->text);
    contents->text = POOL_NEW(&chunk->pool, char, chunk->size);
    if (!contents->text)
        return FAIL_NO_MEMORY(error);
    Bytes *pending = &stream->pending;
    memcpy(contents->text, pending->items, (size_t)chunk->size);
    pending->count -= (int32_t)chunk->size;
    memmove(pending->items, pending->items + chunk->size, (size_t)pending->count);
    if (chunk->ends_file)
        text_file_close(&stream->text);
    return STATUS_OK;
}

static Status encode_chunk(const void *context, const Worker *worker, Chunk *chunk, Error *error) {
    (void)context;
    TextChunk *contents = chunk->contents;
    Tokens tokens;
    Status status = (chunk->starts_file ? encoder_encode : encoder_continue)(
        worker->encoder, contents->text, chunk->size, &tokens, error);
    if (status != STATUS_OK) {
        error_prefix(error, "%s", chunk->path);
        return status;
    }
    contents->ids = POOL_NEW(&chunk->pool, int32_t, tokens.count + 1);
    if (!contents->ids)
        return FAIL_NO_MEMORY(error);
    memcpy(contents->ids, tokens.ids, (size_t)tokens.count * sizeof *tokens.ids);
    contents->ids[tokens.count] = tokenizer_end_token(worker->tokenizer);
    contents->count = tokens.count + chunk->ends_file;
    return STATUS_OK;
}

static Status write_chunk(void *context, const Chunk *chunk, Error *error) {
    const TextStream *stream = context;
    const TextChunk *contents = chunk->contents;
    for (int64_t i = 0; i < contents->count; i++)
        if (contents->ids[i] >= stream->vocabulary)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: the %stoken at offset %" PRId64 " is %d, but the model's vocabulary "
                        "has %d tokens; name the model's own tokenizer with --tokenizer",
                        chunk->path, chunk->ends_file && i == contents->count - 1 ? "end " : "",
                        stream->counts[chunk->file] + i, contents->ids[i], stream->vocabulary);
    stream->counts[chunk->file] += contents->count;
    return npy_append(stream->out, contents->ids, contents->count, error);
}

Status tokenize_files(const DataFiles *files, const DatasetOptions *options, NpyFile *out,
                      int64_t *counts, const Progress *progress, Error *error) {
    TextStream stream = {.vocabulary = options->vocabulary, .out = out, .counts = counts};
    RoundSteps steps = {&stream, sizeof(TextChunk), read_chunk, encode_chunk, write_chunk};
    Status status = rounds_run(&steps, files, options, progress, error);
    text_file_close(&stream.text);
    pool_free(&stream.pool);
    return status;
}
