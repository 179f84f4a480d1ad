// Options as a JSON object, as config files and checkpoints hold them.
#include "options/table.h"

#include "format/json.h"

#include <math.h>
#include <stdio.h>

// JSON's values go through the same parser as the command line's.
static Status set_scalar(const Option *option, Options *options, const json_t *value,
                         Error *error) {
    char number[32];
    const char *text = number;
    if (json_is_string(value))
        text = json_string_value(value);
    else if (json_is_integer(value))
        snprintf(number, sizeof number, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else if (json_is_real(value))
        snprintf(number, sizeof number, "%.17g", json_real_value(value));
    else if (json_is_boolean(value) && !option_holds_text(option))
        text = json_is_true(value) ? "on" : "off";
    else
        return FAIL(error, STATUS_BAD_INPUT, "--%s takes a string or a number", option->name);
    return option_parse(option, options, text, error);
}

Status option_parse_json(const Option *option, Options *options, const json_t *value,
                         Error *error) {
    if (option->command_line_only)
        return FAIL(error, STATUS_BAD_INPUT, "--%s belongs on the command line", option->name);
    TRY(option_reset(option, options, error));
    if (json_is_null(value))
        return STATUS_OK;
    if (!json_is_array(value) || option->kind != VALUE_LIST)
        return set_scalar(option, options, value, error);
    for (size_t index = 0; index < json_array_size(value); index++)
        TRY(set_scalar(option, options, json_array_get(value, index), error));
    return STATUS_OK;
}

Status options_from_json(Options *options, json_t *object, Error *error) {
    TRY(options_init(options, COMMAND_TRAIN, error));
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const Option *option = NULL;
        if (option_find(json_object_iter_key(at), COMMAND_TRAIN, &option, error) == STATUS_OK)
            TRY(option_parse_json(option, options, json_object_iter_value(at), error));
    }
    return STATUS_OK;
}

static json_t *list_to_json(const Names *list) {
    json_t *array = json_array();
    for (int32_t index = 0; index < list->count; index++)
        array = json_with_item(array, json_path(list->items[index]));
    return array;
}

static json_t *value_to_json(const Option *option, const Options *options) {
    const void *field = option_field(option, options);
    switch (option->kind) {
    case VALUE_FLAG:
        return json_boolean(*(const bool *)field);
    case VALUE_INTEGER:
    case VALUE_BYTES:
        if (option->word.name && *(const int64_t *)field == option->word.value)
            return json_string(option->word.name);
        return *(const int64_t *)field == AUTO ? json_null()
                                               : json_integer(*(const int64_t *)field);
    case VALUE_REAL:
        if (*(const double *)field == AUTO)
            return json_null();
        if (option->count_or_ratio && *(const double *)field == floor(*(const double *)field))
            return json_integer(llround(*(const double *)field));
        return json_real(*(const double *)field);
    case VALUE_TEXT:
        return *(const char *const *)field ? json_path(*(const char *const *)field) : json_null();
    case VALUE_LIST:
        return list_to_json(field);
    default:
        return json_string(option_format(option, options).text);
    }
}

json_t *options_to_json(const Options *options) {
    json_t *object = json_object();
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (!option_is_recorded(option, options))
            continue;
        char key[64];
        snprintf(key, sizeof key, "%s", option->name);
        for (char *dash = strchr(key, '-'); dash; dash = strchr(dash, '-'))
            *dash = '_';
        object = json_with_member(object, key, value_to_json(option, options));
    }
    return object;
}
