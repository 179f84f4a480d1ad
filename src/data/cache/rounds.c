// Runs the rounds of reading, encoding and writing, with an encoder for each of OpenMP's threads.
#include "data/cache/rounds.h"

#include <omp.h>
#include <string.h>

enum { CHUNKS_A_THREAD = 16 }; // in a round

// Members wait for each other when they meet, so they do so only after many rounds.
static const double MEETING_SECONDS = 1;

typedef ARRAY(Chunk) Round;

// What each member tells the others. A place is a chunk's file, and its number there.
enum { FAILED, BUSY, DONE_BYTES, FIRST_PLACE, END_PLACE, REPORT_SIZE };
enum { CHUNK_NUMBER_BITS = 32 };

typedef struct {
    Pool pool;
    const RoundSteps *steps;
    const DataFiles *files;
    const TokenizerOptions *options;
    const Crew *crew;
    int32_t threads;
    Tokenizer *tokenizer;
    Worker *workers;
    Round read, encoded;
    int64_t (*reports)[REPORT_SIZE]; // one for each member

    int64_t total;                  // of the files' stored bytes
    Range stretch;                  // of those, in which this member's chunks begin
    bool taking, ended;             // the reading has reached that stretch; and left it
    int64_t first_place, end_place; // where it did so

    int32_t file;         // the one being read
    int64_t chunks;       // that were read of that file
    int64_t offset;       // in that file
    int64_t earlier_size; // of the files before it
} Rounds;

// An empty file counts as a byte, so that one member meets it.
static int64_t stored_size(const DataFile *file) {
    return data_format_holds_tokens(file->format) ? 0 : size_max(1, file->size);
}

static Status load_tokenizer(Rounds *rounds, const char *path, Error *error) {
    if (rounds->tokenizer)
        return STATUS_OK;
    if (!rounds->options->path)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has text, but the model has no tokenizer; give --tokenizer a folder, a "
                    "tokenizer.json or bytes",
                    path);
    TRY(tokenizer_load(&rounds->tokenizer, rounds->options, error));
    for (int32_t thread = 0; thread < rounds->threads; thread++) {
        rounds->workers[thread].tokenizer = rounds->tokenizer;
        TRY(tokenizer_new_encoder(rounds->tokenizer, &rounds->workers[thread].encoder, error));
    }
    return STATUS_OK;
}

static Status start(Rounds *rounds, Error *error) {
    int32_t member = crew_member(rounds->crew), members = crew_size(rounds->crew);
    for (int32_t i = 0; i < rounds->files->list.count; i++)
        rounds->total += stored_size(&rounds->files->list.items[i]);
    rounds->stretch = (Range){(int64_t)((__int128)rounds->total * member / members),
                              (int64_t)((__int128)rounds->total * (member + 1) / members)};
    rounds->workers = POOL_NEW(&rounds->pool, Worker, rounds->threads);
    rounds->reports = pool_allocate(&rounds->pool, members, sizeof *rounds->reports);
    rounds->read.capacity = rounds->encoded.capacity = rounds->threads * CHUNKS_A_THREAD;
    rounds->read.items = POOL_NEW(&rounds->pool, Chunk, rounds->read.capacity);
    rounds->encoded.items = POOL_NEW(&rounds->pool, Chunk, rounds->encoded.capacity);
    return POOL_STATUS(&rounds->pool, error);
}

static void end_file(Rounds *rounds) {
    rounds->earlier_size += stored_size(&rounds->files->list.items[rounds->file++]);
    rounds->chunks = rounds->offset = 0;
}

static int64_t position(const Rounds *rounds) {
    return rounds->earlier_size + rounds->offset;
}

static bool is_at_border(const Rounds *rounds) {
    return position(rounds) >= (rounds->taking ? rounds->stretch.end : rounds->stretch.begin);
}

// Call it where the next chunk stands alone.
static void cross_borders(Rounds *rounds) {
    int64_t place = ((int64_t)rounds->file << CHUNK_NUMBER_BITS) + rounds->chunks;
    if (!rounds->taking && is_at_border(rounds)) {
        rounds->taking = true;
        rounds->first_place = place;
    }
    rounds->ended = rounds->taking && is_at_border(rounds);
    rounds->end_place = place;
}

static void find_file(Rounds *rounds) {
    const DataFiles *files = rounds->files;
    while (rounds->file < files->list.count) {
        int64_t size = stored_size(&files->list.items[rounds->file]);
        if (size > 0 && rounds->earlier_size + size > rounds->stretch.begin)
            break;
        end_file(rounds);
    }
    cross_borders(rounds);
}

static Status read_chunk(Rounds *rounds, Chunk *chunk, Error *error) {
    const RoundSteps *steps = rounds->steps;
    const DataFile *file = &rounds->files->list.items[rounds->file];
    *chunk = (Chunk){.file = rounds->file, file->path, .starts_file = rounds->chunks == 0};
    chunk->contents = pool_allocate(&chunk->pool, 1, steps->contents_size);
    TRY(POOL_STATUS(&chunk->pool, error));
    if (!rounds->files->examples)
        TRY(load_tokenizer(rounds, file->path, error));
    TRY(steps->read(steps->context, &rounds->workers[0], chunk, error));
    if (chunk->has_text)
        TRY(load_tokenizer(rounds, file->path, error));
    bool alone = false;
    if (is_at_border(rounds))
        TRY(steps->stands_alone(&rounds->workers[0], chunk, &alone, error));
    if (alone)
        cross_borders(rounds);
    rounds->chunks++;
    rounds->offset = size_min(chunk->offset, stored_size(file) - 1);
    if (chunk->ends_file)
        end_file(rounds);
    return STATUS_OK;
}

// A failure stays with its chunk, until those before it have been written.
static void read_round(Rounds *rounds, Round *round) {
    int64_t room = (int64_t)round->capacity * CHUNK_SIZE;
    while (round->count < round->capacity && room > 0 && !rounds->ended) {
        if (rounds->chunks == 0)
            find_file(rounds);
        if (rounds->ended)
            return;
        Chunk *chunk = &round->items[round->count];
        chunk->status = read_chunk(rounds, chunk, &chunk->error);
        room -= chunk->size;
        if (chunk->status != STATUS_OK || (rounds->taking && !rounds->ended))
            round->count++;
        else
            pool_free(&chunk->pool);
        rounds->ended |= chunk->status != STATUS_OK;
    }
}

static Status write_round(const RoundSteps *steps, Round *round, Error *error) {
    for (Chunk *chunk = round->items; chunk < round->items + round->count; chunk++) {
        if (chunk->status != STATUS_OK)
            return FAIL(error, chunk->status, "%s", chunk->error.message);
        TRY(steps->write(steps->context, chunk, error));
        pool_free(&chunk->pool);
    }
    round->count = 0;
    return STATUS_OK;
}

static Status run_round(Rounds *rounds, Error *error) {
    const RoundSteps *steps = rounds->steps;
    Round current = rounds->read, other = rounds->encoded;
    Status status = STATUS_OK;
#pragma omp parallel num_threads(rounds->threads)
    {
        if (omp_get_thread_num() == 0 && (status = write_round(steps, &other, error)) == STATUS_OK)
            read_round(rounds, &other);
#pragma omp for schedule(dynamic) nowait
        for (int32_t i = 0; i < current.count; i++) {
            Chunk *chunk = &current.items[i];
            const Worker *worker = &rounds->workers[omp_get_thread_num()];
            if (chunk->status == STATUS_OK)
                chunk->status = steps->encode(steps->context, worker, chunk, &chunk->error);
        }
    }
    rounds->read = other;
    rounds->encoded = current;
    return status;
}

static bool has_work(const Rounds *rounds) {
    return !rounds->ended || rounds->read.count > 0 || rounds->encoded.count > 0;
}

static Status meet(Rounds *rounds, bool failed, Error *error) {
    int32_t members = crew_size(rounds->crew);
    memset(rounds->reports, 0, (size_t)members * sizeof *rounds->reports);
    int64_t *own = rounds->reports[crew_member(rounds->crew)];
    own[FAILED] = failed;
    own[BUSY] = !failed && has_work(rounds);
    own[DONE_BYTES] = range_size(range_intersect(rounds->stretch, (Range){0, position(rounds)}));
    own[FIRST_PLACE] = rounds->first_place;
    own[END_PLACE] = rounds->end_place;
    return crew_sum(rounds->crew, rounds->reports[0], members * REPORT_SIZE, error);
}

static int64_t sum_reports(const Rounds *rounds, int32_t members, int32_t item) {
    int64_t sum = 0;
    for (int32_t member = 0; member < members; member++)
        sum += rounds->reports[member][item];
    return sum;
}

// How far a library has read a file at some chunk may depend on its version.
static Status check_border(const Rounds *rounds, Error *error) {
    int32_t member = crew_member(rounds->crew);
    if (member == 0 || rounds->reports[member - 1][END_PLACE] == rounds->first_place)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "the ranks do not agree on where to divide the data; give every host the same "
                "versions of zlib, Zstandard and pyarrow, or run shardline tokenize first");
}

static Status run(Rounds *rounds, const Progress *progress, bool *overtaken, Error *error) {
    int32_t members = crew_size(rounds->crew);
    Status status = STATUS_OK;
    for (;;) {
        TRY(meet(rounds, status != STATUS_OK, error));
        *overtaken = sum_reports(rounds, crew_member(rounds->crew), FAILED) > 0;
        if (*overtaken)
            status = FAIL(error, STATUS_FAILED, "an earlier part of the data has failed");
        if (sum_reports(rounds, members, BUSY) == 0)
            break;
        int64_t done = sum_reports(rounds, members, DONE_BYTES);
        if (done < rounds->total)
            progress_advance(progress, "tokenising", PROGRESS_BYTES, done, rounds->total);
        double next_meeting = clock_seconds() + (members > 1 ? MEETING_SECONDS : 0);
        for (bool due = false; !due && status == STATUS_OK && has_work(rounds);) {
            status = run_round(rounds, error);
            due = clock_seconds() >= next_meeting;
        }
    }
    if (sum_reports(rounds, members, FAILED) > 0)
        return status;
    progress_advance(progress, "tokenising", PROGRESS_BYTES, rounds->total, rounds->total);
    return check_border(rounds, error);
}

static void free_round(Round *round) {
    for (int32_t i = 0; i < round->count; i++)
        pool_free(&round->items[i].pool);
}

Status rounds_run(const RoundSteps *steps, const CacheRequest *request, bool *overtaken,
                  Error *error) {
    const DatasetOptions *options = request->options;
    Rounds rounds = {.steps = steps,
                     .files = &request->files,
                     .options = &options->tokenizer,
                     .crew = request->crew,
                     .threads = request->crew ? request->crew->threads : options->threads};
    Status status = crew_agree(rounds.crew, start(&rounds, error), error);
    if (status == STATUS_OK)
        status = run(&rounds, request->progress, overtaken, error);
    free_round(&rounds.read);
    free_round(&rounds.encoded);
    for (int32_t thread = 0; rounds.workers && thread < rounds.threads; thread++)
        encoder_free(rounds.workers[thread].encoder);
    tokenizer_free(rounds.tokenizer);
    pool_free(&rounds.pool);
    return status;
}
