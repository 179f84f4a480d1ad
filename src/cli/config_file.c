// Sets each of the object's members as if it had been typed.
#include "cli/config_file.h"

#include "base/file.h"
#include "base/size.h"
#include "cli/trainer_flags.h"
#include "format/json.h"

// As it would be typed; NULL for what cannot be. Trainer also takes fsdp as a list of words.
static const char *json_to_text(Pool *pool, const json_t *value) {
    if (json_is_boolean(value))
        return json_is_true(value) ? "True" : "False";
    if (json_is_number(value))
        return pool_format(pool, "%.17g", json_number_value(value));
    const char *words = json_is_array(value) ? "" : json_string_value(value);
    for (size_t index = 0; words && index < json_array_size(value); index++) {
        const char *word = json_string_value(json_array_get(value, index));
        bool fits = word && strlen(words) < 256;
        words = fits ? pool_format(pool, "%s%s%s", words, index ? " " : "", word) : NULL;
    }
    return words;
}

static Status set_member(Arguments *arguments, const char *name, const json_t *value,
                         const char *path, Error *error) {
    Options *options = &arguments->options;
    name += strspn(name, "-");
    Mention mention = {.name = name, .file = path};
    TRY(meaning_find(name, options->command, &mention.meaning, error));
    if (mention.meaning.option)
        TRY(option_parse_json(mention.meaning.option, options, value, error));
    const Alias *alias = mention.meaning.alias;
    if (json_is_null(value)) // withdraws a flag of Trainer's
        return alias ? trainer_flags_note(arguments, mention, error) : STATUS_OK;
    if (alias) {
        bool is_list = json_is_array(value) && alias != &alias_table[ALIAS_FSDP];
        bool is_truth = json_is_boolean(value) && !alias->help;
        mention.value = is_list || is_truth ? NULL : json_to_text(&options->pool, value);
        TRY(POOL_STATUS(&options->pool, error));
        if (!mention.value)
            return FAIL(error, STATUS_BAD_INPUT, "--%s takes a string or a number", name);
    }
    return trainer_flags_note(arguments, mention, error);
}

static Status set_members(Arguments *arguments, json_t *object, const char *path, Error *error) {
    if (!json_is_object(object))
        return FAIL(error, STATUS_BAD_INPUT, "expected an object such as {\"model\": \"gpt2\"}");
    if (json_object_get(object, "model_type"))
        return FAIL(error, STATUS_BAD_INPUT,
                    "this describes a model; give it as --model, not as --config");
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        TRY(set_member(arguments, json_object_iter_key(at), json_object_iter_value(at), path,
                       error));
    return STATUS_OK;
}

Status config_file_read(Arguments *arguments, const char *path, Error *error) {
    char *text = NULL;
    int64_t size = 0;
    TRY(file_read_whole(&arguments->options.pool, path, 16 * MIB, &text, &size, error));
    json_t *object = NULL;
    Status status = json_parse(text, size, path, JSON_REJECT_DUPLICATES, &object, error);
    pool_release(&arguments->options.pool, text);
    TRY(status);
    status = set_members(arguments, object, path, error);
    json_decref(object);
    if (status != STATUS_OK)
        error_prefix(error, "%s", path);
    return status;
}
