// The "post_processor" of a tokenizer.json, for the ids that it puts before a text and after it.
#pragma once

#include "base/pool.h"
#include "format/json.h"

Status post_processor_load(Pool *pool, Ids *prefix, Ids *suffix, Fields *root);
