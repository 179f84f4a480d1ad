// Each set of references is an fp32 tensor.
#include "checkpoint/references.h"

#include "format/safetensors_writer.h"

static Status read_margins(void *context, int32_t tensor, Range rows, float *out, Error *error) {
    (void)error;
    const float *margins = ((const References *)context)->items[tensor].margins;
    for (int64_t row = rows.begin; row < rows.end; row++)
        *out++ = margin_is_known(margins[row]) ? margins[row] : MARGIN_UNKNOWN;
    return STATUS_OK;
}

Status references_write(const References *references, const char *path, const char *prefix,
                        Digest *digest, Error *error) {
    Pool pool = {0};
    NamedShape *tensors = POOL_NEW(&pool, NamedShape, references->count);
    for (int32_t i = 0; tensors && i < references->count; i++) {
        const ReferenceSet *set = &references->items[i];
        tensors[i] = (NamedShape){pool_format(&pool, "%s%s", prefix, set->name), {1, {set->rows}}};
    }
    TensorStream stream = {.tensors = tensors,
                           .count = references->count,
                           .type = TYPE_FP32,
                           .read = read_margins,
                           .context = (void *)references};
    Status status =
        pool.failed ? FAIL_NO_MEMORY(error) : tensors_write_file(&stream, path, digest, error);
    pool_free(&pool);
    return status;
}

static Status read_set(TensorFiles *file, const ReferenceSet *set, const char *prefix,
                       Error *error) {
    const char *name = pool_format(&file->pool, "%s%s", prefix, set->name);
    float *stored = POOL_NEW(&file->pool, float, set->rows);
    TRY(POOL_STATUS(&file->pool, error));
    const StoredTensor *tensor = tensors_find(file, name);
    if (!tensor || !tensor->readable || tensor->elements != set->rows)
        return STATUS_OK;
    TRY(tensors_read(file, tensor, (Range){0, set->rows}, stored, error));
    for (int64_t row = 0; row < set->rows; row++)
        if (margin_is_known(stored[row]))
            set->margins[row] = stored[row];
    return STATUS_OK;
}

Status references_read(const References *references, const char *path, const char *prefix,
                       Error *error) {
    TensorFiles file = {0};
    Status status = tensors_open_file(&file, path, error);
    for (int32_t i = 0; i < references->count && status == STATUS_OK; i++)
        status = read_set(&file, &references->items[i], prefix, error);
    tensors_close(&file);
    return status;
}
