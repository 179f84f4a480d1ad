// A class that has only a number is named by its digits.
#include "data/classes.h"

#include "base/size.h"
#include "base/text.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <xxhash.h>

enum { LISTED_CLASSES = 8 };

bool label_is_valid(const Label *label) {
    return label->number >= NO_NUMBER && label->number < MAX_CLASSES &&
           !label->name[sizeof label->name - 1];
}

static int32_t *find_slot(const Labels *labels, const Label *label) {
    for (uint64_t at = XXH3_64bits(label, sizeof *label) % LABEL_SLOTS;;
         at = (at + 1) % LABEL_SLOTS) {
        int32_t *slot = &labels->slots[at];
        if (*slot == 0 || memcmp(&labels->list.items[*slot - 1].label, label, sizeof *label) == 0)
            return slot;
    }
}

FoundLabel *labels_find(const Labels *labels, const Label *label) {
    int32_t place = labels->slots ? *find_slot(labels, label) : 0;
    return place > 0 ? &labels->list.items[place - 1] : NULL;
}

Status labels_add(Pool *pool, Labels *labels, const FoundLabel *found, Error *error) {
    if (labels->list.count == MAX_CLASSES)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the rows have more than the limit of %d classes; name the field that holds "
                    "the class with --label-field",
                    MAX_CLASSES);
    if (!labels->slots)
        labels->slots = POOL_NEW(pool, int32_t, LABEL_SLOTS);
    if (!labels->slots || !ARRAY_PUSH(pool, &labels->list, *found))
        return FAIL_NO_MEMORY(error);
    *find_slot(labels, &found->label) = labels->list.count;
    return STATUS_OK;
}

static void number_classes(Pool *pool, const Labels *labels, int32_t count, Names *classes) {
    for (int32_t i = 0; i < count; i++)
        ARRAY_PUSH(pool, classes, pool_format(pool, "%d", i));
    for (int32_t i = labels->list.count - 1; i >= 0 && !pool->failed; i--) {
        const Label *label = &labels->list.items[i].label;
        if (label->number != NO_NUMBER && *label->name)
            classes->items[label->number] = label->name;
    }
}

Status classes_choose(Pool *pool, const Labels *labels, Names *classes, Error *error) {
    const FoundLabel *found = labels->list.items;
    const Label *kept = NULL; // the first that some row keeps
    int32_t greatest = NO_NUMBER;
    bool several = false;
    for (int32_t i = 0; i < labels->list.count; i++) {
        const Label *label = &found[i].label;
        greatest = (int32_t)size_max(greatest, label->number);
        if (found[i].rows > 0 && kept)
            several |= label->number != kept->number || label->number == NO_NUMBER;
        else if (found[i].rows > 0)
            kept = label;
    }
    *classes = (Names){0};
    number_classes(pool, labels, greatest + 1, classes);
    for (int32_t i = 0; greatest == NO_NUMBER && i < labels->list.count; i++)
        ARRAY_PUSH(pool, classes, found[i].label.name);
    TRY(POOL_STATUS(pool, error));
    if (greatest == NO_NUMBER)
        names_sort(*classes);
    if (kept && !several)
        return FAIL(error, STATUS_BAD_INPUT,
                    "every row that is trained has the class \"%s\", and one class only leaves "
                    "nothing to learn; "
                    "add rows of another, or name another field with --label-field",
                    kept->number == NO_NUMBER ? kept->name : classes->items[kept->number]);
    return STATUS_OK;
}

static bool is_numeral(const char *name) {
    return *name && !name[strspn(name, "0123456789")];
}

static bool are_numerals(Names classes) {
    for (int32_t i = 0; i < classes.count; i++)
        if (!is_numeral(classes.items[i]))
            return false;
    return true;
}

// transformers calls a class without a name LABEL_0.
static bool has_name(const char *class) {
    return !is_numeral(class + (text_starts_with(class, "LABEL_") ? strlen("LABEL_") : 0));
}

static int32_t find_name(Names classes, const char *name) {
    int32_t class = names_find(classes, name);
    for (int32_t i = 0; class < 0 && i < classes.count; i++)
        class = strcasecmp(classes.items[i], name) == 0 ? i : class;
    return class;
}

// A number is a class's place, unless the classes are called by numbers, such as 1 to 5.
static int32_t find_class(Names classes, const Label *label, const char *spelt) {
    int32_t number = label->number;
    bool has_place = number != NO_NUMBER && number < classes.count;
    if (has_place && strcmp(classes.items[number], spelt) == 0)
        return number;
    if (!*label->name && !are_numerals(classes))
        return has_place ? number : -1;
    int32_t class = find_name(classes, spelt);
    return class < 0 && *label->name && has_place && !has_name(classes.items[number]) ? number
                                                                                      : class;
}

Status classes_find(Names classes, const Label *label, int32_t *class, Error *error) {
    ShortText digits;
    snprintf(digits.text, sizeof digits.text, "%d", label->number);
    const char *spelt = *label->name ? label->name : digits.text;
    *class = find_class(classes, label, spelt);
    if (*class >= 0)
        return STATUS_OK;
    if (label->number == NO_NUMBER && are_numerals(classes))
        return FAIL(error, STATUS_BAD_INPUT,
                    "the label \"%s\" is a name, but the classes are numbers, and the two do not "
                    "mix; write all labels in one way",
                    spelt);
    char list[400] = "";
    for (int32_t i = 0; i < size_min(classes.count, LISTED_CLASSES); i++)
        text_append(list, sizeof list, "%s\"%.40s\"", i > 0 ? ", " : "", classes.items[i]);
    return FAIL(error, STATUS_BAD_INPUT,
                "the label \"%s\" is none of the model's %d classes (%s%s); mend or remove the "
                "rows that have it",
                spelt, classes.count, list, classes.count > LISTED_CLASSES ? " and more" : "");
}
