// Ends this process with status 1, and so the job, when it has gone silent.
// A process has one watchdog. It never calls MPI, takes no lock and runs no exit handler, since the
// thread that hangs may be holding any of them.
#pragma once

#include "comm/world.h"

#include <sys/types.h>

// What a rank leaves for the command that started it, in case it dies.
typedef struct {
    int32_t rank;
    bool expired;    // its watchdog has ended it, and said why
    char place[128]; // "at step 5, in gather"
} WatchdogNote;

typedef struct {
    double timeout; // in seconds
    int32_t rank;
    bool managed;   // the parent process is a launcher
    bool impatient; // the launcher follows its SIGTERM with SIGKILL, too soon for a save
    int note;       // a descriptor to keep a WatchdogNote in, or -1
} WatchdogSetup;

// Call these in order. MPI gives no sign of life while it starts and shuts down, so the watchdog is
// more patient before watchdog_watch and after watchdog_release.
Status watchdog_start(const WatchdogSetup *setup, Error *error);
Status watchdog_watch(World *world, Error *error); // collective; sets world->activity
void watchdog_release(const World *world);         // collective
void watchdog_stop(void);

// Call when stop signals begin to set this flag. A lost launcher then stops the run. When a rank
// dies, mpirun sends the others SIGTERM and soon kills them. So once the flag is set, the watchdog
// names a silent neighbour without waiting for the timeout, though it does not exit.
void watchdog_heed(const atomic_bool *signalled);

// The SIGTERM handler calls this. If an impatient launcher has sent it, this suspends that launcher
// until the job has finished, or has lost a rank and so cannot save.
void watchdog_hold_launcher(pid_t sender);
