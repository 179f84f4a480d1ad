// The model families. GPT-2 builds its own graph, and each of the others describes the decoder.
#pragma once

#include "graph/builder.h"
#include "model/rope_config.h"

typedef struct Decoder Decoder;
typedef void FamilyReader(Config *config, Decoder *model);

// A model's classes in transformers.
typedef struct {
    const char *architecture;
    const char *scorer; // that with a score head
    bool lacks_scorer;  // so the name is only the one that it would have
} Classes;

typedef struct {
    const char *model_type; // config.json's name for it
    Classes classes;
    FamilyReader *read;       // NULL for GPT-2
    const char *lora_targets; // PEFT's default, or else the layers that make queries and values
    RopeRules rope;
    bool has_per_layer_config;
    bool reads_mxfp4; // for its experts
} Family;

Status family_find(const Source *source, const Family **family, Error *error);

// Gives those of the source's wrapper, or else those of its family.
Status family_find_classes(const Source *source, Classes *classes, Error *error);

// Reads the config and, if that is valid, builds the forward graph.
void family_build(const Family *family, Builder *builder, Config *config);

// Has the family read the config, and drops the graph.
Status model_read_config(const Source *source, Config *config, Error *error);

void gpt2_build(Builder *builder, Config *config);
