// Finds each file's rows by bisection, and then the largest share that all can have.
#include "data/first_rows.h"

static Status find_file_end(const Dataset *dataset, Range *run, Error *error) {
    int32_t file = 0, other = 0;
    TRY(dataset_row_file(dataset, run->begin, &file, error));
    run->end = dataset_facts(dataset).rows;
    for (int64_t least = run->begin + 1; least < run->end;) {
        int64_t middle = least + (run->end - least) / 2;
        TRY(dataset_row_file(dataset, middle, &other, error));
        if (other == file)
            least = middle + 1;
        else
            run->end = middle;
    }
    return STATUS_OK;
}

static int64_t count_taken(RowRuns runs, int64_t share) {
    int64_t taken = 0;
    for (int32_t i = 0; i < runs.count; i++)
        taken += size_min(range_size(runs.items[i]), share);
    return taken;
}

void first_rows_divide(RowRuns runs, int64_t count) {
    int64_t share = 0;
    for (int64_t most = count; share < most;) {
        int64_t middle = most - (most - share) / 2;
        if (count_taken(runs, middle) <= count)
            share = middle;
        else
            most = middle - 1;
    }
    // The rows that are left go to longer files at even distances.
    int64_t left = count - count_taken(runs, share);
    int64_t longer = count_taken(runs, share + 1) - count_taken(runs, share), seen = 0;
    for (Range *run = runs.items; run < runs.items + runs.count; run++)
        if (seen < longer && range_size(*run) > share) {
            run->end = run->begin + share + (seen * left % longer < left);
            seen++;
        }
}

Status first_rows_choose(Pool *pool, const Dataset *dataset, int64_t count, RowRuns *runs,
                         Error *error) {
    for (Range run = {0, 0}; run.begin < dataset_facts(dataset).rows; run.begin = run.end) {
        TRY(find_file_end(dataset, &run, error));
        if (!ARRAY_PUSH(pool, runs, run))
            return FAIL_NO_MEMORY(error);
    }
    first_rows_divide(*runs, count);
    return STATUS_OK;
}

int64_t first_rows_at(RowRuns runs, int64_t place) {
    const Range *run = runs.items;
    for (; place >= range_size(*run); run++)
        place -= range_size(*run);
    return run->begin + place;
}
