// Matches field names as people write them, and explains a row whose fields do not fit.
#include "data/read/record_layout.h"

#include "base/size.h"
#include "base/text.h"
#include "tokenizer/unicode.h"

#include <string.h>
#include <strings.h>

enum { LAYOUT_COUNT = LAYOUT_IDS + 1, LISTED_NAMES = 12, NO_BREAK_SPACE_SIZE = 2 };

typedef struct {
    char text[400];
} Words;

static RecordText trim(const char *name) {
    static const char no_break_space[] = "\xc2\xa0";
    const char *end = name + strlen(name);
    while (name < end && (strchr(" \t\n", *name) || strncmp(name, no_break_space, 2) == 0))
        name += starts_character(name[1]) ? 1 : NO_BREAK_SPACE_SIZE;
    while (name < end && (strchr(" \t\n", end[-1]) ||
                          (end - name >= 2 && strncmp(end - 2, no_break_space, 2) == 0)))
        end -= starts_character(end[-1]) ? 1 : NO_BREAK_SPACE_SIZE;
    return (RecordText){name, (int32_t)(end - name)};
}

static bool names_match(const char *a, const char *b) {
    RecordText left = trim(a);
    RecordText right = trim(b);
    return left.size == right.size && strncasecmp(left.bytes, right.bytes, (size_t)left.size) == 0;
}

static bool has_field(const Cells *row, FieldName field) {
    for (int32_t i = 0; field.name && i < row->cells.count; i++)
        if (names_match(cell_name(row, &row->cells.items[i]), field.name))
            return true;
    return false;
}

static bool is_whole(const Cells *row, const Layout *layout) {
    return has_field(row, layout->first) &&
           (!layout->second.name || has_field(row, layout->second));
}

static FieldName name_field(const char *given, const char *usual) {
    return (FieldName){given ? given : usual, given != NULL};
}

// Once an option names a field, only layouts with that field remain.
static int32_t list_layouts(const RecordFields *fields, Layout layouts[LAYOUT_COUNT]) {
    bool any = !fields->text && !fields->prompt && !fields->completion;
    int32_t count = 0;
    if (any || fields->text)
        layouts[count++] = (Layout){.kind = LAYOUT_TEXT, .first = name_field(fields->text, "text")};
    if (any || fields->prompt || fields->completion)
        layouts[count++] = (Layout){.kind = LAYOUT_PROMPT,
                                    .first = name_field(fields->prompt, "prompt"),
                                    .second = name_field(fields->completion, "completion")};
    if (any || (fields->completion && !fields->prompt))
        layouts[count++] = (Layout){.kind = LAYOUT_INSTRUCTION,
                                    .first.name = "instruction",
                                    .second = name_field(fields->completion, "output"),
                                    .optional.name = "input"};
    if (any)
        layouts[count++] =
            (Layout){.kind = LAYOUT_IDS, .first.name = "input_ids", .optional.name = "labels"};
    return count;
}

int32_t layout_count_matches(const Cells *row, const RecordFields *fields) {
    Layout layouts[LAYOUT_COUNT];
    int32_t count = list_layouts(fields, layouts);
    int32_t most = 0;
    for (int32_t i = 0; i < count; i++)
        if (is_whole(row, &layouts[i]))
            most = (int32_t)size_max(most, layouts[i].second.name ? 2 : 1);
    return most;
}

static void add_name(Words *words, const char *before, const char *name) {
    text_append(words->text, sizeof words->text, "%s\"%.40s\"", *words->text ? before : "", name);
}

static Words list_sets(const Layout *layouts, int32_t count) {
    Words words = {""};
    for (int32_t i = 0; i < count; i++) {
        add_name(&words, ", or ", layouts[i].first.name);
        if (layouts[i].second.name)
            add_name(&words, " with ", layouts[i].second.name);
    }
    return words;
}

static Status refuse_several(const Cells *row, const Layout *layouts, int32_t count, Error *error) {
    static const char *const options[] = {[LAYOUT_TEXT] = "--text-field",
                                          [LAYOUT_PROMPT] = "--prompt-field",
                                          [LAYOUT_INSTRUCTION] = "--completion-field"};
    Words choices = {""};
    for (const Layout *layout = layouts; layout < layouts + count; layout++) {
        FieldName field = layout->kind == LAYOUT_INSTRUCTION ? layout->second : layout->first;
        if (layout->kind != LAYOUT_IDS)
            text_append(choices.text, sizeof choices.text, "%s%s %.40s",
                        *choices.text ? " or " : "", options[layout->kind], field.name);
    }
    return REFUSE_ROW(row, error,
                      "the examples could be %s; remove the unwanted fields, or choose with %s",
                      list_sets(layouts, count).text, choices.text);
}

static Status refuse_none(const Cells *row, const Layout *layouts, int32_t count, Error *error) {
    Words present = {""};
    for (int32_t i = 0; i < row->cells.count; i++) {
        const Cell *cell = &row->cells.items[i];
        if (layout_is_chat(row, cell))
            return layout_refuse_chat(row, cell, error);
        if (i < LISTED_NAMES)
            add_name(&present, ", ", cell_name(row, cell));
    }
    return REFUSE_ROW(row, error,
                      "the %s has %s%s, but an example needs %s; %sname the fields with "
                      "--text-field, or with --prompt-field and --completion-field",
                      row->is_json ? "row" : "header", *present.text ? present.text : "no fields",
                      row->cells.count > LISTED_NAMES ? " and more" : "",
                      list_sets(layouts, count).text,
                      row->is_json ? "" : "add a header if this line is none, or ");
}

Status layout_choose(const Cells *row, const RecordFields *fields, Layout *layout, Error *error) {
    Layout layouts[LAYOUT_COUNT];
    Layout whole[LAYOUT_COUNT];
    int32_t count = list_layouts(fields, layouts);
    int32_t whole_count = 0;
    for (int32_t i = 0; i < count; i++)
        if (is_whole(row, &layouts[i]))
            whole[whole_count++] = layouts[i];
    if (whole_count == 0)
        return refuse_none(row, layouts, count, error);
    if (whole_count > 1)
        return refuse_several(row, whole, whole_count, error);
    *layout = whole[0];
    return STATUS_OK;
}

Status layout_find_cell(const Cells *row, FieldName field, const Cell **found, Error *error) {
    *found = NULL;
    for (int exact = field.given; field.name && exact >= 0 && !*found; exact--)
        for (int32_t i = 0; i < row->cells.count; i++) {
            const Cell *cell = &row->cells.items[i];
            const char *name = cell_name(row, cell);
            if (exact ? strcmp(name, field.name) != 0 : !names_match(name, field.name))
                continue;
            if (*found)
                return REFUSE_ROW(
                    row, error, "duplicate %s \"%.80s\" and \"%.80s\"; rename or remove one",
                    row->is_json ? "fields" : "columns", cell_name(row, *found), name);
            *found = cell;
        }
    return STATUS_OK;
}

bool layout_is_chat(const Cells *row, const Cell *cell) {
    const char *name = cell_name(row, cell);
    return names_match(name, "messages") || names_match(name, "conversations") ||
           names_match(name, "conversation");
}

Status layout_refuse_chat(const Cells *row, const Cell *cell, Error *error) {
    return REFUSE_ROW(row, error,
                      "the field \"%.80s\" holds a chat; convert the file with `shardline-chat "
                      "--model MODEL --data FILE --out ids.jsonl`, a command of the Python "
                      "package that applies the model's chat template (docs/chat.md)",
                      cell_name(row, cell));
}
