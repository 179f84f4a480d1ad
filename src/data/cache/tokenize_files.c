// Encodes the documents of a stream, and gives each its start and end tokens.
#include "data/cache/tokenize.h"

#include "data/cache/documents.h"

#include <inttypes.h>

// A token that the model lacks.
typedef struct {
    bool found, ends_document;
    int32_t file, id;
    int64_t line; // as in Passage
} Stray;

typedef struct {
    int64_t count;
    Error first[SHOWN_FAULTS];
} Skipped;

typedef struct {
    Documents documents;
    int32_t vocabulary;
    bool adds_bos, ends_twice;
    int32_t last_word; // of what has been written of the document
    int64_t written;   // tokens of it
    NpyFile *out;
    int64_t *counts;
    Skipped skipped;
    Stray stray;
} TextStream;

static Status read_chunk(void *context, const Worker *worker, Chunk *chunk, Error *error) {
    return documents_read(&((TextStream *)context)->documents, worker->encoder, chunk, error);
}

static Status encode_passage(const Worker *worker, const DocumentChunk *contents,
                             const Passage *passage, Tokens *tokens, Error *error) {
    return (passage->starts ? encoder_encode : encoder_continue)(
        worker->encoder, contents->text.items + passage->text.begin, range_size(passage->text),
        tokens, error);
}

static int32_t find_last_word(const Tokenizer *tokenizer, Tokens tokens) {
    while (tokens.count > 0 && tokenizer_is_space(tokenizer, tokens.ids[tokens.count - 1]))
        tokens.count--;
    return tokens.count > 0 ? tokens.ids[tokens.count - 1] : -1;
}

// A document's last word decides whether it gets an end token. A row stays with one member.
static Status stands_alone(const Worker *worker, const Chunk *chunk, bool *alone, Error *error) {
    const DocumentChunk *contents = chunk->contents;
    const Passage *first = contents->passages.items;
    *alone = contents->passages.count == 0 || first->starts;
    if (*alone || first->line > 0)
        return STATUS_OK;
    Tokens tokens;
    TRY(encode_passage(worker, contents, first, &tokens, error));
    *alone = find_last_word(worker->tokenizer, tokens) >= 0;
    return STATUS_OK;
}

static void locate(const TextStream *stream, int32_t index, int64_t line, Error *error) {
    const DataFile *file = &stream->documents.request->files.list.items[index];
    if (line > 0)
        record_locate(file->path, file->format, line, error);
    else
        error_prefix(error, "%s", file->path);
}

static Status encode_chunk(const void *context, const Worker *worker, Chunk *chunk, Error *error) {
    const TextStream *stream = context;
    DocumentChunk *contents = chunk->contents;
    Ids *ids = &contents->ids;
    contents->end_token = tokenizer_end_token(worker->tokenizer);
    for (int32_t i = 0; i < contents->passages.count; i++) {
        Passage *passage = &contents->passages.items[i];
        Tokens tokens;
        Status status = encode_passage(worker, contents, passage, &tokens, error);
        if (status != STATUS_OK) {
            locate(stream, chunk->file, passage->line, error);
            return status;
        }
        passage->ids.begin = ids->count;
        if (passage->starts && stream->adds_bos) {
            Tokens prefix = tokenizer_missing_prefix(worker->tokenizer, tokens);
            ids_append(&chunk->pool, ids, prefix.ids, prefix.count);
        }
        ids_append(&chunk->pool, ids, tokens.ids, tokens.count);
        if (passage->ends)
            ARRAY_PUSH(&chunk->pool, ids, contents->end_token);
        passage->ids.end = ids->count;
        passage->last_word = find_last_word(worker->tokenizer, tokens);
    }
    return POOL_STATUS(&chunk->pool, error);
}

// Moves the ids that the passage gives to the chunk's first `*kept`.
static Status keep_passage(TextStream *stream, const Chunk *chunk, const Passage *passage,
                           int64_t *kept) {
    const DocumentChunk *contents = chunk->contents;
    int32_t *ids = contents->ids.items;
    if (passage->starts || passage->last_word >= 0)
        stream->last_word = passage->last_word;
    bool has_own_end = stream->last_word == contents->end_token && !stream->ends_twice;
    int64_t end = passage->ids.end - (passage->ends && has_own_end), at = passage->ids.begin;
    for (; at < end && ids[at] < stream->vocabulary; at++)
        ids[(*kept)++] = ids[at];
    stream->written = (passage->starts ? 0 : stream->written) + at - passage->ids.begin;
    stream->counts[chunk->file] += at - passage->ids.begin;
    if (at == end)
        return STATUS_OK;
    stream->stray = (Stray){true, passage->ends && at == passage->ids.end - 1, chunk->file, ids[at],
                            passage->line};
    return STATUS_BAD_INPUT; // refuse_stray explains it
}

static void add_skipped(const TextStream *stream, Skipped *skipped, int64_t count,
                        const Error *first, bool notes) {
    for (int64_t i = 0; i < count && skipped->count + i < SHOWN_FAULTS; i++) {
        skipped->first[skipped->count + i] = first[i];
        if (notes)
            progress_note(stream->documents.request->progress, "Skipping %s", first[i].message);
    }
    skipped->count += count;
}

static Status write_chunk(void *context, const Chunk *chunk, Error *error) {
    TextStream *stream = context;
    const DocumentChunk *contents = chunk->contents;
    add_skipped(stream, &stream->skipped, contents->skipped, contents->faults.items,
                crew_member(stream->documents.request->crew) == 0);
    int64_t kept = 0;
    for (int32_t i = 0; i < contents->passages.count; i++)
        TRY(keep_passage(stream, chunk, &contents->passages.items[i], &kept));
    return npy_append(stream->out, contents->ids.items, kept, error);
}

// An offset in a text file takes in the tokens of earlier members.
static void refuse_stray(const TextStream *stream, Error *error) {
    const Stray *stray = &stream->stray;
    error_write(error,
                "the %stoken at offset %" PRId64 " is %d, but the model's vocabulary has %d "
                "tokens; name the model's own tokenizer with --tokenizer",
                stray->ends_document ? "end " : "",
                stray->line > 0 ? stream->written : stream->counts[stray->file], stray->id,
                stream->vocabulary);
    locate(stream, stray->file, stray->line, error);
}

static Status join_skipped(const TextStream *stream, const Crew *crew, int64_t *count,
                           Error *error) {
    Skipped all = {0};
    for (int32_t member = 0; member < crew_size(crew); member++) {
        Skipped part = stream->skipped;
        TRY(crew_broadcast(crew, member, &part, sizeof part, error));
        add_skipped(stream, &all, part.count, part.first, member > 0);
    }
    *count = all.count;
    return STATUS_OK;
}

Status tokenize_files(const CacheRequest *request, NpyFile *out, int64_t *counts, int64_t *skipped,
                      Error *error) {
    const DatasetOptions *options = request->options;
    TextStream stream = {
        .documents.request = request,
        .vocabulary = options->vocabulary,
        .adds_bos = !options->without_bos && !options->old_rules,
        .ends_twice = options->old_rules,
        .out = out,
        .counts = counts,
    };
    RoundSteps steps = {&stream,      sizeof(DocumentChunk), read_chunk,
                        encode_chunk, write_chunk,           stands_alone};
    bool overtaken = false;
    Status status = rounds_run(&steps, request, &overtaken, error);
    documents_close(&stream.documents);
    for (int32_t i = 0; overtaken && i < request->files.list.count; i++)
        counts[i] = 0;
    TRY(crew_sum(request->crew, counts, request->files.list.count, error));
    if (stream.stray.found)
        refuse_stray(&stream, error);
    TRY(crew_agree(request->crew, status, error));
    return join_skipped(&stream, request->crew, skipped, error);
}
