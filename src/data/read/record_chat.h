// Writes a row that is a chat as the line of JSON that the helper takes.
#pragma once

#include "data/read/record_layout.h"

extern const char *const chat_extras[]; // the fields that a chat uses beside its messages

// Whether the row, with these cells for the layout's fields, goes through the chat template.
bool record_is_chat(const Cells *row, const Layout *layout, const Cell *first, const Cell *second,
                    const RecordRules *rules);

// Likewise for a pair. `prompt` may be NULL.
bool pair_is_chat(const Cells *row, const Cell *prompt, const Cell *chosen, const Cell *rejected,
                  const RecordRules *rules);

// A chat's line is its messages, or its prompt and then its completion or its two sides; and last
// its extras. The row's pool holds it. A value that is JSON is passed on unchecked.
Status chat_line_add_cell(Cells *row, Bytes *line, const char *name, const Cell *cell,
                          Error *error);
Status chat_line_add_text(Cells *row, Bytes *line, const char *name, RecordText text, Error *error);
Status chat_line_finish(Cells *row, const Layout *layout, Bytes *line, Error *error);
