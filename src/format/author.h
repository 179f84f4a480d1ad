// Who is writing a model or a checkpoint, and so which earlier one it may delete.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A run's id is a hash of what decides its weights, so equal runs write equal bytes. 0 is nobody's.
typedef struct {
    uint64_t id;
    const uint64_t *earlier_ids; // that the same run has had
    int32_t earlier_count;
    bool overwrite; // the user lets it delete another run's work
} Author;

static inline bool author_wrote(const Author *author, uint64_t id) {
    bool wrote = id == author->id;
    for (int32_t index = 0; index < author->earlier_count; index++)
        wrote |= id == author->earlier_ids[index];
    return wrote && id != 0;
}
