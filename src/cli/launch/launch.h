// How a command becomes a job: it runs alone, starts its own ranks, or joins a launcher's.
#pragma once

#include "comm/world.h"

// Unblocks the stop signals, which are blocked from before main. In a rank that --ranks started it
// does nothing, and launch_begin unblocks them.
void launch_admit_signals(void);

// Call once, after the options are parsed and before any thread or output. `ranks` is the value of
// --ranks, or 0 if it was not given; `argv` is main's. The program may re-execute itself.
// A watchdog runs from here to launch_end, with `timeout` in seconds.
//
// With several ranks and no launcher, this process starts them with the same arguments, waits, and
// exits with their status: the call then returns only if they crashed or could not start. They
// write straight to its standard output and error, so isatty and the terminal's width work as
// usual.
//
// Call launch_end whether this fails or not.
Status launch_begin(int32_t ranks, double timeout, char **argv, World *world, Error *error);

// All ranks must call it after their last output, and return the result from main.
int launch_end(World *world, int exit_status);

// Whether mpirun, srun or our own launcher started this process, and so fixed the rank count.
bool launch_is_managed(void);

// Whether this process prints what every rank would, such as help, a bad option or a failure of
// launch_begin. It needs no world.
bool launch_is_first(void);
