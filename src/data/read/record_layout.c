// Matches field names as people write them, and explains a row whose fields do not fit.
#include "data/read/record_layout.h"

#include "base/size.h"
#include "base/text.h"
#include "tokenizer/unicode.h"

#include <string.h>
#include <strings.h>

enum { LAYOUT_COUNT = 8, LISTED_NAMES = 12, NO_BREAK_SPACE_SIZE = 2 };

typedef struct {
    char text[400];
} Words;

RecordText field_trim(RecordText text) {
    static const char no_break_space[] = "\xc2\xa0";
    const char *name = text.bytes, *end = name + text.size;
    while (name < end && (strchr(" \t\n", *name) || strncmp(name, no_break_space, 2) == 0))
        name += *name == *no_break_space ? NO_BREAK_SPACE_SIZE : 1;
    while (name < end && (strchr(" \t\n", end[-1]) ||
                          (end - name >= 2 && strncmp(end - 2, no_break_space, 2) == 0)))
        end -= starts_character(end[-1]) ? 1 : NO_BREAK_SPACE_SIZE;
    return (RecordText){name, (int32_t)(end - name)};
}

bool field_names_match(const char *a, const char *b) {
    RecordText left = field_trim((RecordText){a, (int32_t)strlen(a)});
    RecordText right = field_trim((RecordText){b, (int32_t)strlen(b)});
    return left.size == right.size && strncasecmp(left.bytes, right.bytes, (size_t)left.size) == 0;
}

bool field_is_among(const char *name, const char *const *names) {
    while (*names && !field_names_match(name, *names))
        names++;
    return *names != NULL;
}

static bool has_field(const Cells *row, FieldName field) {
    for (int32_t i = 0; field.name && i < row->cells.count; i++)
        if (field_names_match(cell_name(row, &row->cells.items[i]), field.name))
            return true;
    return false;
}

static bool is_whole(const Cells *row, const Layout *layout) {
    return has_field(row, layout->first) &&
           (!layout->second.name || has_field(row, layout->second)) &&
           (!layout->label.name || has_field(row, layout->label)) &&
           (!layout->optional[0].given || has_field(row, layout->optional[0]));
}

static FieldName name_field(const char *given, const char *usual) {
    return (FieldName){given ? given : usual, given != NULL};
}

typedef struct {
    Layout items[LAYOUT_COUNT];
    int32_t count;
} Layouts;

static Layout instruction_layout(FieldName output, bool old_rules) {
    return (Layout){.kind = LAYOUT_INSTRUCTION,
                    .first.name = "instruction",
                    .second = output,
                    .optional = {{.name = "input"}, {.name = old_rules ? NULL : "context"}}};
}

static bool names_fields(const RecordRules *rules) {
    return rules->streams || rules->fields.text || rules->fields.prompt || rules->fields.completion;
}

static FieldName label_field(const RecordRules *rules) {
    bool classifies = rules->objective == OBJECTIVE_CLASSIFY;
    return classifies ? name_field(rules->fields.label, "label") : (FieldName){0};
}

static Layout objective_layout(const RecordRules *rules) {
    if (rules->objective == OBJECTIVE_CLASSIFY)
        return (Layout){.kind = LAYOUT_TEXT,
                        .first = name_field(rules->fields.text, "text"),
                        .label = label_field(rules)};
    return (Layout){.kind = LAYOUT_PAIR,
                    .first.name = "chosen",
                    .second.name = "rejected",
                    .optional = {name_field(rules->fields.prompt, "prompt")}};
}

// Once an option names a field, only layouts with that field remain.
static Layouts list_layouts(const RecordRules *rules) {
    if (rules->objective != OBJECTIVE_NEXT_TOKEN)
        return (Layouts){{objective_layout(rules)}, 1};
    const RecordFields *fields = &rules->fields;
    bool old_rules = rules->old_rules, any = !names_fields(rules);
    Layouts list = {0};
    if (any || fields->text || rules->streams)
        list.items[list.count++] =
            (Layout){.kind = LAYOUT_TEXT, .first = name_field(fields->text, "text")};
    if (any || fields->prompt || fields->completion)
        list.items[list.count++] = (Layout){.kind = LAYOUT_PROMPT,
                                            .first = name_field(fields->prompt, "prompt"),
                                            .second = name_field(fields->completion, "completion")};
    if (any || (fields->completion && !fields->prompt))
        list.items[list.count++] =
            instruction_layout(name_field(fields->completion, "output"), old_rules);
    if (any)
        list.items[list.count++] = (Layout){
            .kind = LAYOUT_IDS, .first.name = "input_ids", .optional = {{.name = "labels"}}};
    return list;
}

static Layouts keep_whole(const Cells *row, Layouts list) {
    Layouts whole = {0};
    for (int32_t i = 0; i < list.count; i++)
        if (is_whole(row, &list.items[i]))
            whole.items[whole.count++] = list.items[i];
    return whole;
}

// Names such as "conversation" may be mere labels, so they count only if the row has nothing else.
static Layouts find_layouts(const Cells *row, const RecordRules *rules) {
    static const char *const chats[] = {"messages", "conversations", "conversation"};
    Layouts whole = keep_whole(row, list_layouts(rules));
    if (whole.count > 0 || rules->old_rules || names_fields(rules) ||
        objective_sides(rules->objective) == 2)
        return whole;
    Layouts others = {0};
    if (rules->objective == OBJECTIVE_NEXT_TOKEN)
        others.items[others.count++] = instruction_layout((FieldName){.name = "response"}, false);
    for (int32_t i = 0; i < COUNT_OF(chats); i++)
        others.items[others.count++] =
            (Layout){.kind = LAYOUT_CHAT, .first.name = chats[i], .label = label_field(rules)};
    whole = keep_whole(row, others);
    whole.count = (int32_t)size_min(whole.count, 1); // the others are then unused fields
    return whole;
}

int32_t layout_count_matches(const Cells *row, const RecordRules *rules) {
    Layouts whole = find_layouts(row, rules);
    int32_t most = 0;
    for (int32_t i = 0; i < whole.count; i++)
        most = (int32_t)size_max(most,
                                 whole.items[i].second.name || whole.items[i].label.name ? 2 : 1);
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
                      "the examples could be %s; name the unwanted fields in --ignore-fields, or "
                      "choose with %s",
                      list_sets(layouts, count).text, choices.text);
}

void layout_offer_objective(const Cells *row, Objective objective, Error *error) {
    bool is_pair = has_field(row, (FieldName){.name = "chosen"}) &&
                   has_field(row, (FieldName){.name = "rejected"});
    if (is_pair && objective_sides(objective) == 1)
        text_append(error->message, sizeof error->message,
                    "; to train on the pairs, give --objective dpo or reward");
    else if (!is_pair && objective != OBJECTIVE_CLASSIFY &&
             has_field(row, (FieldName){.name = "label"}))
        text_append(error->message, sizeof error->message,
                    "; to predict the label, give --objective classify");
}

// Completes "but ...", and gives the remedy.
static const char *describe_need(const RecordRules *rules, Words *need) {
    Layouts wanted = list_layouts(rules);
    const Layout *last = &wanted.items[wanted.count - 1];
    text_append(need->text, sizeof need->text, "%s needs %s",
                rules->streams              ? "--stream on"
                : last->label.name          ? "--objective classify"
                : last->kind == LAYOUT_PAIR ? "a pair"
                                            : "an example",
                list_sets(wanted.items, wanted.count).text);
    if (last->kind == LAYOUT_IDS || (last->label.name && !last->first.given))
        add_name(need, ", or ", "messages");
    if (last->label.name || last->optional[0].given)
        add_name(need, ", and ", last->label.name ? last->label.name : last->optional[0].name);
    if (rules->streams)
        return "name the field with --text-field, or leave --stream out to train on prompts, chats "
               "or ids as examples";
    return last->label.name            ? "name the fields with --text-field and --label-field"
           : last->kind == LAYOUT_PAIR ? "add or rename the fields"
                                       : "name the fields with --text-field, or with "
                                         "--prompt-field and --completion-field";
}

static Status refuse_none(const Cells *row, const RecordRules *rules, Error *error) {
    Words present = {""}, need = {""};
    for (int32_t i = 0; i < size_min(row->cells.count, LISTED_NAMES); i++)
        add_name(&present, ", ", cell_name(row, &row->cells.items[i]));
    const char *remedy = describe_need(rules, &need);
    error_write(error, "the %s has %s%s, but %s; %s%s", row->is_json ? "row" : "header",
                *present.text ? present.text : "no fields",
                row->cells.count > LISTED_NAMES ? " and more" : "", need.text,
                row->is_json ? ""
                             : "if this line is no header, make the header the first line; or ",
                remedy);
    layout_offer_objective(row, rules->objective, error);
    cells_locate(row, error);
    return STATUS_BAD_INPUT;
}

Status layout_choose(const Cells *row, const RecordRules *rules, Layout *layout, Error *error) {
    Layouts whole = find_layouts(row, rules);
    if (whole.count == 0)
        return refuse_none(row, rules, error);
    if (whole.count > 1)
        return refuse_several(row, whole.items, whole.count, error);
    *layout = whole.items[0];
    if (rules->objective != OBJECTIVE_NEXT_TOKEN)
        return STATUS_OK;
    Layouts rivals = keep_whole(row, list_layouts(&(RecordRules){.old_rules = rules->old_rules}));
    const char **name = layout->rivals;
    for (int32_t i = 0; rivals.count > 1 && i < rivals.count; i++) {
        *name++ = rivals.items[i].first.name;
        if (rivals.items[i].second.name)
            *name++ = rivals.items[i].second.name;
    }
    return STATUS_OK;
}

Status layout_find_cell(const Cells *row, FieldName field, const Cell **found, Error *error) {
    *found = NULL;
    for (int exact = field.given; field.name && exact >= 0 && !*found; exact--)
        for (int32_t i = 0; i < row->cells.count; i++) {
            const Cell *cell = &row->cells.items[i];
            const char *name = cell_name(row, cell);
            if (exact ? strcmp(name, field.name) != 0 : !field_names_match(name, field.name))
                continue;
            if (*found)
                return REFUSE_ROW(
                    row, error, "duplicate %s \"%.80s\" and \"%.80s\"; rename or remove one",
                    row->is_json ? "fields" : "columns", cell_name(row, *found), name);
            *found = cell;
        }
    return STATUS_OK;
}

Status layout_need_cell(const Cells *row, FieldName field, const Cell **found, Error *error) {
    TRY(layout_find_cell(row, field, found, error));
    if (!*found)
        return REFUSE_ROW(row, error,
                          "the field \"%.80s\" is missing, which the %s has; add it or remove the "
                          "row",
                          field.name, row->is_json ? "first row" : "header");
    return STATUS_OK;
}
