// Splits the command line into options and their values.
#include "cli/arguments.h"

#include "base/text.h"
#include "cli/config_file.h"
#include "cli/trainer_flags.h"

#include <stdio.h>
#include <string.h>

// A name with the values that follow it.
typedef struct {
    char name[128];
    Meaning meaning;
    const char *attached; // after "=", or NULL
    char *const *values;
    int32_t value_count;
} Flag;

// "-1" is a value, so that it is refused for its range.
static bool is_value(const char *argument) {
    return argument && !text_starts_with(argument, "--");
}

// A refused flag takes all the values that follow, so that reading goes on to find the others.
static ValueKind kind_of(const Meaning *meaning) {
    if (meaning->alias)
        return alias_may_stand_alone(meaning->alias) ? VALUE_FLAG : VALUE_TEXT;
    return meaning->option ? meaning->option->kind : VALUE_LIST;
}

static Status read_flag(char *const **cursor, Command command, Flag *flag, Error *error) {
    const char *argument = *(*cursor)++;
    if (is_value(argument))
        return FAIL(error, STATUS_BAD_INPUT,
                    "unexpected argument '%s'; options start with --, and a value with spaces or a "
                    "pattern needs quotes",
                    argument);
    const char *equals = strchr(argument, '=');
    *flag = (Flag){.attached = equals ? equals + 1 : NULL, .values = *cursor};
    snprintf(flag->name, sizeof flag->name, "%.*s", (int)strcspn(argument + 2, "="), argument + 2);
    TRY(meaning_find(flag->name, command, &flag->meaning, error));

    ValueKind kind = kind_of(&flag->meaning);
    int32_t most = kind == VALUE_LIST ? INT32_MAX : equals ? 0 : 1;
    for (; flag->value_count < most && is_value(**cursor); ++*cursor)
        flag->value_count++;
    if (equals || flag->value_count > 0 || flag->meaning.advice)
        return STATUS_OK;
    if (kind != VALUE_FLAG)
        return FAIL(error, STATUS_BAD_INPUT, "--%s needs a value", flag->name);
    flag->attached = "True";
    return STATUS_OK;
}

static Status apply(const Flag *flag, Arguments *arguments, Error *error) {
    const Option *option = flag->meaning.option;
    if (!option)
        return STATUS_OK;
    if (flag->attached)
        TRY(option_parse(option, &arguments->options, flag->attached, error));
    for (int32_t index = 0; index < flag->value_count; index++)
        TRY(option_parse(option, &arguments->options, flag->values[index], error));
    return STATUS_OK;
}

static Status read_config(const Flag *flag, Arguments *arguments, Error *error) {
    if (!flag->meaning.option || flag->meaning.option->offset != offsetof(Options, config))
        return STATUS_OK;
    TRY(apply(flag, arguments, error));
    return config_file_read(arguments, arguments->options.config, error);
}

// A flag replaces a config's list rather than adding to it, and either way of giving the run's
// length replaces the other.
static Status forget_overridden(const Flag *flag, Arguments *arguments, Error *error) {
    if (!flag->meaning.option)
        return STATUS_OK;
    size_t offset = flag->meaning.option->offset;
    if (offset == offsetof(Options, steps) || offset == offsetof(Options, epochs)) {
        arguments->options.steps = AUTO;
        arguments->options.epochs = AUTO;
    }
    return option_reset(flag->meaning.option, &arguments->options, error);
}

static Status note(const Flag *flag, Arguments *arguments, Error *error) {
    const char *value = flag->value_count > 0 ? flag->values[0] : flag->attached;
    return trainer_flags_note(arguments, (Mention){flag->meaning, flag->name, value, NULL}, error);
}

static Status for_each_flag(Arguments *arguments, char *const *words,
                            Status (*visit)(const Flag *flag, Arguments *arguments, Error *error),
                            Error *error) {
    while (*words) {
        Flag flag;
        TRY(read_flag(&words, arguments->options.command, &flag, error));
        TRY(visit(&flag, arguments, error));
    }
    return STATUS_OK;
}

Status arguments_parse(Arguments *arguments, Command command, char *const *words, Error *error) {
    *arguments = (Arguments){0};
    TRY(options_init(&arguments->options, command, error));
    TRY(for_each_flag(arguments, words, read_config, error));
    TRY(for_each_flag(arguments, words, note, error));
    TRY(trainer_flags_refuse_others(arguments, error));
    TRY(for_each_flag(arguments, words, forget_overridden, error));
    return for_each_flag(arguments, words, apply, error);
}
