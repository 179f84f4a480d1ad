// Turns Trainer's flags into options. That waits until all flags are read and the ranks are known,
// since the flags depend on each other and on the ranks.
#pragma once

#include "cli/arguments.h"
#include "comm/world.h"

// Keeps a name that the user gave, an option's too. A NULL value withdraws a flag of Trainer's.
Status trainer_flags_note(Arguments *arguments, Mention mention, Error *error);

// Refuses, in one message, all the noted flags of Trainer's that stand for no option.
Status trainer_flags_refuse_others(const Arguments *arguments, Error *error);

// Collective. --ranks must have been settled.
Status trainer_flags_apply(Arguments *arguments, const World *world, Error *error);
