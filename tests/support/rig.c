// Guarded buffers, carved from one allocation; or buffers that are allocations of their own.
#include "support/rig.h"

#include "base/size.h"
#include "support/check.h"

#include <stdio.h>

#define ARENA_BYTES (128 * MIB)

enum { GUARD_BYTES = BUFFER_ALIGNMENT, NAN_BYTE = 0xff };

Rig rig_open(Device *device, Target target, const char *name) {
    Error error;
    Rig rig = {.device = device, .target = target};
    snprintf(rig.name, sizeof rig.name, "%s, %d threads", name, target.threads);
    void *arena;
    assert_ok(device->allocate(device, ARENA_BYTES, &arena, &error));
    rig.arena = arena;
    return rig;
}

void rig_close(Rig *rig) {
    rig->device->destroy(rig->device);
    pool_free(&rig->pool);
}

// A device frees nothing until it ends, so an allocation serves again for the same size.
static void *take_apart(Rig *rig, int64_t bytes) {
    RigAllocation *found = NULL;
    for (int32_t i = 0; i < rig->allocations.count && !found; i++)
        if (!rig->allocations.items[i].taken && rig->allocations.items[i].bytes == bytes)
            found = &rig->allocations.items[i];
    if (found) {
        found->taken = true;
        rig->device->fill(rig->device, found->memory, NAN_BYTE, bytes);
        return found->memory;
    }
    Error error;
    RigAllocation made = {.bytes = bytes};
    assert_ok(rig->device->allocate(rig->device, bytes, &made.memory, &error));
    assert_true(ARRAY_PUSH(&rig->pool, &rig->allocations, made));
    return take_apart(rig, bytes);
}

static void *take_guarded(Rig *rig, int64_t bytes) {
    char *before = rig->arena + rig->used, *memory = before + GUARD_BYTES;
    int64_t taken = round_up(GUARD_BYTES + bytes + GUARD_BYTES, BUFFER_ALIGNMENT);
    rig->used += taken;
    assert_true(rig->used <= ARENA_BYTES && rig->guard_count + 2 <= COUNT_OF(rig->guards));
    rig->device->fill(rig->device, before, NAN_BYTE, taken);
    rig->guards[rig->guard_count++] = before;
    rig->guards[rig->guard_count++] = memory + bytes;
    return memory;
}

void *rig_place(Rig *rig, const void *host, int64_t bytes) {
    void *memory = rig->apart ? take_apart(rig, bytes) : take_guarded(rig, bytes);
    if (host)
        rig->device->upload(rig->device, memory, host, bytes);
    return memory;
}

void rig_fetch(Rig *rig, void *host, const void *memory, int64_t bytes) {
    Error error;
    rig->device->download(rig->device, host, memory, bytes);
    assert_ok(rig->device->finish(rig->device, &error));
}

void rig_reset(Rig *rig) {
    uint8_t intact[GUARD_BYTES], found[GUARD_BYTES];
    memset(intact, NAN_BYTE, sizeof intact);
    int32_t count = rig->guard_count;
    rig->guard_count = 0;
    rig->used = 0;
    for (int32_t i = 0; i < rig->allocations.count; i++)
        rig->allocations.items[i].taken = false;
    for (int32_t i = 0; i < count; i++) {
        rig_fetch(rig, found, rig->guards[i], sizeof found);
        if (memcmp(found, intact, sizeof found) != 0)
            fail_msg("%s: a write %s buffer %d", rig->name, i % 2 ? "after" : "before", i / 2);
    }
}
