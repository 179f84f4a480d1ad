// Help, the reference page and the man page, from the tables of options. All print to standard
// output.
#pragma once

#include "options/options.h"

void help_overview(void);
void help_command(Command command);
void help_reference(void); // docs/options.md
void help_man_page(void);
