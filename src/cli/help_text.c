// Puts the commands, the options and Trainer's flags into words.
#include "cli/help_text.h"

#include "base/text.h"

#include <stdio.h>

const CommandHelp help_commands[COMMAND_HELP_COUNT] = {
    {COMMAND_TRAIN, "Train a model, and write it as a Hugging Face folder",
     "--model MODEL --data PATH... --out FOLDER",
     "Trains a model, and writes FOLDER/model and FOLDER/metrics.jsonl."},
    {COMMAND_PLAN, "Show the memory, traffic and work that training would take",
     "--model MODEL [--json | --explain]",
     "Shows what training with these options would take. Needs no weights or data."},
    {COMMAND_EVAL, "Measure a model's loss on some data", "--model MODEL --data PATH... [--json]",
     "Measures a model's loss on each token of the data, and its perplexity."},
    {COMMAND_GENERATE, "Continue a prompt, or chat with a model",
     "--model MODEL (--prompt TEXT | --chat) [--json]",
     "Prints the model's continuation of the prompt, or its replies in a conversation."},
    {COMMAND_TOKENIZE, "Show the rows that training would see, or save text as tokens",
     "--model MODEL --data PATH... (--show N | --out FILE.npy)",
     "Prints rows with the trained tokens marked, or saves a stream's tokens."},
    {COMMAND_EXPORT, "Write a checkpoint's model as a Hugging Face folder",
     "--checkpoint FOLDER --out FOLDER",
     "Checks a checkpoint, and writes its model as a Hugging Face folder."},
    {COMMAND_REPORT, "Compare runs on one page", "RUN... [--out FILE.html]",
     "Draws the runs' curves on one HTML page, which is report.html unless --out names another."},
};

const char *const help_examples[EXAMPLE_COUNT] = {
    "shardline train --model gpt2 --data book.txt --out run --ranks 2",
    "shardline plan  --model gpt2-xl --ranks 8",
    "shardline eval  --model run/model --data eval.txt",
};

const char help_purpose[] = "trains language models, sharded over many processes";

const char help_spelling[] =
    "`_` may stand for `-` in a name, and `--name=value` for `--name value`. Choices ignore letter "
    "case. `2GiB` and `2g` are 2*2^30 bytes; `2GB` is 2*10^9.";

const char help_config[] =
    "`--config FILE` reads options from a JSON object, such as `{\"model\": \"gpt2\", \"data\": "
    "[\"book.txt\"], \"batch_size\": 16}`, or from YAML if the name ends in `.yaml` or "
    "`.yml`. Flags and later files override it, and `null` stands for the default. The "
    "`options` of `plan --json` are such an object, and repeat that plan.";

const char help_exit_statuses[] =
    "Exit status: 0 done; 2 bad options or input, found before any training; 1 failed while "
    "running; 75 stopped by a signal, and resumable.";

const char help_alias_heading[] = "Flags of transformers' Trainer and of TRL";

const char help_alias_rules[] =
    "`train` and `plan` take these, also in `--config`. One that contradicts its own option is "
    "refused. What is not given keeps Shardline's default, not Trainer's. `--logging_steps` sets "
    "`--log-every`. Other flags that cannot change the result, such as `--disable_tqdm`, are "
    "taken too, and do nothing.";

static void add_sentence(HelpEntry *entry, const char *label, const char *text) {
    if (*text)
        text_append(entry->meaning, sizeof entry->meaning, " %s: %s.", label, text);
}

static void list_commands(HelpEntry *entry, int commands) {
    for (int bit = COMMAND_TRAIN; bit <= COMMAND_LIBRARY; bit *= 2) {
        if (commands & bit)
            text_append(entry->commands, sizeof entry->commands, "%s%s",
                        *entry->commands ? ", " : "", command_name((Command)bit));
    }
}

HelpEntry help_option_entry(const Option *option) {
    HelpEntry entry = {0};
    static const char *const usual[VALUE_LIST + 1] = {
        [VALUE_SWITCH] = "on|off", [VALUE_INTEGER] = "N",  [VALUE_BYTES] = "SIZE",
        [VALUE_CHOICE] = "CHOICE", [VALUE_SET] = "CHOICE", [VALUE_REAL] = "X"};
    const char *value = option->placeholder ? option->placeholder : usual[option->kind];
    snprintf(entry.synopsis, sizeof entry.synopsis, "--%s%s%s", option->name, value ? " " : "",
             value ? value : "");
    list_commands(&entry, option->commands);
    snprintf(entry.meaning, sizeof entry.meaning, "%s", option->help);
    if (option->choices) {
        add_sentence(&entry, "Choices", option_list_choices(option, false).text);
        add_sentence(&entry, "Also", option_list_choices(option, true).text);
    }
    if (option->kind != VALUE_FLAG)
        entry.initial = option->initial ? option->initial : option->automatic;
    return entry;
}

HelpEntry help_alias_entry(const Alias *alias) {
    HelpEntry entry = {0};
    snprintf(entry.synopsis, sizeof entry.synopsis, "--%s %s", alias->name, alias->placeholder);
    if (alias->option)
        snprintf(entry.meaning, sizeof entry.meaning, "Sets --%s.%s", alias->option,
                 alias->help ? " " : "");
    text_append(entry.meaning, sizeof entry.meaning, "%s", alias->help ? alias->help : "");
    if (alias->former)
        text_append(entry.meaning, sizeof entry.meaning, " Also --%s.", alias->former);
    return entry;
}
