// Multimodal wrappers, whose text side is trained. In memory such a model's config is its
// "text_config", with the rest of the file in one more field, so all else reads it as any other.
#pragma once

#include "model/family.h"

#define WRAPPER_TYPES "gemma3, gemma4 and mistral3"
#define WRAPPED_ROOT "model.language_model"

typedef struct {
    const char *model_type;
    const char *text_types[4]; // the default first, and NULL last
    Classes classes;
    const Renaming *renamings;    // as in Graph
    const char *other_modules[5]; // as in Graph.carried, and NULL last
} Wrapper;

// The files of a wrapper's processor, and NULL last.
extern const char *const processor_file_names[];

// Gives the wrapper of a config in memory, or NULL.
const Wrapper *wrapper_of(const json_t *config);

// Says whether a module, by its whole name, is in a part of any wrapper that is not trained.
bool wrapper_carries(const char *module);

// These turn the file's object into the config in memory, and back. Others stay as they are.
Status wrapper_unwrap(Source *source, Error *error);
Status wrapper_wrap(json_t **config, Error *error);

// Leaves the text model alone, for a run from random weights, which has no other to carry over.
Status wrapper_drop(json_t *config, Error *error);
