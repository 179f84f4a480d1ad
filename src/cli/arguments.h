// A command's arguments as options.
#pragma once

#include "options/options.h"

// `arguments` follow the command's name and end with NULL. Any --config is read first, wherever it
// stands, so that flags override it. Trainer's flags are left for aliases_apply.
Status arguments_parse(Options *options, char *const *arguments, Error *error);
