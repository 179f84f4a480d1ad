// The file in which a DPO run's checkpoint keeps its references.
#pragma once

#include "checkpoint/checkpoint.h"

#define REFERENCES_FILE "references.safetensors"

Status references_write(const References *references, const char *folder, Digest *digest,
                        Error *error);

// Fills the sets that a checked checkpoint has, and leaves the others as they are.
Status references_read(const References *references, const Checkpoint *checkpoint, Error *error);
