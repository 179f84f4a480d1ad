// Writes a training engine's checkpoints and models, stamped so that only the same run's later work
// replaces them. When to do so is the caller's decision.
#pragma once

#include "engine/engine.h"

// Gives a started engine its id, from all that decides its weights: the `chosen` options, the
// model, the fingerprint of any `data`, and any run that it continues. Not collective.
Status engine_identify(Engine *engine, const Options *chosen, uint64_t data, const SavedRun *saved,
                       Error *error);

Author engine_author(const Engine *engine); // not collective

// As checkpoint_begin, for the engine's state or a copy of it. With `replaces`, the folder may hold
// an earlier checkpoint.
Status engine_begin_save(Engine *engine, ShardedState state, const char *folder, bool replaces,
                         const RunRecord *record, Save **save, Error *error);

// Collective. A whole save.
Status engine_save(Engine *engine, const char *folder, bool replaces, const RunRecord *record,
                   Error *error);

// Any of the folders may be NULL, as in Export.
typedef struct {
    const char *model, *adapter, *set_aside;
} ExportPlaces;

// Collective. Writes the engine's weights, or if `checkpoint` is not NULL, those of that checked
// checkpoint of the same run.
Status engine_export(Engine *engine, const Checkpoint *checkpoint, ExportPlaces places,
                     Error *error);
