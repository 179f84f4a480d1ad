// Picks the carried tensors out of a model's files or a checkpoint's.
#include "model/carried.h"

#include "base/path.h"
#include "base/text.h"
#include "format/safetensors_writer.h"
#include "model/source.h"

#define ROOT "model."

bool carried_includes(const Graph *graph, const char *tensor) {
    const char *within = text_starts_with(tensor, ROOT) ? tensor + strlen(ROOT) : tensor;
    for (int32_t i = 0; i < graph->carried.count; i++)
        if (text_starts_with(tensor, graph->carried.items[i]) ||
            text_starts_with(within, graph->carried.items[i]))
            return true;
    return false;
}

static Status copy_tensors(TensorFiles *files, const Graph *graph, const char *from, const char *to,
                           Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, from, CARRIED_FILE, error));
    if (!source_is_checkpoint(from))
        TRY(tensors_open_folder(files, from, error));
    else if (path_exists(path))
        TRY(tensors_open_file(files, path, error));
    ARRAY(NamedShape) tensors = {0};
    for (int32_t i = 0; i < files->tensors.count; i++) {
        const StoredTensor *tensor = &files->tensors.items[i];
        if (carried_includes(graph, tensor->name))
            ARRAY_PUSH(&files->pool, &tensors, (NamedShape){tensor->name, tensor->shape});
    }
    TRY(POOL_STATUS(&files->pool, error));
    TensorStream stream = {.tensors = tensors.items, .count = tensors.count, .copied = files};
    TRY(path_join(path, to, CARRIED_FILE, error));
    return tensors.count > 0 ? tensors_write_file(&stream, path, &(Digest){0}, error) : STATUS_OK;
}

Status carried_write(const Graph *graph, const char *from, const char *to, Error *error) {
    TensorFiles files = {0};
    Status status = graph->carried.count ? copy_tensors(&files, graph, from, to, error) : STATUS_OK;
    tensors_close(&files);
    return status;
}
