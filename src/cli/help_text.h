// The words that --help, the reference page and the man page share. Backquotes mark what is typed.
#pragma once

#include "options/trainer_flag_table.h"

typedef struct {
    Command command;
    const char *summary; // a line of the overview
    const char *arguments;
    const char *description;
} CommandHelp;

enum { COMMAND_HELP_COUNT = 7, EXAMPLE_COUNT = 3 };

extern const CommandHelp help_commands[COMMAND_HELP_COUNT];
extern const char *const help_examples[EXAMPLE_COUNT];
extern const char help_purpose[], help_spelling[], help_config[], help_exit_statuses[];
extern const char help_alias_heading[], help_alias_rules[];

// An option or an alias, in words.
typedef struct {
    char synopsis[64];
    char commands[64];
    char meaning[1024];
    const char *initial; // NULL if there is no default to speak of
} HelpEntry;

HelpEntry help_option_entry(const Option *option);
HelpEntry help_alias_entry(const Alias *alias);
