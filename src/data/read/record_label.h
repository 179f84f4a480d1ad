// Reads the label of a row for --objective classify, alike in every format.
#pragma once

#include "data/read/cells.h"

// `names` is the list that a Parquet or Arrow file has for the column's numbers, or NULL.
Status record_read_label(Cells *row, const Cell *cell, const json_t *names, Label *label,
                         Error *error);
