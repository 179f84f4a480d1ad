// Names, builds and reads back an entry of the token cache.
#include "data/token_cache.h"

#include "base/size.h"
#include "data/tokenize_files.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

enum {
    CACHE_VERSION = 1, // raise it when the same files would give other ids or another index
    SCAN_TOKENS = 1 << 17,
};

// The index file, in the byte order of the machine; so is the key.
typedef struct {
    uint64_t checksum; // of the rest
    uint64_t token_hash;
    int64_t counts[]; // tokens from each file
} Index;

typedef struct {
    Pool *pool;
    const DatasetOptions *options;
    DataFiles files;
    const char *tokens_path, *index_path;
    Index *index;
    int64_t index_size;
} Entry;

static Status name_entry(Pool *pool, const DatasetOptions *options, Entry *entry, Error *error) {
    *entry = (Entry){.pool = pool, .options = options};
    TRY(data_files_find(pool, &entry->files, options, error));
    uint64_t tokenizer = 0;
    if (entry->files.has_text)
        TRY(tokenizer_fingerprint(&options->tokenizer, &tokenizer, error));
    uint64_t inputs[] = {CACHE_VERSION, entry->files.fingerprint, tokenizer,
                         (uint64_t)options->vocabulary, options->token_type};
    uint64_t key = XXH3_64bits(inputs, sizeof inputs);
    entry->tokens_path = pool_format(pool, "%s/%016" PRIx64 ".npy", options->cache_folder, key);
    entry->index_path = pool_format(pool, "%s/%016" PRIx64 ".index", options->cache_folder, key);
    entry->index_size =
        (int64_t)(sizeof(Index) + (size_t)entry->files.list.count * sizeof(int64_t));
    entry->index = pool_allocate(pool, entry->index_size, 1);
    return entry->index ? POOL_STATUS(pool, error) : FAIL_NO_MEMORY(error);
}

static uint64_t index_checksum(const Entry *entry) {
    size_t skipped = sizeof entry->index->checksum;
    return XXH3_64bits((const char *)entry->index + skipped, (size_t)entry->index_size - skipped);
}

static Status count_tokens(const Entry *entry, const char *path, int64_t *count, Error *error) {
    NpyFile npy;
    TRY(token_file_open(&npy, path, entry->options->token_type, error));
    *count = npy.count;
    file_close(&npy.file);
    if (*count == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s is empty; fill it or leave it out", path);
    return STATUS_OK;
}

static Status read_index(Entry *entry, Error *error) {
    File file;
    TRY(file_open(&file, entry->index_path, error));
    Status status = file_read(&file, 0, entry->index, entry->index_size, error);
    file_close(&file);
    TRY(status);
    if (entry->index->checksum != index_checksum(entry))
        return FAIL(error, STATUS_FAILED, "%s is damaged", entry->index_path);
    int64_t count = 0;
    return entry->files.has_text ? count_tokens(entry, entry->tokens_path, &count, error)
                                 : STATUS_OK;
}

static Status join_files(const Entry *entry, TokenStream *stream, Error *error) {
    *stream = (TokenStream){.vocabulary = entry->options->vocabulary,
                            .token_type = entry->options->token_type};
    int64_t text_tokens = 0;
    for (int32_t i = 0; i < entry->files.list.count; i++) {
        const DataFile *file = &entry->files.list.items[i];
        int64_t count = entry->index->counts[i];
        bool is_text = file->format == DATA_TEXT;
        TRY(token_stream_append(entry->pool, stream, is_text ? entry->tokens_path : file->path,
                                is_text ? text_tokens : 0, count, error));
        text_tokens += is_text ? count : 0;
    }
    if (stream->count < 2)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s: %s gives one token, so there is no target to predict; add more data",
                    entry->options->option, entry->files.list.items[0].path);
    return STATUS_OK;
}

static Status write_tokens(Entry *entry, const Progress *progress, Error *error) {
    NpyFile out;
    TRY(npy_create(&out, entry->tokens_path, entry->options->vocabulary, error));
    Status status =
        tokenize_files(&entry->files, entry->options, &out, entry->index->counts, progress, error);
    if (status == STATUS_OK)
        status = npy_commit(&out, error);
    file_close(&out.file);
    return status;
}

// Reading the whole stream also checks every id.
static Status hash_tokens(Entry *entry, TokenStream *stream, const Progress *progress,
                          Error *error) {
    int64_t *ids = POOL_NEW(entry->pool, int64_t, SCAN_TOKENS);
    if (!ids)
        return FAIL_NO_MEMORY(error);
    uint64_t *hash = &entry->index->token_hash;
    for (int64_t done = 0; done < stream->count;) {
        int64_t count = size_min(SCAN_TOKENS, stream->count - done);
        TRY(token_stream_read(stream, done, count, ids, error));
        *hash = XXH3_64bits_withSeed(ids, (size_t)count * sizeof *ids, *hash);
        done += count;
        if (stream->count > SCAN_TOKENS)
            progress_advance(progress, "checking tokens", PROGRESS_ITEMS, done, stream->count);
    }
    return STATUS_OK;
}

static Status build(Entry *entry, const Progress *progress, Error *error) {
    const DataFiles *files = &entry->files;
    memset(entry->index, 0, (size_t)entry->index_size);
    for (int32_t i = 0; i < files->list.count; i++)
        if (files->list.items[i].format != DATA_TEXT)
            TRY(count_tokens(entry, files->list.items[i].path, &entry->index->counts[i], error));
    TRY(folder_create(entry->options->cache_folder, error));
    if (files->has_text)
        TRY(write_tokens(entry, progress, error));

    TokenStream stream;
    TRY(join_files(entry, &stream, error));
    Status status = hash_tokens(entry, &stream, progress, error);
    token_stream_close(&stream);
    TRY(status);
    entry->index->checksum = index_checksum(entry);
    return file_write_whole(entry->index_path, entry->index, entry->index_size, error);
}

static Status check_token_types(const Entry *entry, const Progress *progress, Error *error) {
    for (int32_t i = 0; i < entry->files.list.count; i++) {
        const DataFile *file = &entry->files.list.items[i];
        if (file->format == DATA_BIN)
            TRY(token_file_check_type(file->path, entry->options->token_type, progress, error));
    }
    return STATUS_OK;
}

Status token_cache_prepare(const DatasetOptions *options, const Progress *progress, Error *error) {
    Pool pool = {0};
    Entry entry;
    Status status = name_entry(&pool, options, &entry, error);
    if (status == STATUS_OK)
        status = check_token_types(&entry, progress, error);
    if (status == STATUS_OK) {
        Error miss;
        if (read_index(&entry, &miss) != STATUS_OK)
            status = build(&entry, progress, error);
        else if (entry.files.has_text)
            progress_note(progress, "%s: reusing the tokens in %s", options->option,
                          entry.tokens_path);
    }
    pool_free(&pool);
    return status;
}

Status token_cache_open(Pool *pool, const DatasetOptions *options, TokenStream *stream,
                        uint64_t *hash, Error *error) {
    Entry entry;
    TRY(name_entry(pool, options, &entry, error));
    if (read_index(&entry, error) != STATUS_OK) {
        error_prefix(error,
                     "%s changed after it was prepared, or this rank sees other files or another "
                     "cache folder than the rank that prepared it",
                     options->option);
        return STATUS_BAD_INPUT;
    }
    *hash = entry.index->token_hash;
    return join_files(&entry, stream, error);
}
