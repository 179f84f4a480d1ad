// RoPE's settings in a config. transformers 4 spells them as `rope_theta` and `rope_scaling`, and
// transformers 5 as `rope_parameters`, which may have an object for each type of layer.
#pragma once

#include "model/config.h"

#define FULL_ATTENTION "full_attention"
#define SLIDING_ATTENTION "sliding_attention"

// A family's defaults and habits.
typedef struct {
    double theta;
    double sliding_theta; // 0 if all layers have one RoPE
    double fraction;      // of a head that is rotated; 0 if that is always all of it
    // The older spelling's fields: NULL for "rope_theta", for none, and for
    // "partial_rotary_factor".
    const char *theta_field, *sliding_theta_field, *fraction_field;
    const char *usual; // JSON for absent "rope_parameters", in a family with no older spelling
    // Unless 0, the only scaling is longrope, and the config's own field has its original length.
    int32_t longrope_length;
    bool interleaved, grows_queries; // as in Rope
} RopeRules;

// Reads the RoPE of full or of sliding layers. The pool gets any table.
Rope rope_read(Config *config, const RopeRules *rules, bool sliding, int32_t head_size, Pool *pool);

// Once all is read, refuses a near miss of a setting's name.
void rope_check_spelling(Config *config);

// Refuses a setting that its type of RoPE does not use, which rope_read passes over.
Status rope_check_used(const json_t *settings, Error *error);

// Gives the config its family's usual "rope_parameters", if it has none, so that one can be
// changed.
Status rope_spell_out(json_t *config, const RopeRules *rules, Error *error);

bool rope_is_older_field(const RopeRules *rules, const char *name);

// Rewrites RoPE in the older spelling, since transformers 4 silently ignores the newer. What only
// the newer can say stays as it is.
Status rope_respell(json_t *config, const RopeRules *rules, Error *error);
