// A base model may have markers, such as the end of a turn, that its training never met. Their
// rows are all alike, so no adapter can make the model tell them apart, or ever choose one.
#pragma once

#include "engine/engine.h"
#include "engine/feeding/datasets.h"

// For a planned engine that begins a run. With LoRA, it opens the data and the weights, and has the
// rows of such tokens trained where the data holds them. That takes a new plan. Collective.
Status untrained_tokens_train(Engine *engine, Datasets *datasets, Error *error);
