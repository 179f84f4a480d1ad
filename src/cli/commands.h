// Carries out the commands, with all their output.
#pragma once

#include "comm/world.h"
#include "options/options.h"

enum { EXIT_DONE = 0, EXIT_FAILED = 1, EXIT_BAD_INPUT = 2, EXIT_STOPPED = 75 };

// Collective. Returns the exit status, having printed any error once.
int command_run(Options *options, const World *world);

int command_export(const Options *options); // likewise, in one process
int command_tokenize(Options *options);     // likewise

void command_print_error(const Error *error);
