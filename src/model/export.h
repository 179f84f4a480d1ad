// Writes a model as a Hugging Face folder, in memory that does not grow with the model.
#pragma once

#include "format/safetensors_writer.h"
#include "graph/graph.h"
#include "model/end_tokens.h"

enum { EXPORT_CHUNK = TENSORS_CHUNK }; // the most elements that `read` is asked for at once

typedef struct {
    const char *folder;         // for the model, with any adapters merged in; or NULL
    const char *adapter_folder; // for the adapters as PEFT reads them; or NULL
    const char *base_model;     // what they are to be loaded onto; NULL if it has no name
    const Source *source;       // its config and generation_config.json
    const Graph *graph;
    // A folder with a tokenizer's files, a tokenizer's JSON file, or "bytes". NULL for the
    // source's, if it has one; "" for none.
    const char *tokenizer;
    EndToken end_token;
    DataType type;
    int64_t file_limit; // bytes of weights in one file; 0 for 5 GB
    // Called with any range of any of the graph's weights, mostly in their order.
    Status (*read)(void *context, int32_t weight, Range elements, float *out, Error *error);
    void *context;
    const Progress *progress;
} Export;

// Refuses a place that holds anything but an earlier export. Call it before training, too.
Status export_check(const char *folder, Error *error);

// Each folder appears whole. It may replace an earlier export; files that the user added to that
// one stay. If that one is the source or holds the tokenizer, it is kept as <folder>.previous-N.
Status export_model(const Export *request, Error *error);

// Writes all but the weights into a folder that exists, which source_open can then read. With it a
// checkpoint can be exported later. Uses `folder`, `source`, `tokenizer`, `end_token` and `type`.
Status export_description(const Export *request, Error *error);
