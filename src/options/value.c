// One option's value, from text and back to it.
#include "options/table.h"

#include "base/spelling.h"
#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static const Choice truths[] = {{"on", 1}, {"off", 0}, {"true", 1}, {"false", 0},
                                {"1", 1},  {"0", 0},   {0}};

// YAML's other words for the two.
static const char *as_on_or_off(const char *text) {
    return strcasecmp(text, "yes") == 0                                    ? "on"
           : strcasecmp(text, "no") == 0 || strcasecmp(text, "false") == 0 ? "off"
                                                                           : text;
}

static const Choice *choices_of(const Option *option) {
    return option->choices ? option->choices : truths;
}

static const Choice *first_with_value(const Choice *choice, int64_t value) {
    while (choice->name && choice->value != value)
        choice++;
    return choice;
}

static void append(OptionText *list, const char *separator, const char *name) {
    text_append(list->text, sizeof list->text, "%s%s", *list->text ? separator : "", name);
}

OptionText option_list_choices(const Option *option, bool aliases) {
    OptionText list = {""};
    if (!option->initial && !aliases)
        append(&list, ", ", "auto");
    const Choice *choices = choices_of(option);
    for (const Choice *choice = choices; choice->name; choice++)
        if ((first_with_value(choices, choice->value) != choice) == aliases)
            append(&list, ", ", choice->name);
    return list;
}

static Status parse_choice(const Option *option, const char *text, int64_t *value, Error *error) {
    for (const Choice *choice = choices_of(option); choice->name; choice++)
        if (spelling_matches(as_on_or_off(text), choice->name, true)) {
            *value = choice->value;
            return STATUS_OK;
        }
    return FAIL(error, STATUS_BAD_INPUT, "--%s cannot be '%s'; choose from %s", option->name, text,
                option_list_choices(option, false).text);
}

static Status parse_set(const Option *option, const char *text, int64_t *value, Error *error) {
    *value = 0;
    for (const char *rest = text;; rest++) {
        rest += strspn(rest, " ");
        size_t length = strcspn(rest, ",");
        char word[64];
        snprintf(word, sizeof word, "%.*s", (int)length, rest);
        int64_t bits = 0;
        TRY(parse_choice(option, word, &bits, error));
        if (bits == 0 && strchr(text, ','))
            return FAIL(error, STATUS_BAD_INPUT, "--%s %s: %s cannot be joined with others",
                        option->name, text, word);
        *value |= bits;
        rest += length;
        if (!*rest)
            return STATUS_OK;
    }
}

static Status check_range(const Option *option, const char *text, double value, Error *error) {
    if (value < option->least)
        return FAIL(error, STATUS_BAD_INPUT, "--%s must be at least %.10g, not %s", option->name,
                    option->least, text);
    if (value > option->most)
        return FAIL(error, STATUS_BAD_INPUT, "--%s must be at most %.10g, not %s%s", option->name,
                    option->most, text, option->most == 1 ? "; write 10% as 0.1" : "");
    return STATUS_OK;
}

// Python and YAML allow 1_000.
static OptionText without_underscores(const char *text) {
    OptionText out = {""};
    if (strlen(text) >= sizeof out.text)
        return out;
    for (size_t at = 0, used = 0; text[at]; at++)
        if (text[at] != '_' || at == 0 || !isdigit((unsigned char)text[at - 1]) ||
            !isdigit((unsigned char)text[at + 1]))
            out.text[used++] = text[at];
    return out;
}

bool option_read_number(const char *text, double *number) {
    OptionText plain = without_underscores(text);
    char *end = NULL;
    *number = strtod(plain.text, &end);
    return end != plain.text && !*end && isfinite(*number);
}

// 1.000 is a thousand to many people, so it is not taken for 1.
bool option_read_whole(const char *text, double *number) {
    const char *point = strchr(text, '.');
    return option_read_number(text, number) && *number == floor(*number) &&
           fabs(*number) < 0x1p53 && (!point || strpbrk(text, "eE") || strlen(point) <= 2);
}

// As in 2.5B tokens, where G is a billion too.
static bool read_abbreviated(const char *text, double *number) {
    static const char letters[] = "kmbgt";
    static const double units[] = {1e3, 1e6, 1e9, 1e9, 1e12};
    OptionText plain = without_underscores(text);
    char *end = NULL;
    *number = strtod(plain.text, &end);
    const char *letter = *end && !end[1] ? strchr(letters, tolower((unsigned char)*end)) : NULL;
    if (end == plain.text || !letter)
        return false;
    *number = round(*number * units[letter - letters]);
    return fabs(*number) < 0x1p62;
}

static Status parse_integer(const Option *option, const char *text, int64_t *value, Error *error) {
    char *end = NULL;
    const char *word = option->word.name;
    *value = option->word.value;
    if (word && strcasecmp(text, word) == 0)
        return STATUS_OK;
    errno = 0;
    OptionText plain = without_underscores(text);
    *value = strtoll(plain.text, &end, 10);
    bool is_digits = end != plain.text && !*end;
    double whole = 0;
    if (!is_digits && (option_read_whole(text, &whole) ||
                       (option->abbreviated && read_abbreviated(text, &whole))))
        *value = (int64_t)whole;
    else if (!is_digits && option->abbreviated)
        return FAIL(error, STATUS_BAD_INPUT, "--%s takes a count such as 500M or 2.5B, not '%s'",
                    option->name, text);
    else if (!is_digits)
        return FAIL(error, STATUS_BAD_INPUT, "--%s takes a whole number%s%s, not '%s'",
                    option->name, word ? " or " : "", word ? word : "", text);
    if (is_digits && errno == ERANGE)
        return FAIL(error, STATUS_BAD_INPUT, "--%s %s does not fit in 64 bits", option->name, text);
    return check_range(option, text, (double)*value, error);
}

static Status parse_real(const Option *option, const char *text, double *value, Error *error) {
    if (!option_read_number(text, value))
        return FAIL(error, STATUS_BAD_INPUT, "--%s takes a finite number, not '%s'%s", option->name,
                    text, strchr(text, '%') ? "; write 10% as 0.1" : "");
    if (option->count_or_ratio && *value > 1 && *value != floor(*value))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s takes a whole number, or a ratio below 1, not '%s'", option->name, text);
    return check_range(option, text, *value, error);
}

// 0 for a suffix that is not a unit.
static double unit_bytes(const char *suffix) {
    if (!*suffix || strcasecmp(suffix, "b") == 0)
        return 1;
    static const char prefixes[] = "kmgtpKMGTP";
    const char *prefix = strchr(prefixes, *suffix);
    if (!prefix)
        return 0;
    double power = (double)((prefix - prefixes) % 5 + 1);
    const char *rest = suffix + 1;
    if (strcasecmp(rest, "b") == 0)
        return pow(1000, power);
    bool binary = !*rest || strcasecmp(rest, "i") == 0 || strcasecmp(rest, "ib") == 0;
    return binary ? pow(1024, power) : 0;
}

static Status parse_bytes(const Option *option, const char *text, int64_t *value, Error *error) {
    char *end = NULL;
    OptionText plain = without_underscores(text);
    double number = strtod(plain.text, &end);
    double unit = unit_bytes(end + strspn(end, " "));
    if (end == plain.text || unit == 0 || !(fabs(number * unit) < 0x1p62))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--%s takes a size such as 2GiB, 512m or 1.5GB, not '%s'", option->name, text);
    *value = llround(number * unit);
    return check_range(option, text, (double)*value, error);
}

static Status set_text(const Option *option, Options *options, const char *text, Error *error) {
    if (!*text)
        return FAIL(error, STATUS_BAD_INPUT, "--%s needs a value that is not empty", option->name);
    void *field = (char *)options + option->offset;
    const char *copy = pool_copy_text(&options->pool, text);
    if (!copy)
        return FAIL_NO_MEMORY(error);
    if (option->kind == VALUE_LIST)
        return ARRAY_PUSH(&options->pool, (Names *)field, copy) ? STATUS_OK : FAIL_NO_MEMORY(error);
    *(const char **)field = copy;
    return STATUS_OK;
}

static void clear(const Option *option, Options *options) {
    void *field = (char *)options + option->offset;
    if (option->kind == VALUE_LIST)
        ((Names *)field)->count = 0;
    else if (option->kind == VALUE_TEXT)
        *(const char **)field = NULL;
    else if (option->kind == VALUE_REAL)
        *(double *)field = AUTO;
    else
        *(int64_t *)field = AUTO;
}

// Options whose default is worked out take the word too, unless it could name a file.
static bool means_auto(const Option *option, const char *text) {
    bool names_file =
        option_holds_text(option) && option->offset != offsetof(Options, recompute_modules);
    return !option->initial && !names_file && strcasecmp(text, "auto") == 0;
}

static Status parse(const Option *option, Options *options, const char *value, Error *error) {
    if (means_auto(option, value)) {
        clear(option, options);
        return STATUS_OK;
    }
    void *field = (char *)options + option->offset;
    int64_t integer = 0;
    double real = 0;
    switch (option->kind) {
    case VALUE_FLAG:
    case VALUE_SWITCH:
        TRY(parse_choice(option, value, &integer, error));
        *(bool *)field = integer != 0;
        return STATUS_OK;
    case VALUE_REAL:
        TRY(parse_real(option, value, &real, error));
        *(double *)field = real;
        return STATUS_OK;
    case VALUE_TEXT:
    case VALUE_LIST:
        return set_text(option, options, value, error);
    case VALUE_INTEGER:
        TRY(parse_integer(option, value, &integer, error));
        break;
    case VALUE_BYTES:
        TRY(parse_bytes(option, value, &integer, error));
        break;
    case VALUE_CHOICE:
        TRY(parse_choice(option, value, &integer, error));
        break;
    case VALUE_SET:
        TRY(parse_set(option, value, &integer, error));
        break;
    }
    *(int64_t *)field = integer;
    return STATUS_OK;
}

// DeepSpeed's and FSDP's names for full sharding promise that weights are released after use.
static bool means_resharding(const char *sharding) {
    return strcmp(sharding, "3") == 0 || spelling_matches(sharding, "zero3", true) ||
           spelling_matches(sharding, "full_shard", true);
}

Status option_parse(const Option *option, Options *options, const char *value, Error *error) {
    TRY(parse(option, options, value, error));
    options->given[option - option_table] = true;
    if (option->offset == offsetof(Options, sharding))
        options->sharding_reshards = means_resharding(value);
    return STATUS_OK;
}

Status option_reset(const Option *option, Options *options, Error *error) {
    if (option->initial)
        TRY(option_parse(option, options, option->initial, error));
    else
        clear(option, options);
    options->given[option - option_table] = false;
    return STATUS_OK;
}

void option_borrow(const Option *option, Options *options, const Options *from) {
    static const size_t sizes[] = {
        [VALUE_FLAG] = sizeof(bool),       [VALUE_SWITCH] = sizeof(bool),
        [VALUE_INTEGER] = sizeof(int64_t), [VALUE_BYTES] = sizeof(int64_t),
        [VALUE_CHOICE] = sizeof(int64_t),  [VALUE_SET] = sizeof(int64_t),
        [VALUE_REAL] = sizeof(double),     [VALUE_TEXT] = sizeof(const char *),
        [VALUE_LIST] = sizeof(Names),
    };
    memcpy((char *)options + option->offset, option_field(option, from), sizes[option->kind]);
}

bool option_is_open(const Option *option, const Options *options) {
    return !options->given[option - option_table] ||
           (!option_holds_text(option) && strcmp(option_format(option, options).text, "auto") == 0);
}

bool option_is_same(const Option *option, const Options *a, const Options *b) {
    if (!option_holds_text(option))
        return strcmp(option_format(option, a).text, option_format(option, b).text) == 0;
    Names one = option_texts(option, a), other = option_texts(option, b);
    for (int32_t index = 0; one.count == other.count && index < one.count; index++)
        if (strcmp(one.items[index], other.items[index]) != 0)
            return false;
    return one.count == other.count;
}

static OptionText format_integer(const Option *option, int64_t value) {
    OptionText out = {""};
    const char *name = option->choices ? first_with_value(option->choices, value)->name : NULL;
    if (option->word.name && value == option->word.value)
        name = option->word.name;
    if (value == AUTO || name)
        append(&out, "", name ? name : "auto");
    else if (!option->choices)
        snprintf(out.text, sizeof out.text, "%" PRId64, value);
    else
        for (const Choice *choice = option->choices; choice->name; choice++)
            if (choice->value != 0 && (value & choice->value) == choice->value)
                append(&out, ",", choice->name);
    return out;
}

OptionText option_format(const Option *option, const Options *options) {
    const void *field = option_field(option, options);
    OptionText out = {"auto"};
    if (option->kind == VALUE_FLAG || option->kind == VALUE_SWITCH)
        snprintf(out.text, sizeof out.text, "%s", *(const bool *)field ? "on" : "off");
    else if (option->kind == VALUE_REAL && *(const double *)field != AUTO)
        snprintf(out.text, sizeof out.text, "%.17g", *(const double *)field);
    else if (option->kind == VALUE_TEXT && *(const char *const *)field)
        snprintf(out.text, sizeof out.text, "%s", *(const char *const *)field);
    else if (option->kind != VALUE_REAL && option->kind != VALUE_TEXT)
        out = format_integer(option, *(const int64_t *)field);
    return out;
}

OptionText option_format_briefly(const Option *option, const Options *options) {
    const void *field = option_field(option, options);
    OptionText out = option_format(option, options);
    if (option->kind == VALUE_REAL && *(const double *)field != AUTO)
        snprintf(out.text, sizeof out.text, "%.12g", *(const double *)field);
    return out;
}

Names option_texts(const Option *option, const Options *options) {
    if (option->kind == VALUE_LIST)
        return *(const Names *)option_field(option, options);
    const char **text = (const char **)option_field(option, options);
    return (Names){.items = text, .count = option->kind == VALUE_TEXT && *text};
}
