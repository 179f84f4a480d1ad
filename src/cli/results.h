// Writes a command's result to standard output, and notices if that fails.
#pragma once

#include "base/error.h"

#include <jansson.h>

Status result_print_json(json_t *object,
                         Error *error); // releases it; NULL means that memory ran out
Status result_flush(Error *error);      // fails if any of the output could not be written
