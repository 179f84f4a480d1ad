// Processes that prepare the same data together, and how they talk. Every member makes each call,
// in the same order. NULL stands for a process that works alone.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int32_t member, size;
    bool keeps_cache; // true for member 0, and for one member of any other cache folder at least
    int32_t threads;  // of this member, while all work at once

    const void *context;
    Status (*agree)(const void *context, Status status, Error *error);
    Status (*sum)(const void *context, int64_t *values, int32_t count, Error *error);
    Status (*broadcast)(const void *context, int32_t from, void *data, int64_t bytes, Error *error);
} Crew;

static inline int32_t crew_member(const Crew *crew) {
    return crew ? crew->member : 0;
}

static inline int32_t crew_size(const Crew *crew) {
    return crew ? crew->size : 1;
}

static inline bool crew_keeps_cache(const Crew *crew) {
    return !crew || crew->keeps_cache;
}

// Gives all the status and the message of the first member that failed, or STATUS_OK.
static inline Status crew_agree(const Crew *crew, Status status, Error *error) {
    Status agreed = crew ? crew->agree(crew->context, status, error) : STATUS_OK;
    return agreed != STATUS_OK ? agreed : status;
}

static inline Status crew_sum(const Crew *crew, int64_t *values, int32_t count, Error *error) {
    return crew ? crew->sum(crew->context, values, count, error) : STATUS_OK;
}

static inline Status crew_broadcast(const Crew *crew, int32_t from, void *data, int64_t bytes,
                                    Error *error) {
    return crew ? crew->broadcast(crew->context, from, data, bytes, error) : STATUS_OK;
}

static inline Status crew_any(const Crew *crew, bool own, bool *any, Error *error) {
    int64_t count = own;
    TRY(crew_sum(crew, &count, 1, error));
    *any = count > 0;
    return STATUS_OK;
}

static inline Status crew_differs(const Crew *crew, uint64_t value, bool *differs, Error *error) {
    uint64_t first = value;
    TRY(crew_broadcast(crew, 0, &first, sizeof first, error));
    return crew_any(crew, first != value, differs, error);
}
