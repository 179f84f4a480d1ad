// The export command, which needs neither ranks nor a plan.
#include "checkpoint/checkpoint.h"
#include "cli/commands.h"

int command_export(const Options *options) {
    Display display;
    display_open(&display, stdout);
    Error error;
    Status status = options_check(options, &error);
    if (status == STATUS_OK)
        status = checkpoint_export(options, &display.progress, &error);
    if (status == STATUS_OK)
        display_line(&display, "The %s is in %s", options->merge ? "model" : "adapter",
                     options->out);
    return command_end(status, &display, &error);
}
