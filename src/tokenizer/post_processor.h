// The "post_processor" of a tokenizer.json, for the ids that it puts before a text. What it puts
// after one is left out, because the end token goes there.
#pragma once

#include "base/pool.h"
#include "format/json.h"

Status post_processor_load(Pool *pool, Ids *prefix, Fields *root);
