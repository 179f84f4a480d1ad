// An engine's plan as a JSON object, for `plan --json` and the library.
#pragma once

#include "engine/engine.h"

// `chosen` are the options to list. NULL when memory runs out.
json_t *plan_to_json(const Engine *engine, const Options *chosen);
