// Reads through the examples once: cuts or drops the overlong, counts targets, and lists the rows.
#include "data/cache/example_index.h"

#include "base/size.h"
#include "data/cache/example_file.h"

#include <inttypes.h>
#include <xxhash.h>

enum { ROWS_A_WRITE = 4096 };

// The index file starts with this summary, and the rows follow it.
typedef struct {
    uint64_t checksum; // of the rest of the summary
    uint64_t fingerprint;
    int64_t rows, targets, longest_row;
    int64_t cut, dropped, idle, unanswered;
} Summary;

typedef struct {
    Pool pool;
    const File *examples;
    const DataFiles *files;
    const DatasetOptions *options;
    File out;
    Summary summary;
    Ids ids, labels;
    ARRAY(IndexedRow) pending; // the latest rows, not yet written
} Indexer;

static uint64_t checksum_of(Summary summary) {
    summary.checksum = 0;
    return XXH3_64bits(&summary, sizeof summary);
}

static int64_t offset_of(int64_t row) {
    return (int64_t)sizeof(Summary) + row * (int64_t)sizeof(IndexedRow);
}

static Status write_pending(Indexer *indexer, Error *error) {
    int64_t size = indexer->pending.count * (int64_t)sizeof(IndexedRow);
    indexer->pending.count = 0;
    return file_append(&indexer->out, indexer->pending.items, size, error);
}

// Positions after the last target cannot affect the loss, so they are left out.
static RowShape shape_of(const int32_t *labels, int32_t count) {
    RowShape shape = {0, 0};
    for (int32_t i = 1; i < count; i++)
        if (labels[i] != NO_TARGET)
            shape = (RowShape){.length = i, .targets = shape.targets + 1};
    return shape;
}

static Status add_row(Indexer *indexer, int64_t offset, const ExampleHeader *header, int32_t count,
                      Error *error) {
    Pool *pool = &indexer->pool;
    if (!ARRAY_RESERVE(pool, &indexer->ids, count) || !ARRAY_RESERVE(pool, &indexer->labels, count))
        return FAIL_NO_MEMORY(error);
    ExampleBuffer buffer = {indexer->options->vocabulary, indexer->ids.items,
                            indexer->labels.items};
    TRY(example_read(indexer->examples, offset, header, count, &buffer, error));
    IndexedRow row = {.offset = offset, .count = count, .shape = shape_of(buffer.labels, count)};
    if (!ARRAY_PUSH(pool, &indexer->pending, row))
        return FAIL_NO_MEMORY(error);

    Summary *summary = &indexer->summary;
    size_t size = (size_t)count * sizeof *buffer.ids;
    summary->fingerprint = XXH3_64bits_withSeed(buffer.ids, size, summary->fingerprint);
    summary->fingerprint = XXH3_64bits_withSeed(buffer.labels, size, summary->fingerprint);
    summary->rows++;
    summary->targets += row.shape.targets;
    summary->idle += row.shape.targets == 0;
    summary->unanswered += header->prompt_size > 0 && header->count == header->prompt_size + 1;
    summary->longest_row = size_max(summary->longest_row, count - 1);
    return indexer->pending.count < ROWS_A_WRITE ? STATUS_OK : write_pending(indexer, error);
}

static Status refuse_overlong(const Indexer *indexer, const ExampleHeader *header, Error *error) {
    const DataFiles *files = indexer->files;
    int64_t file = size_max(0, size_min(header->file, files->list.count - 1));
    return FAIL(error, STATUS_BAD_INPUT,
                "%s, line %" PRId64 ": the example takes %d positions, but a row has %d; shorten "
                "it, raise --seq-len if the model allows, or give --overlong truncate or drop",
                files->list.items[file].path, header->line, header->count - 1,
                indexer->options->row_length);
}

// The last id is only predicted, so it takes no position.
static Status add_example(Indexer *indexer, int64_t offset, const ExampleHeader *header,
                          Error *error) {
    int32_t positions = indexer->options->row_length;
    if (header->count - 1 <= positions)
        return add_row(indexer, offset, header, header->count, error);
    if (indexer->options->overlong == OVERLONG_ERROR)
        return refuse_overlong(indexer, header, error);
    if (indexer->options->overlong == OVERLONG_DROP) {
        indexer->summary.dropped++;
        return STATUS_OK;
    }
    indexer->summary.cut++;
    return add_row(indexer, offset, header, positions + 1, error);
}

static Status refuse_no_target(const Indexer *indexer, Error *error) {
    const Summary *summary = &indexer->summary;
    const DatasetOptions *options = indexer->options;
    const char *others = indexer->files->list.count > 1 ? " and the other files" : "";
    const char *first = indexer->files->list.items[0].path;
    if (summary->cut + summary->dropped == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s: there is no target to predict in %s%s; an example needs two tokens or "
                    "more, and a label after the first that is not -100",
                    options->option, first, others);
    return FAIL(error, STATUS_BAD_INPUT,
                "%s: there is no target to predict in %s%s once %" PRId64 " of the examples are %s "
                "%d positions; shorten them, or raise --seq-len if the model allows",
                options->option, first, others, summary->cut + summary->dropped,
                summary->cut > 0 ? "cut to" : "dropped for exceeding", options->row_length);
}

static Status write_index(Indexer *indexer, const char *path, const Progress *progress,
                          Error *error) {
    int64_t size = indexer->examples->size;
    TRY(file_create(&indexer->out, path, error));
    cache_file_protect(&indexer->out);
    indexer->out.size = offset_of(0);
    for (int64_t offset = FIRST_EXAMPLE_OFFSET, seen = 1; offset < size; seen++) {
        ExampleHeader header;
        TRY(example_read_header(indexer->examples, offset, &header, error));
        TRY(add_example(indexer, offset, &header, error));
        offset += example_size(&header);
        if (seen % ROWS_A_WRITE == 0 || offset == size)
            progress_advance(progress, "counting targets", PROGRESS_BYTES, offset, size);
    }
    Summary *summary = &indexer->summary;
    if (summary->targets == 0)
        return refuse_no_target(indexer, error);
    TRY(write_pending(indexer, error));
    summary->checksum = checksum_of(*summary);
    return file_write(&indexer->out, 0, summary, sizeof *summary, error);
}

Status example_index_write(const char *path, const File *examples, const CacheRequest *request,
                           Error *error) {
    Indexer indexer = {.examples = examples, .files = &request->files, .options = request->options};
    Status status = write_index(&indexer, path, request->progress, error);
    status = file_finish(&indexer.out, status, error);
    pool_free(&indexer.pool);
    return status;
}

Status example_index_open(File *index, const char *path, DatasetFacts *facts, Error *error) {
    Summary summary;
    TRY(file_open(index, path, error));
    TRY(file_read(index, 0, &summary, sizeof summary, error));
    if (summary.checksum != checksum_of(summary) || index->size != offset_of(summary.rows))
        return FAIL(error, STATUS_FAILED, "%s is damaged", path);
    *facts = (DatasetFacts){
        .examples = true,
        .rows = summary.rows,
        .targets = summary.targets,
        .longest_row = (int32_t)summary.longest_row,
        .fingerprint = summary.fingerprint,
        .cut = summary.cut,
        .dropped = summary.dropped,
        .idle = summary.idle,
        .unanswered = summary.unanswered,
    };
    return STATUS_OK;
}

Status example_index_read(const File *index, int64_t row, IndexedRow *entry, Error *error) {
    return file_read(index, offset_of(row), entry, sizeof *entry, error);
}
