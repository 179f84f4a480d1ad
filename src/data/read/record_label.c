// A table has only texts, so a label's spelling decides what it is, and its JSON type does not.
#include "data/read/record_label.h"

#include "data/read/record_layout.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

// No other row would make such a column one of classes.
static Status refuse_column(Cells *row, const Cell *cell, const char *value, const char *cause,
                            Error *error) {
    row->skippable = false;
    return REFUSE_ROW(row, error,
                      "the field \"%.80s\" is %.40s, but %s; give each row one class, as a name or "
                      "a whole number from 0",
                      cell_name(row, cell), value, cause);
}

static bool spells_list(RecordText text) {
    return text.size >= 2 && text.bytes[0] == '[' && text.bytes[text.size - 1] == ']' &&
           strchr("0123456789\"' ]", text.bytes[1]);
}

static Status set_name(const Cells *row, const Cell *cell, RecordText name, Label *label,
                       Error *error) {
    bool fits = name.size < (int32_t)sizeof label->name;
    for (int32_t i = 0; fits && i < name.size; i++)
        fits = (uint8_t)name.bytes[i] >= ' ';
    if (!fits)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is not a class, whose name is one line of at most "
                          "%d bytes; mend the row, or name another field with --label-field",
                          cell_name(row, cell), (int)sizeof label->name - 1);
    memset(label->name, 0, sizeof label->name);
    memcpy(label->name, name.bytes, (size_t)name.size);
    return STATUS_OK;
}

static Status set_number(Cells *row, const Cell *cell, double number, const json_t *names,
                         Label *label, Error *error) {
    if (number != floor(number))
        return refuse_column(row, cell, label->name, "regression is not supported", error);
    if (number < 0)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is %.40s, but classes count from 0, and -1 marks a "
                          "row without one, as in many test splits; use rows that have a class",
                          cell_name(row, cell), label->name);
    if (number >= MAX_CLASSES)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is %.40s, but classes count from 0, and there may "
                          "be at most %d; renumber them, or name another field with --label-field",
                          cell_name(row, cell), label->name, MAX_CLASSES);
    *label = (Label){.number = (int32_t)number};
    const char *name = json_string_value(json_array_get(names, (size_t)label->number));
    return name ? set_name(row, cell, (RecordText){name, (int32_t)strlen(name)}, label, error)
                : STATUS_OK;
}

Status record_read_label(Cells *row, const Cell *cell, const json_t *names, Label *label,
                         Error *error) {
    RecordText text = {cell_value(row, cell), cell->size};
    bool is_quoted = row->is_json && *text.bytes == '"';
    bool is_list = row->is_json && *text.bytes == '[';
    if (row->is_json && !is_quoted && !is_list && (*text.bytes == '{' || cell_is_blank(row, cell)))
        return cell_refuse_type(row, cell, "a class", error);
    if (is_quoted)
        TRY(cell_text(row, cell, &text, error));
    text = field_trim(text);
    if (is_list || spells_list(text))
        return refuse_column(row, cell, "a list", "several labels in a row are not supported",
                             error);
    if (text.size == 0)
        return REFUSE_ROW(row, error, "the field \"%.80s\" is empty; fill it or remove the row",
                          cell_name(row, cell));
    label->number = NO_NUMBER;
    TRY(set_name(row, cell, text, label, error));
    char *name = label->name, *end = NULL;
    double number = strtod(name, &end);
    if (!*end && !name[strspn(name, "0123456789+-.eE")])
        return set_number(row, cell, number, names, label, error);
    if (strcasecmp(name, "true") == 0 || strcasecmp(name, "false") == 0)
        for (; *name; name++)
            *name = (char)tolower(*name);
    return STATUS_OK;
}
