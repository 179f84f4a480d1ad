// Cuts a stream of tokens into rows, draws rows at random, or takes each example as one; and keeps
// one part of those, if they are split.
#include "data/dataset.h"

#include "base/pulse.h"
#include "base/random.h"
#include "base/size.h"
#include "data/cache/examples.h"
#include "data/cache/token_cache.h"
#include "data/held_out.h"

#include <string.h>
#include <xxhash.h>

struct Dataset {
    Pool pool;
    DatasetFacts facts;
    int32_t row_length, vocabulary;
    uint64_t random_key;
    CachedTokens tokens;
    int32_t *ids; // one row of the stream, and the token after it
    Examples examples;
    int64_t stream_targets; // before any split
    HeldOut split;
    bool held_out; // which part of a split this is
    // If not 0, the part's rows of `row_length` are joined again, and cut into rows of this length.
    int32_t recut_length;
};

static bool is_random(const DatasetOptions *options) {
    return options->argument_count == 1 && strcmp(options->arguments[0], "random") == 0;
}

RecordRules dataset_record_rules(const DatasetOptions *options) {
    return (RecordRules){
        .objective = options->objective,
        .fields = options->fields,
        .ignored = options->ignored_fields,
        .templated = options->chat.for_pairs,
        .streams = options->stream,
        .skips_bad = options->bad_rows == BAD_ROWS_SKIP,
        .old_rules = options->old_rules,
        .helper = options->helper,
    };
}

// The record's texts and ids are gone, but for their sizes.
static Status peek_at_row(const DataFile *file, const DatasetOptions *options, Record *first,
                          Error *error) {
    RecordReader *reader = NULL;
    Status status =
        records_open(&reader, file->path, file->format, dataset_record_rules(options), error);
    *first = (Record){.kind = RECORD_BAD};
    while (status == STATUS_OK && first->kind == RECORD_BAD)
        status = records_read(reader, first, error);
    records_close(reader);
    return status;
}

// A file of examples has text unless its first row holds ids.
static Status find_need(const DataFile *file, const DatasetOptions *options, TokenizerNeed *need,
                        Error *error) {
    *need = TOKENIZER_WANTED;
    if (data_format_is_columnar(file->format))
        return STATUS_OK;
    Record first;
    Status status = peek_at_row(file, options, &first, error);
    if (first.kind != RECORD_END && first.stamp.size == 0)
        *need = first.kind == RECORD_IDS ? TOKENIZER_UNUSED : TOKENIZER_NEEDED;
    return status;
}

// Finds which files the data has, and whether they may have text.
static Status survey(Pool *pool, const DatasetOptions *options, CacheRequest *request,
                     Error *error) {
    *request = (CacheRequest){options, .folder = options->cache_folder};
    DataFiles *files = &request->files;
    if (!is_random(options))
        TRY(data_files_find(pool, files, options, error));
    request->need = files->has_text ? TOKENIZER_NEEDED : TOKENIZER_UNUSED;
    for (int32_t i = 0;
         files->examples && i < files->list.count && request->need != TOKENIZER_NEEDED; i++) {
        TokenizerNeed need = TOKENIZER_UNUSED;
        TRY(find_need(&files->list.items[i], options, &need, error));
        request->need = need > request->need ? need : request->need;
    }
    return STATUS_OK;
}

Status dataset_holds_examples(const DatasetOptions *options, bool *examples, Error *error) {
    Pool pool = {0};
    DataFiles files = {0};
    Status status = is_random(options) ? STATUS_OK : data_files_find(&pool, &files, options, error);
    *examples = files.examples;
    pool_free(&pool);
    return status;
}

Status dataset_needs_tokenizer(const DatasetOptions *options, TokenizerNeed *need, Error *error) {
    Pool pool = {0};
    CacheRequest request;
    Status status = survey(&pool, options, &request, error);
    *need = request.need;
    if (status == STATUS_OK && *need == TOKENIZER_UNUSED && token_cache_has_stamps(&request.files))
        *need = TOKENIZER_WANTED;
    pool_free(&pool);
    return status;
}

static Status open_stream(Dataset *dataset, const CacheRequest *request, Error *error) {
    const DatasetOptions *options = request->options;
    DatasetFacts *facts = &dataset->facts;
    uint64_t contents = 0;
    bool keeps_split = options->split.fraction > 0 && options->split.row_length > 0;
    int32_t row_length = keeps_split ? options->split.row_length : options->row_length;
    dataset->row_length = row_length;
    dataset->vocabulary = options->vocabulary;
    facts->endless = is_random(options);
    if (facts->endless) {
        dataset->random_key = random_key(options->seed, RANDOM_TOKENS, 0);
        contents = dataset->random_key + (uint64_t)options->vocabulary;
        facts->targets = round_up(INT64_MAX / 2, options->row_length);
    } else {
        TRY(token_cache_open(&dataset->tokens, &dataset->pool, request, error));
        contents = dataset->tokens.hash;
        facts->origins.skipped = dataset->tokens.skipped;
        facts->origins.tokenized = request->files.has_text;
        facts->targets = dataset->tokens.stream.count - 1;
    }
    facts->contents = contents;
    dataset->stream_targets = facts->targets;
    facts->rows = divide_up(facts->targets, row_length);
    facts->longest_row = (int32_t)size_min(facts->targets, row_length);
    facts->fingerprint =
        XXH3_64bits_withSeed(&facts->longest_row, sizeof facts->longest_row, contents);
    int64_t longest = size_min(facts->targets, size_max(row_length, options->row_length));
    dataset->ids = POOL_NEW(&dataset->pool, int32_t, longest + 1);
    return POOL_STATUS(&dataset->pool, error);
}

static Status open_rows(Dataset *dataset, const CacheRequest *request, Error *error) {
    if (!request->files.examples)
        return open_stream(dataset, request, error);
    TRY(examples_open(&dataset->examples, &dataset->pool, request, error));
    dataset->facts = dataset->examples.facts;
    dataset->facts.contents = dataset->facts.fingerprint;
    return STATUS_OK;
}

// Copies the request with the cache moved into the run's folder. `folder` receives its path.
static bool move_cache(const CacheRequest *request, char folder[PATH_MAX], CacheRequest *moved) {
    const char *out = request->options->excluded_folder;
    *moved = *request;
    moved->folder = folder;
    return !is_random(request->options) && out && path_is_folder(out) &&
           path_join(folder, out, "token-cache", IGNORED_ERROR) == STATUS_OK &&
           strcmp(folder, request->folder) != 0;
}

static bool is_prepared(const CacheRequest *request) {
    Dataset trial = {0};
    bool opens =
        path_is_folder(request->folder) && open_rows(&trial, request, IGNORED_ERROR) == STATUS_OK;
    dataset_close(&trial);
    return opens;
}

static Status fill_cache(const CacheRequest *request, Error *error) {
    cache_folder_protect(request);
    return (request->files.examples ? examples_prepare : token_cache_prepare)(request, error);
}

static Status fill_either_cache(const CacheRequest *request, Error *error) {
    char folder[PATH_MAX];
    CacheRequest moved;
    bool can_move = move_cache(request, folder, &moved);
    bool has_moved = can_move && is_prepared(&moved), retries = false;
    Status status = fill_cache(has_moved ? &moved : request, error);
    if (status != STATUS_FAILED)
        return status;
    TRY(crew_any(request->crew, can_move && !has_moved, &retries, error));
    if (!retries) {
        error_prefix(error, "cannot fill the token cache, which XDG_CACHE_HOME can move");
        return status;
    }
    if (can_move)
        progress_note(request->progress, "%s; caching the tokens in %s", error->message, folder);
    return fill_cache(can_move ? &moved : request, error);
}

// Gives the request its crew, if there is text to tokenise that all members see alike.
static Status divide_work(CacheRequest *request, Error *error) {
    const Crew *crew = request->options->crew;
    bool cannot = false, needed = false, divides = false;
    TRY(crew_any(crew, crew_size(crew) == 1 || !request->files.has_text, &cannot, error));
    if (cannot)
        return STATUS_OK;
    char folder[PATH_MAX];
    CacheRequest moved;
    bool lacks = crew_keeps_cache(crew) && !is_prepared(request) &&
                 !(move_cache(request, folder, &moved) && is_prepared(&moved));
    TRY(crew_any(crew, lacks, &needed, error));
    request->crew = crew;
    if (needed)
        TRY(token_cache_can_divide(request, &divides, error));
    request->crew = divides ? crew : NULL;
    return STATUS_OK;
}

static Status fill_caches(CacheRequest *request, Error *error) {
    TRY(divide_work(request, error));
    if (request->crew)
        return fill_either_cache(request, error);
    const Crew *crew = request->options->crew;
    bool fills = crew_keeps_cache(crew) && !is_random(request->options);
    bool first = crew_member(crew) == 0;
    TRY(crew_agree(crew, fills && first ? fill_either_cache(request, error) : STATUS_OK, error));
    return crew_agree(crew, fills && !first ? fill_either_cache(request, error) : STATUS_OK, error);
}

static bool is_corpus(const CacheRequest *request) {
    enum { CORPUS_SIZE = 10 * MIB };
    const DataFiles *files = &request->files;
    int64_t size = 0;
    for (int32_t i = 0; files->examples && i < files->list.count; i++)
        size += files->list.items[i].size;
    Record first;
    return size >= CORPUS_SIZE &&
           peek_at_row(files->list.items, request->options, &first, IGNORED_ERROR) == STATUS_OK &&
           first.kind == RECORD_TEXT;
}

static void note_reading(const CacheRequest *request) {
    const DatasetOptions *options = request->options;
    const RecordFields *fields = &options->fields;
    if (request->files.note)
        progress_note(request->progress, "%s", request->files.note);
    if (!request->files.has_rows && (fields->text || fields->prompt || fields->completion))
        progress_note(request->progress,
                      "%s is read as a stream, so the named fields do not apply to it; files of "
                      "examples end in .jsonl, .json, .csv, .tsv or .parquet",
                      options->option);
    if (options->suggests_stream && options->objective == OBJECTIVE_NEXT_TOKEN &&
        is_corpus(request))
        progress_note(request->progress,
                      "%s: each row is one example; to pre-train on the texts joined end to end, "
                      "give --stream on",
                      options->option);
}

Status dataset_prepare(const DatasetOptions *options, const Progress *progress, Error *error) {
    Pool pool = {0};
    CacheRequest request;
    Status status = crew_agree(options->crew, survey(&pool, options, &request, error), error);
    request.progress = progress;
    if (status == STATUS_OK && crew_member(options->crew) == 0)
        note_reading(&request);
    if (status == STATUS_OK)
        status = fill_caches(&request, error);
    pool_free(&pool);
    return status;
}

static Status count_held_out(Dataset *dataset, DatasetFacts *held, Error *error) {
    dataset->held_out = true;
    for (int64_t row = 0; row < dataset->split.count; row++) {
        RowShape shape;
        TRY(dataset_row_shape(dataset, row, &shape, error));
        held->targets += shape.targets;
        held->idle += shape.targets == 0;
        pulse_beat();
    }
    return STATUS_OK;
}

static Status count_part_labels(Dataset *dataset, Error *error) {
    Labels *labels = &dataset->examples.labels;
    for (int32_t i = 0; dataset->held_out && i < labels->list.count; i++)
        labels->list.items[i].rows = 0;
    for (int64_t row = 0; labels->list.count > 0 && row < dataset->split.count; row++) {
        FoundLabel *found = NULL;
        TRY(examples_row_label(&dataset->examples, held_out_row(&dataset->split, row), &found,
                               error));
        found->rows += dataset->held_out ? 1 : -1;
        pulse_beat();
    }
    return STATUS_OK;
}

// What was cut, dropped or skipped is told with the part that is trained.
static Status keep_part(Dataset *dataset, EvalSplit split, Error *error) {
    DatasetFacts *facts = &dataset->facts;
    if (facts->rows < 2)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--eval-split needs two rows or more, but --data gives one; add data, or "
                    "lower --seq-len");
    dataset->split = held_out_make(facts->rows, split.fraction, split.seed);
    DatasetFacts held = {.rows = dataset->split.count,
                         .longest_row = facts->longest_row,
                         .objective = facts->objective,
                         .contents = facts->contents,
                         .examples = facts->examples};
    TRY(count_held_out(dataset, &held, error));
    if (held.targets == 0 || held.targets == facts->targets)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--eval-split %g leaves no target to %s; change it, or --seed", split.fraction,
                    held.targets == 0 ? "evaluate" : "train");
    facts->fingerprint = held.fingerprint =
        XXH3_64bits_withSeed(&dataset->split, sizeof dataset->split, facts->fingerprint);
    facts->rows -= held.rows;
    facts->targets -= held.targets;
    facts->idle -= held.idle;
    dataset->held_out = split.held_out;
    *facts = split.held_out ? held : *facts;
    return count_part_labels(dataset, error);
}

// Held-out rows stay as they were where they fit, and so their loss stays comparable.
static void recut(Dataset *dataset, int32_t length) {
    DatasetFacts *facts = &dataset->facts;
    if (facts->examples || length == dataset->row_length ||
        (dataset->held_out && length > dataset->row_length))
        return;
    dataset->recut_length = length;
    facts->rows = divide_up(facts->targets, length);
    facts->longest_row = (int32_t)size_min(facts->targets, length);
    facts->fingerprint = XXH3_64bits_withSeed(&length, sizeof length, facts->fingerprint);
}

Status dataset_open(Dataset **dataset, const DatasetOptions *options, Error *error) {
    Pool pool = {0};
    *dataset = POOL_NEW(&pool, Dataset, 1);
    if (!*dataset)
        return FAIL_NO_MEMORY(error);
    (*dataset)->pool = pool;
    char folder[PATH_MAX];
    CacheRequest request, moved;
    Status status = survey(&(*dataset)->pool, options, &request, error);
    if (status == STATUS_OK) {
        bool has_moved = move_cache(&request, folder, &moved) && is_prepared(&moved);
        status = open_rows(*dataset, has_moved ? &moved : &request, error);
        (*dataset)->facts.old_rules = options->old_rules;
    }
    if (status == STATUS_OK && options->split.fraction > 0)
        status = keep_part(*dataset, options->split, error);
    if (status == STATUS_OK)
        recut(*dataset, options->row_length);
    if (status != STATUS_OK) {
        dataset_close(*dataset);
        *dataset = NULL;
    }
    return status;
}

void dataset_close(Dataset *dataset) {
    if (!dataset)
        return;
    token_cache_close(&dataset->tokens);
    examples_close(&dataset->examples);
    pool_free(&dataset->pool);
}

DatasetFacts dataset_facts(const Dataset *dataset) {
    return dataset->facts;
}

const Labels *dataset_labels(const Dataset *dataset) {
    return &dataset->examples.labels;
}

Status dataset_set_classes(Dataset *dataset, Names classes, Error *error) {
    DatasetFacts *facts = &dataset->facts;
    Labels *labels = &dataset->examples.labels;
    for (FoundLabel *found = labels->list.items; found < labels->list.items + labels->list.count;
         found++) {
        if (classes_find(classes, &found->label, &found->class, error) != STATUS_OK) {
            data_files_locate(&dataset->examples.files, found->file, found->line, error);
            return STATUS_BAD_INPUT;
        }
        int32_t meaning[] = {found->class, classes.count};
        facts->fingerprint = XXH3_64bits_withSeed(meaning, sizeof meaning, facts->fingerprint);
        facts->contents = XXH3_64bits_withSeed(meaning, sizeof meaning, facts->contents);
    }
    for (int32_t i = 0; i < classes.count; i++)
        ARRAY_PUSH(&dataset->pool, &facts->classes,
                   pool_copy_text(&dataset->pool, classes.items[i]));
    return POOL_STATUS(&dataset->pool, error);
}

static int64_t whole_row(const Dataset *dataset, int64_t row) {
    return (dataset->held_out ? held_out_row : held_out_other_row)(&dataset->split, row);
}

// Where the inputs of one of a stream's rows are, among those of its part.
static Range part_range(const Dataset *dataset, int64_t row) {
    int64_t length = dataset->recut_length > 0 ? dataset->recut_length : dataset->row_length;
    return (Range){row * length, size_min((row + 1) * length, dataset->facts.targets)};
}

// Where such an input is in the stream.
static int64_t stream_offset(const Dataset *dataset, int64_t input) {
    int64_t length = dataset->row_length;
    return whole_row(dataset, input / length) * length + input % length;
}

static RowShape stream_row_shape(const Dataset *dataset, int64_t row) {
    int64_t length =
        dataset->recut_length > 0
            ? range_size(part_range(dataset, row))
            : size_min(dataset->stream_targets - whole_row(dataset, row) * dataset->row_length,
                       dataset->row_length);
    return (RowShape){.length = (int32_t)length, .targets = (int32_t)length};
}

Status dataset_row_shape(const Dataset *dataset, int64_t row, RowShape *shape, Error *error) {
    if (dataset->facts.examples)
        return examples_row_shape(&dataset->examples, whole_row(dataset, row), shape, error);
    *shape = stream_row_shape(dataset, row);
    return STATUS_OK;
}

Status dataset_row_file(const Dataset *dataset, int64_t row, int32_t *file, Error *error) {
    if (dataset->facts.examples)
        return examples_row_file(&dataset->examples, whole_row(dataset, row), file, error);
    int64_t last = stream_offset(dataset, part_range(dataset, row).end - 1) + 1;
    *file = token_stream_part(&dataset->tokens.stream, last);
    return STATUS_OK;
}

// A row is its first input, and then the targets of each piece, so it has none of the other part's.
static Status read_stream_row(Dataset *dataset, int64_t row, Error *error) {
    Range inputs = part_range(dataset, row);
    for (int64_t at = inputs.begin; at < inputs.end;) {
        int64_t end = size_min(round_up(at + 1, dataset->row_length), inputs.end);
        int64_t known = at > inputs.begin;
        TRY(token_cache_read(&dataset->tokens, stream_offset(dataset, at) + known,
                             (int32_t)(end - at + 1 - known),
                             dataset->ids + (at - inputs.begin) + known, error));
        at = end;
    }
    return STATUS_OK;
}

static int64_t random_token(const Dataset *dataset, int64_t row, int64_t position) {
    RandomBlock block = random_block(dataset->random_key, (uint32_t)row, (uint32_t)(row >> 32),
                                     (uint32_t)position, 0);
    uint64_t bits = (uint64_t)block.words[1] << 32 | block.words[0];
    return (int64_t)(bits % (uint64_t)dataset->vocabulary);
}

Status dataset_read_tokens(Dataset *dataset, int64_t row, int32_t side, RowTokens *tokens,
                           Error *error) {
    if (dataset->facts.examples)
        return examples_read(&dataset->examples, whole_row(dataset, row), side, tokens, error);
    RowShape shape = stream_row_shape(dataset, row);
    int32_t count = shape.length + 1;
    bool endless = dataset->facts.endless;
    if (!endless)
        TRY(read_stream_row(dataset, row, error));
    for (int32_t i = 0; endless && i < count; i++)
        dataset->ids[i] = (int32_t)random_token(dataset, row, i);
    *tokens = (RowTokens){shape, count, dataset->ids, dataset->ids};
    return STATUS_OK;
}

Status dataset_find_used_ids(Dataset *dataset, bool *used, Error *error) {
    return examples_find_used_ids(&dataset->examples, used, error);
}
