// Holds one adapter's factors, and adds B·A to any range of the parameter that it adapts.
#include "model/merger.h"

#include "base/pulse.h"

enum { MERGE_COLUMNS = 512 };

static Status read_whole(Merger *merger, int32_t parameter, float **values, Error *error) {
    const Export *request = merger->request;
    int64_t count = parameter_elements(&request->graph->parameters.items[parameter]);
    *values = POOL_NEW(&merger->pool, float, count);
    if (!*values)
        return FAIL_NO_MEMORY(error);
    for (int64_t begin = 0; begin < count; begin += EXPORT_CHUNK) {
        Range part = {begin, size_min(begin + EXPORT_CHUNK, count)};
        TRY(request->read(request->context, parameter, part, *values + begin, error));
    }
    return STATUS_OK;
}

static Status hold(Merger *merger, const Adapter *adapter, Error *error) {
    pool_free(&merger->pool);
    merger->adapter = NULL;
    float *b = NULL;
    TRY(read_whole(merger, adapter->a, &merger->a, error));
    TRY(read_whole(merger, adapter->b, &b, error));
    const Parameter *shape = &merger->request->graph->parameters.items[adapter->b];
    merger->b = POOL_NEW(&merger->pool, float, parameter_elements(shape));
    if (!merger->b)
        return FAIL_NO_MEMORY(error);
    for (int64_t row = 0; row < shape->rows; row++)
        for (int64_t column = 0; column < shape->columns; column++)
            merger->b[column * shape->rows + row] = b[row * shape->columns + column];
    merger->adapter = adapter;
    return STATUS_OK;
}

// B·A is summed before it is added to the weight, beside which its terms may be tiny.
static void add_update(const Merger *merger, Range elements, float *out) {
    const Graph *graph = merger->request->graph;
    const Adapter *adapter = merger->adapter;
    const Parameter *base = &graph->parameters.items[adapter->base];
    const float *by_row = adapter->inputs_first ? merger->a : merger->b;
    const float *by_column = adapter->inputs_first ? merger->b : merger->a;
    int64_t rank = adapter_rank(graph, adapter);
    float scale = (float)(adapter->alpha / (double)rank);
    for (int64_t at = elements.begin; at < elements.end;) {
        int64_t row = at / base->columns, column = at % base->columns;
        int64_t count =
            size_min(size_min(base->columns - column, elements.end - at), MERGE_COLUMNS);
        float update[MERGE_COLUMNS] = {0};
        for (int64_t k = 0; k < rank; k++) {
            float factor = by_row[k * base->rows + row];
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

Status merger_read(Merger *merger, int32_t parameter, Range elements, float *out, Error *error) {
    const Export *request = merger->request;
    TRY(request->read(request->context, parameter, elements, out, error));
    for (int32_t i = 0; i < request->graph->adapters.count; i++) {
        const Adapter *adapter = &request->graph->adapters.items[i];
        if (adapter->base != parameter)
            continue;
        if (adapter != merger->adapter)
            TRY(hold(merger, adapter, error));
        add_update(merger, elements, out);
    }
    return STATUS_OK;
}
