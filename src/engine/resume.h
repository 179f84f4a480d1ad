// Loads a checkpoint into an engine. The functions that can fail are collective, and all ranks get
// the same status.
#pragma once

#include "engine/engine.h"

// Reads only the manifest, in place of any earlier one; checkpoint_check reads the rest. Call
// saved_run_close whatever the status.
Status saved_run_open(SavedRun *saved, const World *world, const char *folder, Error *error);
void saved_run_close(SavedRun *saved); // also of a zeroed one

// For a checked checkpoint and a started engine. Sets the weights, the moments and the counters; an
// engine that scales its loss where the saved one did not, or the reverse, keeps its own scaler.
// After a failure the state may be half loaded.
Status engine_resume(Engine *engine, const SavedRun *saved, Error *error);
