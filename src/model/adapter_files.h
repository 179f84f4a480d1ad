// A LoRA adapter's folder, as PEFT writes it. Each field and each tensor is obeyed or refused.
#pragma once

#include "format/safetensors.h"
#include "model/tuning.h"

#define ADAPTER_TENSORS_FILE "adapter_model.safetensors"
#define PEFT_PREFIX "base_model.model." // of each tensor's name

// What an adapter holds of the embedding or of the head. Either tensor may be NULL.
typedef struct {
    const StoredTensor *whole;  // replaces the model's table
    const StoredTensor *chosen; // replaces some rows of that
    Ids ids;                    // of those rows, in the file's order
} AdapterTable;

// A zeroed one is closed.
typedef struct {
    Pool pool;
    const char *folder;
    const char *base_model; // as --model takes it, or NULL
    // Its targets are the whole names of the layers that have tensors. Its alpha gives the same
    // scale by the ordinary rule, if the adapter's is rsLoRA's.
    Tuning tuning;
    TensorFiles files;
    AdapterTable tables[TABLE_COUNT];
    const StoredTensor *score; // a whole score head, or NULL
    Names classes;             // of that head, if the folder names them
    Names stacks;              // its "target_parameters"
    bool is_of_peft_0_18;
} AdapterFiles;

// Reads the config and the tensors' names. Call adapter_close whatever the status.
Status adapter_open(AdapterFiles *adapter, const char *folder, Error *error);
void adapter_close(AdapterFiles *adapter);

// Refuses a graph whose adapters are not exactly those of the files, or that has no place for
// another of their tensors.
Status adapter_check(const AdapterFiles *adapter, const Graph *graph, Error *error);

const StoredTensor *adapter_find(const AdapterFiles *adapter, const Parameter *factor); // A or B

// PEFT has a stack of A as [experts · rank, in], and one of B as [out, rank · experts], in which
// the experts alternate.
Shape adapter_stored_shape(const Parameter *parameter);
bool adapter_is_stacked_b(const Parameter *parameter);
Status adapter_read_stacked_b(const TensorFiles *files, const StoredTensor *tensor,
                              const Parameter *b, Range elements, float *out, Error *error);

// Hashes the start of each tensor, to tell the adapter from another of its shape.
Status adapter_fingerprint(const AdapterFiles *adapter, uint64_t *fingerprint, Error *error);
