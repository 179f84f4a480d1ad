// Writes LoRA's adapters as PEFT's files.
#pragma once

#include "model/export.h"

// Writes adapter_config.json and adapter_model.safetensors into a folder that exists.
Status adapter_write(const Export *request, const char *folder, Error *error);
