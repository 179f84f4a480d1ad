// Writes an export's safetensors files.
#pragma once

#include "format/staged_folder.h"
#include "model/export.h"

// Writes the model with LoRA's adapters merged in, or for an `adapter` those alone, as PEFT does.
Status export_weights(const Export *request, bool adapter, const StagedFolder *staged,
                      Error *error);
