// Names, builds and reads back an entry of the token cache.
#include "data/cache/token_cache.h"

#include "base/hash.h"
#include "base/size.h"
#include "data/cache/token_exchange.h"
#include "data/cache/tokenize.h"
#include "tokenizer/stamp.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

enum {
    CACHE_VERSION = 5,     // raise it when the same files would give other ids or another index
    SCAN_TOKENS = 1 << 17, // part of the hash's definition, which checkpoints record
    BLOCK_TOKENS = 1 << 10,
};

typedef uint32_t BlockChecksum;

// The index file starts with this, in the machine's byte order, and the blocks' checksums follow.
// The cache key depends on the byte order too.
typedef struct {
    uint64_t checksum; // of the rest
    uint64_t token_hash;
    int64_t skipped;  // bad rows
    int64_t counts[]; // tokens from each file
} Index;

typedef struct {
    Pool *pool;
    const CacheRequest *request;
    const DatasetOptions *options; // the request's, as are the files
    const DataFiles *files;
    const char *tokens_path, *index_path;
    Index *index;
    Index *found;         // room to look at a stored one
    int64_t *text_counts; // while the entry is built
    int64_t index_size;
} Entry;

// Hashes what decides the tokens, besides the files.
static Status hash_rules(const CacheRequest *request, uint64_t *hash, Error *error) {
    const DatasetOptions *options = request->options;
    uint64_t tokenizer = 0;
    if (request->files.has_text)
        TRY(tokenizer_fingerprint(&options->tokenizer, &tokenizer, error));
    uint64_t inputs[] = {CACHE_VERSION,       tokenizer,          (uint64_t)options->vocabulary,
                         options->token_type, options->old_rules, options->without_bos};
    *hash = XXH3_64bits(inputs, sizeof inputs);
    if (!request->files.has_rows)
        return STATUS_OK;
    *hash = hash_text(options->fields.text ? options->fields.text : "", *hash + options->bad_rows);
    for (int32_t i = 0; i < options->ignored_fields.count; i++)
        *hash = hash_text(options->ignored_fields.items[i], *hash);
    return STATUS_OK;
}

static Status name_entry(Pool *pool, const CacheRequest *request, Entry *entry, Error *error) {
    *entry = (Entry){pool, request, request->options, .files = &request->files};
    uint64_t key = 0;
    TRY(hash_rules(request, &key, error));
    key = XXH3_64bits_withSeed(&entry->files->fingerprint, sizeof key, key);
    entry->tokens_path = pool_format(pool, "%s/%016" PRIx64 ".npy", request->folder, key);
    entry->index_path = pool_format(pool, "%s/%016" PRIx64 ".index", request->folder, key);
    entry->index_size =
        (int64_t)(sizeof(Index) + (size_t)entry->files->list.count * sizeof(int64_t));
    entry->index = pool_allocate(pool, entry->index_size, 1);
    return POOL_STATUS(pool, error);
}

static uint64_t index_checksum(const Entry *entry, const Index *index) {
    size_t skipped = sizeof index->checksum;
    return XXH3_64bits((const char *)index + skipped, (size_t)entry->index_size - skipped);
}

static BlockChecksum block_checksum(const int64_t *ids, int64_t count) {
    return (BlockChecksum)XXH3_64bits(ids, (size_t)count * sizeof *ids);
}

static int64_t checksums_size(int64_t tokens) {
    return divide_up(tokens, BLOCK_TOKENS) * (int64_t)sizeof(BlockChecksum);
}

static TokenReading reading_of(const Entry *entry) {
    return (TokenReading){entry->options->token_type, entry->options->old_rules};
}

static Status count_tokens(const Entry *entry, const char *path, int64_t *count, Error *error) {
    TRY(token_file_count(path, reading_of(entry), count, error));
    if (*count == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s is empty; fill it or leave it out", path);
    return STATUS_OK;
}

// Describes a .npy file, and closes it again. `npy` must be zeroed.
static Status check_header(const char *path, NpyFile *npy, Error *error) {
    TRY(file_open(&npy->file, path, error));
    Status status = npy_read_header(npy, error);
    file_close(&npy->file);
    return status;
}

// Close the file whatever the status.
static Status read_index(const Entry *entry, Index *index, File *file, Error *error) {
    TRY(file_open(file, entry->index_path, error));
    TRY(file_read(file, 0, index, entry->index_size, error));
    bool valid = index->checksum == index_checksum(entry, index);
    int64_t count = 0;
    for (int32_t i = 0; valid && i < entry->files->list.count; i++)
        count += index->counts[i];
    if (!valid || file->size != entry->index_size + checksums_size(count))
        return FAIL(error, STATUS_FAILED, "%s is damaged", entry->index_path);
    return entry->files->has_text ? check_header(entry->tokens_path, &(NpyFile){0}, error)
                                  : STATUS_OK;
}

static Status join_files(const Entry *entry, TokenStream *stream, Error *error) {
    *stream = (TokenStream){.vocabulary = entry->options->vocabulary, .reading = reading_of(entry)};
    int64_t text_tokens = 0;
    for (int32_t i = 0; i < entry->files->list.count; i++) {
        const DataFile *file = &entry->files->list.items[i];
        int64_t count = entry->index->counts[i];
        bool is_text = !data_format_holds_tokens(file->format);
        TRY(token_stream_append(entry->pool, stream, is_text ? entry->tokens_path : file->path,
                                is_text ? text_tokens : 0, count, error));
        text_tokens += is_text ? count : 0;
    }
    if (stream->count < 2)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s: %s gives one token, so there is no target to predict; add more data",
                    entry->options->option, entry->files->list.items[0].path);
    return STATUS_OK;
}

static bool is_cached(const Entry *entry) {
    File index;
    bool cached = read_index(entry, entry->found, &index, IGNORED_ERROR) == STATUS_OK;
    file_close(&index);
    return cached;
}

// Reads the whole stream, which also checks every id.
static Status write_index(Entry *entry, TokenStream *stream, File *index, Error *error) {
    TRY(file_create_nameless(index, entry->index_path, error));
    cache_file_protect(index);
    int64_t *ids = POOL_NEW(entry->pool, int64_t, SCAN_TOKENS);
    if (!ids)
        return FAIL_NO_MEMORY(error);
    uint64_t *hash = &entry->index->token_hash;
    for (int64_t done = 0; done < stream->count;) {
        int64_t count = size_min(SCAN_TOKENS, stream->count - done);
        TRY(token_stream_read(stream, done, count, ids, error));
        *hash = XXH3_64bits_withSeed(ids, (size_t)count * sizeof *ids, *hash);
        BlockChecksum checksums[SCAN_TOKENS / BLOCK_TOKENS];
        for (int64_t at = 0; at < count; at += BLOCK_TOKENS)
            checksums[at / BLOCK_TOKENS] =
                block_checksum(ids + at, size_min(BLOCK_TOKENS, count - at));
        TRY(file_write(index, entry->index_size + checksums_size(done), checksums,
                       checksums_size(count), error));
        done += count;
        if (stream->count > SCAN_TOKENS)
            progress_advance(entry->request->progress, "checking tokens", PROGRESS_ITEMS, done,
                             stream->count);
    }
    entry->index->checksum = index_checksum(entry, entry->index);
    return file_write(index, 0, entry->index, entry->index_size, error);
}

static Status commit_index(Entry *entry, Error *error) {
    TokenStream stream;
    TRY(join_files(entry, &stream, error));
    File index = {0};
    Status status = write_index(entry, &stream, &index, error);
    token_stream_close(&stream);
    return file_finish(&index, status, error);
}

static Status start_build(Entry *entry, NpyFile *part, Error *error) {
    const DataFiles *files = entry->files;
    if (crew_keeps_cache(entry->request->crew)) {
        TRY(data_files_check(files, entry->options, error));
        for (int32_t i = 0; i < files->list.count; i++)
            if (data_format_holds_tokens(files->list.items[i].format))
                TRY(count_tokens(entry, files->list.items[i].path, &entry->index->counts[i],
                                 error));
    }
    TRY(cache_folder_create(entry->request, error));
    return files->has_text ? token_exchange_start(part, entry->request, entry->tokens_path, error)
                           : STATUS_OK;
}

static Status store(Entry *entry, NpyFile *part, bool writes, Error *error) {
    const Crew *crew = entry->request->crew;
    bool any = false;
    TRY(crew_any(crew, writes, &any, error));
    if (any && entry->files->has_text)
        TRY(token_exchange_join(part, entry->request, entry->tokens_path, writes, error));
    return crew_agree(crew, writes ? commit_index(entry, error) : STATUS_OK, error);
}

// Member 0 goes first, so those that share its folder find the entry there.
static Status build(Entry *entry, NpyFile *part, bool lacks, Error *error) {
    const Crew *crew = entry->request->crew;
    TRY(crew_agree(crew, start_build(entry, part, error), error));
    if (entry->files->has_text)
        TRY(tokenize_files(entry->request, part, entry->text_counts, &entry->index->skipped,
                           error));
    for (int32_t i = 0; i < entry->files->list.count; i++)
        entry->index->counts[i] += entry->text_counts[i];
    bool is_first = crew_member(crew) == 0;
    TRY(store(entry, part, lacks && is_first, error));
    return store(entry, part, lacks && !is_first && !is_cached(entry), error);
}

// It is empty for a file with a fault too, which shows when the tokens are counted.
static TokenizerStamp read_stamp(const DataFile *file) {
    TokenizerStamp stamp = {0};
    NpyFile npy = {0};
    if (data_format_holds_tokens(file->format) &&
        check_header(file->path, &npy, IGNORED_ERROR) == STATUS_OK)
        snprintf(stamp.text, sizeof stamp.text, "%s", npy.tokenizer);
    return stamp;
}

bool token_cache_has_stamps(const DataFiles *files) {
    for (int32_t i = 0; i < files->list.count; i++)
        if (*read_stamp(&files->list.items[i]).text)
            return true;
    return false;
}

// Each check reads the tokenizer, so shards with the same stamp share one.
static Status check_stamps(const Entry *entry, Error *error) {
    TokenizerStamp checked = {0};
    for (int32_t i = 0; i < entry->files->list.count; i++) {
        const DataFile *file = &entry->files->list.items[i];
        TokenizerStamp stamp = read_stamp(file);
        if (!*stamp.text || strcmp(stamp.text, checked.text) == 0)
            continue;
        TRY(tokenizer_check_stamp(&entry->options->tokenizer, stamp.text, file->path, error));
        checked = stamp;
    }
    return STATUS_OK;
}

static Status examine(Pool *pool, const CacheRequest *request, Entry *entry, Error *error) {
    TRY(name_entry(pool, request, entry, error));
    entry->found = pool_allocate(pool, entry->index_size, 1);
    entry->text_counts = POOL_NEW(pool, int64_t, entry->files->list.count);
    TRY(POOL_STATUS(pool, error));
    if (!crew_keeps_cache(request->crew))
        return STATUS_OK;
    for (int32_t i = 0; i < entry->files->list.count; i++) {
        const DataFile *file = &entry->files->list.items[i];
        if (data_format_holds_tokens(file->format))
            TRY(token_file_check(file->path, reading_of(entry), request->progress, error));
    }
    return entry->options->old_rules ? STATUS_OK : check_stamps(entry, error);
}

static Status prepare(Pool *pool, const CacheRequest *request, NpyFile *part, Error *error) {
    Entry entry;
    TRY(crew_agree(request->crew, examine(pool, request, &entry, error), error));
    bool lacks = crew_keeps_cache(request->crew) && !is_cached(&entry), any_lacks = false;
    TRY(crew_any(request->crew, lacks, &any_lacks, error));
    if (!any_lacks && entry.files->has_text)
        progress_note(request->progress, "%s: reusing the tokens in %s", entry.options->option,
                      entry.tokens_path);
    return any_lacks ? build(&entry, part, lacks, error) : STATUS_OK;
}

Status token_cache_prepare(const CacheRequest *request, Error *error) {
    Pool pool = {0};
    NpyFile part = {0};
    Status status = prepare(&pool, request, &part, error);
    file_close(&part.file);
    pool_free(&pool);
    return status;
}

Status token_cache_can_divide(const CacheRequest *request, bool *can, Error *error) {
    uint64_t rules = 0;
    bool differ = false;
    TRY(crew_agree(request->crew, hash_rules(request, &rules, error), error));
    TRY(crew_differs(request->crew, rules, &differ, error));
    if (!differ)
        TRY(token_exchange_compare_files(request, &differ, error));
    *can = !differ;
    return STATUS_OK;
}

Status token_cache_open(CachedTokens *tokens, Pool *pool, const CacheRequest *request,
                        Error *error) {
    Entry entry;
    TRY(name_entry(pool, request, &entry, error));
    if (read_index(&entry, entry.index, &tokens->index, error) != STATUS_OK)
        return cache_refuse_stale(request, error);
    tokens->hash = entry.index->token_hash;
    tokens->skipped = entry.index->skipped;
    tokens->checksums_offset = entry.index_size;
    tokens->text_path = entry.tokens_path;
    tokens->block = POOL_NEW(pool, int64_t, BLOCK_TOKENS);
    TRY(POOL_STATUS(pool, error));
    TRY(join_files(&entry, &tokens->stream, error));
    return token_stream_hold(pool, &tokens->stream, entry.tokens_path, request->options->siblings,
                             error);
}

void token_cache_close(CachedTokens *tokens) {
    token_stream_close(&tokens->stream);
    file_close(&tokens->index);
}

static Status refuse_changed(const CachedTokens *tokens, Range block, Error *error) {
    const char *first = token_stream_path(&tokens->stream, block.begin);
    const char *last = token_stream_path(&tokens->stream, block.end - 1);
    if (first == tokens->text_path && last == first)
        return FAIL(error, STATUS_FAILED, "%s is damaged; delete it, and it will be made again",
                    first);
    return FAIL(error, STATUS_BAD_INPUT,
                "%s%s%s has changed since its tokens were checked; put it back as it was", first,
                last == first ? "" : ", or a file from there to ", last == first ? "" : last);
}

// A checksum notices a change where file times would not: moving a file changes its times, and
// rewriting it need not.
static Status read_block(CachedTokens *tokens, Range block, Error *error) {
    BlockChecksum expected = 0;
    int64_t offset = tokens->checksums_offset + checksums_size(block.begin);
    TRY(file_read(&tokens->index, offset, &expected, sizeof expected, error));
    Status status =
        token_stream_read(&tokens->stream, block.begin, range_size(block), tokens->block, error);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "the data has changed since it was checked");
    TRY(status);
    return block_checksum(tokens->block, range_size(block)) == expected
               ? STATUS_OK
               : refuse_changed(tokens, block, error);
}

Status token_cache_read(CachedTokens *tokens, int64_t first, int64_t count, int32_t *ids,
                        Error *error) {
    for (int64_t at = first; at < first + count;) {
        int64_t begin = at - at % BLOCK_TOKENS;
        Range block = {begin, size_min(begin + BLOCK_TOKENS, tokens->stream.count)};
        TRY(read_block(tokens, block, error));
        for (; at < size_min(block.end, first + count); at++)
            ids[at - first] = (int32_t)tokens->block[at - begin];
    }
    return STATUS_OK;
}
