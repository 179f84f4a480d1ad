// The export command, which needs neither ranks nor a plan.
#include "checkpoint/checkpoint.h"
#include "cli/commands.h"
#include "cli/display.h"

int command_export(const Options *options) {
    Display display;
    display_open(&display, stdout);
    Error error;
    Status status = options_check(options, &error);
    if (status == STATUS_OK)
        status = checkpoint_export(options, &display.progress, &error);
    if (status == STATUS_OK) {
        display_line(&display, "The %s is in %s", options->merge ? "model" : "adapter",
                     options->out);
        return EXIT_DONE;
    }
    display_clear(&display);
    command_print_error(&error);
    return status == STATUS_BAD_INPUT ? EXIT_BAD_INPUT : EXIT_FAILED;
}
