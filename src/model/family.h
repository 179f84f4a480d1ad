// The model families. Each reads its config and, if that is valid, builds its forward graph.
#pragma once

#include "graph/builder.h"
#include "model/config.h"

typedef struct {
    const char *model_type;   // config.json's name for it
    const char *architecture; // its class in transformers
    const char *scorer;       // and that with a score head
    void (*build)(Builder *builder, Config *config);
    const char *lora_targets; // PEFT's default
} Family;

Status family_find(const Source *source, const Family **family, Error *error);

// Has the family read the config, and drops the graph.
Status model_read_config(const Source *source, Config *config, Error *error);

void gpt2_build(Builder *builder, Config *config);
void llama_build(Builder *builder, Config *config);
void mistral_build(Builder *builder, Config *config);
void qwen2_build(Builder *builder, Config *config);
void qwen3_build(Builder *builder, Config *config);
