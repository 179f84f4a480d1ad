// Formats, appends and reads the lines of metrics.jsonl.
#include "report/metrics.h"

#include "base/pulse.h"
#include "base/text.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#define MERGED_LOSS "merged_eval_loss"
#define OPENING "{\"step\":"

// A line may have three objects by path, and JSON takes up to 6 bytes for each byte of a path.
enum { LONGEST_LINE = (16 << 10) + 3 * MAX_SOURCES * (6 * PATH_MAX + 128) };

static Status open_walk(MetricsWalk *walk) {
    File file;
    TRY(file_open(&file, walk->path, walk->error));
    walk->file = fdopen(file.descriptor, "r");
    if (walk->file)
        return STATUS_OK;
    file_close(&file);
    return FAIL_NO_MEMORY(walk->error);
}

static void close_walk(MetricsWalk *walk) {
    if (walk->status == STATUS_OK && ferror(walk->file))
        walk->status = FAIL_ERRNO(walk->error, STATUS_FAILED, "cannot read %s", walk->path);
    if (walk->file)
        fclose(walk->file);
    pool_free(&walk->pool);
}

// Reads up to a newline, and puts a NUL after it. A line that is too long loses its end, and one
// with a NUL in it ends there. Carriage returns, which a copy may have gained, are left out.
static bool read_line(MetricsWalk *walk) {
    Bytes *line = &walk->line;
    line->count = 0;
    bool keeps = true, blank = true;
    int byte = 0;
    for (int64_t passed = 0; byte != '\n' && (byte = getc_unlocked(walk->file)) != EOF; passed++) {
        if (passed % (1 << 20) == 0)
            pulse_beat();
        if (!ARRAY_RESERVE(&walk->pool, line, 2)) {
            walk->status = FAIL_NO_MEMORY(walk->error);
            return false;
        }
        blank = blank && isspace(byte);
        keeps = keeps && byte != '\0' && line->count < LONGEST_LINE;
        if (keeps && byte != '\r')
            line->items[line->count++] = (char)byte;
        line->items[line->count] = '\0';
    }
    walk->lines += !blank;
    return byte == '\n';
}

// Finds the next line whose step is later than the one before, and at most `last_step`. It passes
// over a line that a crash has torn or filled with zeros.
static bool next_line(MetricsWalk *walk, int64_t last_step) {
    if (!walk->file)
        walk->status = open_walk(walk);
    while (walk->status == STATUS_OK && read_line(walk)) {
        const char *line = walk->line.items;
        bool whole = text_starts_with(line, OPENING) && text_ends_with(line, "}\n");
        int64_t step = whole ? strtoll(line + strlen(OPENING), NULL, 10) : 0;
        if (step > walk->step && step <= last_step) {
            walk->step = step;
            return true;
        }
    }
    close_walk(walk);
    return false;
}

Status metrics_create(File *file, const char *path, const char *history, int64_t last_step,
                      Error *error) {
    TRY(file_create(file, path, error));
    MetricsWalk walk = {history, .error = error};
    for (bool reads = path_exists(history); reads && next_line(&walk, last_step);)
        walk.status = file_append(file, walk.line.items, walk.line.count, error);
    TRY(walk.status);
    return file_commit(file, error);
}

// Like json_with_member, for a name that need not be UTF-8.
static json_t *with_path(json_t *object, const char *path, json_t *value) {
    char escaped[PATH_MAX];
    size_t size = strlen(path);
    if (size < PATH_MAX && text_valid_size(path, size) == size)
        return json_with_member(object, path, value);
    text_escape(escaped, sizeof escaped, path);
    return json_with_member(object, escaped, value);
}

static json_t *with_sources(json_t *object, const StepMetrics *metrics) {
    if (metrics->source_count == 0)
        return object;
    json_t *sources = json_object();
    for (int32_t index = 0; index < metrics->source_count; index++) {
        const SourceUse *use = &metrics->sources[index];
        sources = with_path(sources, use->name,
                            json_pack("{sI so}", "tokens", (json_int_t)use->tokens, "epochs",
                                      json_real_or_null(use->epochs)));
    }
    return json_with_member(object, "sources", sources);
}

static json_t *with_losses(json_t *object, const char *name, const NamedLoss *losses,
                           int32_t count) {
    if (count == 0)
        return object;
    json_t *by_path = json_object();
    for (int32_t index = 0; index < count; index++)
        by_path = with_path(by_path, losses[index].name, json_real_or_null(losses[index].loss));
    return json_with_member(object, name, by_path);
}

static json_t *with_evaluation(json_t *object, const StepMetrics *metrics) {
    object = json_with_member(object, "eval_loss", json_real_or_null(metrics->eval_loss));
    if (metrics->has_accuracy)
        object =
            json_with_member(object, "eval_accuracy", json_real_or_null(metrics->eval_accuracy));
    return with_losses(object, "eval_losses", metrics->eval_losses, metrics->eval_loss_count);
}

static json_t *with_experts(json_t *object, const ExpertLoad *load) {
    if (load->balances)
        object = json_with_member(object, "aux_loss", json_real_or_null(load->aux_loss));
    if (!load->present)
        return object;
    object = json_with_member(object, "expert_load_max", json_real_or_null(load->most));
    object = json_with_member(object, "expert_load_min", json_real_or_null(load->least));
    return json_with_member(object, "idle_experts", json_integer(load->idle));
}

static json_t *to_json(const StepMetrics *metrics) {
    const StepOutcome *outcome = &metrics->outcome;
    // clang-format off
    json_t *object = json_pack("{sI so so so so sI sI so so sI sb so}",
        "step", (json_int_t)metrics->step,
        "epoch", json_real_or_null(metrics->epoch),
        "loss", json_real_or_null(outcome->loss),
        "grad_norm", json_real_or_null(outcome->gradient_norm),
        "lr", json_real_or_null(metrics->learning_rate),
        "tokens", (json_int_t)metrics->tokens,
        "input_tokens", (json_int_t)metrics->input_tokens,
        "step_seconds", json_real_or_null(metrics->seconds),
        "tokens_per_second", json_real_or_null((double)metrics->tokens / metrics->seconds),
        "peak_rss_bytes", (json_int_t)metrics->peak_memory,
        "skipped", outcome->skipped,
        "loss_scale", json_real_or_null(outcome->loss_scale));
    // clang-format on
    if (metrics->epoch == 0)
        json_object_del(object, "epoch");
    if (!metrics->scaled)
        json_object_del(object, "loss_scale");
    if (metrics->has_accuracy)
        object = json_with_member(object, "accuracy", json_real_or_null(outcome->accuracy));
    object = with_experts(object, &outcome->experts);
    if (metrics->begins_phase)
        object = json_with_member(object, "new_phase", json_true());
    object = with_sources(object, metrics);
    if (metrics->has_initial_eval_loss) {
        object = json_with_member(object, "initial_eval_loss",
                                  json_real_or_null(metrics->initial_eval_loss));
        object = with_losses(object, "initial_eval_losses", metrics->initial_eval_losses,
                             metrics->eval_loss_count);
    }
    return metrics->evaluated ? with_evaluation(object, metrics) : object;
}

// Takes the object, and writes it in one piece, with `opening` in place of its opening brace.
static Status append_object(File *file, const char *opening, json_t *object, Error *error) {
    Pool pool = {0};
    size_t start = strlen(opening) - 1;
    size_t size = object ? json_dumpb(object, NULL, 0, 0) : 0;
    char *line = POOL_NEW(&pool, char, (int64_t)(start + size + 1));
    bool made = line && size > 0 && json_dumpb(object, line + start, size, 0) == size;
    json_decref(object);
    if (made) {
        memcpy(line, opening, start + 1);
        line[start + size] = '\n';
    }
    Status status =
        made ? file_append(file, line, (int64_t)(start + size + 1), error) : FAIL_NO_MEMORY(error);
    pool_free(&pool);
    return status;
}

Status metrics_append(File *file, const StepMetrics *metrics, Error *error) {
    return append_object(file, "{", to_json(metrics), error);
}

// The members take the place of the line's closing brace.
Status metrics_add_evaluation(File *file, const StepMetrics *metrics, Error *error) {
    int64_t size = file->size;
    file->size -= (int64_t)strlen("}\n");
    Status status = append_object(file, ", ", with_evaluation(json_object(), metrics), error);
    if (status != STATUS_OK)
        file->size = size;
    return status;
}

// A run that is resumed at its end exports again, and finds the earlier loss there.
Status metrics_add_merged_loss(File *file, double loss, Error *error) {
    char tail[64] = "";
    int64_t size = file->size, start = size_max(0, size - (int64_t)sizeof tail + 1);
    if (size == 0)
        return STATUS_OK;
    TRY(file_read(file, start, tail, size - start, error));
    const char *earlier = strstr(tail, ", \"" MERGED_LOSS "\"");
    file->size = earlier ? start + (earlier - tail) : size - (int64_t)strlen("}\n");
    Status status =
        append_object(file, ", ", json_pack("{so}", MERGED_LOSS, json_real_or_null(loss)), error);
    if (status != STATUS_OK) { // the line's own end needs no more room
        file->size = size;
        file_write(file, start, tail, size - start, IGNORED_ERROR);
    }
    if (ftruncate(file->descriptor, file->size) != 0 && status == STATUS_OK)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->path);
    TRY(status);
    return file_sync(file, error);
}

Status metrics_recognise(const char *path, bool *recognised, Error *error) {
    char head[] = OPENING; // so that a file which ends within the opening matches too
    TRY(file_read_start(path, head, sizeof head - 1, error));
    *recognised = strcmp(head, OPENING) == 0;
    return STATUS_OK;
}

static double real_of(const json_t *object, const char *name) {
    const json_t *value = json_object_get(object, name);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

// The count is clamped, so that the sum over all steps cannot overflow.
static int64_t count_of(const json_t *object, const char *name, int64_t most) {
    const json_t *value = json_object_get(object, name);
    int64_t count = json_is_integer(value) ? json_integer_value(value)
                                           : (int64_t)fmin(fmax(0, json_real_value(value)), 0x1p62);
    return size_max(0, size_min(count, most));
}

// Lines from before there was `input_tokens` have only the targets.
static StepMetrics from_json(int64_t step, const json_t *object) {
    int64_t tokens = count_of(object, "tokens", UINT32_MAX);
    return (StepMetrics){
        .step = step,
        .outcome = {.loss = real_of(object, "loss"),
                    .gradient_norm = real_of(object, "grad_norm"),
                    .accuracy = real_of(object, "accuracy"),
                    .loss_scale = real_of(object, "loss_scale"),
                    .skipped = json_is_true(json_object_get(object, "skipped")),
                    .experts = {.present = json_object_get(object, "expert_load_max") != NULL,
                                .balances = json_object_get(object, "aux_loss") != NULL,
                                .most = real_of(object, "expert_load_max"),
                                .least = real_of(object, "expert_load_min"),
                                .idle = count_of(object, "idle_experts", INT32_MAX),
                                .aux_loss = real_of(object, "aux_loss")}},
        .learning_rate = real_of(object, "lr"),
        .epoch = fmax(0, real_of(object, "epoch")),
        .tokens = tokens,
        .input_tokens = size_max(tokens, count_of(object, "input_tokens", UINT32_MAX)),
        .seconds = fmin(fmax(0, real_of(object, "step_seconds")), UINT32_MAX),
        .peak_memory = count_of(object, "peak_rss_bytes", INT64_MAX),
        .scaled = json_object_get(object, "loss_scale") != NULL,
        .evaluated = json_object_get(object, "eval_loss") != NULL,
        .has_initial_eval_loss = step == 1 && json_object_get(object, "initial_eval_loss"),
        .has_accuracy = json_object_get(object, "accuracy") != NULL,
        .eval_loss = real_of(object, "eval_loss"),
        .eval_accuracy = real_of(object, "eval_accuracy"),
        .initial_eval_loss = real_of(object, "initial_eval_loss"),
        .begins_phase = json_is_true(json_object_get(object, "new_phase")),
    };
}

static void read_sources(MetricsWalk *walk) {
    json_t *sources = json_object_get(walk->object, "sources");
    int32_t count = 0;
    for (void *at = json_object_iter(sources); at && count < MAX_SOURCES;
         at = json_object_iter_next(sources, at)) {
        const json_t *use = json_object_iter_value(at);
        walk->sources[count++] = (SourceUse){
            json_object_iter_key(at), count_of(use, "tokens", INT64_MAX), real_of(use, "epochs")};
    }
    walk->metrics.sources = walk->sources;
    walk->metrics.source_count = count;
}

// Both arrays get the same names, and NaN for a loss that the line lacks.
static void read_eval_losses(MetricsWalk *walk) {
    json_t *after = json_object_get(walk->object, "eval_losses");
    json_t *before = json_object_get(walk->object, "initial_eval_losses");
    json_t *named = after ? after : before;
    int32_t count = 0;
    for (void *at = json_object_iter(named); at && count < MAX_SOURCES;
         at = json_object_iter_next(named, at), count++) {
        const char *name = json_object_iter_key(at);
        walk->eval_losses[count] = (NamedLoss){name, real_of(after, name)};
        walk->initial_eval_losses[count] = (NamedLoss){name, real_of(before, name)};
    }
    walk->metrics.eval_losses = walk->eval_losses;
    walk->metrics.initial_eval_losses = walk->initial_eval_losses;
    walk->metrics.eval_loss_count = count;
}

bool metrics_next(MetricsWalk *walk) {
    json_decref(walk->object);
    walk->object = NULL;
    while (next_line(walk, INT32_MAX)) {
        Status status = json_parse(walk->line.items, walk->line.count, walk->path, 0, &walk->object,
                                   walk->error);
        if (status == STATUS_OK) {
            walk->metrics = from_json(walk->step, walk->object);
            read_sources(walk);
            read_eval_losses(walk);
            return true;
        }
        walk->status = status == STATUS_BAD_INPUT ? STATUS_OK : status;
    }
    return false;
}
