// Reads through the examples once: divides, cuts or drops the overlong, counts targets, and lists
// the rows.
#include "data/cache/example_index.h"

#include "base/size.h"
#include "data/cache/example_file.h"
#include "data/cache/row_chunks.h"

#include <inttypes.h>
#include <xxhash.h>

enum { ROWS_A_WRITE = 4096 };

// The index file starts with this summary, and the rows follow it. Then comes a byte for each id
// of the vocabulary, which says whether a row holds it, and last each FoundLabel.
typedef struct {
    uint64_t checksum; // of the rest of the summary
    uint64_t fingerprint;
    int64_t rows, targets, longest_row;
    int64_t cut, dropped, divided, idle, unanswered, vocabulary;
    int64_t objective, left_out, labels;
} Summary;

typedef struct {
    Pool pool;
    const File *examples;
    const DataFiles *files;
    const DatasetOptions *options;
    const Progress *progress;
    File out;
    Summary summary;
    Ids ids, labels;
    bool *used;
    Labels found;
    ARRAY(IndexedRow) pending; // the latest rows, not yet written
} Indexer;

static uint64_t checksum_of(Summary summary) {
    summary.checksum = 0;
    return XXH3_64bits(&summary, sizeof summary);
}

static int64_t offset_of(Objective objective, int64_t row) {
    return (int64_t)sizeof(Summary) +
           row * objective_sides(objective) * (int64_t)sizeof(IndexedRow);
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

static Status read_stretch(Indexer *indexer, int64_t offset, const ExampleHeader *header,
                           Range stretch, ExampleBuffer *buffer, Error *error) {
    Pool *pool = &indexer->pool;
    int64_t count = range_size(stretch);
    if (!ARRAY_RESERVE(pool, &indexer->ids, count) || !ARRAY_RESERVE(pool, &indexer->labels, count))
        return FAIL_NO_MEMORY(error);
    *buffer =
        (ExampleBuffer){indexer->options->vocabulary, indexer->ids.items, indexer->labels.items};
    return example_read(indexer->examples, offset, header, stretch, buffer, error);
}

static RowShape side_shape(const Indexer *indexer, const ExampleBuffer *buffer, int32_t count) {
    return objective_scores(indexer->options->objective) ? (RowShape){count, count}
                                                         : shape_of(buffer->labels, count);
}

// The last id is only predicted, so it takes no position, unless it is scored.
static int32_t count_predicted(const Indexer *indexer) {
    return !objective_scores(indexer->options->objective);
}

static Status add_side(Indexer *indexer, int64_t offset, const ExampleHeader *header, Range stretch,
                       Error *error) {
    int32_t count = (int32_t)range_size(stretch);
    ExampleBuffer buffer;
    TRY(read_stretch(indexer, offset, header, stretch, &buffer, error));
    IndexedRow row = {offset, count, side_shape(indexer, &buffer, count), (int32_t)stretch.begin};
    if (!ARRAY_PUSH(&indexer->pool, &indexer->pending, row))
        return FAIL_NO_MEMORY(error);

    for (int32_t i = 0; i < count; i++)
        indexer->used[buffer.ids[i]] = true;
    Summary *summary = &indexer->summary;
    size_t size = (size_t)count * sizeof *buffer.ids;
    summary->fingerprint = XXH3_64bits_withSeed(buffer.ids, size, summary->fingerprint);
    summary->fingerprint = XXH3_64bits_withSeed(buffer.labels, size, summary->fingerprint);
    summary->targets += row.shape.targets;
    summary->idle += row.shape.targets == 0;
    summary->unanswered += (header->flags & EXAMPLE_UNANSWERED) != 0;
    summary->longest_row = size_max(summary->longest_row, count - count_predicted(indexer));
    return indexer->pending.count < ROWS_A_WRITE ? STATUS_OK : write_pending(indexer, error);
}

static Status add_row(Indexer *indexer, int64_t offset, const ExampleHeader *header, Range stretch,
                      Error *error) {
    indexer->summary.rows++;
    return add_side(indexer, offset, header, stretch, error);
}

static Status refuse_overlong(const Indexer *indexer, const ExampleHeader *header, const char *what,
                              int32_t count, Error *error) {
    error_write(error,
                "the %s takes %d positions, but a %s has %d; shorten it, raise --seq-len if "
                "the model allows, or give --overlong truncate or drop",
                what, count - count_predicted(indexer),
                objective_sides(indexer->options->objective) == 2 ? "side" : "row",
                indexer->options->row_length);
    data_files_locate(indexer->files, header->file, header->line, error);
    return STATUS_BAD_INPUT;
}

// As in a stream, each row starts with the id that the one before predicted last.
static Status divide(Indexer *indexer, int64_t offset, const ExampleHeader *header, Error *error) {
    int64_t positions = indexer->options->row_length;
    indexer->summary.divided++;
    for (int64_t first = 0; first < header->count - 1; first += positions)
        TRY(add_row(indexer, offset, header,
                    (Range){first, size_min(first + positions + 1, header->count)}, error));
    return STATUS_OK;
}

// What follows the last target, such as padding, can go without loss.
static Status keep_whole(Indexer *indexer, int64_t offset, const ExampleHeader *header,
                         Error *error) {
    int32_t positions = indexer->options->row_length;
    ExampleBuffer rest;
    TRY(read_stretch(indexer, offset, header, (Range){positions, header->count}, &rest, error));
    if (shape_of(rest.labels, header->count - positions).targets > 0)
        return refuse_overlong(indexer, header, "example", header->count, error);
    return add_row(indexer, offset, header, (Range){0, positions + 1}, error);
}

static Status add_example(Indexer *indexer, int64_t offset, const ExampleHeader *header,
                          Error *error) {
    int32_t positions = indexer->options->row_length;
    Overlong overlong = indexer->options->overlong;
    if (header->count - 1 <= positions)
        return add_row(indexer, offset, header, (Range){0, header->count}, error);
    if (overlong == OVERLONG_SPLIT)
        return (header->flags & EXAMPLE_IS_TEXT ? divide : keep_whole)(indexer, offset, header,
                                                                       error);
    if (overlong == OVERLONG_DROP) {
        indexer->summary.dropped++;
        return STATUS_OK;
    }
    if (overlong == OVERLONG_ERROR)
        return refuse_overlong(indexer, header, "example", header->count, error);
    indexer->summary.cut++;
    return add_row(indexer, offset, header, (Range){0, positions + 1}, error);
}

typedef struct {
    int64_t offset;
    ExampleHeader header;
    int32_t count; // of the ids that are kept, as the rest is
    int32_t targets;
    uint64_t hash;
} Side;

// Keeps up to `most` ids. As in transformers, the score is that of the last one that is not the
// padding token, or else of the first.
static Status measure_side(Indexer *indexer, Side *side, int32_t most, Error *error) {
    const DatasetOptions *options = indexer->options;
    int32_t count = (int32_t)size_min(side->header.count, most);
    ExampleBuffer buffer;
    TRY(read_stretch(indexer, side->offset, &side->header, (Range){0, count}, &buffer, error));
    while (objective_scores(options->objective) && count > 1 &&
           buffer.ids[count - 1] == options->padding_token)
        count--;
    side->count = count;
    side->targets = side_shape(indexer, &buffer, count).targets;
    side->hash = XXH3_64bits(buffer.ids, (size_t)count * sizeof *buffer.ids);
    return STATUS_OK;
}

// The labels of rows that are left out count too, so that the classes do not depend on --seq-len.
static Status note_label(Indexer *indexer, const Side *side, FoundLabel **found, Error *error) {
    FoundLabel first = {.file = side->header.file, .line = side->header.line};
    TRY(example_read_class(indexer->examples, side->offset, &side->header, &first.label, error));
    Status status = labels_find(&indexer->found, &first.label)
                        ? STATUS_OK
                        : labels_add(&indexer->pool, &indexer->found, &first, error);
    if (status == STATUS_BAD_INPUT)
        data_files_locate(indexer->files, first.file, first.line, error);
    *found = labels_find(&indexer->found, &first.label);
    return status;
}

// Why the row would teach nothing, or NULL.
static const char *find_flaw(const Side *sides, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (sides[i].targets == 0)
            return count == 2 ? "a side has no target" : "the text has no token";
    return count == 2 && sides[0].hash == sides[1].hash ? "the two sides are equal" : NULL;
}

static void leave_out(Indexer *indexer, const ExampleHeader *header, const char *flaw, bool cut) {
    if (++indexer->summary.left_out > SHOWN_FAULTS)
        return;
    Error note;
    error_write(&note, "%s%s", flaw, cut ? " within --seq-len" : "");
    data_files_locate(indexer->files, header->file, header->line, &note);
    progress_note(indexer->progress, "Leaving out %s", note.message);
}

// For a pair, or an example with a class. Neither can be divided.
static Status add_sides(Indexer *indexer, Side *sides, int32_t count, Error *error) {
    const DatasetOptions *options = indexer->options;
    Summary *summary = &indexer->summary;
    FoundLabel *found = NULL;
    if (options->objective == OBJECTIVE_CLASSIFY)
        TRY(note_label(indexer, sides, &found, error));
    int32_t most = options->row_length + count_predicted(indexer);
    bool overlong = false;
    for (Side *side = sides; side < sides + count; side++) {
        TRY(measure_side(indexer, side, INT32_MAX, error));
        if (side->count <= most)
            continue;
        const char *what = count == 1      ? "example"
                           : side == sides ? "field \"chosen\", with its prompt,"
                                           : "field \"rejected\", with its prompt,";
        if (options->overlong != OVERLONG_TRUNCATE && options->overlong != OVERLONG_DROP)
            return refuse_overlong(indexer, &side->header, what, side->count, error);
        overlong = true;
        TRY(measure_side(indexer, side, most, error));
    }
    if (overlong && options->overlong == OVERLONG_DROP) {
        summary->dropped++;
        return STATUS_OK;
    }
    const char *flaw = find_flaw(sides, count);
    if (flaw) {
        leave_out(indexer, &sides->header, flaw, overlong);
        return STATUS_OK;
    }
    summary->rows++;
    summary->cut += overlong;
    if (found) {
        found->rows++;
        summary->fingerprint = XXH3_64bits_withSeed(&(int64_t){found - indexer->found.list.items},
                                                    sizeof(int64_t), summary->fingerprint);
    }
    for (const Side *side = sides; side < sides + count; side++)
        TRY(add_side(indexer, side->offset, &side->header, (Range){0, side->count}, error));
    return STATUS_OK;
}

// Moves `offset` past the row's examples.
static Status add_next(Indexer *indexer, int64_t *offset, Error *error) {
    Objective objective = indexer->options->objective;
    int32_t count = objective_sides(objective);
    Side sides[2] = {0};
    for (Side *side = sides; side < sides + count; side++) {
        side->offset = *offset;
        TRY(example_read_header(indexer->examples, *offset, &side->header, error));
        *offset += example_size(&side->header);
    }
    return objective == OBJECTIVE_NEXT_TOKEN
               ? add_example(indexer, sides->offset, &sides->header, error)
               : add_sides(indexer, sides, count, error);
}

static Status refuse_no_target(const Indexer *indexer, Error *error) {
    const Summary *summary = &indexer->summary;
    const DatasetOptions *options = indexer->options;
    const char *others = indexer->files->list.count > 1 ? " and the other files" : "";
    const char *first = indexer->files->list.items[0].path;
    if (summary->left_out > 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s: no row of %s%s is left to train; each needs a target, and a pair two "
                    "sides that differ, within %d positions",
                    options->option, first, others, options->row_length);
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

static Status write_index(Indexer *indexer, const char *path, Error *error) {
    Summary *summary = &indexer->summary;
    summary->objective = indexer->options->objective;
    summary->fingerprint = indexer->options->objective;
    int64_t size = indexer->examples->size;
    int64_t vocabulary = indexer->summary.vocabulary = indexer->options->vocabulary;
    indexer->used = POOL_NEW(&indexer->pool, bool, vocabulary);
    TRY(POOL_STATUS(&indexer->pool, error));
    TRY(file_create_nameless(&indexer->out, path, error));
    cache_file_protect(&indexer->out);
    indexer->out.size = sizeof *summary;
    for (int64_t offset = FIRST_EXAMPLE_OFFSET, seen = 1; offset < size; seen++) {
        TRY(add_next(indexer, &offset, error));
        if (seen % ROWS_A_WRITE == 0 || offset == size)
            progress_advance(indexer->progress, "counting targets", PROGRESS_BYTES, offset, size);
    }
    if (summary->targets == 0)
        return refuse_no_target(indexer, error);
    TRY(write_pending(indexer, error));
    TRY(file_append(&indexer->out, indexer->used, vocabulary, error));
    summary->labels = indexer->found.list.count;
    TRY(file_append(&indexer->out, indexer->found.list.items,
                    summary->labels * (int64_t)sizeof(FoundLabel), error));
    summary->checksum = checksum_of(*summary);
    return file_write(&indexer->out, 0, summary, sizeof *summary, error);
}

Status example_index_write(const char *path, const File *examples, const CacheRequest *request,
                           Error *error) {
    Indexer indexer = {.examples = examples,
                       .files = &request->files,
                       .options = request->options,
                       .progress = request->progress};
    Status status = write_index(&indexer, path, error);
    status = file_finish(&indexer.out, status, error);
    pool_free(&indexer.pool);
    return status;
}

Status example_index_open(File *index, const char *path, DatasetFacts *facts, Error *error) {
    Summary summary;
    TRY(file_open(index, path, error));
    TRY(file_read(index, 0, &summary, sizeof summary, error));
    if (summary.checksum != checksum_of(summary) ||
        index->size != offset_of((Objective)summary.objective, summary.rows) + summary.vocabulary +
                           summary.labels * (int64_t)sizeof(FoundLabel))
        return FAIL(error, STATUS_FAILED, "%s is damaged", path);
    *facts = (DatasetFacts){
        .examples = true,
        .rows = summary.rows,
        .targets = summary.targets,
        .longest_row = (int32_t)summary.longest_row,
        .objective = (Objective)summary.objective,
        .left_out = summary.left_out,
        .fingerprint = summary.fingerprint,
        .cut = summary.cut,
        .dropped = summary.dropped,
        .divided = summary.divided,
        .origins = facts->origins,
        .idle = summary.idle,
        .unanswered = summary.unanswered,
    };
    return STATUS_OK;
}

Status example_index_read(const File *index, const DatasetFacts *facts, int64_t row, int32_t side,
                          IndexedRow *entry, Error *error) {
    return file_read(index, offset_of(facts->objective, row) + side * (int64_t)sizeof *entry, entry,
                     sizeof *entry, error);
}

Status example_index_read_labels(const File *index, const DatasetFacts *facts, int32_t vocabulary,
                                 Pool *pool, Labels *labels, Error *error) {
    FoundLabel found;
    for (int64_t offset = offset_of(facts->objective, facts->rows) + vocabulary;
         offset < index->size; offset += (int64_t)sizeof found) {
        TRY(file_read(index, offset, &found, sizeof found, error));
        if (!label_is_valid(&found.label))
            return example_index_refuse(index, error);
        TRY(labels_add(pool, labels, &found, error));
    }
    return STATUS_OK;
}

Status example_index_refuse(const File *index, Error *error) {
    return FAIL(error, STATUS_FAILED, "%s is damaged; delete it, and it will be made again",
                index->path);
}

Status example_index_read_used(const File *index, const DatasetFacts *facts, int32_t vocabulary,
                               bool *used, Error *error) {
    uint8_t flags[4096];
    for (int64_t first = 0; first < vocabulary; first += COUNT_OF(flags)) {
        int64_t count = size_min(COUNT_OF(flags), vocabulary - first);
        TRY(file_read(index, offset_of(facts->objective, facts->rows) + first, flags, count,
                      error));
        for (int64_t i = 0; i < count; i++)
            used[first + i] |= flags[i] != 0;
    }
    return STATUS_OK;
}
