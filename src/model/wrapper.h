// Multimodal wrappers, whose text side is trained. In memory such a model's config is its
// "text_config", with the rest of the file in one more field, so all else reads it as any other.
#pragma once

#include "format/safetensors.h"
#include "model/family.h"

#define WRAPPER_TYPES "gemma3, gemma4, mistral3, qwen3_5 and qwen3_5_moe"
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

// A text model's names begin with "model.", and the same ones in a wrapper with WRAPPED_ROOT. Files
// and adapters of either serve both. This gives what follows that root, or NULL if there is none.
const char *name_below_root(const char *name);

// Finds `prefix` and `name` under either root.
const StoredTensor *find_under_roots(const TensorFiles *files, const char *prefix,
                                     const char *name);

// These turn the file's object into the config in memory, and back. Others stay as they are.
Status wrapper_unwrap(Source *source, Error *error);
Status wrapper_wrap(json_t **config, Error *error);

// Leaves the text model alone, for a run from random weights, which has no other to carry over.
Status wrapper_drop(json_t *config, Error *error);
