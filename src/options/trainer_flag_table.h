// The flags of transformers' Trainer and of TRL that stand for options.
#pragma once

#include "options/foreign_flags.h"
#include "options/table.h"

typedef enum {
    ALIAS_MODEL,
    ALIAS_TOKENIZER,
    ALIAS_TRAIN_FILE,
    ALIAS_VALIDATION_FILE,
    ALIAS_OUTPUT,
    ALIAS_OVERWRITE,
    ALIAS_LEARNING_RATE,
    ALIAS_MAX_STEPS,
    ALIAS_EPOCHS,
    ALIAS_DEVICE_BATCH,
    ALIAS_ACCUMULATION,
    ALIAS_SAMPLING,
    ALIAS_OPTIMIZER,
    ALIAS_BETA1,
    ALIAS_BETA2,
    ALIAS_EPSILON,
    ALIAS_MAX_NORM,
    ALIAS_SCHEDULER,
    ALIAS_WARMUP_RATIO,
    ALIAS_CPU,
    ALIAS_BF16,
    ALIAS_FP16,
    ALIAS_DETERMINISM,
    ALIAS_CHECKPOINTING,
    ALIAS_FSDP,
    ALIAS_DO_EVAL,
    ALIAS_EVAL_STRATEGY,
    ALIAS_EVAL_STEPS,
    ALIAS_EVAL_SAMPLES,
    ALIAS_BEST,
    ALIAS_SAVE_STRATEGY,
    ALIAS_SAVE_STEPS,
    ALIAS_SAVE_LIMIT,
    ALIAS_RESUME,
    ALIAS_DATASET, // this and those after it are TRL's
    ALIAS_DATASET_CONFIG,
    ALIAS_TRAIN_SPLIT,
    ALIAS_TEST_SPLIT,
    ALIAS_TEXT_FIELD,
    ALIAS_TEMPLATE,
    ALIAS_END_TOKEN,
    ALIAS_MAX_LENGTH,
    ALIAS_DPO_BETA,
    ALIAS_PEFT,
    ALIAS_LORA_RANK,
    ALIAS_LORA_TARGETS,
    ALIAS_FOUR_BITS,
    ALIAS_FOUR_BIT_TYPE,
    ALIAS_COUNT
} AliasKind;

typedef struct {
    const char *name;
    const char *placeholder; // for its value; in brackets if naming the flag alone means True
    const char *option;      // the one that it sets, or the chief of them; may be NULL
    const char *help;        // NULL if it is only another name for `option`
    const char *former;      // its name in earlier releases, or NULL
    char separator;          // joins several values into one; 0 if it takes no list
} Alias;

enum { ALIAS_COMMANDS = COMMAND_TRAIN | COMMAND_PLAN };

extern const Alias alias_table[ALIAS_COUNT];

// What a name on the command line or in a config file stands for. One member is set.
typedef struct {
    const Option *option;
    const Alias *alias;
    const ForeignFlag *foreign;
} Meaning;

// Finds an option by its name, or for train and plan also another trainer's flag.
Status meaning_find(const char *name, Command command, Meaning *meaning, Error *error);

static inline bool alias_may_stand_alone(const Alias *alias) {
    return alias->placeholder[0] == '[';
}
