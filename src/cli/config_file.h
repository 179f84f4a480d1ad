// Reads --config: a JSON object of options and of Trainer's flags.
#pragma once

#include "cli/arguments.h"

// A null restores an option's default. `path` must last as long as the arguments.
Status config_file_read(Arguments *arguments, const char *path, Error *error);
