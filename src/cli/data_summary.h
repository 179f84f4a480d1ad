// Says how much data there is, and what had to be cut or left out.
#pragma once

#include "cli/display.h"
#include "data/mixture.h"

// A line that starts with `label` and ends with `ending`, and one for each source and each thing
// worth knowing. `rows` are those that will be taken, or 0 if that is not known.
void data_summary_show(Display *display, const char *label, const Mixture *data, int64_t seq_len,
                       const char *ending, int64_t rows);
