// Names, builds and reads back the cache's entry for some files of examples.
#include "data/cache/examples.h"

#include "base/hash.h"
#include "base/size.h"
#include "data/cache/chats.h"
#include "data/cache/example_index.h"
#include "data/cache/tokenize.h"

#include <inttypes.h>
#include <string.h>

enum { CACHE_VERSION = 6 }; // raise it when the same files would give other examples or rows

typedef struct {
    char examples[PATH_MAX], index[PATH_MAX];
} EntryPaths;

static uint64_t hash_name(const char *name) {
    return name ? hash_text(name, 0) : 0;
}

// A tokenizer that cannot be read is refused when some row needs it.
static Status find_key(const CacheRequest *request, uint64_t *key, Error *error) {
    const DatasetOptions *options = request->options;
    uint64_t tokenizer = 0;
    if (request->need != TOKENIZER_UNUSED && options->tokenizer.path) {
        Status status = tokenizer_fingerprint(&options->tokenizer, &tokenizer, error);
        TRY(status == STATUS_BAD_INPUT ? STATUS_OK : status);
    }
    uint64_t inputs[] = {
        CACHE_VERSION,
        options->old_rules,
        request->files.fingerprint,
        tokenizer,
        (uint64_t)options->vocabulary,
        hash_name(options->fields.text),
        hash_name(options->fields.prompt),
        hash_name(options->fields.completion),
        hash_name(options->fields.label),
        options->objective,
        objective_scores(options->objective) ? (uint64_t)options->padding_token : 0,
        options->bad_rows,
        options->chat.for_pairs,
    };
    *key = XXH3_64bits(inputs, sizeof inputs);
    for (int32_t i = 0; i < options->ignored_fields.count; i++)
        *key = hash_text(options->ignored_fields.items[i], *key);
    return STATUS_OK;
}

static Status name_paths(const CacheRequest *request, uint64_t key, EntryPaths *paths,
                         Error *error) {
    const DatasetOptions *options = request->options;
    TRY(path_format(paths->examples, error, "%s/%016" PRIx64 ".examples", request->folder, key));
    return path_format(paths->index, error, "%s/%016" PRIx64 "-%d-%d.rows", request->folder, key,
                       options->row_length, (int)options->overlong);
}

static Status name_chat_paths(const CacheRequest *request, uint64_t key, EntryPaths *paths,
                              Error *error) {
    TRY(chats_fingerprint(request->options, &key, error));
    return name_paths(request, key, paths, error);
}

// Only an entry with chats depends on the template, and only reading shows whether it has any.
static Status find_entry(const CacheRequest *request, uint64_t *key, EntryPaths *paths,
                         Error *error) {
    TRY(find_key(request, key, error));
    TRY(name_paths(request, *key, paths, error));
    if (path_exists(paths->examples) || request->need == TOKENIZER_UNUSED)
        return STATUS_OK;
    return name_chat_paths(request, *key, paths, error);
}

static Status write_examples(Examples *examples, const CacheRequest *request, uint64_t key,
                             EntryPaths *paths, Error *error) {
    File *file = &examples->file;
    ExampleOrigins origins;
    memset(&origins, 0, sizeof origins); // its padding is written too
    TRY(data_files_check(&request->files, request->options, error));
    TRY(cache_folder_create(request, error));
    TRY(example_file_create(file, paths->examples, error));
    cache_file_protect(file);
    TRY(tokenize_examples(request, file, &origins, error));
    TRY((origins.chats ? name_chat_paths : name_paths)(request, key, paths, error));
    TRY(path_copy(file->path, paths->examples, error));
    return example_file_commit(file, &origins, error);
}

static Status prepare(Examples *examples, const CacheRequest *request, Error *error) {
    File *file = &examples->file;
    EntryPaths paths;
    uint64_t key = 0;
    TRY(find_entry(request, &key, &paths, error));
    if (example_file_open(file, paths.examples, &examples->facts.origins, IGNORED_ERROR) ==
        STATUS_OK) {
        progress_note(request->progress, "%s: reusing the tokens in %s", request->options->option,
                      paths.examples);
        if (example_index_open(&examples->index, paths.index, &examples->facts, error) == STATUS_OK)
            return STATUS_OK;
    } else {
        file_close(file);
        TRY(write_examples(examples, request, key, &paths, error));
    }
    return example_index_write(paths.index, file, request, error);
}

Status examples_prepare(const CacheRequest *request, Error *error) {
    Examples examples = {0};
    Status status = prepare(&examples, request, error);
    examples_close(&examples);
    return status;
}

Status examples_open(Examples *examples, Pool *pool, const CacheRequest *request, Error *error) {
    EntryPaths paths;
    TRY(find_entry(request, &(uint64_t){0}, &paths, error));
    if (example_file_open(&examples->file, paths.examples, &examples->facts.origins, error) !=
            STATUS_OK ||
        example_index_open(&examples->index, paths.index, &examples->facts, error) != STATUS_OK)
        return cache_refuse_stale(request, error);
    int64_t most = (int64_t)examples->facts.longest_row + 1;
    examples->buffer.vocabulary = request->options->vocabulary;
    examples->buffer.ids = POOL_NEW(pool, int32_t, most);
    examples->buffer.labels = POOL_NEW(pool, int32_t, most);
    examples->files = request->files;
    TRY(POOL_STATUS(pool, error));
    return example_index_read_labels(&examples->index, &examples->facts,
                                     request->options->vocabulary, pool, &examples->labels, error);
}

void examples_close(Examples *examples) {
    file_close(&examples->index);
    file_close(&examples->file);
}

static Status find_side(const Examples *examples, int64_t row, int32_t side, IndexedRow *entry,
                        Error *error) {
    TRY(example_index_read(&examples->index, &examples->facts, row, side, entry, error));
    int64_t positions = (int64_t)entry->count - !objective_scores(examples->facts.objective);
    bool valid = entry->offset >= FIRST_EXAMPLE_OFFSET && entry->offset < examples->file.size &&
                 entry->count >= 0 && positions <= examples->facts.longest_row &&
                 entry->shape.length >= 0 && entry->shape.length <= size_max(0, positions) &&
                 entry->shape.targets >= 0 && entry->shape.targets <= entry->shape.length;
    return valid ? STATUS_OK : example_index_refuse(&examples->index, error);
}

static Status find_header(const Examples *examples, int64_t row, int32_t side, IndexedRow *entry,
                          ExampleHeader *header, Error *error) {
    TRY(find_side(examples, row, side, entry, error));
    return example_read_header(&examples->file, entry->offset, header, error);
}

Status examples_row_shape(const Examples *examples, int64_t row, RowShape *shape, Error *error) {
    *shape = (RowShape){0, 0};
    for (int32_t side = 0; side < objective_sides(examples->facts.objective); side++) {
        IndexedRow entry;
        TRY(find_side(examples, row, side, &entry, error));
        shape->length += entry.shape.length;
        shape->targets += entry.shape.targets;
    }
    return STATUS_OK;
}

Status examples_row_file(const Examples *examples, int64_t row, int32_t *file, Error *error) {
    ExampleHeader header;
    TRY(find_header(examples, row, 0, &(IndexedRow){0}, &header, error));
    *file = header.file;
    return STATUS_OK;
}

Status examples_row_label(const Examples *examples, int64_t row, FoundLabel **found, Error *error) {
    IndexedRow entry;
    ExampleHeader header;
    Label label;
    TRY(find_header(examples, row, 0, &entry, &header, error));
    TRY(example_read_class(&examples->file, entry.offset, &header, &label, error));
    *found = labels_find(&examples->labels, &label);
    return *found ? STATUS_OK : example_index_refuse(&examples->index, error);
}

Status examples_find_used_ids(const Examples *examples, bool *used, Error *error) {
    return example_index_read_used(&examples->index, &examples->facts, examples->buffer.vocabulary,
                                   used, error);
}

Status examples_read(const Examples *examples, int64_t row, int32_t side, RowTokens *tokens,
                     Error *error) {
    IndexedRow entry;
    ExampleHeader header;
    const ExampleBuffer *buffer = &examples->buffer;
    TRY(find_header(examples, row, side, &entry, &header, error));
    Range stretch = {entry.first, (int64_t)entry.first + entry.count};
    TRY(example_read(&examples->file, entry.offset, &header, stretch, buffer, error));
    FoundLabel *found = NULL;
    if (examples->facts.objective == OBJECTIVE_CLASSIFY)
        TRY(examples_row_label(examples, row, &found, error));
    if (objective_scores(examples->facts.objective))
        buffer->labels[entry.count] = found ? found->class : 0;
    *tokens = (RowTokens){entry.shape, entry.count, buffer->ids, buffer->labels};
    return STATUS_OK;
}
