// Sets each of the object's members as if it had been typed.
#include "cli/config_file.h"

#include "base/file.h"
#include "base/size.h"
#include "cli/trainer_flags.h"
#include "format/json.h"

static Status set_member(Arguments *arguments, const char *name, const json_t *value,
                         const char *path, Error *error) {
    Options *options = &arguments->options;
    name += strspn(name, "-");
    Mention mention = {.name = name, .file = path};
    TRY(meaning_find(name, options->command, &mention.meaning, error));
    if (mention.meaning.option)
        TRY(options_set_json(options, name, value, error));
    return trainer_flags_note_json(arguments, mention, value, error);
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
