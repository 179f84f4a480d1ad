// What the families share in reading a config.json. Defaults are those of transformers.
#pragma once

#include "model/model.h"

// Ends the refusal of a model that transformers has, and the engine does not.
#define OTHER_MODELS "; shardline.torch trains any PyTorch model"
#define PER_LAYER_CONFIG "per_layer_config"

typedef struct {
    Fields fields;
    double dropout;    // replaces every dropout rate, unless negative
    ModelFacts *facts; // for the family to fill
    json_t *settled;   // unless NULL, a copy of the config that is given each value that was used
    const char *names[64]; // of the fields that were looked for
    int32_t name_count;
    const char *ignored[16]; // NULL last
} Config;

enum { MAX_HEADS = 65535, MAX_LAYERS = 16384, MAX_SIZE = 1 << 24, MAX_POSITIONS = INT32_MAX };

// Gives NULL if the field is absent or null.
const json_t *config_find(Config *config, const char *name);

// Notes a field that published configs have, but that has no effect here. It is then no
// misspelling, and --set refuses it. The name may have a dot.
void config_ignore(Config *config, const char *name);
bool config_ignores(const Config *config, const char *name);

// Takes `value`, which is NULL if memory ran out, and puts it in the settled config.
void config_settle(Config *config, const char *name, json_t *value);

int32_t config_integer(Config *config, const char *name, int32_t fallback, int32_t least,
                       int32_t most);
// Reads a whole number from 1 to `most`.
int32_t config_count(Config *config, const char *name, int32_t fallback, int32_t most);
double config_real(Config *config, const char *name, double fallback, double low, double high);
float config_dropout(Config *config, const char *name, double fallback);
float config_epsilon(Config *config, const char *name, double fallback);
float config_init_std(Config *config);                                   // of initial weights
double config_factor(Config *config, const char *name, double fallback); // which is positive
float config_cap(Config *config, const char *name, double fallback);     // 0 for none, as null is
ActivationKind config_activation(Config *config, const char *name, const char *fallback);
bool config_flag(Config *config, const char *name, bool fallback);
const char *config_text(Config *config, const char *name, const char *fallback);

// The first returns an id, or NONE. The second settles the start and end tokens, and sets the
// facts' end token. The facts' vocabulary must be set.
int32_t config_token(Config *config, const char *name, int32_t fallback);
void config_tokens(Config *config, int32_t bos_fallback, int32_t eos_fallback);

// This serves fields in which null means something other than absence.
bool config_is_null(const Config *config, const char *name);

bool config_is_unset(const json_t *value); // it is absent, null, false or an empty object

// Refuses `name` unless it is unset. `feature` says what it would turn on.
void config_forbid(Config *config, const char *name, const char *feature);

// Refuses a field that is not one of these names, but nearly.
void config_refuse_near_misses(const Config *config, Fields *fields, const char *const *names,
                               int32_t count);
