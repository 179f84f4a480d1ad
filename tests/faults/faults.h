// A library for LD_PRELOAD that counts events of one kind in a process, and makes one go wrong.
//
//     FAULT_FOLDER   the events are file operations below this folder; if unset, allocations
//     FAULT_AT       the event that goes wrong, from 1
//     FAULT_EFFECT   "fail" it, fail it and all "later" ones, "kill" the process just before it, or
//                    "hold" it for as long as the log exists
//     FAULT_LOG      a file that gets "fault <event>" and "leaked <count>"; and without FAULT_AT,
//                    every event
//     FAULT_RANK     only the process of this MPI rank takes part
//     FAULT_THREADS  only the file operations of the "first" thread are events, or of the "others"
//     FAULT_ALONE    if set, the programs that the process starts do not take part
#pragma once

#include <stdbool.h>

#define INTERPOSED __attribute__((visibility("default")))

// Both say that there is nothing to count until the library has read its settings.
const char *fault_folder(void);
bool fault_counts_allocations(void);

bool fault_lists_events(void);
bool fault_is_next(void);

// Counts an event, and returns whether it must fail.
bool fault_strikes(const char *kind, const char *detail);

void fault_log(const char *kind, const char *detail);
