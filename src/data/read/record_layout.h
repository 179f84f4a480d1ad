// Decides, from the names in a file's first row, which fields make its examples.
#pragma once

#include "data/read/cells.h"

typedef enum {
    LAYOUT_TEXT,
    LAYOUT_PROMPT,
    LAYOUT_INSTRUCTION,
    LAYOUT_IDS,
    LAYOUT_CHAT,
    LAYOUT_PAIR,
} LayoutKind;

typedef struct {
    const char *name; // NULL if the layout has no such field
    bool given;       // by an option, so that its exact spelling settles a tie
} FieldName;

enum { LAYOUT_OPTIONALS = 2, LAYOUT_RIVALS = 8 };

typedef struct {
    LayoutKind kind;
    // Both are needed: text; prompt, completion; instruction, output; ids; messages; chosen,
    // rejected.
    FieldName first, second;
    FieldName optional[LAYOUT_OPTIONALS]; // input, context; labels; a pair's prompt
    FieldName label;                      // needed too, beside a text or messages to classify
    const char *rivals[LAYOUT_RIVALS];    // of the sets of fields that an option chose among
} Layout;

// Counts the required fields of the largest layout that the row has in full: 0, 1 or 2.
int32_t layout_count_matches(const Cells *row, const RecordRules *rules);

// Refuses a row with no whole set of fields, or with several.
Status layout_choose(const Cells *row, const RecordRules *rules, Layout *layout, Error *error);

// Adds to a refusal the --objective that takes such a row, if the rules have another.
void layout_offer_objective(const Cells *row, Objective objective, Error *error);

RecordText field_trim(RecordText text);               // takes off the spaces around it
bool field_names_match(const char *a, const char *b); // but for letter case and spaces around them
bool field_is_among(const char *name, const char *const *names); // which end with NULL

// Finds a cell by a name that matches. Gives NULL if there is none, and refuses two.
Status layout_find_cell(const Cells *row, FieldName field, const Cell **found, Error *error);
Status layout_need_cell(const Cells *row, FieldName field, const Cell **found, Error *error);
