// --set: changes to a model's config, each written FIELD=VALUE.
#pragma once

#include "model/source.h"

// Changes the source's config. Refuses a field that is neither in it nor read by its family, and a
// change that another field would overrule.
Status config_changes_apply(Source *source, Names changes, Error *error);

// Refuses a change of a token's id that the `settled` config, with the tokenizer's ids, has lost.
Status config_changes_check_tokens(const Source *source, const json_t *settled, Names changes,
                                   Error *error);

bool config_changes_name_one_field(const char *first, const char *second);

// Whether it changes only how far the model reaches: its greatest length, or RoPE.
bool config_change_is_of_length(const char *change);
