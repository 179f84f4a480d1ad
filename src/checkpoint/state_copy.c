// Lays the pieces of a rank's shard end to end, as fp32.
#include "checkpoint/state_copy.h"

#include "base/text.h"
#include "checkpoint/layout.h"

#include <sys/mman.h>

enum { MOST_SHARDS_MEASURED = 4096, FILL_BYTES = 16 * MIB };

typedef struct {
    Range elements;
    int32_t kinds;
    bool frozen;
} Piece;

// Replicas are beyond the last shard, and so have nothing to save.
static Piece piece_of(const Plan *plan, int32_t parameter, int32_t rank) {
    SavedParameter saved = parameter_as_planned(plan, &plan->model.parameters.items[parameter]);
    return (Piece){saved_piece(&saved, rank), kind_count(plan->options.optimizer, &saved),
                   saved.frozen};
}

// Sets `starts`, unless that is NULL.
static int64_t lay_out(const Plan *plan, int32_t rank, int64_t *starts) {
    int64_t count = 0;
    for (int32_t parameter = 0; parameter < plan->model.parameters.count; parameter++) {
        Piece piece = piece_of(plan, parameter, rank);
        if (starts)
            starts[parameter] = count;
        count += piece.kinds * range_size(piece.elements);
    }
    return count * (int64_t)sizeof(float);
}

int64_t state_copy_bytes(const Plan *plan) {
    int64_t most = 0;
    for (int32_t shard = 0; shard < size_min(plan->shards, MOST_SHARDS_MEASURED); shard++)
        most = size_max(most, lay_out(plan, shard, NULL));
    return most;
}

// The pages are touched now, so that a machine without room says so before any training is at
// stake.
Status state_copy_open(StateCopy *copy, ShardedState live, Error *error) {
    *copy = (StateCopy){.live = live};
    copy->starts = POOL_NEW(&copy->pool, int64_t, live.plan->model.parameters.count);
    TRY(POOL_STATUS(&copy->pool, error));
    int64_t bytes = size_max(1, lay_out(live.plan, live.world->rank, copy->starts));
    char *mapped =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return FAIL(error, STATUS_NO_MEMORY,
                    "out of memory: cannot allocate %s for the copy of a checkpoint; give a "
                    "--memory-limit that leaves no room for it",
                    text_bytes(bytes).text);
    copy->values = (float *)mapped;
    copy->bytes = bytes;
    madvise(mapped, (size_t)bytes, MADV_HUGEPAGE);
    for (int64_t at = 0; at < bytes; at += FILL_BYTES) {
        memset(mapped + at, 0, (size_t)size_min(FILL_BYTES, bytes - at));
        pulse_beat();
    }
    return STATUS_OK;
}

void state_copy_close(StateCopy *copy) {
    if (copy->values)
        munmap(copy->values, (size_t)copy->bytes);
    pool_free(&copy->pool);
    *copy = (StateCopy){0};
}

static float *find(const StateCopy *copy, StateKind kind, int32_t parameter, int64_t element) {
    Range own = piece_of(copy->live.plan, parameter, copy->live.world->rank).elements;
    int64_t before = 0;
    while (saved_kinds[before].kind != kind)
        before++;
    return copy->values + copy->starts[parameter] + before * range_size(own) + element - own.begin;
}

static Status read_copy(void *context, StateKind kind, int32_t parameter, Range elements,
                        float *out, Error *error) {
    (void)error;
    memcpy(out, find(context, kind, parameter, elements.begin),
           (size_t)range_size(elements) * sizeof *out);
    return STATUS_OK;
}

Status state_copy_take(StateCopy *copy, ShardedState *state, Error *error) {
    const ShardedState *live = &copy->live;
    for (int32_t parameter = 0; parameter < live->plan->model.parameters.count; parameter++) {
        Piece piece = piece_of(live->plan, parameter, live->world->rank);
        if (range_size(piece.elements) == 0 || (piece.frozen && copy->has_frozen))
            continue;
        for (const SavedKind *kind = saved_kinds; kind < saved_kinds + piece.kinds; kind++) {
            TRY(live->read(live->context, kind->kind, parameter, piece.elements,
                           find(copy, kind->kind, parameter, piece.elements.begin), error));
            pulse_beat();
        }
    }
    copy->has_frozen = true;
    *state = (ShardedState){live->world, live->plan, live->frozen_type, read_copy, .context = copy};
    return STATUS_OK;
}
