// Pairs each of a graph's parameters with a tensor of the model's files or an adapter's, and reads
// from those.
#include "model/weights.h"

#include "base/pulse.h"
#include "base/text.h"
#include "model/carried.h"
#include "model/expert_files.h"
#include "model/family.h"
#include "model/initial.h"
#include "model/score_head.h"
#include "model/wrapper.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#define HEAD_NAME "lm_head.weight"

enum { COMPARE_CHUNK = 8192 };

struct WeightReader {
    const Graph *graph;
    WeightAdditions additions;
    TensorFiles files;
    const StoredTensor **stored; // by parameter, except adapters'; NULL for random weights
    const SplitStack **splits;   // likewise; NULL for one that is a single tensor
    int32_t head;                // the parameter that lm_head reads; NONE if it is dropped
    int32_t optional;            // a score head that starts at random if the files lack it, or NONE
    const StoredTensor *head_copy; // the head's own tensor, if it is tied and stored all the same
    float *means[TABLE_COUNT];     // of the stored rows of a table that has grown
};

// Gives the first kind of table that the parameter is, or has the chosen rows of; or NONE.
static int32_t table_of(const Graph *graph, int32_t parameter) {
    for (int32_t kind = 0; kind < TABLE_COUNT; kind++)
        if (parameter == graph->tables[kind].parameter || parameter == graph->tables[kind].chosen)
            return kind;
    return NONE;
}

StoredName parameter_stored_name(const Graph *graph, const char *name) {
    Renaming found = {"", ""};
    const char *place = name;
    for (const Renaming *renaming = graph->renamings; renaming && renaming->name; renaming++) {
        const char *at = strstr(name, renaming->name);
        if (at && (at == name || *at == '.')) {
            found = *renaming;
            place = at;
        }
    }
    StoredName stored;
    snprintf(stored.text, sizeof stored.text, "%.*s%s%s", (int)(place - name), name, found.stored,
             place + strlen(found.name));
    return stored;
}

// A model saved without its head, as the original GPT-2 was, lacks the first part of each name.
const StoredTensor *stored_find(const TensorFiles *files, const char *name) {
    const StoredTensor *tensor = find_under_roots(files, "", name);
    return tensor || !strchr(name, '.') ? tensor : tensors_find(files, strchr(name, '.') + 1);
}

static const StoredTensor *find_named(const WeightReader *reader, const char *name) {
    const StoredTensor *tensor =
        stored_find(&reader->files, parameter_stored_name(reader->graph, name).text);
    return tensor ? tensor : stored_find(&reader->files, name);
}

// Of two tied tensors a file may hold either, or both.
static const StoredTensor *find_stored(const WeightReader *reader, int32_t parameter) {
    const char *name = reader->graph->parameters.items[parameter].name;
    const StoredTensor *tensor = find_named(reader, name);
    if (!tensor && parameter == reader->head)
        tensor = find_named(reader, HEAD_NAME);
    return tensor;
}

// Carried tensors, and the constants that older versions of transformers saved. The leading dots
// spare c_attn.bias.
static bool is_unread(const Graph *graph, const char *name) {
    static const char *const endings[] = {".attn.bias", ".attn.masked_bias", ".attention.bias",
                                          ".attention.masked_bias", ".rotary_emb.inv_freq"};
    for (int32_t i = 0; i < COUNT_OF(endings); i++)
        if (text_ends_with(name, endings[i]))
            return true;
    return carried_includes(graph, name);
}

static Status check_types(const TensorFiles *files, const Graph *graph, Error *error) {
    for (int32_t i = 0; i < files->tensors.count; i++) {
        const StoredTensor *tensor = &files->tensors.items[i];
        if (!tensor->readable && !is_unread(graph, tensor->name) && !is_mxfp4_name(tensor->name))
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
    int64_t stack = parameter->stack;
    if (stack)
        return parameter->rows ? (Shape){3, {stack, parameter->rows / stack, parameter->columns}}
                               : (Shape){2, {stack, parameter->columns / stack}};
    return parameter->rows ? (Shape){2, {parameter->rows, parameter->columns}}
                           : (Shape){1, {parameter->columns}};
}

Status stored_check_shape(const TensorFiles *files, const StoredTensor *tensor, Shape wanted,
                          Error *error) {
    if (shapes_are_equal(tensor->shape, wanted))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s: tensor %s has shape [%s], but config.json calls for [%s]",
                tensors_path(files, tensor), tensor->name, shape_text(tensor->shape).text,
                shape_text(wanted).text);
}

static Status check_shape(const WeightReader *reader, int32_t parameter, const StoredTensor *tensor,
                          Error *error) {
    Shape wanted = parameter_shape(&reader->graph->parameters.items[parameter]);
    if (table_of(reader->graph, parameter) != NONE && reader->additions.stored_vocabulary > 0)
        wanted.sizes[0] = reader->additions.stored_vocabulary;
    return stored_check_shape(&reader->files, tensor, wanted, error);
}

// Returns the first tensor that no parameter uses, or NULL.
static const StoredTensor *find_unknown(const WeightReader *reader, const bool *used) {
    for (int32_t i = 0; i < reader->files.tensors.count; i++) {
        const StoredTensor *tensor = &reader->files.tensors.items[i];
        if (!used[i] && tensor != reader->head_copy && !is_unread(reader->graph, tensor->name))
            return tensor;
    }
    return NULL;
}

static Status match_tensors(WeightReader *reader, const char *folder, Error *error) {
    TensorFiles *files = &reader->files;
    const Graph *graph = reader->graph;
    reader->stored = POOL_NEW(&files->pool, const StoredTensor *, graph->parameters.count);
    reader->splits = POOL_NEW(&files->pool, const SplitStack *, graph->parameters.count);
    bool *used = POOL_NEW(&files->pool, bool, files->tensors.count + 1);
    if (!reader->stored || !reader->splits || !used)
        return FAIL_NO_MEMORY(error);
    const char *missing = NULL;
    for (int32_t parameter = 0; parameter < graph->parameters.count; parameter++) {
        const Parameter *wanted = &graph->parameters.items[parameter];
        if (wanted->in_adapter)
            continue;
        const StoredTensor *tensor = reader->stored[parameter] = find_stored(reader, parameter);
        if (!tensor && wanted->stack)
            TRY(split_stack_find(files, graph, wanted, used, &reader->splits[parameter], error));
        if (reader->splits[parameter]) {
            reader->stored[parameter] = &reader->splits[parameter]->whole;
        } else if (tensor) {
            TRY(check_shape(reader, parameter, tensor, error));
            used[tensor - files->tensors.items] = true;
        } else if (!missing && parameter != reader->optional) {
            missing = wanted->name;
        }
    }
    const StoredTensor *head = find_named(reader, HEAD_NAME);
    if (head && reader->head == NONE) {
        used[head - files->tensors.items] = true;
    } else if (head && head != reader->stored[reader->head]) {
        TRY(check_shape(reader, reader->head, head, error));
        reader->head_copy = head;
    }
    const StoredTensor *unknown = find_unknown(reader, used);
    if (missing)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the weights in %s lack tensor %s, which config.json calls for%s%s", folder,
                    parameter_stored_name(graph, missing).text,
                    unknown ? ", and have the unknown tensor " : "", unknown ? unknown->name : "");
    if (unknown)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has the unknown tensor %s: the model that config.json describes has no "
                    "such parameter",
                    tensors_path(files, unknown), unknown->name);
    return STATUS_OK;
}

// Where a parameter's values lie.
typedef struct {
    const TensorFiles *files;
    const StoredTensor *tensor; // NULL for initial values
    const StoredTensor *copy;   // the same under a tied head's name, or NULL
    const SplitStack *split;    // what `tensor` stands for, or NULL
    const Parameter *stacked_b; // the parameter, if `tensor` is the B of an adapter on experts
} Origin;

static Origin origin_in_model(const WeightReader *reader, int32_t parameter) {
    return (Origin){&reader->files, reader->stored ? reader->stored[parameter] : NULL,
                    parameter == reader->head ? reader->head_copy : NULL,
                    .split = reader->splits ? reader->splits[parameter] : NULL};
}

static bool head_is_copy(const WeightReader *reader) {
    return reader->head != NONE && graph_ties_head(reader->graph);
}

// This is not for chosen rows, which may come from two places.
static Origin origin_of(const WeightReader *reader, int32_t parameter) {
    const Graph *graph = reader->graph;
    const AdapterFiles *adapter = reader->additions.adapter;
    const Parameter *shape = &graph->parameters.items[parameter];
    int32_t table = table_of(graph, parameter);
    if (adapter && shape->in_adapter)
        return (Origin){&adapter->files, adapter_find(adapter, shape),
                        .stacked_b = adapter_is_stacked_b(shape) ? shape : NULL};
    if (adapter && adapter->score && parameter == score_head_parameter(graph))
        return (Origin){&adapter->files, .tensor = adapter->score};
    if (adapter && table != NONE && adapter->tables[table].whole)
        return (Origin){&adapter->files, adapter->tables[table].whole,
                        .copy = head_is_copy(reader) ? adapter->tables[TABLE_HEAD].whole : NULL};
    return origin_in_model(reader, parameter);
}

// A tied head's copy is compared as it is read, so that a rank still touches only its shard.
static Status compare_copy(Origin origin, Range elements, const float *values, Error *error) {
    float copy[COMPARE_CHUNK];
    for (int64_t begin = elements.begin; begin < elements.end; begin += COMPARE_CHUNK) {
        Range part = {begin, size_min(begin + COMPARE_CHUNK, elements.end)};
        TRY(tensors_read(origin.files, origin.copy, part, copy, error));
        for (int64_t i = 0; i < range_size(part); i++)
            if (copy[i] != values[begin - elements.begin + i])
                return FAIL(error, STATUS_BAD_INPUT,
                            "%s: tensor %s differs from %s, though the config ties them; set "
                            "\"tie_word_embeddings\" to false in config.json",
                            tensors_path(origin.files, origin.copy), origin.copy->name,
                            origin.tensor->name);
    }
    return STATUS_OK;
}

static Status read_stored(Origin origin, Range elements, float *out, Error *error) {
    if (origin.split)
        TRY(split_stack_read(origin.files, origin.split, elements, out, error));
    else if (origin.stacked_b)
        TRY(adapter_read_stacked_b(origin.files, origin.tensor, origin.stacked_b, elements, out,
                                   error));
    else
        TRY(tensors_read(origin.files, origin.tensor, elements, out, error));
    for (int64_t i = 0; i < range_size(elements); i++)
        if (!isfinite(out[i]))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: tensor %s holds %s at element %" PRId64
                        "; the file is damaged, or comes from a run that diverged",
                        tensors_path(origin.files, origin.tensor), origin.tensor->name,
                        isnan(out[i]) ? "NaN" : "infinity", elements.begin + i);
    return origin.copy ? compare_copy(origin, elements, out, error) : STATUS_OK;
}

// The mean is rounded to the stored type, so that this still holds a frozen table exactly.
static Status find_mean(WeightReader *reader, TableKind kind, Error *error) {
    int32_t parameter = reader->graph->tables[kind].parameter;
    const Parameter *table = &reader->graph->parameters.items[parameter];
    Origin origin = origin_of(reader, parameter);
    if (!origin.tensor || origin.tensor->elements >= parameter_elements(table))
        return STATUS_OK;
    int64_t rows = origin.tensor->shape.sizes[0], width = table->columns;
    float *row = reader->means[kind] = POOL_NEW(&reader->files.pool, float, width);
    double *sums = POOL_NEW(&reader->files.pool, double, width);
    if (!row || !sums)
        return FAIL_NO_MEMORY(error);
    for (int64_t id = 0; id < rows; id++) {
        TRY(read_stored(origin, (Range){id * width, (id + 1) * width}, row, error));
        for (int64_t i = 0; i < width; i++)
            sums[i] += row[i];
        pulse_beat();
    }
    for (int64_t i = 0; i < width; i++) {
        float mean = (float)(sums[i] / (double)rows), stored = 0;
        floats_to_stored(&stored, &mean, origin.tensor->type, 1);
        floats_from_stored(row + i, &stored, origin.tensor->type, 1);
    }
    return STATUS_OK;
}

// transformers would read the file that this field names, in place of the usual ones.
static Status check_file_name(const Source *source, Error *error) {
    Fields fields = {source->config, source->config_name, .error = error};
    const char *usual = folder_has(source->folder, TENSORS_FILE) ? TENSORS_FILE : TENSORS_INDEX;
    if (strcmp(field_text(&fields, "transformers_weights", usual), usual) != 0)
        field_refuse(&fields, "transformers_weights",
                     "only %s is read; give that name to the file that you mean, and remove the "
                     "field",
                     usual);
    return fields.status;
}

// A score head takes the place of lm_head, which is dropped unless it is the embedding too.
static Status expect_score_head(WeightReader *reader, const Source *source, Error *error) {
    ModelFacts facts;
    Config config = {{source->config, source->config_name, .error = error}, .facts = &facts};
    TRY(model_read_config(source, &config, error));
    if (!facts.tied)
        reader->head = NONE;
    if (!score_head_is_stored(source->config))
        reader->optional = score_head_parameter(reader->graph);
    return STATUS_OK;
}

static Status open_files(WeightReader *reader, const Source *source, Error *error) {
    if (!source->has_weights)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s gives a model's shape but no weights; name the model's folder instead",
                    source->config_name);
    TRY(check_file_name(source, error));
    if (score_head_parameter(reader->graph) != NONE)
        TRY(expect_score_head(reader, source, error));
    TRY(tensors_open_folder(&reader->files, source->folder, error));
    TRY(check_types(&reader->files, reader->graph, error));
    TRY(match_tensors(reader, source->folder, error));
    TRY(find_mean(reader, TABLE_EMBEDDING, error));
    return graph_ties_head(reader->graph) ? STATUS_OK : find_mean(reader, TABLE_HEAD, error);
}

Status weights_random(const Graph *graph, uint64_t seed, WeightReader **reader, Error *error) {
    *reader = malloc(sizeof **reader);
    if (!*reader)
        return FAIL_NO_MEMORY(error);
    **reader = (WeightReader){.graph = graph,
                              .additions.seed = seed,
                              .head = graph->tables[TABLE_HEAD].parameter,
                              .optional = NONE};
    return STATUS_OK;
}

Status weights_open(const Source *source, const Graph *graph, WeightAdditions additions,
                    WeightReader **reader, Error *error) {
    TRY(weights_random(graph, additions.seed, reader, error));
    (*reader)->additions = additions;
    Status status = open_files(*reader, source, error);
    if (status != STATUS_OK) {
        weights_close(*reader);
        *reader = NULL;
    }
    return status;
}

static Status read_plain(const WeightReader *reader, int32_t parameter, Range elements, float *out,
                         Error *error) {
    const Parameter *shape = &reader->graph->parameters.items[parameter];
    Origin origin = origin_of(reader, parameter);
    if (!origin.tensor) {
        initial_values(shape, reader->additions.seed, elements, out);
        return STATUS_OK;
    }
    int64_t end = size_max(elements.begin, size_min(elements.end, origin.tensor->elements));
    for (int64_t at = end; at < elements.end; at++)
        out[at - elements.begin] =
            reader->means[table_of(reader->graph, parameter)][at % shape->columns];
    return end > elements.begin ? read_stored(origin, (Range){elements.begin, end}, out, error)
                                : STATUS_OK;
}

// A chosen row starts as the adapter has it, or else as the table does.
static Status read_chosen_row(const WeightReader *reader, TableKind kind, int32_t id, Range columns,
                              float *out, Error *error) {
    const Graph *graph = reader->graph;
    const AdapterFiles *adapter = reader->additions.adapter;
    int32_t table = graph->tables[kind].parameter;
    int64_t width = graph->parameters.items[table].columns;
    for (int32_t row = 0; adapter && row < adapter->tables[kind].ids.count; row++) {
        if (adapter->tables[kind].ids.items[row] != id)
            continue;
        Origin origin = {&adapter->files, adapter->tables[kind].chosen,
                         .copy = head_is_copy(reader) ? adapter->tables[TABLE_HEAD].chosen : NULL};
        return read_stored(origin, range_shift(columns, row * width), out, error);
    }
    return read_plain(reader, table, range_shift(columns, id * width), out, error);
}

Status weights_read(const WeightReader *reader, int32_t parameter, Range elements, float *out,
                    Error *error) {
    const Graph *graph = reader->graph;
    int32_t kind = table_of(graph, parameter);
    if (kind == NONE || parameter != graph->tables[kind].chosen)
        return read_plain(reader, parameter, elements, out, error);
    int64_t width = graph->parameters.items[parameter].columns;
    for (int64_t row = elements.begin / width; row * width < elements.end; row++) {
        Range part = range_intersect(elements, (Range){row * width, (row + 1) * width});
        TRY(read_chosen_row(reader, (TableKind)kind, graph->tables[kind].ids.items[row],
                            range_shift(part, -row * width), out + (part.begin - elements.begin),
                            error));
    }
    return STATUS_OK;
}

Status weights_fingerprint(const WeightReader *reader, uint64_t *fingerprint, Error *error) {
    enum { WINDOW = 1024, WINDOWS = 3 }; // the start, the middle and the end
    *fingerprint = 0;
    for (int32_t index = 0; index < reader->graph->parameters.count; index++) {
        Origin origin = origin_in_model(reader, index);
        for (int64_t window = 0; origin.tensor && window < WINDOWS; window++) {
            float values[WINDOW];
            int64_t size = size_min(WINDOW, origin.tensor->elements);
            int64_t begin = (origin.tensor->elements - size) * window / (WINDOWS - 1);
            TRY(read_stored(origin, (Range){begin, begin + size}, values, error));
            *fingerprint =
                XXH3_64bits_withSeed(values, (size_t)size * sizeof *values, *fingerprint);
        }
    }
    return STATUS_OK;
}

static Status read_as_source(void *reader, int32_t parameter, Range elements, float *out,
                             Error *error) {
    return weights_read(reader, parameter, elements, out, error);
}

WeightSource weights_source(WeightReader *reader) {
    return (WeightSource){read_as_source, reader};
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
        if (!parameter_is_frozen(graph, parameter) || graph->parameters.items[parameter].is_precise)
            continue;
        const StoredTensor *tensor = origin_of(reader, parameter).tensor;
        if (!tensor || (previous && tensor->type != previous->type))
            return TYPE_FP32;
        previous = tensor;
    }
    return previous ? previous->type : TYPE_FP32;
}

void weights_close(WeightReader *reader) {
    if (reader)
        tensors_close(&reader->files);
    free(reader);
}
