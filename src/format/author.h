// Who is writing a model or a checkpoint, and so which earlier one it may delete.
#pragma once

#include "base/pool.h"
#include "format/json.h"

// A run's id is a hash of what decides its weights, so equal runs write equal bytes. 0 is nobody's.
typedef struct {
    uint64_t run;
    int64_t step;
} Stamp;

typedef ARRAY(Stamp) Stamps;

typedef struct {
    Stamp stamp;
    Stamps earlier; // the stamps that the same run had before; borrowed
    bool overwrite; // the user lets it delete any other work
} Author;

// Only a run's later work takes the place of its earlier work.
bool author_may_delete(const Author *author, Stamp work);

json_t *stamp_to_json(Stamp stamp);         // NULL when memory runs out
Stamp stamp_from_json(const json_t *value); // nobody's, unless it is one
