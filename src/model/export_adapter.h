// Describes LoRA's adapters as PEFT reads them.
#pragma once

#include "model/export.h"

// Writes adapter_config.json into a folder that exists.
Status adapter_write_config(const Export *request, const char *folder, Error *error);
