// The data as one source or several, and the source that each next row comes from.
#pragma once

#include "data/dataset.h"
#include "data/sampler.h"

enum { MAX_SOURCES = 256 };
#define MIXTURE_WEIGHT ((int64_t)1 << 40) // what the sources' weights add up to, but for rounding

typedef struct {
    const char *name; // its path, as it was typed
    Dataset *dataset;
    int64_t weight;
    float *margins; // by row, as data/references.h has them; NULL but for DPO
} MixedSource;

// Without weights there is one source to train on, and an epoch's last step may be short. With
// them, every step is full. Evaluation takes each source apart.
typedef struct {
    int32_t count; // 0 for no data
    bool weighted;
    MixedSource sources[MAX_SOURCES];
} Mixture;

// How far a source has been read.
typedef struct {
    DataPosition next;
    int64_t rows;   // taken since the weights were set
    int64_t tokens; // the targets of all that the run has taken
} SourcePlace;

// Where the next step starts, whatever the ranks and the batch size. A run starts at zeros.
typedef struct {
    SourcePlace sources[MAX_SOURCES];
} DataPlace;

Mixture mixture_of(Dataset *dataset);

// Takes one finite number for each source. None is negative, and some is positive.
void mixture_set_weights(Mixture *mixture, const double *weights);

// The source whose turn it is. Each source's rows then stay within one of its proportion.
int32_t mixture_choose(const Mixture *mixture, const DataPlace *place);

// Those of all the sources together: an epoch has as many rows as those with a weight have, and
// `examples` says whether any has them. Of the origins it gives only the date.
DatasetFacts mixture_facts(const Mixture *mixture);

double mixture_row_tokens(const Mixture *mixture); // the targets of an average full row
