// Reads an export's weights with LoRA's adapters merged in.
#pragma once

#include "model/export.h"

// Set `request`, and zero the rest. Free the pool afterwards.
typedef struct {
    const Export *request;
    Pool pool;
    const Adapter *adapter; // the one that is held, or NULL
    float *a, *b;           // [rank, in] and [rank, out]
} Merger;

// Reads as Export.read does, and adds scale·B·A where the parameter has an adapter.
Status merger_read(Merger *merger, int32_t parameter, Range elements, float *out, Error *error);
