// Splits the command line into options and their values.
#include "cli/arguments.h"

#include "base/text.h"
#include "cli/config_file.h"
#include "cli/help_text.h"
#include "cli/run_config.h"
#include "cli/trainer_flags.h"
#include "cli/words.h"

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

// In a list, `-lr` is more likely an option that lacks a hyphen than one more item.
static bool is_item(const char *argument, Command command) {
    const Option *option = NULL;
    return is_value(argument) && (*argument != '-' || option_find(argument + 1, command, &option,
                                                                  IGNORED_ERROR) != STATUS_OK);
}

// What goes between a flag's values to make one of them; 0 if it takes no such list.
static char separator_of(const Meaning *meaning) {
    if (meaning->option)
        return option_joins_words(meaning->option) ? ',' : 0;
    return meaning->alias ? meaning->alias->separator : ' ';
}

static bool may_stand_alone(const Meaning *meaning) {
    if (meaning->option)
        return meaning->option->kind == VALUE_FLAG || meaning->option->kind == VALUE_SWITCH;
    return !meaning->alias || alias_may_stand_alone(meaning->alias);
}

static Status refuse_stray(const char *argument, Error *error) {
    if (text_ends_with(argument, ".yaml") || text_ends_with(argument, ".yml"))
        return FAIL(error, STATUS_BAD_INPUT, "unexpected argument '%s'; give it as --config %s",
                    argument, argument);
    if (*argument && !argument[strspn(argument, " \t\r")])
        return FAIL(error, STATUS_BAD_INPUT,
                    "an argument is only white space; a \\ that continues a line must be the "
                    "line's last character");
    return FAIL(error, STATUS_BAD_INPUT,
                "unexpected argument '%s'; write an option as --name VALUE, with two plain "
                "hyphens, and put a value with spaces or a pattern in quotes",
                argument);
}

static Status refuse_bare(const Flag *flag, Error *error) {
    const Option *option = flag->meaning.option;
    if (option && option->choices)
        return FAIL(error, STATUS_BAD_INPUT, "--%s needs a value; choose from %s", flag->name,
                    option_list_choices(option, false).text);
    HelpEntry entry = option ? help_option_entry(option) : help_alias_entry(flag->meaning.alias);
    return FAIL(error, STATUS_BAD_INPUT, "--%s needs a value; write %s", flag->name,
                entry.synopsis);
}

// The report command's runs need no name, and may stand anywhere.
static Status read_run(char *const *word, Flag *flag, Error *error) {
    *flag = (Flag){"runs", {.option = option_named("runs")}, .values = word, .value_count = 1};
    return **word == '-' ? refuse_stray(*word, error) : STATUS_OK;
}

// A flag without an option takes all the values that follow, so that reading goes on to find any
// others that are refused.
static Status read_flag(char *const **cursor, Command command, Flag *flag, Error *error) {
    const char *argument = *(*cursor)++;
    if (is_value(argument))
        return command == COMMAND_REPORT ? read_run(*cursor - 1, flag, error)
                                         : refuse_stray(argument, error);
    const char *equals = strchr(argument, '=');
    *flag = (Flag){.attached = equals ? equals + 1 : NULL, .values = *cursor};
    snprintf(flag->name, sizeof flag->name, "%.*s", (int)strcspn(argument + 2, "="), argument + 2);
    TRY(meaning_find(flag->name, command, &flag->meaning, error));

    const Option *option = flag->meaning.option;
    bool takes_many = separator_of(&flag->meaning) || (option && option->kind == VALUE_LIST);
    int32_t most = takes_many ? INT32_MAX : equals ? 0 : 1;
    if (command == COMMAND_REPORT && may_stand_alone(&flag->meaning)) // what follows is a run
        most = 0;
    while (flag->value_count < most &&
           (takes_many ? is_item(**cursor, command) : is_value(**cursor))) {
        flag->value_count++;
        ++*cursor;
    }
    if (flag->value_count > 0 && strcmp(flag->values[0], "=") == 0 && is_value(flag->values[1]))
        return FAIL(error, STATUS_BAD_INPUT, "write --%s %s, without the =", flag->name,
                    flag->values[1]);
    if (equals || flag->value_count > 0)
        return STATUS_OK;
    if (!may_stand_alone(&flag->meaning))
        return refuse_bare(flag, error);
    flag->attached = "True";
    return STATUS_OK;
}

// The flag's values as one; for a list option, the first. NULL when memory runs out.
static const char *value_of(const Flag *flag, Pool *pool) {
    char separator = separator_of(&flag->meaning);
    if (!separator)
        return flag->attached ? flag->attached : flag->values[0];
    Bytes text = {0};
    words_join(pool, &text, flag->attached ? flag->attached : "", separator);
    for (int32_t index = 0; index < flag->value_count; index++)
        words_join(pool, &text, flag->values[index], separator);
    return pool->failed ? NULL : text.items;
}

static Status apply(const Flag *flag, Arguments *arguments, Error *error) {
    const Option *option = flag->meaning.option;
    Options *options = &arguments->options;
    if (!option)
        return STATUS_OK;
    if (option->kind != VALUE_LIST) {
        const char *value = value_of(flag, &options->pool);
        return value ? option_parse(option, options, value, error) : FAIL_NO_MEMORY(error);
    }
    if (flag->attached)
        TRY(option_parse(option, options, flag->attached, error));
    for (int32_t index = 0; index < flag->value_count; index++)
        TRY(option_parse(option, options, flag->values[index], error));
    return STATUS_OK;
}

static Status read_config(const Flag *flag, Arguments *arguments, Error *error) {
    if (!flag->meaning.option || flag->meaning.option->offset != offsetof(Options, config))
        return STATUS_OK;
    TRY(apply(flag, arguments, error));
    return config_file_read(arguments, arguments->options.config, error);
}

// A flag replaces a config's list rather than adding to it, but for --set, where a field's last
// change wins. And one way of giving the run's
// length replaces the others.
static Status forget_overridden(const Flag *flag, Arguments *arguments, Error *error) {
    if (!flag->meaning.option || flag->meaning.option->offset == offsetof(Options, set))
        return STATUS_OK;
    if (text_is_among(flag->meaning.option->name, length_options)) {
        arguments->options.tokens = AUTO;
        arguments->options.steps = AUTO;
        arguments->options.epochs = AUTO;
    }
    return option_reset(flag->meaning.option, &arguments->options, error);
}

static Status note(const Flag *flag, Arguments *arguments, Error *error) {
    const char *value = value_of(flag, &arguments->options.pool);
    return mention_note(arguments, (Mention){flag->meaning, flag->name, .value = value}, error);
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
    TRY(for_each_flag(arguments, words, apply, error));
    TRY(run_config_settle(arguments, error));
    return trainer_flags_choose_device(arguments, error);
}
