// Prints an engine's plan for people, on standard output.
#pragma once

#include "engine/engine.h"

void plan_text_summary(const Engine *engine);              // a few lines, before training
void plan_text_saves(const Engine *engine);                // if the run saves on its way
void plan_text_table(const Engine *engine, int64_t steps); // the run's, or AUTO
