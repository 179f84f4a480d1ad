// The labels that data for --objective classify holds, and the classes that they stand for.
#pragma once

#include "data/read/records.h"

typedef struct {
    Label label;
    int32_t class;      // once the classes are known
    int32_t file;       // of the first row that has it
    int64_t line, rows; // that row's line; and how many have it, less those that are left out
} FoundLabel;

enum { LABEL_SLOTS = 2 * MAX_CLASSES };

// Each label once, in the order of their first rows. A zeroed one is empty.
typedef struct {
    ARRAY(FoundLabel) list;
    int32_t *slots; // a hash table of places in the list, from 1
} Labels;

bool label_is_valid(const Label *label); // for one that comes from the cache

FoundLabel *labels_find(const Labels *labels, const Label *label); // NULL if it is not there

// Adds one that is not there yet, and refuses more than MAX_CLASSES.
Status labels_add(Pool *pool, Labels *labels, const FoundLabel *found, Error *error);

// Numbers keep their places, and names are sorted. If there are both, only the numbers count.
// Refuses labels of which only one has rows. The names last as long as the pool and the labels do.
Status classes_choose(Pool *pool, const Labels *labels, Names *classes, Error *error);

// Refuses a label that is none of the classes.
Status classes_find(Names classes, const Label *label, int32_t *class, Error *error);
