// Standard output and error for `train`, whose work must not depend on whoever reads them.
#pragma once

#include "base/error.h"

// Call before opening any file, which could otherwise take the number of a closed standard stream,
// and then receive what is printed.
void output_reserve_descriptors(void);

// Replaces `stdout` and `stderr` with streams that never fail, and that wait only a second for a
// reader that has stalled. It gets up to a MiB of what it missed, if it goes on before the process
// ends. The streams have no fileno.
Status output_protect(Error *error);

// Prints a string literal on standard error, soon. Safe in a signal handler.
void output_announce(const char *text);

// Gives a stalled reader its last chance.
void output_finish(void);
