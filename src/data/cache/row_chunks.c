// Also refuses a file that has nothing to train, which no single row shows.
#include "data/cache/row_chunks.h"

#include "data/cache/chats.h"
#include "tokenizer/stamp.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

static const DataFile *file_of(const RowSource *source, const Chunk *chunk) {
    return &source->request->files.list.items[chunk->file];
}

static const void *keep(Chunk *chunk, const void *data, int32_t count, size_t size) {
    void *copy = count > 0 && data ? pool_allocate(&chunk->pool, count, size) : NULL;
    if (copy)
        memcpy(copy, data, (size_t)count * size);
    chunk->size += count * (int64_t)size;
    return copy;
}

static Record keep_record(Chunk *chunk, Record record) {
    record.text.bytes = keep(chunk, record.text.bytes, record.text.size, 1);
    record.prompt.bytes = keep(chunk, record.prompt.bytes, record.prompt.size, 1);
    record.completion.bytes = keep(chunk, record.completion.bytes, record.completion.size, 1);
    record.rejected.bytes = keep(chunk, record.rejected.bytes, record.rejected.size, 1);
    record.label = keep(chunk, record.label, record.label != NULL, sizeof *record.label);
    record.ids = keep(chunk, record.ids, record.id_count, sizeof *record.ids);
    record.labels = keep(chunk, record.labels, record.id_count, sizeof *record.labels);
    chunk->size += (int64_t)sizeof record;
    return record;
}

static bool is_blank(RecordText text) {
    int32_t at = 0;
    while (at < text.size && isspace((uint8_t)text.bytes[at]))
        at++;
    return at == text.size;
}

static void skip(RowSource *source, const Error *fault) {
    if (!*source->first_fault.message)
        source->first_fault = *fault;
    if (++source->origins->skipped <= SHOWN_FAULTS)
        progress_note(source->request->progress, "Skipping %s", fault->message);
}

static Status check_stamp(RowSource *source, RecordText stamp, const char *path, Error *error) {
    char text[sizeof source->stamp];
    snprintf(text, sizeof text, "%.*s", stamp.size, stamp.bytes);
    if (strcmp(text, source->stamp) == 0)
        return STATUS_OK;
    memcpy(source->stamp, text, sizeof text);
    return tokenizer_check_stamp(&source->request->options->tokenizer, text, path, error);
}

static Status start_chats(RowSource *source, const Chunk *chunk, Error *error) {
    json_t *names = records_chat_names(source->reader);
    if (!names)
        return FAIL_NO_MEMORY(error);
    bool started = json_equal(names, source->chat_names);
    json_decref(source->chat_names);
    source->chat_names = names;
    Status status =
        started ? STATUS_OK : chats_start(source->request->options, names, source->origins, error);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "%s", chunk->path);
    return status;
}

static Status add_chat(RowSource *source, Chunk *chunk, ChatReplies *replies, Record record,
                       Rows *rows, Error *error) {
    ChatReply reply = chats_next(replies);
    if (reply.refusal) {
        error_write(error, "%s", reply.refusal);
        record_locate(chunk->path, file_of(source, chunk)->format, record.line, error);
        if (!reply.skippable || source->request->options->bad_rows != BAD_ROWS_SKIP)
            return reply.skippable ? records_offer_skipping(error) : STATUS_BAD_INPUT;
        skip(source, error);
        return STATUS_OK;
    }
    source->kept++;
    source->blank += reply.empty;
    for (size_t i = 0; i < json_array_size(reply.lengths); i++) {
        TRY(chats_take_example(replies, json_array_get(reply.lengths, i), &chunk->pool, &record,
                               error));
        ARRAY_PUSH(&chunk->pool, rows, (Row){record, reply.empty});
    }
    return STATUS_OK;
}

// Replaces each chat among the rows with its examples.
static Status convert_chats(RowSource *source, Chunk *chunk, Bytes lines, Rows *rows,
                            Error *error) {
    ChatReplies replies;
    TRY(start_chats(source, chunk, error));
    Status status = chats_convert(source->request->options->helper, lines, &replies, error);
    if (status != STATUS_OK) {
        error_prefix(error, "%s", chunk->path);
        return status;
    }
    Rows given = *rows;
    *rows = (Rows){0};
    for (const Row *row = given.items; row < given.items + given.count; row++)
        if (row->record.kind == RECORD_CHAT)
            TRY(add_chat(source, chunk, &replies, row->record, rows, error));
        else
            ARRAY_PUSH(&chunk->pool, rows, *row);
    return POOL_STATUS(&chunk->pool, error);
}

static Status add_record(RowSource *source, Chunk *chunk, Record record, Bytes *chats, Rows *rows,
                         Error *error) {
    bool has_text = record.kind != RECORD_IDS && record.kind != RECORD_CHAT;
    bool blank = has_text && source->request->options->objective == OBJECTIVE_NEXT_TOKEN &&
                 is_blank(record.text) && is_blank(record.completion);
    source->first_line = source->first_line ? source->first_line : record.line;
    source->kept += record.kind != RECORD_CHAT;
    source->blank += blank;
    source->origins->tokenized |= has_text;
    chunk->has_text |= has_text;
    if (record.kind == RECORD_CHAT)
        bytes_append(&chunk->pool, chats, record.text.bytes, record.text.size);
    ARRAY_PUSH(&chunk->pool, rows,
               (Row){keep_record(chunk, record), blank && record.kind == RECORD_PROMPT});
    TRY(POOL_STATUS(&chunk->pool, error));
    return record.stamp.size > 0 ? check_stamp(source, record.stamp, chunk->path, error)
                                 : STATUS_OK;
}

Status rows_refuse_all_bad(const Error *first, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT,
                "every row of a file is bad, so none is left to train; the first: %s",
                first->message);
}

static Status check_file(const RowSource *source, const DataFile *file, Error *error) {
    if (source->kept == 0)
        return rows_refuse_all_bad(&source->first_fault, error);
    if (source->blank < source->kept || source->request->options->old_rules)
        return STATUS_OK;
    json_t *names = records_chat_names(source->reader);
    const char *field = json_text(names, json_object_size(names) > 1 ? "completion" : "messages");
    error_write(error,
                "the field \"%.80s\" has nothing to train, here or in any other row; fill it, or "
                "name another with %s",
                field ? field : "",
                json_object_size(names) > 1 ? "--completion-field" : "--text-field");
    json_decref(names);
    record_locate(file->path, file->format, source->first_line, error);
    return STATUS_BAD_INPUT;
}

Status row_source_read(RowSource *source, Chunk *chunk, Rows *rows, Error *error) {
    const DataFile *file = file_of(source, chunk);
    if (chunk->starts_file) {
        records_close(source->reader);
        source->kept = source->blank = source->first_line = 0;
        source->first_fault = (Error){""};
        TRY(records_open(&source->reader, file->path, file->format,
                         dataset_record_rules(source->request->options), error));
    }
    Bytes chats = {0};
    while (chunk->size < CHUNK_SIZE && !chunk->ends_file) {
        Record record;
        TRY(records_read(source->reader, &record, error));
        chunk->ends_file = record.kind == RECORD_END;
        if (record.kind == RECORD_BAD)
            skip(source, error);
        else if (!chunk->ends_file)
            TRY(add_record(source, chunk, record, &chats, rows, error));
    }
    chunk->offset = records_offset(source->reader);
    if (chats.count > 0)
        TRY(convert_chats(source, chunk, chats, rows, error));
    return chunk->ends_file ? check_file(source, file, error) : STATUS_OK;
}

void row_source_close(RowSource *source) {
    records_close(source->reader);
    json_decref(source->chat_names);
}
