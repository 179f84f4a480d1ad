// Help and the reference page, both from the option table. All print to standard output.
#pragma once

#include "train/options.h"

void help_overview(void);
void help_command(Command command);
void help_reference(void); // docs/options.md
