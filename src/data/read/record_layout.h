// Decides, from the names in a file's first row, which fields make its examples.
#pragma once

#include "data/read/cells.h"

typedef enum { LAYOUT_TEXT, LAYOUT_PROMPT, LAYOUT_INSTRUCTION, LAYOUT_IDS } LayoutKind;

typedef struct {
    const char *name; // NULL if the layout has no such field
    bool given;       // by an option, so that its exact spelling settles a tie
} FieldName;

typedef struct {
    LayoutKind kind;
    FieldName first, second; // both are needed: text; prompt, completion; instruction, output; ids
    FieldName optional;      // input; labels
} Layout;

// Counts the required fields of the largest layout that the row has in full: 0, 1 or 2.
int32_t layout_count_matches(const Cells *row, const RecordFields *fields);

// Refuses a row with no whole set of fields, or with several.
Status layout_choose(const Cells *row, const RecordFields *fields, Layout *layout, Error *error);

// Ignores letter case and spaces around a name. Gives NULL if there is none, and refuses two.
Status layout_find_cell(const Cells *row, FieldName field, const Cell **found, Error *error);

bool layout_is_chat(const Cells *row, const Cell *cell); // by its name, such as "messages"
Status layout_refuse_chat(const Cells *row, const Cell *cell, Error *error);
