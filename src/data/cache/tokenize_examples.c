// Turns chunks of rows into examples: encodes their texts, and checks their ids.
#include "data/cache/tokenize.h"

#include "data/cache/example_file.h"
#include "data/cache/row_chunks.h"

typedef struct {
    Rows rows;
    Ids ids;      // of the row being encoded
    Ids chosen;   // of a pair's first side, meanwhile
    Bytes joined; // a prompt and a side
    Bytes examples;
} RowChunk;

typedef struct {
    RowSource source;
    File *out;
} RowStream;

static Status read_chunk(void *context, const Worker *worker, Chunk *chunk, Error *error) {
    (void)worker;
    RowStream *stream = context;
    return row_source_read(&stream->source, chunk, &((RowChunk *)chunk->contents)->rows, error);
}

// Appends ids. Those that open an example also get the tokenizer's prefix.
static Status add_tokens(const Worker *worker, Tokens tokens, bool opens, Chunk *chunk,
                         Error *error) {
    Ids *ids = &((RowChunk *)chunk->contents)->ids;
    Tokens prefix = opens ? tokenizer_missing_prefix(worker->tokenizer, tokens) : (Tokens){0};
    ids_append(&chunk->pool, ids, prefix.ids, prefix.count);
    ids_append(&chunk->pool, ids, tokens.ids, tokens.count);
    return POOL_STATUS(&chunk->pool, error);
}

static Status add_text(const Worker *worker, RecordText text, bool opens, Chunk *chunk,
                       Error *error) {
    Tokens tokens = {0};
    if (text.size > 0)
        TRY(encoder_encode(worker->encoder, text.bytes, text.size, &tokens, error));
    return add_tokens(worker, tokens, opens, chunk, error);
}

static Status add_answered(const Worker *worker, const Record *record, bool old_rules, Chunk *chunk,
                           int32_t *prompt_size, Error *error) {
    const Ids *ids = &((RowChunk *)chunk->contents)->ids;
    RecordText prompt = record->prompt, completion = record->completion;
    if (old_rules || prompt.size == 0 || completion.size == 0) {
        TRY(add_text(worker, prompt, true, chunk, error));
        *prompt_size = ids->count;
        return add_text(worker, completion, false, chunk, error);
    }
    Tokens both;
    int64_t split = 0;
    TRY(encoder_encode_pair(worker->encoder, prompt.bytes, prompt.size, completion.bytes,
                            completion.size, &both, &split, error));
    TRY(add_tokens(worker, (Tokens){both.ids, split}, true, chunk, error));
    *prompt_size = ids->count;
    return add_tokens(worker, (Tokens){both.ids + split, both.count - split}, false, chunk, error);
}

// Takes off an end token, and any spaces after it, that follows the ids up to `kept`.
static void remove_end_token(const Tokenizer *tokenizer, Ids *ids, int32_t kept) {
    for (int32_t at = ids->count - 1; at >= kept; at--) {
        if (ids->items[at] == tokenizer_end_token(tokenizer))
            ids->count = at;
        if (ids->count == at || !tokenizer_is_space(tokenizer, ids->items[at]))
            return;
    }
}

static Status encode_record(const Worker *worker, const Record *record, bool old_rules,
                            Chunk *chunk, int32_t *prompt_size, Error *error) {
    RowChunk *rows = chunk->contents;
    bool has_prompt = record->kind == RECORD_PROMPT;
    rows->ids.count = 0;
    TRY(has_prompt ? add_answered(worker, record, old_rules, chunk, prompt_size, error)
                   : add_text(worker, record->text, true, chunk, error));
    if (!old_rules) // a lone first id may be a BOS that is spelled as the end token
        remove_end_token(worker->tokenizer, &rows->ids, has_prompt ? *prompt_size : 1);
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

// `header` lacks only the row's place.
static Status store(const DatasetOptions *options, const Record *record, ExampleHeader header,
                    const int32_t *ids, Chunk *chunk, Error *error) {
    RowChunk *rows = chunk->contents;
    header.line = record->line;
    header.file = chunk->file;
    header.flags |=
        (record->labels ? EXAMPLE_HAS_LABELS : 0) | (record->label ? EXAMPLE_HAS_CLASS : 0);
    if (objective_scores(options->objective)) { // no token is predicted
        header.flags &= ~EXAMPLE_HAS_LABELS;
        header.prompt_size = header.count;
    }
    bool given = record->kind == RECORD_IDS;
    TRY(check_ids(ids, header.count, options->vocabulary, given ? "input_ids" : NULL, error));
    if (record->labels)
        TRY(check_ids(record->labels, header.count, options->vocabulary, "labels", error));
    if (!example_serialise(&chunk->pool, &rows->examples, &header, ids, record->labels,
                           record->label))
        return FAIL_NO_MEMORY(error);
    return STATUS_OK;
}

// A reward model is given whole texts when it is used, so it is trained on their ids.
static Status encode_side(const Worker *worker, Objective objective, RecordText prompt,
                          RecordText side, Chunk *chunk, ExampleHeader *header, Error *error) {
    RowChunk *rows = chunk->contents;
    Record record = {RECORD_PROMPT, .prompt = prompt, .completion = side};
    if (prompt.size == 0 || objective_scores(objective)) {
        rows->joined.count = 0;
        bytes_append(&chunk->pool, &rows->joined, prompt.bytes, prompt.size);
        bytes_append(&chunk->pool, &rows->joined, side.bytes, side.size);
        TRY(POOL_STATUS(&chunk->pool, error));
        record = (Record){RECORD_TEXT, .text = {rows->joined.items, rows->joined.count}};
    }
    TRY(encode_record(worker, &record, false, chunk, &header->prompt_size, error));
    header->count = rows->ids.count;
    return STATUS_OK;
}

// Where a pair has no prompt, the ids with which both sides begin are that.
static Status add_sides(const Worker *worker, const DatasetOptions *options, const Record *record,
                        Chunk *chunk, Error *error) {
    RowChunk *rows = chunk->contents;
    ExampleHeader chosen = {0}, rejected = {0};
    TRY(encode_side(worker, options->objective, record->prompt, record->completion, chunk, &chosen,
                    error));
    rows->chosen.count = 0;
    ids_append(&chunk->pool, &rows->chosen, rows->ids.items, rows->ids.count);
    TRY(encode_side(worker, options->objective, record->prompt, record->rejected, chunk, &rejected,
                    error));
    if (record->prompt.size == 0) {
        int32_t shared = 0;
        while (shared < size_min(chosen.count, rejected.count) - 1 &&
               rows->chosen.items[shared] == rows->ids.items[shared])
            shared++;
        chosen.prompt_size = rejected.prompt_size = shared;
    }
    TRY(store(options, record, chosen, rows->chosen.items, chunk, error));
    return store(options, record, rejected, rows->ids.items, chunk, error);
}

// As transformers' tokenizer(text) does it: with all that the post-processor adds, and no more.
static Status encode_for_class(const Worker *worker, RecordText text, Chunk *chunk, Error *error) {
    ((RowChunk *)chunk->contents)->ids.count = 0;
    TRY(add_tokens(worker, (Tokens){0}, true, chunk, error));
    TRY(add_text(worker, text, false, chunk, error));
    return add_tokens(worker, tokenizer_suffix(worker->tokenizer), false, chunk, error);
}

static Status add_example(const Worker *worker, const DatasetOptions *options, const Row *row,
                          Chunk *chunk, Error *error) {
    RowChunk *rows = chunk->contents;
    const Record *record = &row->record;
    if (record->kind == RECORD_PAIR)
        return add_sides(worker, options, record, chunk, error);
    ExampleHeader header = {
        .count = record->id_count,
        .flags = (record->kind == RECORD_TEXT ? EXAMPLE_IS_TEXT : 0) |
                 (row->unanswered ? EXAMPLE_UNANSWERED : 0),
    };
    if (record->kind != RECORD_TEXT && record->kind != RECORD_PROMPT)
        return store(options, record, header, record->ids, chunk, error);
    TRY(record->label
            ? encode_for_class(worker, record->text, chunk, error)
            : encode_record(worker, record, options->old_rules, chunk, &header.prompt_size, error));
    header.count = rows->ids.count;
    return store(options, record, header, rows->ids.items, chunk, error);
}

static Status encode_chunk(const void *context, const Worker *worker, Chunk *chunk, Error *error) {
    const CacheRequest *request = ((const RowStream *)context)->source.request;
    const Rows *rows = &((const RowChunk *)chunk->contents)->rows;
    for (int32_t i = 0; i < rows->count; i++) {
        Status status = add_example(worker, request->options, &rows->items[i], chunk, error);
        if (status != STATUS_OK) {
            record_locate(chunk->path, request->files.list.items[chunk->file].format,
                          rows->items[i].record.line, error);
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

Status tokenize_examples(const CacheRequest *request, File *out, ExampleOrigins *origins,
                         Error *error) {
    RowStream stream = {{request, .origins = origins}, out};
    RoundSteps steps = {&stream, sizeof(RowChunk), read_chunk, encode_chunk, write_chunk, NULL};
    Status status = rounds_run(&steps, request, &(bool){false}, error);
    row_source_close(&stream.source);
    return status;
}
