// How every command ends.
#include "cli/commands.h"

#include <unistd.h>

void command_print_error(const Error *error) {
    fflush(stdout);
    fprintf(stderr, "shardline: %s\n", error->message);
}

void command_conclude(int exit_status, Display *display, const Engine *engine, const Error *error) {
    display_clear(display);
    if (engine && engine->stranded) {
        // If several ranks failed alike, the first has ended the job before the others repeat it.
        sleep((unsigned)size_min(engine->world->rank, 3));
        command_print_error(error);
        world_abort(engine->world, EXIT_FAILED);
    }
    if (display->out && (exit_status == EXIT_FAILED || exit_status == EXIT_BAD_INPUT))
        command_print_error(error);
}
