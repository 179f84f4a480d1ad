// A device under test, reached only through its table of functions, with guarded buffers.
#pragma once

#include "base/pool.h"
#include "device/device.h"

typedef struct {
    void *memory;
    int64_t bytes;
    bool taken;
} RigAllocation;

typedef struct {
    Device *device;
    Target target;
    char name[64];
    char *arena;
    int64_t used;
    char *guards[32];
    int32_t guard_count;
    // In place of guards, each buffer is a whole allocation, so that a memory checker sees reads
    // outside it too. A buffer may then have any size.
    bool apart;
    Pool pool;
    ARRAY(RigAllocation) allocations;
} Rig;

// Takes over the device.
Rig rig_open(Device *device, Target target, const char *name);
void rig_close(Rig *rig);

// Device memory that holds a copy of `host`, or NaNs of every type if that is NULL. Unless buffers
// are apart, guard bytes, also NaNs, lie on both sides.
void *rig_place(Rig *rig, const void *host, int64_t bytes);

// Fails the test if the device did.
void rig_fetch(Rig *rig, void *host, const void *memory, int64_t bytes);

// Checks the guards, and frees all that was placed.
void rig_reset(Rig *rig);
