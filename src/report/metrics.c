// Formats, appends and reads the lines of metrics.jsonl.
#include "report/metrics.h"

#include "base/pulse.h"
#include "base/text.h"
#include "format/json.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { LONGEST_LINE = 1024, BLOCK_BYTES = 16 * LONGEST_LINE };

static const char opening[] = "{\"step\":";

static Status append(File *file, const char *lines, int64_t size, Error *error) {
    TRY(file_write(file, file->size, lines, size, error));
    file->size += size;
    return STATUS_OK;
}

// Returns 0 for a line that a crash has torn or filled with zeros. `end` is its newline.
static int64_t step_of(const char *line, const char *end) {
    bool whole = text_starts_with(line, opening) && end[-1] == '}' &&
                 !memchr(line, '\0', (size_t)(end - line));
    return whole ? strtoll(line + strlen(opening), NULL, 10) : 0;
}

static Status copy_lines(File *file, const File *history, int64_t last_step, Error *error) {
    int64_t previous = 0;
    for (int64_t offset = 0; offset < history->size;) {
        char block[BLOCK_BYTES + 1];
        int64_t size = size_min(BLOCK_BYTES, history->size - offset);
        TRY(file_read(history, offset, block, size, error));
        block[size] = '\0';
        int64_t used = 0;
        int64_t kept = 0;
        for (const char *end; (end = memchr(block + used, '\n', (size_t)(size - used)));) {
            int64_t step = step_of(block + used, end);
            int64_t length = end + 1 - (block + used);
            if (step > previous && step <= last_step) {
                memmove(block + kept, block + used, (size_t)length);
                kept += length;
                previous = step;
            }
            used += length;
        }
        TRY(append(file, block, kept, error));
        offset += used > 0 ? used : size;
    }
    return STATUS_OK;
}

Status metrics_create(File *file, const char *path, const char *history, int64_t last_step,
                      Error *error) {
    TRY(file_create(file, path, error));
    if (history && path_exists(history)) {
        File earlier;
        TRY(file_open(&earlier, history, error));
        Status status = copy_lines(file, &earlier, last_step, error);
        file_close(&earlier);
        TRY(status);
    }
    return file_commit(file, error);
}

static json_t *to_json(const StepMetrics *metrics) {
    const StepOutcome *outcome = &metrics->outcome;
    // clang-format off
    json_t *object = json_pack("{sI so so so sI so so sI sb so so}",
        "step", (json_int_t)metrics->step,
        "loss", json_real_or_null(outcome->loss),
        "grad_norm", json_real_or_null(outcome->gradient_norm),
        "lr", json_real_or_null(metrics->learning_rate),
        "tokens", (json_int_t)metrics->tokens,
        "step_seconds", json_real_or_null(metrics->seconds),
        "tokens_per_second", json_real_or_null((double)metrics->tokens / metrics->seconds),
        "peak_rss_bytes", (json_int_t)metrics->peak_memory,
        "skipped", outcome->skipped,
        "loss_scale", json_real_or_null(outcome->loss_scale),
        "eval_loss", json_real_or_null(metrics->eval_loss));
    // clang-format on
    if (!metrics->scaled)
        json_object_del(object, "loss_scale");
    if (!metrics->evaluated)
        json_object_del(object, "eval_loss");
    return object;
}

Status metrics_append(File *file, const StepMetrics *metrics, Error *error) {
    char line[LONGEST_LINE];
    json_t *object = to_json(metrics);
    size_t size = object ? json_dumpb(object, line, sizeof line, 0) : 0;
    json_decref(object);
    if (size == 0 || size >= sizeof line)
        return FAIL_NO_MEMORY(error);
    line[size++] = '\n';
    return append(file, line, (int64_t)size, error);
}

// The member takes the place of the line's closing brace, in one write.
Status metrics_add_evaluation(File *file, double eval_loss, Error *error) {
    char ending[64];
    json_t *object = json_pack("{so}", "eval_loss", json_real_or_null(eval_loss));
    size_t size = object ? json_dumpb(object, ending + 1, sizeof ending - 2, 0) : 0;
    json_decref(object);
    if (size == 0)
        return FAIL_NO_MEMORY(error);
    ending[0] = ',';
    ending[1] = ' ';
    ending[size + 1] = '\n';
    file->size -= (int64_t)strlen("}\n");
    return append(file, ending, (int64_t)size + 2, error);
}

Status metrics_recognise(const char *path, bool *recognised, Error *error) {
    File file;
    char head[sizeof opening] = "";
    TRY(file_open(&file, path, error));
    size_t size = (size_t)size_min(file.size, sizeof head - 1);
    Status status = file_read(&file, 0, head, (int64_t)size, error);
    file_close(&file);
    *recognised = memcmp(head, opening, size) == 0;
    return status;
}

static double real_of(const json_t *object, const char *name) {
    const json_t *value = json_object_get(object, name);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

// The count is clamped, so that the sum over all steps cannot overflow.
static int64_t count_of(const json_t *object, const char *name, int64_t most) {
    return size_max(0, size_min(json_integer_value(json_object_get(object, name)), most));
}

static StepMetrics from_json(const json_t *object) {
    return (StepMetrics){
        .step = count_of(object, "step", INT32_MAX),
        .outcome = {.loss = real_of(object, "loss"),
                    .gradient_norm = real_of(object, "grad_norm"),
                    .loss_scale = real_of(object, "loss_scale"),
                    .skipped = json_is_true(json_object_get(object, "skipped"))},
        .learning_rate = real_of(object, "lr"),
        .tokens = count_of(object, "tokens", UINT32_MAX),
        .seconds = fmax(0, real_of(object, "step_seconds")),
        .peak_memory = count_of(object, "peak_rss_bytes", INT64_MAX),
        .scaled = json_object_get(object, "loss_scale") != NULL,
        .evaluated = json_object_get(object, "eval_loss") != NULL,
        .eval_loss = real_of(object, "eval_loss"),
    };
}

Status metrics_read(const char *path, MetricsVisitor visit, void *context, Error *error) {
    FILE *file = fopen(path, "re");
    if (!file)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot read %s", path);
    Status status = STATUS_OK;
    int64_t previous = 0;
    for (char line[LONGEST_LINE + 1]; status == STATUS_OK && fgets(line, sizeof line, file);) {
        pulse_beat();
        json_t *object = NULL;
        Status parsed = json_parse(line, (int64_t)strlen(line), path, 0, &object, error);
        if (parsed != STATUS_OK) {
            status = parsed == STATUS_BAD_INPUT ? STATUS_OK : parsed;
            continue;
        }
        StepMetrics metrics = from_json(object);
        json_decref(object);
        if (metrics.step > previous)
            status = visit(context, &metrics, error);
        previous = size_max(previous, metrics.step);
    }
    if (status == STATUS_OK && ferror(file))
        status = FAIL_ERRNO(error, STATUS_FAILED, "cannot read %s", path);
    fclose(file);
    return status;
}
