// Gives each rank a run of the step's rows, and each pass the next micro-batch of that run.
#include "data/loader.h"

#include "base/size.h"

struct Loader {
    Pool pool;
    Dataset *dataset;
    LoaderOptions options;
    Sampler sampler;
    Range share;   // this rank's places in the current step
    int64_t *rows; // the dataset's row at each place
    Slot *slots;
};

Status loader_create(Loader **loader, Dataset *dataset, const LoaderOptions *options,
                     Error *error) {
    DatasetFacts facts = dataset_facts(dataset);
    int64_t rows = options->row_limit > 0 ? size_min(options->row_limit, facts.rows) : facts.rows;
    int64_t step_rows = size_min(options->batch_size, rows);
    int64_t pass_rows = size_min(options->micro_batch, divide_up(step_rows, options->ranks));

    Pool pool = {0};
    *loader = POOL_NEW(&pool, Loader, 1);
    int64_t *places = POOL_NEW(&pool, int64_t, step_rows);
    Slot *slots = POOL_NEW(&pool, Slot, pass_rows * facts.longest_row);
    if (!*loader || !places || !slots) {
        pool_free(&pool);
        *loader = NULL;
        return FAIL_NO_MEMORY(error);
    }
    **loader = (Loader){
        .pool = pool,
        .dataset = dataset,
        .options = *options,
        .sampler = {rows, options->shuffle && !facts.endless, options->seed},
        .rows = places,
        .slots = slots,
    };
    return STATUS_OK;
}

void loader_free(Loader *loader) {
    if (loader)
        pool_free(&loader->pool);
}

int64_t loader_steps_per_epoch(const Loader *loader) {
    return divide_up(loader->sampler.rows, loader->options.batch_size);
}

static DataPosition wrap(const Loader *loader, DataPosition position) {
    return position.row < loader->sampler.rows ? position : (DataPosition){position.epoch + 1, 0};
}

// The first ranks take one more row each when the rows do not divide.
static int64_t first_place(int64_t rows, int64_t rank, int64_t ranks) {
    return rank * (rows / ranks) + size_min(rank, rows % ranks);
}

StepData loader_begin_step(Loader *loader, DataPosition position) {
    const LoaderOptions *options = &loader->options;
    position = wrap(loader, position);
    int64_t rows = size_min(options->batch_size, loader->sampler.rows - position.row);
    int64_t targets = 0;
    for (int64_t place = 0; place < rows; place++, position.row++) {
        loader->rows[place] = sampler_row(&loader->sampler, position);
        targets += dataset_row_shape(loader->dataset, loader->rows[place]).targets;
    }
    loader->share = (Range){first_place(rows, options->rank, options->ranks),
                            first_place(rows, options->rank + 1, options->ranks)};
    return (StepData){
        .rows = (int32_t)rows,
        .passes = (int32_t)divide_up(divide_up(rows, options->ranks), options->micro_batch),
        .targets = targets,
        .next = wrap(loader, position),
    };
}

Status loader_fill(Loader *loader, int32_t pass, Batch *batch, Error *error) {
    int64_t micro_batch = loader->options.micro_batch;
    int64_t first = loader->share.begin + pass * micro_batch;
    Range places = range_intersect(loader->share, (Range){first, first + micro_batch});

    int64_t rows = size_max(1, range_size(places));
    int64_t length = 1;
    for (int64_t place = places.begin; place < places.end; place++)
        length = size_max(length, dataset_row_shape(loader->dataset, loader->rows[place]).length);
    for (int64_t slot = 0; slot < rows * length; slot++)
        loader->slots[slot] = (Slot){.target = NO_TARGET};
    for (int64_t place = places.begin; place < places.end; place++)
        TRY(dataset_read_row(loader->dataset, loader->rows[place], (int32_t)place,
                             loader->slots + (place - places.begin) * length, error));
    *batch = (Batch){(int32_t)rows, (int32_t)length, loader->slots};
    return STATUS_OK;
}
