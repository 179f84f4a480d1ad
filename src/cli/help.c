// Lays the option table out for a terminal and as Markdown.
#include "cli/help.h"

#include "train/option_table.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 30, PAGE_WIDTH = 100 };

static const char spelling_rules[] =
    "`_` may stand for `-` in a name, and `--name=value` for `--name value`. Choices ignore letter "
    "case. `2GiB` and `2g` are 2*2^30 bytes; `2GB` is 2*10^9.";

static const char exit_statuses[] = "Exit status: 0 done; 2 bad options or input, found before any "
                                    "training; 1 failed while running; 75 stopped by a signal, and "
                                    "resumable.";

// Continues a line that has reached column `indent`.
static void print_wrapped(const char *text, int indent) {
    int column = indent;
    while (*text) {
        int length = (int)strcspn(text, " ");
        if (column > indent && column + 1 + length > PAGE_WIDTH)
            column = printf("\n%*s", indent, "") - 1;
        column += printf("%s%.*s", column > indent ? " " : "", length, text);
        text += length + (text[length] == ' ');
    }
    putchar('\n');
}

void help_overview(void) {
    puts("Shardline trains GPT-2 and Llama models, sharded over many processes.\n"
         "\n"
         "Usage: shardline COMMAND [OPTIONS]\n"
         "\n"
         "  train      Train a model, and write it as a Hugging Face folder\n"
         "  plan       Show the memory, traffic and work that training would take\n"
         "  eval       Measure a model's loss on some data\n"
         "  generate   Continue a prompt, to see what a model has learnt\n"
         "  tokenize   Show the rows that training would see, or save text as tokens\n"
         "  export     Write a checkpoint's model as a Hugging Face folder\n"
         "  --version  Print the version\n"
         "\n"
         "  shardline train --model gpt2 --data book.txt --out run --ranks 2\n"
         "  shardline plan  --model gpt2-xl --ranks 8\n"
         "  shardline eval  --model run/model --data held-out.txt\n"
         "\n"
         "shardline COMMAND --help lists a command's options.");
}

static const char *usage(Command command) {
    if (command == COMMAND_TRAIN)
        return "--model MODEL --data PATH... --out FOLDER [OPTIONS]\n\n"
               "Trains a model, and writes FOLDER/model and FOLDER/metrics.jsonl.";
    if (command == COMMAND_EXPORT)
        return "--checkpoint FOLDER --out FOLDER [OPTIONS]\n\n"
               "Checks a checkpoint, and writes its model as a Hugging Face folder.";
    if (command == COMMAND_GENERATE)
        return "--model MODEL --prompt TEXT [--json] [OPTIONS]\n\n"
               "Prints the model's continuation of the prompt, up to an end token.";
    if (command == COMMAND_TOKENIZE)
        return "--model MODEL --data PATH... (--show N | --out FILE.npy) [OPTIONS]\n\n"
               "Prints rows with the trained tokens marked, or saves a stream's tokens.";
    if (command == COMMAND_PLAN)
        return "--model MODEL [--json | --explain] [OPTIONS]\n\n"
               "Shows what training with these options would take. Needs no weights or data.";
    return "--model MODEL --data PATH... [--json] [OPTIONS]\n\n"
           "Measures a model's loss on each token of the data, and its perplexity.";
}

static OptionText synopsis(const Option *option) {
    const char *value = option->kind == VALUE_SWITCH ? "on|off"
                        : option->choices            ? "CHOICE"
                                                     : option->placeholder;
    OptionText out;
    snprintf(out.text, sizeof out.text, "--%s%s%s", option->name, value ? " " : "",
             value ? value : "");
    return out;
}

static const char *default_of(const Option *option) {
    if (option->kind == VALUE_FLAG)
        return NULL;
    return option->initial ? option->initial : option->automatic;
}

typedef struct {
    char text[1024];
} Paragraph;

static void add_sentence(Paragraph *paragraph, const char *label, const char *text) {
    size_t used = strlen(paragraph->text);
    if (text && *text)
        snprintf(paragraph->text + used, sizeof paragraph->text - used, " %s: %s.", label, text);
}

static Paragraph description(const Option *option) {
    Paragraph paragraph;
    snprintf(paragraph.text, sizeof paragraph.text, "%s", option->help);
    if (option->choices) {
        add_sentence(&paragraph, "Choices", option_list_choices(option, false).text);
        add_sentence(&paragraph, "Also", option_list_choices(option, true).text);
    }
    return paragraph;
}

static void print_option(const Option *option) {
    int column = printf("  %s", synopsis(option).text);
    if (column + 2 > HELP_COLUMN) {
        putchar('\n');
        column = 0;
    }
    printf("%*s", HELP_COLUMN - column, "");
    Paragraph paragraph = description(option);
    add_sentence(&paragraph, "Default", default_of(option));
    print_wrapped(paragraph.text, HELP_COLUMN);
}

void help_command(Command command) {
    printf("Usage: shardline %s %s\n", command_name(command), usage(command));
    const char *heading = NULL; // printed with the first of its options that the command takes
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        heading = option->section ? option->section : heading;
        if (!(option->commands & (int)command))
            continue;
        if (heading)
            printf("\n%s\n", heading);
        heading = NULL;
        print_option(option);
    }
    putchar('\n');
    print_wrapped(spelling_rules, 0);
    print_wrapped(exit_statuses, 0);
}

static void print_row(const Option *option) {
    fputs("| `", stdout);
    OptionText name = synopsis(option);
    for (const char *letter = name.text; *letter; letter++)
        printf("%s%c", *letter == '|' ? "\\" : "", *letter);
    const char *separator = "` | ";
    for (int command = COMMAND_TRAIN; command <= COMMAND_EXPORT; command *= 2)
        if (option->commands & command) {
            printf("%s%s", separator, command_name((Command)command));
            separator = ", ";
        }
    const char *initial = default_of(option);
    printf(" | %s | %s |\n", initial ? initial : "", description(option).text);
}

void help_reference(void) {
    puts("# Options\n\n"
         "<!-- Generated by `shardline help --markdown` from src/train/option_table.c. -->\n");
    print_wrapped(spelling_rules, 0);
    putchar('\n');
    print_wrapped("`--config FILE` reads options from a JSON object, such as "
                  "`{\"model\": \"gpt2\", \"data\": [\"book.txt\"], \"batch_size\": 16}`. Flags "
                  "override it, and `null` stands for the default. The `options` of `plan --json` "
                  "are such an object, and repeat that plan.",
                  0);
    putchar('\n');
    print_wrapped(exit_statuses, 0);
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (option->section)
            printf("\n## %s\n\n| Option | Commands | Default | Meaning |\n|---|---|---|---|\n",
                   option->section);
        print_row(option);
    }
}
