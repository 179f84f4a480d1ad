// The file in which a DPO run's checkpoint keeps its references.
#pragma once

#include "data/references.h"
#include "format/digest.h"

#define REFERENCES_FILE "references.safetensors"

// Both put `prefix` before each set's name.
Status references_write(const References *references, const char *path, const char *prefix,
                        Digest *digest, Error *error);

// Takes the margins that the file knows, and leaves the others as they are.
Status references_read(const References *references, const char *path, const char *prefix,
                       Error *error);
