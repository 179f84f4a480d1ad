// Turns Trainer's flags into options. That waits until all flags are read and the ranks are known,
// since the flags depend on each other and on the ranks.
#pragma once

#include "comm/world.h"
#include "options/trainer_flag_table.h"

// Keeps a name that the user gave, an option's too; a later source overrides an earlier one. The
// source is `file`, by its address, or with NULL the command line. A NULL value withdraws an alias.
Status aliases_note(Options *options, const char *name, Meaning meaning, const char *value,
                    const char *file, Error *error);
Status aliases_note_json(Options *options, const char *name, Meaning meaning, const json_t *value,
                         const char *file, Error *error);

// Refuses, in one message, all the noted flags of Trainer's that stand for no option.
Status aliases_refuse_others(const Options *options, Error *error);

// Collective. `ranks` must have been settled.
Status aliases_apply(Options *options, const World *world, Error *error);
