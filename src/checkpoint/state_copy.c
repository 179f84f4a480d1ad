// Lays the pieces of a rank's shard end to end.
#include "checkpoint/state_copy.h"

#include "base/text.h"
#include "checkpoint/layout.h"

#include <sys/mman.h>

enum { MOST_SHARDS_MEASURED = 4096, FILL_BYTES = 16 * MIB, CHUNK = 1 << 18 };

typedef struct {
    Range elements;
    int32_t kinds;
} Piece;

static Piece piece_of(const Plan *plan, int32_t parameter, int32_t rank) {
    SavedParameter saved = parameter_as_planned(plan, &plan->model.parameters.items[parameter]);
    return (Piece){planned_piece(&saved, rank), kind_count(plan->options.optimizer, &saved)};
}

// Gives the bytes of an element in the first so many of saved_kinds.
static int64_t size_in_kinds(const Plan *plan, int32_t kinds) {
    int64_t size = 0;
    for (int32_t i = 0; i < kinds; i++)
        size += plan_state_size(plan, saved_kinds[i].kind);
    return size;
}

// Sets `starts`, unless that is NULL.
static int64_t lay_out(const Plan *plan, int32_t rank, int64_t *starts) {
    int64_t bytes = 0;
    for (int32_t parameter = 0; parameter < plan->model.parameters.count; parameter++) {
        Piece piece = piece_of(plan, parameter, rank);
        if (starts)
            starts[parameter] = bytes;
        bytes +=
            round_up(size_in_kinds(plan, piece.kinds) * range_size(piece.elements), sizeof(float));
    }
    return bytes;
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
    copy->chunk = POOL_NEW(&copy->pool, float, CHUNK);
    TRY(POOL_STATUS(&copy->pool, error));
    int64_t bytes = size_max(1, lay_out(live.plan, live.world->rank, copy->starts));
    char *mapped =
        mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return FAIL(error, STATUS_NO_MEMORY,
                    "out of memory: cannot allocate %s for the copy of a checkpoint; give a "
                    "--memory-limit that leaves no room for it",
                    text_bytes(bytes).text);
    copy->values = mapped;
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

static char *find(const StateCopy *copy, StateKind kind, int32_t parameter, int64_t element) {
    const Plan *plan = copy->live.plan;
    Range own = piece_of(plan, parameter, copy->live.world->rank).elements;
    int32_t before = 0;
    while (saved_kinds[before].kind != kind)
        before++;
    return copy->values + copy->starts[parameter] + size_in_kinds(plan, before) * range_size(own) +
           (element - own.begin) * plan_state_size(plan, kind);
}

static Status read_copy(void *context, StateKind kind, int32_t parameter, Range elements,
                        float *out, Error *error) {
    (void)error;
    const StateCopy *copy = context;
    floats_from_stored(out, find(copy, kind, parameter, elements.begin),
                       plan_state_type(copy->live.plan, kind), range_size(elements));
    return STATUS_OK;
}

static Status copy_piece(StateCopy *copy, StateKind kind, int32_t parameter, Range elements,
                         Error *error) {
    const ShardedState *live = &copy->live;
    DataType type = plan_state_type(live->plan, kind);
    if (type == TYPE_FP32)
        return live->read(live->context, kind, parameter, elements,
                          (float *)find(copy, kind, parameter, elements.begin), error);
    for (int64_t begin = elements.begin; begin < elements.end; begin += CHUNK) {
        Range part = {begin, size_min(begin + CHUNK, elements.end)};
        TRY(live->read(live->context, kind, parameter, part, copy->chunk, error));
        floats_to_stored(find(copy, kind, parameter, begin), copy->chunk, type, range_size(part));
    }
    return STATUS_OK;
}

Status state_copy_take(StateCopy *copy, ShardedState *state, Error *error) {
    const ShardedState *live = &copy->live;
    for (int32_t parameter = 0; parameter < live->plan->model.parameters.count; parameter++) {
        Piece piece = piece_of(live->plan, parameter, live->world->rank);
        for (int32_t i = 0; range_size(piece.elements) > 0 && i < piece.kinds; i++) {
            TRY(copy_piece(copy, saved_kinds[i].kind, parameter, piece.elements, error));
            pulse_beat();
        }
    }
    *state = (ShardedState){live->world, live->plan, read_copy, .context = copy};
    return STATUS_OK;
}
