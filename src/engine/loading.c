// A shard of NF4 may begin or end within a block, so a rank quantises every block that it has a
// byte of.
#include "engine/loading.h"

enum { CHUNK = 1 << 20, CHUNK_BLOCKS = CHUNK / NF4_BLOCK };

typedef struct {
    Engine *engine;
    WeightSource source;
    float *values; // a chunk's
    float *run;    // as many, from one row of a parameter that is transposed
    Nf4Block *blocks;
    int64_t blocks_before; // those of the earlier parameters in the group
} Loading;

static Status load_floats(const Loading *loading, int32_t index, Error *error) {
    Runtime *runtime = loading->engine->runtime;
    const Parameter *parameter = &loading->engine->model.graph.parameters.items[index];
    int32_t group = parameter->parameter_group;
    Range whole = {parameter->offset, parameter->offset + parameter_elements(parameter)};
    Range held = range_intersect(whole, runtime_held_range(runtime, group));
    for (int64_t begin = held.begin; begin < held.end; begin += CHUNK) {
        Range part = {begin, size_min(begin + CHUNK, held.end)};
        TRY(loading->source.read(loading->source.context, index,
                                 range_shift(part, -parameter->offset), loading->values, error));
        TRY(runtime_write_state(runtime, STATE_MASTER, group, part, loading->values, error));
    }
    return STATUS_OK;
}

// Reads elements of a parameter's transpose.
static Status read_transposed(const Loading *loading, int32_t index, Range elements, Error *error) {
    const Parameter *parameter = &loading->engine->model.graph.parameters.items[index];
    int64_t rows = parameter->rows;
    for (int64_t row = 0; row < rows; row++) {
        Range columns = {divide_up(size_max(0, elements.begin - row), rows),
                         divide_up(size_max(0, elements.end - row), rows)};
        if (range_size(columns) > 0)
            TRY(loading->source.read(loading->source.context, index,
                                     range_shift(columns, row * parameter->columns), loading->run,
                                     error));
        for (int64_t column = columns.begin; column < columns.end; column++)
            loading->values[column * rows + row - elements.begin] =
                loading->run[column - columns.begin];
    }
    return STATUS_OK;
}

static Status load_quantized(Loading *loading, int32_t index, Error *error) {
    const int64_t block_bytes = sizeof(Nf4Block);
    const Engine *engine = loading->engine;
    const Graph *graph = &engine->model.graph;
    const Parameter *parameter = &graph->parameters.items[index];
    int32_t group = parameter->parameter_group;
    int64_t size = type_size(engine->planning.plan.options.precision);
    int64_t count = parameter_elements(parameter), blocks = nf4_block_count(count);
    int64_t first = parameter->offset == 0 ? 0 : loading->blocks_before;
    loading->blocks_before = first + blocks;

    Range held = runtime_held_range(engine->runtime, group); // and then its bytes
    held = range_intersect((Range){held.begin * size, held.end * size},
                           (Range){first * block_bytes, (first + blocks) * block_bytes});
    for (int64_t at = held.begin; at < held.end;) {
        Range own = {at / block_bytes, divide_up(held.end, block_bytes)};
        own.end = size_min(own.end, own.begin + CHUNK_BLOCKS);
        Range elements = {(own.begin - first) * NF4_BLOCK,
                          size_min((own.end - first) * NF4_BLOCK, count)};
        TRY(graph->parameter_groups.items[group].transposed
                ? read_transposed(loading, index, elements, error)
                : loading->source.read(loading->source.context, index, elements, loading->values,
                                       error));
        nf4_quantize(loading->blocks, loading->values, range_size(elements));
        int64_t end = size_min(held.end, own.end * block_bytes);
        TRY(runtime_write_quantized(engine->runtime, group, (Range){at / size, end / size},
                                    (char *)loading->blocks + at % block_bytes, error));
        at = end;
    }
    return STATUS_OK;
}

Status engine_load(Engine *engine, WeightSource source, Loaded which, Error *error) {
    const Graph *graph = &engine->model.graph;
    Pool pool = {0};
    Loading loading = {engine,
                       source,
                       POOL_NEW(&pool, float, CHUNK),
                       POOL_NEW(&pool, float, CHUNK),
                       POOL_NEW(&pool, Nf4Block, CHUNK_BLOCKS),
                       0};
    Status status = POOL_STATUS(&pool, error);
    for (int32_t i = 0; i < graph->parameters.count && status == STATUS_OK; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        if (which == LOAD_FROZEN && !plan_unit_of(&engine->planning.plan, parameter)->frozen)
            continue;
        bool quantized = graph->parameter_groups.items[parameter->parameter_group].quantized;
        status = quantized ? load_quantized(&loading, i, error) : load_floats(&loading, i, error);
        progress_advance(engine->progress, "Loading weights", PROGRESS_ITEMS, i + 1,
                         graph->parameters.count);
    }
    pool_free(&pool);
    return world_agree(engine->world, status, error);
}
