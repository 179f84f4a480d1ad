// Lays a step out in rows, gives each rank a run of them, and cuts that run into micro-batches. The
// sides of a pair stay together, so that its loss needs no other micro-batch.
#include "data/loader.h"

#include "base/size.h"
#include "data/batch.h"
#include "data/first_rows.h"
#include "data/packing.h"
#include "data/references.h"

typedef struct {
    const MixedSource *source;
    int64_t row;
} SourceRow;

struct Loader {
    Pool pool;
    Mixture data;
    LoaderOptions options;
    int32_t sides;
    Sampler samplers[MAX_SOURCES];
    RowRuns runs;    // that a lone source's sampler stands for; none if they are its own rows
    SourceRow *rows; // at each place in the current step
    Packing packing; // of those
    Range own_rows;  // this rank's among the packing's rows
    BatchBuilder batch;
};

Status loader_create(Loader **loader, const Mixture *data, const LoaderOptions *options,
                     Error *error) {
    DatasetFacts facts = mixture_facts(data);
    int64_t rows = options->row_limit > 0 ? size_min(options->row_limit, facts.rows) : facts.rows;
    int64_t step_rows = data->weighted ? options->batch_size : size_min(options->batch_size, rows);
    int64_t micro_batch_rows = size_min(options->micro_batch, divide_up(step_rows, options->ranks));
    int32_t sides = objective_sides(facts.objective);
    int64_t longest = (int64_t)sides * facts.longest_row;
    int32_t packed_length =
        facts.examples ? (int32_t)size_min(options->packed_length, step_rows * longest) : 0;

    Loader made = {.data = *data, .options = *options, .sides = sides};
    made.options.packed_length = packed_length;
    for (int32_t i = 0; i < data->count; i++)
        made.samplers[i] =
            (Sampler){data->weighted ? dataset_facts(data->sources[i].dataset).rows : rows,
                      options->shuffle && !facts.endless, options->seed};
    made.rows = POOL_NEW(&made.pool, SourceRow, step_rows);
    packing_init(&made.packing, &made.pool, step_rows, options->ranks, error);
    batch_reserve(&made.batch, &made.pool, micro_batch_rows, size_max(longest, packed_length),
                  error);
    Status status =
        options->from_each_file && rows < facts.rows && !facts.endless
            ? first_rows_choose(&made.pool, data->sources[0].dataset, rows, &made.runs, error)
            : STATUS_OK;
    *loader = made.pool.failed || status != STATUS_OK ? NULL : POOL_NEW(&made.pool, Loader, 1);
    if (!*loader) {
        pool_free(&made.pool);
        return status == STATUS_OK ? FAIL_NO_MEMORY(error) : status;
    }
    **loader = made;
    return STATUS_OK;
}

void loader_free(Loader *loader) {
    if (loader)
        pool_free(&loader->pool);
}

int64_t loader_steps_per_epoch(const Loader *loader) {
    return divide_up(loader->samplers[0].rows, loader->options.batch_size);
}

static int64_t dataset_row(const Loader *loader, int64_t row) {
    return loader->runs.count > 0 ? first_rows_at(loader->runs, row) : row;
}

Status loader_has_target(const Loader *loader, bool *found, Error *error) {
    RowShape shape = {0, 0};
    for (int64_t row = 0; row < loader->samplers[0].rows && shape.targets == 0; row++)
        TRY(dataset_row_shape(loader->data.sources[0].dataset, dataset_row(loader, row), &shape,
                              error));
    *found = shape.targets > 0;
    return STATUS_OK;
}

static Status take_row(const Loader *loader, DataPlace *from, SourceRow *taken, RowShape *shape,
                       Error *error) {
    int32_t source = mixture_choose(&loader->data, from);
    const Sampler *sampler = &loader->samplers[source];
    SourcePlace *place = &from->sources[source];
    *taken = (SourceRow){&loader->data.sources[source],
                         dataset_row(loader, sampler_row(sampler, place->next))};
    TRY(dataset_row_shape(taken->source->dataset, taken->row, shape, error));
    place->rows++;
    place->tokens += shape->targets;
    if (++place->next.row == sampler->rows)
        place->next = (DataPosition){place->next.epoch + 1, 0};
    return STATUS_OK;
}

// The first ranks take one more row each when the rows do not divide.
static int64_t first_row(int64_t rows, int64_t rank, int64_t ranks) {
    return rank * (rows / ranks) + size_min(rank, rows % ranks);
}

Status loader_begin_step(Loader *loader, DataPlace *place, StepData *step, Error *error) {
    const LoaderOptions *options = &loader->options;
    Packing *packing = &loader->packing;
    int64_t left = loader->samplers[0].rows - place->sources[0].next.row;
    int32_t count =
        loader->data.weighted ? options->batch_size : (int32_t)size_min(options->batch_size, left);
    int64_t targets = 0, positions = 0;
    for (int32_t index = 0; index < count; index++) {
        RowShape shape;
        TRY(take_row(loader, place, &loader->rows[index], &shape, error));
        packing->examples[index].length = shape.length;
        targets += shape.targets;
        positions += shape.length;
    }
    if (options->packed_length > 0)
        packing_pack(packing, count, options->packed_length);
    else
        packing_keep_apart(packing, count);

    int64_t rows = packing->row_count;
    loader->own_rows = (Range){first_row(rows, options->rank, options->ranks),
                               first_row(rows, options->rank + 1, options->ranks)};
    *step = (StepData){
        .rows = count,
        .micro_batches = (int32_t)divide_up(divide_up(rows, options->ranks), options->micro_batch),
        .targets = targets,
        .positions = positions,
    };
    return STATUS_OK;
}

float *loader_margin(const Loader *loader, int32_t place) {
    return &loader->rows[place].source->margins[loader->rows[place].row];
}

static Status add_side(Loader *loader, int32_t place, int32_t side, Error *error) {
    SourceRow row = loader->rows[place];
    RowTokens tokens;
    TRY(dataset_read_tokens(row.source->dataset, row.row, side, &tokens, error));
    Slot *slots = batch_add_example(&loader->batch, tokens.ids, tokens.labels + 1,
                                    tokens.shape.length, place * loader->sides + side);
    for (int32_t at = 0; side == 1 && at < tokens.shape.length; at++)
        slots[at].weight = -1;
    if (side == 0 && row.source->margins) {
        float margin = *loader_margin(loader, place);
        slots[0].reference = margin_is_known(margin) ? margin : NAN;
    }
    return STATUS_OK;
}

static Status add_row(Loader *loader, PackedRow row, Error *error) {
    const PackedExample *examples = loader->packing.examples;
    for (int32_t place = row.first; place != NO_EXAMPLE; place = examples[place].next)
        for (int32_t side = 0; side < loader->sides; side++)
            TRY(add_side(loader, place, side, error));
    batch_end_row(&loader->batch);
    return STATUS_OK;
}

Status loader_fill(Loader *loader, int32_t micro_batch, Batch *batch, Error *error) {
    const PackedRow *rows = loader->packing.rows;
    int64_t most_rows = loader->options.micro_batch;
    int64_t first = loader->own_rows.begin + most_rows * micro_batch;
    int64_t end = size_min(first + most_rows, loader->own_rows.end);
    Status status = STATUS_OK;
    for (int64_t row = first; row < end && status == STATUS_OK; row++)
        if (rows[row].length > 0)
            status = add_row(loader, rows[row], error);
    *batch = batch_finish(&loader->batch);
    return status;
}
