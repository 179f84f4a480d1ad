// Who is writing a model or a checkpoint, and so which earlier one it may delete.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A run's id is a hash of what decides its weights, so equal runs write equal bytes. 0 is nobody's.
typedef struct {
    uint64_t run;
    int64_t step;
} Stamp;

typedef struct {
    Stamp stamp;
    const Stamp *earlier; // that the same run has had
    int32_t earlier_count;
    bool overwrite; // the user lets it delete any other work
} Author;

// Only a run's later work takes the place of its earlier work.
static inline bool author_may_delete(const Author *author, Stamp work) {
    bool succeeds = false;
    for (int32_t index = 0; index <= author->earlier_count; index++) {
        Stamp own = index < author->earlier_count ? author->earlier[index] : author->stamp;
        succeeds |= work.run != 0 && work.run == own.run && work.step <= own.step;
    }
    return succeeds || author->overwrite;
}
