// Lays the options out as a man page.
#include "cli/help.h"

#include "cli/help_text.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// Keeps every character as it is typed, where roff would make a hyphen, an accent or a request of
// it.
static void print_escaped(const char *text) {
    bool quoted = false;
    if (*text == '.')
        fputs("\\&", stdout);
    for (; *text; text++) {
        quoted ^= *text == '`';
        const char *escape = *text == '`'    ? (quoted ? "\\fB" : "\\fR")
                             : *text == '-'  ? "\\-"
                             : *text == '\\' ? "\\e"
                             : *text == '\'' ? "\\(aq"
                             : *text == '"'  ? "\\(dq"
                             : *text == '^'  ? "\\(ha"
                                             : NULL;
        if (escape)
            fputs(escape, stdout);
        else
            putchar(*text);
    }
}

static void print_line(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    print_escaped(text);
    puts(after);
}

static void print_entry(HelpEntry entry) {
    print_line(".TP\n\\fB", entry.synopsis, "\\fR");
    print_line("", entry.meaning, "");
    if (entry.initial)
        print_line("Default: ", entry.initial, ".");
    if (*entry.commands)
        print_line("For ", entry.commands, ".");
}

static void print_commands(void) {
    puts(".SH SYNOPSIS\n"
         "\\fBshardline\\fR \\fICOMMAND\\fR [\\fIOPTIONS\\fR]\n"
         ".br\n"
         "\\fBshardline\\fR [\\fICOMMAND\\fR] \\fB\\-\\-help\\fR\n"
         ".br\n"
         "\\fBshardline \\-\\-version\\fR\n"
         ".SH COMMANDS");
    for (int32_t index = 0; index < COMMAND_HELP_COUNT; index++) {
        const CommandHelp *help = &help_commands[index];
        printf(".TP\n\\fB%s\\fR", command_name(help->command));
        print_line(" ", help->arguments, "");
        print_line("", help->description, "");
    }
}

static void print_options(void) {
    print_line(".SH OPTIONS\n", help_spelling, "");
    print_line(".PP\n", help_config, "");
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (option->section)
            print_line(".SS ", option->section, "");
        print_entry(help_option_entry(option));
    }
    print_line(".SS ", help_alias_heading, "");
    print_line("", help_alias_rules, "");
    for (int32_t index = 0; index < ALIAS_COUNT; index++)
        print_entry(help_alias_entry(&alias_table[index]));
}

// A build that is to be reproducible gives the date.
static void print_title(void) {
    const char *fixed = getenv("SOURCE_DATE_EPOCH");
    time_t seconds = fixed ? (time_t)strtoll(fixed, NULL, 10) : time(NULL);
    struct tm day;
    char date[32] = "";
    if (gmtime_r(&seconds, &day))
        strftime(date, sizeof date, "%Y-%m-%d", &day);
    printf(".TH SHARDLINE 1 \"%s\" \"Shardline " SHARDLINE_VERSION "\" \"User Commands\"\n", date);
    puts(".nh\n.ad l");
}

void help_man_page(void) {
    print_title();
    print_line(".SH NAME\nshardline \\- ", help_purpose, "");
    print_commands();
    print_options();
    print_line(".SH EXIT STATUS\n", help_exit_statuses, "");
    puts(".SH EXAMPLES\n.EX");
    for (int32_t index = 0; index < EXAMPLE_COUNT; index++)
        print_line("", help_examples[index], "");
    puts(".EE\n.SH SEE ALSO\n.BR mpirun (1),\n.BR srun (1)");
}
