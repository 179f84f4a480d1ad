// A model's weights. Parts: model.safetensors; or an index, a.safetensors and b.safetensors.
#include "format/safetensors.h"
#include "fuzzing.h"

#include <stdlib.h>
#include <unistd.h>

static void write_folder(Part input) {
    Part first = part_take(&input, PART_END);
    if (input.size == 0) {
        write_safetensors(TENSORS_FILE, first);
        return;
    }
    unlink(path_of(TENSORS_FILE).text);
    write_part(TENSORS_INDEX, first);
    write_safetensors("a.safetensors", part_take(&input, PART_END));
    write_safetensors("b.safetensors", input);
}

static void read_tensor(const TensorFiles *set, const StoredTensor *tensor) {
    require(tensors_find(set, tensor->name) == tensor, "a tensor is found by its name");
    if (!tensor->readable || tensor->elements == 0)
        return;
    Error error;
    float *values = calloc((size_t)tensor->elements, sizeof *values);
    require(tensors_read(set, tensor, (Range){0, tensor->elements}, values, &error) == STATUS_OK,
            "an accepted tensor can be read");
    free(values);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_folder((Part){data, size});
    TensorFiles set = {0};
    Error error = {""};
    if (accepted(tensors_open_folder(&set, path_of("").text, &error), &error))
        for (int32_t i = 0; i < set.tensors.count; i++)
            read_tensor(&set, &set.tensors.items[i]);
    tensors_close(&set);
    return 0;
}
