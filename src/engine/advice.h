// When no plan fits, finds the options that would make one fit. The planner never takes one that
// changes the result.
#pragma once

#include "engine/engine.h"

// Says whether the engine would have a plan with these options and this graph in place of its own,
// and how many bytes a rank would offload.
typedef bool WouldFit(const Engine *engine, const Options *options, const Graph *graph,
                      int64_t length, int64_t *offloaded);

// Writes a sentence with each least set of them that fits, and what they change; or "" if none
// does. Not collective.
void advice_write(const Engine *engine, int64_t length, WouldFit *would_fit, char *out,
                  size_t capacity);
