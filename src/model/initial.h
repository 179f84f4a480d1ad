// The values that a model trained from scratch starts with.
#pragma once

#include "base/size.h"
#include "graph/graph.h"

// Each value depends on the seed, the parameter's name and the element, and on nothing else.
void initial_values(const Parameter *parameter, uint64_t seed, Range elements, float *out);
