// Chooses the rows that --eval-rows takes: the first of each file, in shares as equal as the files'
// lengths allow.
#pragma once

#include "base/size.h"
#include "data/dataset.h"

typedef ARRAY(Range) RowRuns;

// Shortens the runs until they hold at most `count` rows.
void first_rows_divide(RowRuns runs, int64_t count);

// The runs hold `count` rows, which must be fewer than the dataset has.
Status first_rows_choose(Pool *pool, const Dataset *dataset, int64_t count, RowRuns *runs,
                         Error *error);

int64_t first_rows_at(RowRuns runs, int64_t place);
