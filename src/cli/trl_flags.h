// Turns the flags that `trl sft`, `trl dpo` and `trl reward` have beside Trainer's into options.
#pragma once

#include "cli/mentions.h"

bool trl_flags_given(const Arguments *arguments);

// Comes after Trainer's flags, which say whether the run evaluates.
Status trl_flags_apply(Arguments *arguments, Error *error);
