// Divides each step's rows among ranks and micro-batches, and reads this rank's. Every rank works
// out the same division alone. Evaluation takes loader_steps_per_epoch steps from the start.
#pragma once

#include "data/mixture.h"

typedef struct {
    int32_t batch_size;  // rows a step, over all ranks
    int32_t micro_batch; // most rows that a rank computes at once
    int32_t rank, ranks;
    bool shuffle;
    uint64_t seed;
    int64_t row_limit;     // use only a lone source's first rows; 0 for all
    bool from_each_file;   // and take those from the start of each file
    int32_t packed_length; // examples or pairs share rows this long at most; 0 for one a row
} LoaderOptions;

typedef struct Loader Loader;

// Borrows the sources' datasets. Nothing is allocated after this.
Status loader_create(Loader **loader, const Mixture *data, const LoaderOptions *options,
                     Error *error);
void loader_free(Loader *loader); // NULL is allowed

// These two are for a lone source.
int64_t loader_steps_per_epoch(const Loader *loader);
Status loader_has_target(const Loader *loader, bool *found, Error *error); // in any of its rows

// The same on every rank.
typedef struct {
    int32_t rows; // the data's, over all ranks; below the batch size only at an epoch's end
    int32_t micro_batches; // from 1 to ceil(ceil(batch_size / ranks) / micro_batch)
    int64_t targets;       // over all ranks
    int64_t positions;     // likewise: all that are computed, without padding
} StepData;

// Moves `place` on to the next step, or after a failure some of the way.
Status loader_begin_step(Loader *loader, DataPlace *place, StepData *step, Error *error);

// The reference margin of the pair at a place in the step last begun, in its source's `margins`.
float *loader_margin(const Loader *loader, int32_t place);

// A micro-batch of the step last begun: one slot of padding if this rank has no rows left for it,
// and after a failure the rows read so far. The slots last until the next call.
Status loader_fill(Loader *loader, int32_t micro_batch, Batch *batch, Error *error);
