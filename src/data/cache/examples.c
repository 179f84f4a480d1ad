// Names, builds and reads back the cache's entry for some files of examples.
#include "data/cache/examples.h"

#include "base/size.h"
#include "data/cache/cache_folder.h"
#include "data/cache/example_index.h"
#include "data/cache/tokenize_examples.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

enum { CACHE_VERSION = 2 }; // raise it when the same files would give other examples or rows

typedef struct {
    char examples[PATH_MAX], index[PATH_MAX];
} EntryPaths;

static uint64_t hash_name(const char *name) {
    return name ? XXH3_64bits(name, strlen(name)) : 0;
}

static Status name_entry(const DataFiles *files, const DatasetOptions *options, EntryPaths *paths,
                         Error *error) {
    uint64_t tokenizer = 0;
    if (files->has_text)
        TRY(tokenizer_fingerprint(&options->tokenizer, &tokenizer, error));
    uint64_t inputs[] = {
        CACHE_VERSION,
        files->fingerprint,
        tokenizer,
        (uint64_t)options->vocabulary,
        hash_name(options->fields.text),
        hash_name(options->fields.prompt),
        hash_name(options->fields.completion),
    };
    uint64_t key = XXH3_64bits(inputs, sizeof inputs);
    char name[64];
    snprintf(name, sizeof name, "%016" PRIx64 ".examples", key);
    TRY(path_join(paths->examples, options->cache_folder, name, error));
    snprintf(name, sizeof name, "%016" PRIx64 "-%d-%d.rows", key, options->row_length,
             (int)options->overlong);
    return path_join(paths->index, options->cache_folder, name, error);
}

static Status write_examples(File *file, const char *path, const DataFiles *files,
                             const DatasetOptions *options, const Progress *progress,
                             Error *error) {
    TRY(cache_folder_create(options, error));
    TRY(example_file_create(file, path, error));
    cache_file_protect(file);
    TRY(tokenize_examples(files, options, file, progress, error));
    TRY(example_file_commit(file, error));
    file_close(file);
    return example_file_open(file, path, error);
}

static Status prepare(Examples *examples, const DataFiles *files, const DatasetOptions *options,
                      const Progress *progress, Error *error) {
    EntryPaths paths;
    TRY(name_entry(files, options, &paths, error));
    if (example_file_open(&examples->file, paths.examples, IGNORED_ERROR) == STATUS_OK) {
        progress_note(progress, "%s: reusing the tokens in %s", options->option, paths.examples);
        if (example_index_open(&examples->index, paths.index, &examples->facts, IGNORED_ERROR) ==
            STATUS_OK)
            return STATUS_OK;
    } else {
        file_close(&examples->file);
        TRY(write_examples(&examples->file, paths.examples, files, options, progress, error));
    }
    return example_index_write(paths.index, &examples->file, files, options, progress, error);
}

Status examples_prepare(const DataFiles *files, const DatasetOptions *options,
                        const Progress *progress, Error *error) {
    Examples examples = {0};
    Status status = prepare(&examples, files, options, progress, error);
    examples_close(&examples);
    return status;
}

Status examples_open(Examples *examples, Pool *pool, const DataFiles *files,
                     const DatasetOptions *options, Error *error) {
    EntryPaths paths;
    TRY(name_entry(files, options, &paths, error));
    if (example_file_open(&examples->file, paths.examples, error) != STATUS_OK ||
        example_index_open(&examples->index, paths.index, &examples->facts, error) != STATUS_OK) {
        error_prefix(error,
                     "%s changed after it was prepared, or this rank sees other files or another "
                     "cache folder than the rank that prepared it",
                     options->option);
        return STATUS_BAD_INPUT;
    }
    int64_t most = (int64_t)examples->facts.longest_row + 1;
    examples->buffer.vocabulary = options->vocabulary;
    examples->buffer.ids = POOL_NEW(pool, int32_t, most);
    examples->buffer.labels = POOL_NEW(pool, int32_t, most);
    return POOL_STATUS(pool, error);
}

void examples_close(Examples *examples) {
    file_close(&examples->index);
    file_close(&examples->file);
}

static Status find_row(const Examples *examples, int64_t row, IndexedRow *entry, Error *error) {
    TRY(example_index_read(&examples->index, row, entry, error));
    bool valid = entry->offset >= FIRST_EXAMPLE_OFFSET && entry->offset < examples->file.size &&
                 entry->count >= 0 && entry->count - 1 <= examples->facts.longest_row &&
                 entry->shape.length >= 0 && entry->shape.length < size_max(1, entry->count);
    return valid ? STATUS_OK
                 : FAIL(error, STATUS_FAILED, "%s is damaged; delete it, and it will be made again",
                        examples->index.path);
}

Status examples_row_shape(const Examples *examples, int64_t row, RowShape *shape, Error *error) {
    IndexedRow entry;
    TRY(find_row(examples, row, &entry, error));
    *shape = entry.shape;
    return STATUS_OK;
}

Status examples_read(const Examples *examples, int64_t row, RowTokens *tokens, Error *error) {
    IndexedRow entry;
    ExampleHeader header;
    const ExampleBuffer *buffer = &examples->buffer;
    TRY(find_row(examples, row, &entry, error));
    TRY(example_read_header(&examples->file, entry.offset, &header, error));
    TRY(example_read(&examples->file, entry.offset, &header, entry.count, buffer, error));
    *tokens = (RowTokens){entry.shape, entry.count, buffer->ids, buffer->labels};
    return STATUS_OK;
}
