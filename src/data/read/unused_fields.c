// A field is judged by its name where trainers and data sets agree on one, and else by its value.
#include "data/read/unused_fields.h"

#include "base/text.h"
#include "data/read/record_chat.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { PROSE_WORDS = 8 }; // a label has fewer

// clang-format off
static const char *const contents[] = {
    "text", "content", "body", "prefix", "suffix", "prompt", "instruction", "instructions",
    "input", "inputs", "question", "query", "context", "contexts", "passage", "passages",
    "document", "article", "background", "hint", "schema", "examples", "choices", "options",
    "completion", "completions", "output", "outputs", "response", "responses", "answer", "answers",
    "reply", "target", "solution", "summary", "user", "assistant", "reasoning", "reasoning_content",
    "thinking", "thought", "thoughts", "rationale", "explanation", "cot", "chain_of_thought",
    "chosen", "rejected", "rejected_response", "messages", "conversations", "conversation", "chat",
    "dialog", "dialogue", "turns", "tool_calls", "function_call",
    "image", "images", "video", "videos", "audio", "audios", NULL};

// Beside a text with a class, these are the second of two texts that are judged together.
static const char *const second_texts[] = {
    "text_pair", "text_b", "text2", "hypothesis", "sentence2", "question2", NULL};

// These names hold a label, such as a user's id, unless the value is a list or has several words.
static const char *const doubtful[] = {"user", "assistant", "conversation", "chat", "turns", NULL};

// These may be long, but describe the row.
static const char *const labels[] = {
    "", "id", "url", "source", "meta", "metadata", "title", "note", "notes", "comment", "comments",
    "remarks", "license", "licence", "citation", "author", "authors", "category", "topic", "tags",
    "keywords", "path", "file", "filename", NULL};

// Beside ids, texts are what those were made from.
static const char *const id_contents[] = {
    "label_ids", "shift_labels", "target_ids", "targets", "output_ids", "completion_ids",
    "loss_weights", "pixel_values", "input_features", NULL};

static const char *const weights[] = {"weight", "sample_weight", "loss_weight", NULL};
static const char *const verdicts[] = {"label", "kto_tag", NULL}; // false for a bad completion
// clang-format on

static bool is_named(const char *name, FieldName field) {
    return field.name && field_names_match(name, field.name);
}

static bool is_used(const char *name, const Layout *layout) {
    return is_named(name, layout->first) || is_named(name, layout->second) ||
           is_named(name, layout->optional[0]) || is_named(name, layout->optional[1]) ||
           is_named(name, layout->label) || field_is_among(name, layout->rivals);
}

// In scripts without spaces, two characters count as a word.
static int64_t count_words(const char *text) {
    int64_t halves = 2;
    for (const char *at = text; *at; at++) {
        bool is_wide = (uint8_t)*at >= 0xe0 || (at[0] == '\\' && at[1] == 'u' && at[2] > '2');
        halves += *at == ' ' && at[1] != ' ' ? 2 : is_wide;
    }
    return halves / 2;
}

static bool is_text(const Cells *row, const Cell *cell) {
    const char *value = cell_value(row, cell);
    return row->is_json ? *value == '"' : *value != '[' && *value != '{';
}

static bool has_text_of(const Cells *row, const Cell *whole, const Cell *part) {
    int32_t quote = row->is_json;
    return is_text(row, part) &&
           memmem(cell_value(row, whole), (size_t)whole->size, cell_value(row, part) + quote,
                  (size_t)(part->size - 2 * quote));
}

static bool is_copy(const Cells *row, const Cell *a, const Cell *b) {
    return !a->dropped && strcmp(cell_value(row, a), cell_value(row, b)) == 0;
}

// Many data sets repeat a chat's first question in a field of its own, or a pair's chosen chat.
static bool is_repeated(const Cells *row, const Layout *layout, const Cell *cell) {
    for (const Cell *used = row->cells.items; used < row->cells.items + row->cells.count; used++)
        if (used != cell && is_used(cell_name(row, used), layout) &&
            (has_text_of(row, used, cell) ||
             (layout->kind == LAYOUT_PAIR && is_copy(row, used, cell))))
            return true;
    return false;
}

static bool looks_like_content(const Cells *row, const Cell *cell) {
    const char *name = cell_name(row, cell), *value = cell_value(row, cell);
    if (field_is_among(name, doubtful))
        return cell_has_messages(row, cell) || strchr(value, ' ');
    if (field_is_among(name, contents) || field_is_among(name, chat_extras))
        return true;
    bool is_prose = is_text(row, cell) ? count_words(value) >= PROSE_WORDS
                                       : strstr(value, "\"role\"") && strstr(value, "\"content\"");
    return is_prose && !field_is_among(name, labels);
}

static bool is_one(const char *value) {
    value += *value == '"';
    return strtod(value, NULL) == 1 || strncasecmp(value, "true", 4) == 0;
}

typedef enum { LOSS_NONE, LOSS_CONTENT, LOSS_WEIGHT, LOSS_VERDICT, LOSS_MARGIN } Loss;

static Loss judge(const Cells *row, const Layout *layout, bool is_chat, const Cell *cell) {
    const char *name = cell_name(row, cell), *value = cell_value(row, cell);
    if (field_is_among(name, weights))
        return is_one(value) ? LOSS_NONE : LOSS_WEIGHT;
    if (layout->kind == LAYOUT_PAIR && field_names_match(name, "margin"))
        return LOSS_MARGIN;
    if (layout->label.name && field_is_among(name, second_texts))
        return LOSS_CONTENT;
    if (layout->kind == LAYOUT_IDS)
        return field_is_among(name, id_contents) ? LOSS_CONTENT : LOSS_NONE;
    bool answers = is_chat || layout->second.name;
    if (answers && field_is_among(name, verdicts) && strcasecmp(value, "false") == 0)
        return LOSS_VERDICT;
    // Whoever names a text field has said what the whole example is.
    if (is_chat ? field_is_among(name, chat_extras) : layout->first.given && !answers)
        return LOSS_NONE;
    if (!looks_like_content(row, cell))
        return LOSS_NONE;
    // A question may well hold its one-word answer, such as "B", without giving it.
    return (answers || count_words(value) > 1) && is_repeated(row, layout, cell) ? LOSS_NONE
                                                                                 : LOSS_CONTENT;
}

static Loss find_loss(const Cells *row, const Layout *layout, bool is_chat, const Cell *cell) {
    bool loses_nothing = is_used(cell_name(row, cell), layout) || cell_is_blank(row, cell);
    return loses_nothing ? LOSS_NONE : judge(row, layout, is_chat, cell);
}

typedef struct {
    char text[300];
    int32_t count;
} Arguments;

// Adds a name as a shell would take it, if there is room.
static void add_argument(Arguments *list, const char *name) {
    char word[sizeof list->text] = "";
    bool is_plain = *name != '\0';
    for (const char *at = name; *at; at++) {
        is_plain &= isalnum((uint8_t)*at) || (uint8_t)*at >= 0x80 || strchr("_-./:", *at);
        text_append(word, sizeof word, *at == '\'' ? "'\\'%c" : "%c", *at);
    }
    if (list->count > 0 && strlen(list->text) + strlen(word) + strlen(" ''") >= sizeof word)
        return;
    text_append(list->text, sizeof list->text, is_plain ? " %s" : " '%s'", word);
    list->count++;
}

// One command then settles the row. A field with another remedy keeps a message of its own.
static void add_later_losses(const Cells *row, const Layout *layout, bool is_chat, const Cell *cell,
                             Arguments *list) {
    while (++cell < row->cells.items + row->cells.count)
        if (find_loss(row, layout, is_chat, cell) == LOSS_CONTENT &&
            !field_is_among(cell_name(row, cell), chat_extras))
            add_argument(list, cell_name(row, cell));
}

static void offer_chat(const Cells *row, const Layout *layout, bool is_chat, const Cell *cell,
                       Error *error) {
    Arguments chat = {0}, others = {0};
    add_argument(&chat, cell_name(row, cell));
    add_argument(&others, layout->first.name);
    if (layout->second.name)
        add_argument(&others, layout->second.name);
    add_later_losses(row, layout, is_chat, cell, &others);
    text_append(error->message, sizeof error->message,
                "holds a chat, which would not be trained; give --text-field%s --ignore-fields%s "
                "to train it instead",
                chat.text, others.text);
}

// NULL for a chat.
static const char *describe(const Cells *row, const Layout *layout, const Cell *cell, Loss loss) {
    const char *name = cell_name(row, cell);
    if (loss == LOSS_WEIGHT)
        return "gives the row a weight, but all rows count alike; repeat or remove rows";
    if (loss == LOSS_VERDICT)
        return "marks a bad answer, which would be trained as a good one; remove such rows";
    if (loss == LOSS_MARGIN)
        return "gives the pair a margin, which the loss does not have; remove it";
    if (layout->kind == LAYOUT_IDS)
        return "would not be used; put the targets in \"labels\", unshifted";
    if (layout->second.name && field_is_among(name, chat_extras))
        return "would not be trained; give --chat-template on to make it part of a chat";
    if (layout->kind == LAYOUT_PAIR)
        return "would not be trained; name it with --prompt-field if it is the prompt, or join it "
               "to a field that is trained";
    if (layout->second.name && is_named("instruction", layout->first) &&
        field_is_among(name, (const char *const[]){"input", "context", NULL}))
        return "would not be trained; leave --prompt-field out to have it follow the instruction";
    return cell_has_messages(row, cell) && !field_is_among(name, chat_extras)
               ? NULL
               : "would not be trained; join it to a field that is";
}

static Status refuse(const Cells *row, const Layout *layout, bool is_chat, const Cell *cell,
                     Loss loss, Error *error) {
    const char *cause = describe(row, layout, cell, loss);
    error_write(error, "the field \"%.80s\" %s", cell_name(row, cell), cause ? cause : "");
    if (!cause)
        offer_chat(row, layout, is_chat, cell, error);
    Arguments lost = {0};
    add_argument(&lost, cell_name(row, cell));
    if (loss == LOSS_CONTENT)
        add_later_losses(row, layout, is_chat, cell, &lost);
    text_append(error->message, sizeof error->message,
                ", or give --ignore-fields%s to go without %s", lost.text,
                lost.count > 1 ? "those fields" : "it");
    if (layout->kind != LAYOUT_PAIR && !layout->label.name)
        layout_offer_objective(row, OBJECTIVE_NEXT_TOKEN, error);
    cells_locate(row, error);
    return STATUS_BAD_INPUT;
}

Status unused_fields_check(Cells *row, const Layout *layout, bool is_chat, Error *error) {
    for (const Cell *cell = row->cells.items; cell < row->cells.items + row->cells.count; cell++) {
        Loss loss = find_loss(row, layout, is_chat, cell);
        if (loss == LOSS_NONE)
            continue;
        row->skippable = false;
        return refuse(row, layout, is_chat, cell, loss, error);
    }
    return STATUS_OK;
}
