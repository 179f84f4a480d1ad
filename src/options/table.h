// The one table of options, behind parsing, help, config files and the reference page.
#pragma once

#include "options/options.h"

// A kind decides the type of the option's field.
typedef enum {
    VALUE_FLAG,    // bool; naming it turns it on
    VALUE_SWITCH,  // bool; on or off
    VALUE_INTEGER, // int64_t
    VALUE_BYTES,   // int64_t
    VALUE_CHOICE,  // int64_t
    VALUE_SET,     // int64_t; comma-separated choices, whose values are bits
    VALUE_REAL,    // double
    VALUE_TEXT,    // const char *
    VALUE_LIST,    // Names
} ValueKind;

typedef struct {
    const char *name; // NULL ends a list
    int64_t value;    // a later name for the same value is an alias
} Choice;

typedef struct {
    const char *name;
    ValueKind kind;
    size_t offset;       // in Options
    int commands;        // the Commands that take it
    const char *initial; // parsed like a user's value; NULL for AUTO, no text or an empty list
    double least, most;  // for numbers
    const Choice *choices;
    Choice word;         // that an integer may be given as
    bool count_or_ratio; // a real that must be whole, unless it is below 1
    bool abbreviated;    // an integer that may end in K, M, B or T
    bool command_line_only;

    const char *section;     // set on the first option under each heading
    const char *placeholder; // for its value, unless that is a plain number or a choice
    const char *help;
    const char *automatic; // in words, what happens without it when `initial` is NULL
} Option;

extern const Option option_table[];
extern const int32_t option_count;
extern const char *const length_options[];  // each gives the run's length; ends with NULL
extern const char *const planned_options[]; // what the planner may choose; ends with NULL

const Option *option_named(const char *name); // one of the table's own names

// Takes `_` for `-`. Refuses a name that is unknown, or not for this command.
Status option_find(const char *name, Command command, const Option **option, Error *error);

// Parsing marks the option as given, and resetting as not given.
Status option_parse(const Option *option, Options *options, const char *value, Error *error);
Status option_reset(const Option *option, Options *options, Error *error); // to its default

// Replaces a value, even a list, with one from JSON. A null restores the default.
Status option_parse_json(const Option *option, Options *options, const json_t *value, Error *error);

// These read a finite number, and a whole one in any form, such as 1_000, 1e3 or 1000.0.
bool option_read_number(const char *text, double *number);
bool option_read_whole(const char *text, double *number);

// Makes the value that of `from`, whose texts it borrows.
void option_borrow(const Option *option, Options *options, const Options *from);

bool option_is_open(const Option *option, const Options *options); // not given, or given as auto
bool option_is_same(const Option *option, const Options *a, const Options *b);

// The value as it would be typed, for any kind but a list.
typedef struct {
    char text[256];
} OptionText;

OptionText option_format(const Option *option, const Options *options);

// Formats a value for people to read, with a real rounded to 12 digits.
OptionText option_format_briefly(const Option *option, const Options *options);

// The values of a list, or the one value of a text that is set. Other kinds of option have none.
Names option_texts(const Option *option, const Options *options);

// "a, b, c", without aliases or with them alone.
OptionText option_list_choices(const Option *option, bool aliases);

const char *command_name(Command command);

static inline const void *option_field(const Option *option, const Options *options) {
    return (const char *)options + option->offset;
}

static inline bool option_holds_text(const Option *option) {
    return option->kind == VALUE_TEXT || option->kind == VALUE_LIST;
}

// Whether its one value is a list with commas between, which may also be given as several words.
static inline bool option_joins_words(const Option *option) {
    return option->kind == VALUE_SET || option->offset == offsetof(Options, lora_targets);
}

// Whether the option is listed among the settings of a plan or a run.
static inline bool option_is_recorded(const Option *option, const Options *options) {
    return !option->command_line_only && (option->commands & (int)options->command);
}
