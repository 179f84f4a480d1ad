// The flags of transformers' Trainer: those that stand for options, and advice on the rest.
#pragma once

#include "options/table.h"

typedef enum {
    ALIAS_MODEL,
    ALIAS_OUTPUT,
    ALIAS_LEARNING_RATE,
    ALIAS_MAX_STEPS,
    ALIAS_EPOCHS,
    ALIAS_DEVICE_BATCH,
    ALIAS_ACCUMULATION,
    ALIAS_MAX_NORM,
    ALIAS_SCHEDULER,
    ALIAS_BF16,
    ALIAS_FP16,
    ALIAS_CHECKPOINTING,
    ALIAS_FSDP,
    ALIAS_SAVE_STEPS,
    ALIAS_RESUME,
    ALIAS_COUNT
} AliasKind;

typedef struct {
    const char *name;
    const char *placeholder; // for its value; in brackets if naming the flag alone means True
    const char *option;      // the one that it sets, or the chief of them
    const char *help;        // NULL if it is only another name for `option`
} Alias;

enum { ALIAS_COMMANDS = COMMAND_TRAIN | COMMAND_PLAN };

extern const Alias alias_table[ALIAS_COUNT];

// What a name on the command line or in a config file stands for. One member is set.
typedef struct {
    const Option *option;
    const Alias *alias;
    const char *advice; // for a flag of Trainer's that is refused
} Meaning;

// Finds an option by its name, or for train and plan also one of Trainer's flags.
Status meaning_find(const char *name, Command command, Meaning *meaning, Error *error);

static inline bool alias_may_stand_alone(const Alias *alias) {
    return alias->placeholder[0] == '[';
}
