// Formats and appends the lines of metrics.jsonl.
#include "train/metrics.h"

#include <math.h>

Status metrics_create(File *file, const char *path, Error *error) {
    TRY(file_create(file, path, error));
    return file_commit(file, error);
}

json_t *metrics_number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *to_json(const StepMetrics *metrics) {
    const StepOutcome *outcome = &metrics->outcome;
    // clang-format off
    return json_pack("{sI so so so sI so so sI sb so* so*}",
        "step", (json_int_t)metrics->step,
        "loss", metrics_number(outcome->loss),
        "grad_norm", metrics_number(outcome->gradient_norm),
        "lr", metrics_number(metrics->learning_rate),
        "tokens", (json_int_t)metrics->tokens,
        "step_seconds", metrics_number(metrics->seconds),
        "tokens_per_second", metrics_number((double)metrics->tokens / metrics->seconds),
        "peak_rss_bytes", (json_int_t)metrics->peak_memory,
        "skipped", outcome->skipped,
        "loss_scale", metrics->scaled ? metrics_number(outcome->loss_scale) : NULL,
        "eval_loss", metrics->evaluated ? metrics_number(metrics->eval_loss) : NULL);
    // clang-format on
}

Status metrics_append(File *file, const StepMetrics *metrics, Error *error) {
    char line[1024];
    json_t *object = to_json(metrics);
    size_t size = object ? json_dumpb(object, line, sizeof line, 0) : 0;
    json_decref(object);
    if (size == 0 || size >= sizeof line)
        return FAIL_NO_MEMORY(error);
    line[size++] = '\n';
    TRY(file_write(file, file->size, line, (int64_t)size, error));
    file->size += (int64_t)size;
    return STATUS_OK;
}
