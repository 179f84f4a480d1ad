// Copies a tokenizer's files, and amends those that would mislead a reader of the export. A file
// that needs no change keeps its bytes.
#include "model/export_tokenizer.h"

#include "base/file.h"
#include "graph/graph.h"
#include "model/byte_tokenizer.h"
#include "model/side_files.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define GENERIC_MODULE "tokenization_generic"

static const char generic_code[] =
    "\"\"\"Keeps transformers from replacing this model's tokenizer.json with Qwen2's "
    "rules.\"\"\"\n\n"
    "from transformers import " GENERIC_TOKENIZER_CLASS "\n\n\n"
    "class GenericTokenizer(" GENERIC_TOKENIZER_CLASS "):\n"
    "    pass\n";

typedef struct {
    TokenizerFiles *files;
    const char *folder;
    const json_t *config;
    const EndToken *end;
    int32_t padding_token;
    bool changed; // the settings must be written again
    Error *error;
} Amendment;

static Status copy_files(const char *path, const char *folder, Error *error) {
    TokenizerPlace place;
    TRY(tokenizer_place_find(&place, path, error));
    if (!path_is_folder(path) || path_exists(place.file))
        TRY(side_file_copy_as(place.file, folder, TOKENIZER_FILE, error));
    if (!*place.folder)
        return STATUS_OK;
    for (const char *const *name = tokenizer_file_names + 1; *name; name++)
        TRY(side_file_copy(place.folder, folder, *name, error));
    return side_files_copy_templates(place.folder, folder, error);
}

// Sets a field of the settings, and takes ownership of `value`.
static Status set(Amendment *amendment, const char *field, json_t *value) {
    json_t *settings = amendment->files->settings;
    amendment->changed |= !json_equal(value, json_object_get(settings, field));
    return json_put(settings, field, value, amendment->error);
}

// The ids of chats come from AutoTokenizer on the source, and so presumably do ids that a run was
// given. For them the source's class stays, unless it cannot have made them.
static bool keeps_class(const Amendment *amendment, const TokenizerClass *class) {
    const TokenizerFiles *files = amendment->files;
    const EndToken *end = amendment->end;
    if ((end->tokenized && !end->ends_turns) || !tokenizer_class_is(class, files->class.name))
        return tokenizer_class_fits(class, files->tree, files->settings);
    return !tokenizer_class_garbles(class, files->tree);
}

// A class adds its default tokens, whether or not the vocabulary has them.
static Status turn_off_defaults(Amendment *amendment, const TokenizerClass *class) {
    for (int32_t i = 0; i < NAMED_TOKENS; i++)
        if (class->defaults[i] &&
            !json_object_get(amendment->files->settings, named_token_fields[i]))
            TRY(set(amendment, named_token_fields[i], json_null()));
    return STATUS_OK;
}

// In a Qwen2 model's folder, AutoTokenizer obeys the class only of a tokenizer that has code. It
// runs that code only under trust_remote_code, and then to the same effect.
static Status insist_on_generic_class(Amendment *amendment) {
    TokenizerClass class = tokenizer_class_find(amendment->files->settings, amendment->config);
    if (tokenizer_class_is(&class, GENERIC_TOKENIZER_CLASS))
        return STATUS_OK;
    char path[PATH_MAX];
    TRY(path_join(path, amendment->folder, GENERIC_MODULE ".py", amendment->error));
    TRY(file_write_whole(path, generic_code, sizeof generic_code - 1, amendment->error));
    return set(amendment, "auto_map",
               json_pack("{s[ns]}", "AutoTokenizer", GENERIC_MODULE ".GenericTokenizer"));
}

// Left to itself, the generic class of transformers 4 would give a model token_type_ids too.
static Status take_generic_class(Amendment *amendment) {
    const TokenizerFiles *files = amendment->files;
    TRY(set(amendment, "tokenizer_class", json_string(GENERIC_TOKENIZER_CLASS)));
    if (!json_object_get(files->settings, "model_input_names"))
        TRY(set(amendment, "model_input_names", json_pack("[ss]", "input_ids", "attention_mask")));
    if (files->class.pads_left && !tokenizer_class_is(&files->class, GENERIC_TOKENIZER_CLASS) &&
        !json_object_get(files->settings, "padding_side"))
        TRY(set(amendment, "padding_side", json_string("left")));
    return insist_on_generic_class(amendment);
}

// The class is always named, since an adapter's folder has no config.json to imply it.
static Status name_class(Amendment *amendment) {
    json_t *settings = amendment->files->settings;
    TokenizerClass class = tokenizer_class_find(settings, amendment->config);
    TokenizerClass named = tokenizer_class_find(settings, NULL);
    if (!keeps_class(amendment, &class))
        return take_generic_class(amendment);
    bool is_named =
        json_text(settings, "tokenizer_class") && tokenizer_class_is(&named, class.name);
    if (tokenizer_class_is(&class, GENERIC_TOKENIZER_CLASS))
        return is_named ? STATUS_OK : take_generic_class(amendment);
    TRY(turn_off_defaults(amendment, &class));
    return is_named ? STATUS_OK : set(amendment, "tokenizer_class", json_string(class.name));
}

static Status name_token(Amendment *amendment, const char *field, const char *name) {
    TRY(set(amendment, field, json_string(name)));
    Error *error = amendment->error;
    json_t *map = NULL;
    TRY(json_read_if_present(amendment->folder, SPECIAL_TOKENS_FILE, TOKENIZER_FILE_LIMIT, &map,
                             error));
    if (!map)
        return STATUS_OK;
    map = json_with_member(map, field, json_string(name));
    Status status = json_write_into(amendment->folder, SPECIAL_TOKENS_FILE, map, error);
    json_decref(map);
    return status;
}

// Padding on the left would move an example's tokens to other positions than it was trained at.
static Status name_padding_token(Amendment *amendment) {
    const TokenizerFiles *files = amendment->files;
    int32_t id = amendment->padding_token;
    if (id == NONE)
        return STATUS_OK;
    if (files->class.pads_left || json_text(files->settings, "padding_side"))
        TRY(set(amendment, "padding_side", json_string("right")));
    if (tokenizer_files_id(files, tokenizer_files_name(files, "pad_token")) == id)
        return STATUS_OK;
    const char *end = tokenizer_files_name(files, "eos_token");
    const char *name =
        tokenizer_files_id(files, end) == id ? end : tokenizer_files_added(files, id);
    return name ? name_token(amendment, "pad_token", name) : STATUS_OK;
}

// As eos_token, transformers would make ordinary text such as a line break a special token.
static Status name_end_token(Amendment *amendment) {
    const TokenizerFiles *files = amendment->files;
    const EndToken *end = amendment->end;
    const char *name =
        end->known && !end->keeps_name ? tokenizer_files_special(files, end->id) : NULL;
    if (!name || tokenizer_files_id(files, tokenizer_files_name(files, "eos_token")) == end->id)
        return STATUS_OK;
    return name_token(amendment, "eos_token", name);
}

// "added_tokens_decoder" has the same entries as "added_tokens", under their ids.
static json_t *make_decoder(const json_t *added) {
    json_t *decoder = json_object();
    for (size_t i = 0; i < json_array_size(added); i++) {
        json_t *entry = json_deep_copy(json_array_get(added, i));
        char id[24];
        snprintf(id, sizeof id, "%" JSON_INTEGER_FORMAT,
                 json_integer_value(json_object_get(entry, "id")));
        json_object_del(entry, "id");
        decoder = json_with_member(decoder, id, entry);
    }
    return decoder;
}

// With every token in both lists, each class and each library numbers them alike, and the older
// files no longer count.
static Status list_added_tokens(Amendment *amendment) {
    TokenizerFiles *files = amendment->files;
    if (!json_equal(files->added, json_object_get(files->tree, "added_tokens"))) {
        TRY(json_put(files->tree, "added_tokens", json_incref(files->added), amendment->error));
        TRY(json_write_into(amendment->folder, TOKENIZER_FILE, files->tree, amendment->error));
        amendment->changed = true;
    }
    if (!amendment->changed && !json_object_get(files->settings, "added_tokens_decoder"))
        return STATUS_OK;
    return set(amendment, "added_tokens_decoder", make_decoder(files->added));
}

static Status amend(Amendment *amendment) {
    TokenizerFiles *files = amendment->files;
    const char *from = *files->place.folder ? files->place.folder : NULL;
    bool had_code = json_object_get(files->settings, "auto_map");
    TRY(side_files_copy_code(from, amendment->folder, files->settings, amendment->error));
    amendment->changed = had_code && !json_object_get(files->settings, "auto_map");
    TRY(name_padding_token(amendment));
    TRY(name_end_token(amendment));
    TRY(name_class(amendment));
    TRY(list_added_tokens(amendment));
    if (!amendment->changed)
        return STATUS_OK;
    return json_write_into(amendment->folder, TOKENIZER_SETTINGS_FILE, files->settings,
                           amendment->error);
}

Status tokenizer_export(TokenizerFiles *files, const char *path, Names new_tokens,
                        const char *folder, const json_t *config, const EndToken *end,
                        int32_t padding_token, Error *error) {
    bool is_bytes = strcmp(path, BYTE_TOKENIZER) == 0;
    TRY(is_bytes ? byte_tokenizer_write(folder, error) : copy_files(path, folder, error));
    if (end->literally)
        return STATUS_OK;
    Status status = tokenizer_files_open(files, is_bytes ? folder : path, false, error);
    if (status == STATUS_OK)
        status = tokenizer_files_add(files, new_tokens, error);
    if (status == STATUS_OK)
        return amend(&(Amendment){files, folder, config, end, padding_token, .error = error});
    // A run without text may bring a tokenizer of any kind, which is then only copied.
    tokenizer_files_close(files);
    return status == STATUS_BAD_INPUT && !end->tokenized ? STATUS_OK : status;
}

Status tokenizer_export_template(const char *folder, const char *template, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, TEMPLATES_FOLDER, error));
    folder_discard(path);
    TRY(path_join(path, folder, "chat_template.json", error));
    unlink(path);
    TRY(path_join(path, folder, TEMPLATE_FILE, error));
    TRY(file_write_whole(path, template, (int64_t)strlen(template), error));
    json_t *settings = NULL;
    TRY(json_read_if_present(folder, TOKENIZER_SETTINGS_FILE, TOKENIZER_FILE_LIMIT, &settings,
                             error));
    Status status = json_object_del(settings, "chat_template") == 0
                        ? json_write_into(folder, TOKENIZER_SETTINGS_FILE, settings, error)
                        : STATUS_OK;
    json_decref(settings);
    return status;
}
