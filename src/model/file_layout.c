// Looks for whole stacks of experts, and for precise parameters in fp32.
#include "model/file_layout.h"

#include "model/side_files.h"
#include "model/weights.h"

#define STACKS "stacked_experts"
#define IN_FP32 "fp32"

bool layout_has_stacks(const json_t *layout) {
    return json_is_true(json_object_get(layout, STACKS));
}

bool layout_has_in_fp32(const json_t *layout, const Parameter *parameter) {
    const json_t *names = json_object_get(layout, IN_FP32);
    for (size_t i = 0; parameter->is_precise && i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (name && strcmp(name, parameter->name) == 0)
            return true;
    }
    return false;
}

static Status write_found(const Graph *graph, const TensorFiles *files, const char *to,
                          Error *error) {
    bool stacks = false, narrow = false;
    json_t *names = json_array();
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        const StoredTensor *tensor = stored_find(files, parameter->name);
        stacks |= tensor && parameter->parts;
        narrow |= tensor && tensor->type != TYPE_FP32;
        if (tensor && tensor->type == TYPE_FP32 && parameter->is_precise)
            names = json_with_item(names, json_string(parameter->name));
    }
    if (!narrow)
        json_array_clear(names);
    bool is_usual = !stacks && json_array_size(names) == 0;
    json_t *layout = json_pack("{sb so}", STACKS, stacks, IN_FP32, names);
    if (!layout)
        return FAIL_NO_MEMORY(error);
    Status status = is_usual ? STATUS_OK : json_write_into(to, LAYOUT_FILE, layout, error);
    json_decref(layout);
    return status;
}

Status layout_write(const Graph *graph, const char *from, const char *to, Error *error) {
    bool may_differ = false;
    for (int32_t i = 0; i < graph->parameters.count; i++)
        may_differ |= graph->parameters.items[i].parts || graph->parameters.items[i].is_precise;
    if (!may_differ)
        return STATUS_OK;
    if (source_is_checkpoint(from))
        return side_file_copy(from, to, LAYOUT_FILE, error);
    TensorFiles files = {0};
    Status status = tensors_open_folder(&files, from, error);
    if (status == STATUS_OK)
        status = write_found(graph, &files, to, error);
    tensors_close(&files);
    return status;
}
