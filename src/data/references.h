// DPO's reference for each pair: the starting model's log-probability of the chosen side, less that
// of the rejected one.
#pragma once

#include "base/pool.h"

#include <float.h>
#include <math.h>

// Both stand for a margin that has not been computed. They are finite, as all that is saved is.
#define MARGIN_UNKNOWN FLT_MAX
#define MARGIN_WANTED (-FLT_MAX) // the run will need it

static inline bool margin_is_known(float margin) {
    return fabsf(margin) < FLT_MAX;
}

// The margins of one source, by row. Its name follows from the rows' contents.
typedef struct {
    const char *name;
    int64_t rows;
    float *margins;
} ReferenceSet;

typedef ARRAY(ReferenceSet) References;
