// Pairs each of a graph's parameters with a tensor of the model's files, and reads from those.
#include "model/weights.h"

#include "base/text.h"
#include "model/initial.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#define HEAD_NAME "lm_head.weight"

enum { COMPARE_CHUNK = 8192 };

struct WeightReader {
    const Graph *graph;
    uint64_t seed;
    TensorFiles files;
    const StoredTensor **stored;   // by parameter, except adapters'; NULL for random weights
    int32_t head;                  // the parameter that the head reads
    const StoredTensor *head_copy; // the head's own tensor, if it is tied and stored all the same
};

static int32_t find_head(const Graph *graph) {
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->forward_count; op++)
        for (int32_t i = 0; op->kind == OP_HEAD_LOSS && i < graph->parameters.count; i++)
            if (graph->parameters.items[i].parameter_group ==
                graph->tensors.items[op->inputs[1]].parameter_group)
                return i;
    return NONE;
}

// A model saved without its head, as the original GPT-2 was, lacks the first part of each name.
// Of two tied tensors a file may hold either, or both.
static const StoredTensor *find_stored(const WeightReader *reader, int32_t parameter) {
    const char *name = reader->graph->parameters.items[parameter].name;
    const StoredTensor *tensor = tensors_find(&reader->files, name);
    if (!tensor && strchr(name, '.'))
        tensor = tensors_find(&reader->files, strchr(name, '.') + 1);
    if (!tensor && parameter == reader->head)
        tensor = tensors_find(&reader->files, HEAD_NAME);
    return tensor;
}

// Older versions of transformers saved these constants. The leading dots spare c_attn.bias.
static bool is_buffer(const char *name) {
    return text_ends_with(name, ".attn.bias") || text_ends_with(name, ".attn.masked_bias") ||
           text_ends_with(name, ".rotary_emb.inv_freq");
}

static Status check_types(const TensorFiles *files, Error *error) {
    for (int32_t i = 0; i < files->tensors.count; i++) {
        const StoredTensor *tensor = &files->tensors.items[i];
        if (!tensor->readable && !is_buffer(tensor->name))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: tensor %s has type %s; only F32, BF16 and F16 can be trained, so use "
                        "a copy of the model in one of those, not a quantised one",
                        tensors_path(files, tensor), tensor->name, tensor->dtype);
    }
    return STATUS_OK;
}

typedef struct {
    char text[SHAPE_MAX_RANK * 22 + 1];
} ShapeText;

static ShapeText shape_text(Shape shape) {
    ShapeText out = {""};
    for (int32_t axis = 0; axis < shape.rank; axis++)
        text_append(out.text, sizeof out.text, "%s%" PRId64, axis ? ", " : "", shape.sizes[axis]);
    return out;
}

Shape parameter_shape(const Parameter *parameter) {
    return parameter->rows ? (Shape){2, {parameter->rows, parameter->columns}}
                           : (Shape){1, {parameter->columns}};
}

static Status check_shape(const WeightReader *reader, int32_t parameter, const StoredTensor *tensor,
                          Error *error) {
    Shape wanted = parameter_shape(&reader->graph->parameters.items[parameter]);
    if (shapes_are_equal(tensor->shape, wanted))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s: tensor %s has shape [%s], but config.json calls for [%s]",
                tensors_path(&reader->files, tensor), tensor->name, shape_text(tensor->shape).text,
                shape_text(wanted).text);
}

// Returns the first tensor that no parameter uses, or NULL.
static const StoredTensor *find_unknown(const WeightReader *reader, const bool *used) {
    for (int32_t i = 0; i < reader->files.tensors.count; i++) {
        const StoredTensor *tensor = &reader->files.tensors.items[i];
        if (!used[i] && tensor != reader->head_copy && !is_buffer(tensor->name))
            return tensor;
    }
    return NULL;
}

static Status match_tensors(WeightReader *reader, const char *folder, Error *error) {
    TensorFiles *files = &reader->files;
    const Graph *graph = reader->graph;
    reader->stored = POOL_NEW(&files->pool, const StoredTensor *, graph->parameters.count);
    bool *used = POOL_NEW(&files->pool, bool, files->tensors.count + 1);
    if (!reader->stored || !used)
        return FAIL_NO_MEMORY(error);
    const char *missing = NULL;
    for (int32_t parameter = 0; parameter < graph->parameters.count; parameter++) {
        if (graph->parameters.items[parameter].in_adapter)
            continue;
        const StoredTensor *tensor = reader->stored[parameter] = find_stored(reader, parameter);
        if (tensor) {
            TRY(check_shape(reader, parameter, tensor, error));
            used[tensor - files->tensors.items] = true;
        } else if (!missing) {
            missing = graph->parameters.items[parameter].name;
        }
    }
    const StoredTensor *head = tensors_find(files, HEAD_NAME);
    if (head && reader->head != NONE && head != reader->stored[reader->head]) {
        TRY(check_shape(reader, reader->head, head, error));
        reader->head_copy = head;
    }
    const StoredTensor *unknown = find_unknown(reader, used);
    if (missing)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the weights in %s lack tensor %s, which config.json calls for%s%s", folder,
                    missing, unknown ? ", and have the unknown tensor " : "",
                    unknown ? unknown->name : "");
    if (unknown)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has the unknown tensor %s: the model that config.json describes has no "
                    "such parameter",
                    tensors_path(files, unknown), unknown->name);
    return STATUS_OK;
}

static Status open_files(WeightReader *reader, const Source *source, Error *error) {
    if (!source->has_weights)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s gives a model's shape but no weights; name the model's folder instead",
                    source->config_name);
    reader->head = find_head(reader->graph);
    TRY(tensors_open_folder(&reader->files, source->folder, error));
    TRY(check_types(&reader->files, error));
    return match_tensors(reader, source->folder, error);
}

Status weights_random(const Graph *graph, uint64_t seed, WeightReader **reader, Error *error) {
    *reader = malloc(sizeof **reader);
    if (!*reader)
        return FAIL_NO_MEMORY(error);
    **reader = (WeightReader){.graph = graph, .seed = seed, .head = NONE};
    return STATUS_OK;
}

Status weights_open(const Source *source, const Graph *graph, uint64_t seed, WeightReader **reader,
                    Error *error) {
    TRY(weights_random(graph, seed, reader, error));
    Status status = open_files(*reader, source, error);
    if (status != STATUS_OK) {
        weights_close(*reader);
        *reader = NULL;
    }
    return status;
}

// A tied head's copy is compared as it is read, so that a rank still touches only its shard.
static Status compare_head_copy(const WeightReader *reader, Range elements, const float *values,
                                Error *error) {
    float copy[COMPARE_CHUNK];
    for (int64_t begin = elements.begin; begin < elements.end; begin += COMPARE_CHUNK) {
        Range part = {begin, size_min(begin + COMPARE_CHUNK, elements.end)};
        TRY(tensors_read(&reader->files, reader->head_copy, part, copy, error));
        for (int64_t i = 0; i < range_size(part); i++)
            if (copy[i] != values[begin - elements.begin + i])
                return FAIL(error, STATUS_BAD_INPUT,
                            "%s: tensor " HEAD_NAME " differs from %s, though the config ties "
                            "them; set \"tie_word_embeddings\" to false in config.json",
                            tensors_path(&reader->files, reader->head_copy),
                            reader->stored[reader->head]->name);
    }
    return STATUS_OK;
}

Status weights_read(const WeightReader *reader, int32_t parameter, Range elements, float *out,
                    Error *error) {
    if (!reader->stored || !reader->stored[parameter]) {
        initial_values(&reader->graph->parameters.items[parameter], reader->seed, elements, out);
        return STATUS_OK;
    }
    const StoredTensor *tensor = reader->stored[parameter];
    TRY(tensors_read(&reader->files, tensor, elements, out, error));
    for (int64_t i = 0; i < range_size(elements); i++)
        if (!isfinite(out[i]))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: tensor %s holds %s at element %" PRId64
                        "; the file is damaged, or comes from a run that diverged",
                        tensors_path(&reader->files, tensor), tensor->name,
                        isnan(out[i]) ? "NaN" : "infinity", elements.begin + i);
    if (parameter == reader->head && reader->head_copy)
        return compare_head_copy(reader, elements, out, error);
    return STATUS_OK;
}

Status weights_fingerprint(const WeightReader *reader, uint64_t *fingerprint, Error *error) {
    enum { WINDOW = 1024, WINDOWS = 3 }; // the start, the middle and the end
    *fingerprint = 0;
    for (int32_t index = 0; index < reader->graph->parameters.count; index++) {
        const Parameter *parameter = &reader->graph->parameters.items[index];
        int64_t size = size_min(WINDOW, parameter_elements(parameter));
        for (int64_t window = 0; !parameter->in_adapter && window < WINDOWS; window++) {
            float values[WINDOW];
            int64_t begin = (parameter_elements(parameter) - size) * window / (WINDOWS - 1);
            TRY(weights_read(reader, index, (Range){begin, begin + size}, values, error));
            *fingerprint =
                XXH3_64bits_withSeed(values, (size_t)size * sizeof *values, *fingerprint);
        }
    }
    return STATUS_OK;
}

DataType weights_type(const WeightReader *reader) {
    int64_t elements[TYPE_FP16 + 1] = {0};
    DataType commonest = TYPE_FP32;
    for (int32_t parameter = 0; reader->stored && parameter < reader->graph->parameters.count;
         parameter++) {
        const StoredTensor *tensor = reader->stored[parameter];
        if (!tensor)
            continue;
        elements[tensor->type] += tensor->elements;
        if (elements[tensor->type] > elements[commonest])
            commonest = tensor->type;
    }
    return commonest;
}

DataType weights_frozen_type(const WeightReader *reader) {
    const Graph *graph = reader->graph;
    const StoredTensor *previous = NULL;
    for (int32_t parameter = 0; reader->stored && parameter < graph->parameters.count;
         parameter++) {
        if (!parameter_is_frozen(graph, parameter))
            continue;
        if (previous && reader->stored[parameter]->type != previous->type)
            return TYPE_FP32;
        previous = reader->stored[parameter];
    }
    return previous ? previous->type : TYPE_FP32;
}

void weights_close(WeightReader *reader) {
    if (reader)
        tensors_close(&reader->files);
    free(reader);
}
