// Says how much data there is, and what had to be cut or left out.
#pragma once

#include "cli/display.h"
#include "data/dataset.h"

// A line that starts with `label` and ends with `ending`, and one for each thing worth knowing.
void data_summary_show(Display *display, const char *label, const Dataset *dataset, int64_t seq_len,
                       const char *ending);
