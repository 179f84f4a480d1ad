// Lists an export's tensors and streams them out. To merge, it holds one adapter's factors at a
// time, and adds B·A to each range of the parameter that they adapt.
#include "model/export_weights.h"

#include "base/listing.h"
#include "base/pulse.h"
#include "model/carried.h"
#include "model/expert_files.h"
#include "model/file_layout.h"
#include "model/score_head.h"
#include "model/weights.h"

enum { MERGE_COLUMNS = 512 };
static const int64_t DEFAULT_FILE_LIMIT = 5000000000;

// Where a tensor's elements begin in a parameter, which is NONE for one that is carried.
typedef struct {
    int32_t parameter;
    int64_t first;
} Slice;

typedef struct {
    const Export *request;
    Pool pool;
    ARRAY(NamedShape) tensors;
    ARRAY(Slice) slices;   // by tensor
    ARRAY(DataType) types; // likewise
    json_t *layout;        // or NULL
    TensorFiles carried;
    const Adapter *adapter; // the one that is held, or NULL
    Pool factors;
    float *a, *b; // [rank, in] and [rank, out], for each expert of a stack
} Writer;

static Status read_whole(Writer *writer, int32_t parameter, float **values, Error *error) {
    const Export *request = writer->request;
    int64_t count = parameter_elements(&request->graph->parameters.items[parameter]);
    *values = POOL_NEW(&writer->factors, float, count);
    if (!*values)
        return FAIL_NO_MEMORY(error);
    for (int64_t begin = 0; begin < count; begin += EXPORT_CHUNK) {
        Range part = {begin, size_min(begin + EXPORT_CHUNK, count)};
        TRY(request->read(request->context, parameter, part, *values + begin, error));
    }
    return STATUS_OK;
}

static Status hold(Writer *writer, const Adapter *adapter, Error *error) {
    pool_free(&writer->factors);
    writer->adapter = NULL;
    float *b = NULL;
    TRY(read_whole(writer, adapter->a, &writer->a, error));
    TRY(read_whole(writer, adapter->b, &b, error));
    const Parameter *shape = &writer->request->graph->parameters.items[adapter->b];
    writer->b = POOL_NEW(&writer->factors, float, parameter_elements(shape));
    if (!writer->b)
        return FAIL_NO_MEMORY(error);
    int64_t outputs = parameter_slice_rows(shape), rank = shape->columns;
    for (int64_t row = 0; row < shape->rows; row++)
        for (int64_t k = 0; k < rank; k++)
            writer->b[(row / outputs * rank + k) * outputs + row % outputs] = b[row * rank + k];
    writer->adapter = adapter;
    return STATUS_OK;
}

// B·A is summed before it is added to the weight, beside which its terms may be tiny.
static void add_update(const Writer *writer, Range elements, float *out) {
    const Graph *graph = writer->request->graph;
    const Adapter *adapter = writer->adapter;
    const Parameter *base = &graph->parameters.items[adapter->base];
    const float *by_row = adapter->inputs_first ? writer->a : writer->b;
    const float *by_column = adapter->inputs_first ? writer->b : writer->a;
    int64_t rank = adapter_rank(graph, adapter), rows = parameter_slice_rows(base);
    float scale = (float)(adapter->alpha / (double)rank);
    for (int64_t at = elements.begin; at < elements.end;) {
        int64_t row = at / base->columns, column = at % base->columns;
        int64_t count =
            size_min(size_min(base->columns - column, elements.end - at), MERGE_COLUMNS);
        float update[MERGE_COLUMNS] = {0};
        for (int64_t k = row / rows * rank; k < (row / rows + 1) * rank; k++) {
            float factor = by_row[k * rows + row % rows];
            const float *terms = by_column + k * base->columns + column;
#pragma omp simd
            for (int64_t i = 0; i < count; i++)
                update[i] += factor * terms[i];
        }
        for (int64_t i = 0; i < count; i++)
            out[at - elements.begin + i] += scale * update[i];
        at += count;
    }
    pulse_beat();
}

// Gives elements of the held B, in the order of adapter_stored_shape.
static void alternate_experts(const Writer *writer, Range elements, float *out) {
    const Parameter *b = &writer->request->graph->parameters.items[writer->adapter->b];
    int64_t experts = b->stack, rank = b->columns, outputs = parameter_slice_rows(b);
    for (int64_t at = elements.begin; at < elements.end; at++)
        out[at - elements.begin] =
            writer->b[(at % experts * rank + at / experts % rank) * outputs + at / experts / rank];
}

static Status put_chosen_rows(const Export *request, const TokenTable *table, Range elements,
                              float *out, Error *error) {
    int64_t width = request->graph->parameters.items[table->parameter].columns;
    for (int32_t row = 0; row < table->ids.count; row++) {
        int64_t begin = table->ids.items[row] * width;
        Range part = range_intersect(elements, (Range){begin, begin + width});
        if (range_size(part) > 0)
            TRY(request->read(request->context, table->chosen,
                              range_shift(part, row * width - begin),
                              out + (part.begin - elements.begin), error));
    }
    return STATUS_OK;
}

// Reads as Export.read does, with the parameter's chosen rows, or its adapter's scale·B·A.
static Status read_merged(void *context, int32_t tensor, Range elements, float *out, Error *error) {
    Writer *writer = context;
    int32_t parameter = writer->slices.items[tensor].parameter;
    elements = range_shift(elements, writer->slices.items[tensor].first);
    const Export *request = writer->request;
    TRY(request->read(request->context, parameter, elements, out, error));
    for (int32_t kind = 0; kind < graph_table_count(request->graph); kind++)
        if (request->graph->tables[kind].parameter == parameter)
            TRY(put_chosen_rows(request, &request->graph->tables[kind], elements, out, error));
    for (int32_t i = 0; i < request->graph->adapters.count; i++) {
        const Adapter *adapter = &request->graph->adapters.items[i];
        bool is_b = adapter->b == parameter &&
                    adapter_is_stacked_b(&request->graph->parameters.items[parameter]);
        if (adapter->base != parameter && !is_b)
            continue;
        if (adapter != writer->adapter)
            TRY(hold(writer, adapter, error));
        (is_b ? alternate_experts : add_update)(writer, elements, out);
    }
    return STATUS_OK;
}

static void list(Writer *writer, const char *prefix, const char *name, Shape shape, DataType type,
                 Slice slice) {
    ARRAY_PUSH(&writer->pool, &writer->tensors,
               (NamedShape){pool_format(&writer->pool, "%s%s", prefix, name), shape});
    ARRAY_PUSH(&writer->pool, &writer->slices, slice);
    ARRAY_PUSH(&writer->pool, &writer->types, type);
}

// PEFT names a tensor after its module, whatever the model's own files call it.
static void list_for_peft(Writer *writer, int32_t index) {
    const Parameter *parameter = &writer->request->graph->parameters.items[index];
    list(writer, PEFT_PREFIX, parameter->name, adapter_stored_shape(parameter), TYPE_FP32,
         (Slice){index, 0});
}

// Where transformers saves whole stacks in place of parts, it keeps the modules' names too.
static void list_parameter(Writer *writer, int32_t index, DataType type) {
    const Graph *graph = writer->request->graph;
    const Parameter *parameter = &graph->parameters.items[index];
    bool stacked = layout_has_stacks(writer->layout);
    int32_t parts = stacked ? 0 : expert_part_count(parameter);
    for (int32_t part = 0; part < parts; part++)
        list(writer, "", expert_part_name(graph, parameter, part).text,
             expert_part_shape(parameter), type,
             (Slice){index, parameter_elements(parameter) / parts * part});
    StoredName stored = parameter_stored_name(graph, parameter->name);
    if (parts == 0)
        list(writer, "", stacked ? parameter->name : stored.text, parameter_shape(parameter), type,
             (Slice){index, 0});
}

// Where a table has chosen rows, PEFT knows the table itself by another name.
static void list_table(Writer *writer, const TokenTable *table) {
    const Graph *graph = writer->request->graph;
    if (table->chosen != NONE)
        list_for_peft(writer, table->chosen);
    if (!graph->adapter_has_tables)
        return;
    list_for_peft(writer, table->parameter);
    if (table->chosen == NONE || writer->pool.failed)
        return;
    const char **name = &writer->tensors.items[writer->tensors.count - 1].name;
    *name =
        pool_format(&writer->pool, "%.*s." CHOSEN_BASE, (int)(strrchr(*name, '.') - *name), *name);
}

// Two files of the description are for this writer alone, and mean nothing to loaders.
static Status take_own_files(Writer *writer, const char *folder, Error *error) {
    char path[PATH_MAX];
    TRY(json_read_if_present(folder, LAYOUT_FILE, 64 * MIB, &writer->layout, error));
    TRY(listed_file_remove(folder, LAYOUT_FILE, error));
    TRY(path_join(path, folder, CARRIED_FILE, error));
    if (!path_exists(path))
        return STATUS_OK;
    TRY(tensors_open_file(&writer->carried, path, error));
    return listed_file_remove(folder, CARRIED_FILE, error);
}

// Lists the carried tensors whose elements have this many bytes.
static void list_carried(Writer *writer, int64_t size) {
    for (int32_t i = 0; i < writer->carried.tensors.count; i++) {
        const StoredTensor *tensor = &writer->carried.tensors.items[i];
        if (size_max(range_size(tensor->bytes) / size_max(tensor->elements, 1), 1) != size)
            continue;
        list(writer, "", tensor->name, tensor->shape, tensor->type, (Slice){NONE, 0});
    }
}

// Wider types come first, so that every tensor is aligned.
static void list_model(Writer *writer) {
    const Graph *graph = writer->request->graph;
    for (int64_t size = sizeof(double); size > 0; size--) {
        for (int32_t i = 0; i < graph->parameters.count; i++) {
            const Parameter *parameter = &graph->parameters.items[i];
            DataType type =
                layout_has_in_fp32(writer->layout, parameter) ? TYPE_FP32 : writer->request->type;
            if (!parameter->in_adapter && size == type_size(type))
                list_parameter(writer, i, type);
        }
        list_carried(writer, size);
    }
}

// A model's tensors are its own parameters, and those that it carries. An adapter's are each A and
// its B, then its tables' and any score head.
static Status write_listed(Writer *writer, bool adapter, const StagedFolder *staged, Error *error) {
    const Export *request = writer->request;
    const Graph *graph = request->graph;
    TRY(take_own_files(writer, staged->path, error));
    if (!adapter)
        list_model(writer);
    for (int32_t i = 0; adapter && i < graph->adapters.count; i++) {
        list_for_peft(writer, graph->adapters.items[i].a);
        list_for_peft(writer, graph->adapters.items[i].b);
    }
    for (int32_t kind = 0; adapter && kind < graph_table_count(graph); kind++)
        list_table(writer, &graph->tables[kind]);
    if (adapter && score_head_parameter(graph) != NONE)
        list_for_peft(writer, score_head_parameter(graph));
    TRY(POOL_STATUS(&writer->pool, error));
    TensorStream stream = {
        .tensors = writer->tensors.items,
        .count = writer->tensors.count,
        .types = writer->types.items,
        .copied = &writer->carried,
        .read = read_merged,
        .context = writer,
        .progress = request->progress,
        .task = adapter ? "saving the adapter" : "saving the model",
    };
    int64_t limit = request->file_limit ? request->file_limit : DEFAULT_FILE_LIMIT;
    if (!adapter)
        return tensors_write_folder(&stream, staged->path, limit, staged->checksums, error);
    char path[PATH_MAX];
    TRY(path_join(path, staged->path, ADAPTER_TENSORS_FILE, error));
    return tensors_write_file(&stream, path, &(Digest){0}, error);
}

Status export_weights(const Export *request, bool adapter, const StagedFolder *staged,
                      Error *error) {
    Writer writer = {.request = request};
    Status status = write_listed(&writer, adapter, staged, error);
    tensors_close(&writer.carried);
    json_decref(writer.layout);
    pool_free(&writer.factors);
    pool_free(&writer.pool);
    return status;
}
