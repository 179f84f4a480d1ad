// The shardline command: picks a command, reads its options, and starts its ranks.
#include "base/pulse.h"
#include "base/size.h"
#include "base/spelling.h"
#include "cli/arguments.h"
#include "cli/commands.h"
#include "cli/help.h"
#include "cli/launch/launch.h"
#include "cli/output.h"
#include "cli/signals.h"
#include "cli/trainer_flags.h"
#include "comm/launcher.h"
#include "engine/ranks.h"
#include "engine/resume.h"
#include "job/resume.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

static bool is(const char *argument, const char *word) {
    return argument && strcmp(argument, word) == 0;
}

static bool is_help(const char *argument) {
    return is(argument, "--help") || is(argument, "-h");
}

// A launcher may kill all ranks once one has failed, so the silent ones give the first a start.
// Ranks that have joined need none, since they leave together.
static void report(const Error *error, bool joined) {
    if (launch_is_first())
        command_print_error(error);
    else if (!joined)
        pulse_sleep(3);
}

static int refuse(const Error *error) {
    report(error, false);
    return EXIT_BAD_INPUT;
}

#define COMMAND_LIST "train, plan, eval, generate, tokenize, export or report; see shardline --help"

// Other tools' names for the commands.
static const Choice synonyms[] = {
    {"finetune", COMMAND_TRAIN},      {"fine-tune", COMMAND_TRAIN}, {"tune", COMMAND_TRAIN},
    {"sft", COMMAND_TRAIN},           {"pretrain", COMMAND_TRAIN},  {"resume", COMMAND_TRAIN},
    {"estimate", COMMAND_PLAN},       {"evaluate", COMMAND_EVAL},   {"validate", COMMAND_EVAL},
    {"chat", COMMAND_GENERATE},       {"sample", COMMAND_GENERATE}, {"inference", COMMAND_GENERATE},
    {"preprocess", COMMAND_TOKENIZE}, {"merge", COMMAND_EXPORT},    {"merge-lora", COMMAND_EXPORT},
    {"compare", COMMAND_REPORT},      {"plot", COMMAND_REPORT},
};

static Status find_command(const char *name, Command *command, Error *error) {
    if (!name || *name == '-')
        return FAIL(error, STATUS_BAD_INPUT, "give a command%s: " COMMAND_LIST,
                    name ? " before the options" : "");
    Hint hint = {.typed = name};
    for (int bit = COMMAND_TRAIN; bit <= COMMAND_REPORT; bit *= 2) {
        *command = (Command)bit;
        if (is(name, command_name(*command)))
            return STATUS_OK;
        hint_offer(&hint, command_name(*command));
    }
    hint_offer(&hint, "--version");
    hint_offer(&hint, "--help");
    const char *meant = hint_near_miss(&hint);
    for (int32_t index = 0; index < COUNT_OF(synonyms); index++)
        if (spelling_matches(name, synonyms[index].name, true))
            meant = command_name((Command)synonyms[index].value);
    return meant ? FAIL(error, STATUS_BAD_INPUT, "unknown command '%s'; did you mean %s?", name,
                        meant)
                 : FAIL(error, STATUS_BAD_INPUT, "unknown command '%s'; give " COMMAND_LIST, name);
}

// Gives --ranks, --device and --timeout their saved values, as they are needed before the ranks
// start. Trainer's flags may be what names the checkpoint. The job reports whatever is wrong.
static void adopt_saved_launch(Arguments *arguments) {
    Options *options = &arguments->options;
    Arguments copy = {.mentions = arguments->mentions};
    SavedRun saved = {0};
    World alone = world_alone();
    Status status = options_copy(&copy.options, options, IGNORED_ERROR);
    copy.options.ranks = 1;
    if (status == STATUS_OK && trainer_flags_apply(&copy, &alone, IGNORED_ERROR) == STATUS_OK &&
        copy.options.resume && copy.options.out &&
        resume_peek(&copy.options, &saved, IGNORED_ERROR) == STATUS_OK) {
        const Options *earlier = &saved.record.options;
        if (options->ranks == AUTO && !launch_is_managed() && options_given(earlier, "ranks"))
            options->ranks = earlier->ranks;
        if (options->device == AUTO && options_given(earlier, "device"))
            options->device = earlier->device;
        if (!options_given(options, "timeout"))
            options->timeout = earlier->timeout;
    }
    saved_run_close(&saved);
    options_free(&copy.options);
}

// The last changes to the options, which are only read from here on.
static Status complete(Arguments *arguments, const World *world, Error *error) {
    Options *options = &arguments->options;
    if (options->ranks == AUTO)
        options->ranks = world->size;
    TRY(trainer_flags_apply(arguments, world, error));
    TRY(world_agree(world, options_complete(options, error), error));
    return ranks_compare_options(world, (uint8_t)options->command, options, error);
}

static int run_in_world(Arguments *arguments, const World *world) {
    const Options *options = &arguments->options;
    Error error;
    if (complete(arguments, world, &error) != STATUS_OK) {
        report(&error, true);
        return EXIT_BAD_INPUT;
    }
    switch (options->command) {
    case COMMAND_TRAIN:
        return command_train(options, world);
    case COMMAND_EVAL:
        return command_eval(options, world);
    case COMMAND_GENERATE:
        return command_generate(options, world);
    default:
        return command_plan(options, world);
    }
}

static int launch(Arguments *arguments, char **argv) {
    Options *options = &arguments->options;
    signal(SIGXFSZ, SIG_IGN); // a write beyond `ulimit -f` then fails, and is reported
    Error error;
    bool single =
        options->command & (COMMAND_EXPORT | COMMAND_REPORT | COMMAND_TOKENIZE | COMMAND_PLAN);
    if (single && launcher_check_single(command_name(options->command), &error) != STATUS_OK)
        return refuse(&error);
    if (options->command == COMMAND_EXPORT)
        return launch_is_first() ? command_export(options) : EXIT_DONE;
    if (options->command == COMMAND_REPORT)
        return launch_is_first() ? command_report(options) : EXIT_DONE;
    World world = world_alone();
    if (options->command == COMMAND_TOKENIZE &&
        trainer_flags_apply(arguments, &world, &error) != STATUS_OK)
        return refuse(&error);
    if (options->command == COMMAND_TOKENIZE)
        return launch_is_first() ? command_tokenize(options, &world) : EXIT_DONE;
    if (options->command == COMMAND_TRAIN)
        adopt_saved_launch(arguments);
    if (options->ranks == AUTO && !launch_is_managed())
        options->ranks = hardware_default_ranks(options);
    if (options->command == COMMAND_PLAN)
        return launch_is_first() ? run_in_world(arguments, &world) : EXIT_DONE;
    int32_t ranks = options->ranks == AUTO ? 0 : (int32_t)options->ranks;
    Status status = launch_begin(ranks, options->timeout, argv, &world, &error);
    bool trains = options->command == COMMAND_TRAIN;
    if (trains)
        signals_catch();
    if (status == STATUS_OK && trains)
        status = world_agree(&world, output_protect(&error), &error);
    if (status != STATUS_OK) {
        report(&error, world.size > 1);
        return launch_end(&world, status == STATUS_BAD_INPUT ? EXIT_BAD_INPUT : EXIT_FAILED);
    }
    int exit_status = run_in_world(arguments, &world);
    if (trains)
        output_finish();
    return launch_end(&world, exit_status);
}

static int run_command(Command command, char **argv) {
    Arguments arguments;
    Error error;
    Status status = arguments_parse(&arguments, command, argv + 2, &error);
    int exit_status = status == STATUS_OK ? launch(&arguments, argv) : refuse(&error);
    options_free(&arguments.options);
    return exit_status;
}

// Answers --version, and a request for help that names no command.
static bool answer_question(int argc, char **argv) {
    bool help = is_help(argv[1]) || is(argv[1], "help");
    bool reference = help && is(argv[2], "--markdown");
    bool man_page = help && is(argv[2], "--man");
    if (!is(argv[1], "--version") && !reference && !man_page && !(help && argc == 2))
        return false;
    if (!launch_is_first())
        return true;
    if (reference)
        help_reference();
    else if (man_page)
        help_man_page();
    else if (help)
        help_overview();
    else
        puts("shardline " SHARDLINE_VERSION);
    return true;
}

int main(int argc, char **argv) {
    if (is(argv[1], command_name(COMMAND_TRAIN)))
        signals_catch();
    launch_admit_signals();
    output_reserve_descriptors();
    if (answer_question(argc, argv))
        return EXIT_DONE;
    bool help_first = is_help(argv[1]) || is(argv[1], "help");
    Command command;
    Error error;
    if (find_command(argv[1 + help_first], &command, &error) != STATUS_OK)
        return refuse(&error);
    bool help = help_first;
    for (int index = 2; index < argc; index++)
        help = help || is_help(argv[index]);
    if (!help)
        return run_command(command, argv);
    if (launch_is_first())
        help_command(command);
    return EXIT_DONE;
}
