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

Status references_write(const References *references, const char *folder, Digest *digest,
                        Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, REFERENCES_FILE, error));
    Pool pool = {0};
    NamedShape *tensors = POOL_NEW(&pool, NamedShape, references->count);
    TRY(POOL_STATUS(&pool, error));
    for (int32_t i = 0; i < references->count; i++)
        tensors[i] = (NamedShape){references->items[i].name, {1, {references->items[i].rows}}};
    TensorStream stream = {.tensors = tensors,
                           .count = references->count,
                           .type = TYPE_FP32,
                           .read = read_margins,
                           .context = (void *)references};
    Status status = tensors_write_file(&stream, path, digest, error);
    pool_free(&pool);
    return status;
}

Status references_read(const References *references, const Checkpoint *checkpoint, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, checkpoint->folder, REFERENCES_FILE, error));
    TensorFiles file = {0};
    Status status = tensors_open_file(&file, path, error);
    for (int32_t i = 0; i < references->count && status == STATUS_OK; i++) {
        const ReferenceSet *set = &references->items[i];
        const StoredTensor *tensor = tensors_find(&file, set->name);
        if (tensor && tensor->readable && tensor->elements == set->rows)
            status = tensors_read(&file, tensor, (Range){0, set->rows}, set->margins, error);
    }
    tensors_close(&file);
    return status;
}
