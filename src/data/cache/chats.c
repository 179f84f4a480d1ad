// Finds the template's text as transformers does, and speaks the helper's protocol for chats.
#include "data/cache/chats.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"
#include "format/tokenizer_files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    Pool pool;
    Bytes text; // of every template that could be used, and a NUL
    json_t *settings, *special_tokens, *model_config;
    const char *class; // NULL unless the tokenizer is given as a folder
} Templates;

static Status add_file(Templates *templates, const char *path, Error *error) {
    char *text = NULL;
    int64_t size = 0;
    if (!path_exists(path))
        return STATUS_OK;
    TRY(file_read_whole(&templates->pool, path, TOKENIZER_FILE_LIMIT, &text, &size, error));
    bytes_append(&templates->pool, &templates->text, text, (int64_t)strlen(text));
    return STATUS_OK;
}

static Status add_value(Templates *templates, const json_t *value, Error *error) {
    char *text = value ? json_print(value, JSON_ENCODE_ANY | JSON_SORT_KEYS) : NULL;
    if (value && !text)
        return FAIL_NO_MEMORY(error);
    if (text)
        bytes_append(&templates->pool, &templates->text, text, (int64_t)strlen(text));
    free(text);
    return STATUS_OK;
}

static Status add_own(Templates *templates, const char *folder, Error *error) {
    static const char *const names[] = {TEMPLATE_FILE, "chat_template.json",
                                        TEMPLATES_FOLDER "/default.jinja",
                                        TEMPLATES_FOLDER "/tool_use.jinja", NULL};
    for (const char *const *name = names; *name; name++) {
        char path[PATH_MAX];
        TRY(path_join(path, folder, *name, error));
        TRY(add_file(templates, path, error));
    }
    return add_value(templates, json_object_get(templates->settings, "chat_template"), error);
}

static Status read_settings(Templates *templates, const char *folder, bool with_class,
                            Error *error) {
    TRY(json_read_if_present(folder, TOKENIZER_SETTINGS_FILE, TOKENIZER_FILE_LIMIT,
                             &templates->settings, error));
    if (!json_object_get(templates->settings, "added_tokens_decoder"))
        TRY(json_read_if_present(folder, SPECIAL_TOKENS_FILE, TOKENIZER_FILE_LIMIT,
                                 &templates->special_tokens, error));
    if (!with_class)
        return STATUS_OK;
    TRY(json_read_if_present(folder, "config.json", TOKENIZER_FILE_LIMIT, &templates->model_config,
                             error));
    templates->class = tokenizer_class_find(templates->settings, templates->model_config).name;
    return STATUS_OK;
}

static Status read_templates(Templates *templates, const DatasetOptions *options, Error *error) {
    TokenizerPlace place = {0};
    if (options->tokenizer.path && !tokenizer_is_plain_bytes(&options->tokenizer))
        TRY(tokenizer_place_find(&place, options->tokenizer.path, error));
    if (*place.folder)
        TRY(read_settings(templates, place.folder, path_is_folder(options->tokenizer.path), error));
    const char *given = options->chat.template;
    if (given)
        bytes_append(&templates->pool, &templates->text, given, (int64_t)strlen(given));
    else if (*place.folder)
        TRY(add_own(templates, place.folder, error));
    ARRAY_PUSH(&templates->pool, &templates->text, '\0');
    return POOL_STATUS(&templates->pool, error);
}

static void close_templates(Templates *templates) {
    json_decref(templates->settings);
    json_decref(templates->special_tokens);
    json_decref(templates->model_config);
    pool_free(&templates->pool);
}

static int32_t written_date(const Templates *templates, const DatasetOptions *options) {
    return strstr(templates->text.items, "strftime_now") ? options->chat.date : 0;
}

static Status add_setting(Templates *templates, const json_t *settings, const char *name,
                          Error *error) {
    bytes_append(&templates->pool, &templates->text, name, (int64_t)strlen(name));
    return add_value(templates, json_object_get(settings, name), error);
}

static Status add_named_tokens(Templates *templates, json_t *settings, Error *error) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(settings, name, value) {
        if (text_ends_with(name, "_token") && strstr(templates->text.items, name))
            TRY(add_setting(templates, settings, name, error));
    }
    return STATUS_OK;
}

// An export amends the settings, so only those that count are hashed: its run resumes sooner.
static Status hash_templates(Templates *templates, const DatasetOptions *options, uint64_t *hash,
                             Error *error) {
    static const char *const decisive[] = {"legacy", "add_prefix_space", "add_bos_token",
                                           "split_special_tokens", NULL};
    *hash = hash_text(templates->text.items, *hash + (uint64_t)written_date(templates, options));
    *hash = hash_text(templates->class ? templates->class : "", *hash);
    int32_t end = templates->text.count;
    TRY(add_named_tokens(templates, templates->settings, error));
    TRY(add_named_tokens(templates, templates->special_tokens, error));
    for (const char *const *field = decisive; *field; field++)
        TRY(add_setting(templates, templates->settings, *field, error));
    *hash = XXH3_64bits_withSeed(templates->text.items + end, (size_t)(templates->text.count - end),
                                 *hash);
    return POOL_STATUS(&templates->pool, error);
}

Status chats_fingerprint(const DatasetOptions *options, uint64_t *hash, Error *error) {
    Templates templates = {0};
    Status status = read_templates(&templates, options, error);
    if (status == STATUS_OK)
        status = hash_templates(&templates, options, hash, error);
    close_templates(&templates);
    return status;
}

static Status note_traits(const DatasetOptions *options, ExampleOrigins *origins, Error *error) {
    Templates templates = {0};
    Status status = read_templates(&templates, options, error);
    if (status == STATUS_OK) {
        origins->date = written_date(&templates, options);
        origins->names_end_token = strstr(templates.text.items, "eos_token");
    }
    close_templates(&templates);
    return status;
}

// Whether AutoTokenizer would split text otherwise than tokenizer.json says, and yet lose none.
static Status find_own_class(const char *path, bool *differs, Error *error) {
    TokenizerFiles files;
    Status status = tokenizer_files_open(&files, path, false, error);
    *differs = status == STATUS_OK && path_is_folder(path) &&
               !tokenizer_class_fits(&files.class, files.tree, files.settings) &&
               !tokenizer_class_garbles(&files.class, files.tree);
    tokenizer_files_close(&files);
    return status == STATUS_BAD_INPUT ? STATUS_OK : status; // transformers may still read it
}

Status chats_start(const DatasetOptions *options, json_t *names, ExampleOrigins *origins,
                   Error *error) {
    const TokenizerOptions *tokenizer = &options->tokenizer;
    if (!tokenizer->path || tokenizer_is_plain_bytes(tokenizer))
        return FAIL(error, STATUS_BAD_INPUT,
                    "a chat needs a tokenizer with a chat template; give --tokenizer the folder or "
                    "Hub name of an instruction-tuned model");
    TRY(note_traits(options, origins, error));
    bool by_class = false;
    TRY(find_own_class(tokenizer->path, &by_class, error));
    char date[40];
    int32_t day = options->chat.date;
    snprintf(date, sizeof date, "%04d-%02d-%02d", day / 10000, day / 100 % 100, day % 100);
    json_t *request = json_pack("{ss so ss? ss so so sO sb si sb}", "do", "template", "tokenizer",
                                helper_path(tokenizer->path), "template", options->chat.template,
                                "date", date, "added", helper_names(tokenizer->new_tokens),
                                "ignored", helper_names(options->ignored_fields), "names", names,
                                "by_class", by_class, "sides", objective_sides(options->objective),
                                "scores", objective_scores(options->objective));
    TRY(helper_call(options->helper, request, NULL, 0, error));
    origins->chats = true;
    origins->turn_end = json_id(json_object_get(options->helper->reply, "end_token"));
    int32_t call_end = json_id(json_object_get(options->helper->reply, "call_end_token"));
    origins->call_end = call_end < options->vocabulary ? call_end : -1;
    if (origins->turn_end < 0 || origins->turn_end >= options->vocabulary)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the chat template ends a turn with token %d, but the model's vocabulary has "
                    "%d tokens; name the model's own tokenizer with --tokenizer",
                    origins->turn_end, options->vocabulary);
    return STATUS_OK;
}

Status chats_convert(Helper *helper, Bytes lines, ChatReplies *replies, Error *error) {
    *replies = (ChatReplies){.helper = helper};
    return helper_call(helper, json_pack("{ss}", "do", "chats"), lines.items, lines.count, error);
}

ChatReply chats_next(ChatReplies *replies) {
    const json_t *rows = json_object_get(replies->helper->reply, "rows");
    const json_t *entry = json_array_get(rows, replies->next++);
    ChatReply reply = {
        .lengths = json_is_array(entry) ? entry : json_object_get(entry, "lengths"),
        .empty = json_is_true(json_object_get(entry, "empty")),
        .refusal = json_text(entry, "error"),
        .skippable = json_is_true(json_object_get(entry, "skippable")),
    };
    if (!reply.lengths && !reply.refusal)
        reply.refusal = "the Python helper left the row out";
    return reply;
}

Status chats_take_example(ChatReplies *replies, const json_t *length, Pool *pool, Record *record,
                          Error *error) {
    int32_t count = json_id(length);
    int64_t size = 2 * (int64_t)count * (int64_t)sizeof(int32_t);
    if (count < 1 || size > replies->helper->payload_size - replies->offset)
        return FAIL(error, STATUS_BAD_INPUT, "the Python helper's reply is cut off");
    int32_t *numbers = POOL_NEW(pool, int32_t, 2 * (int64_t)count);
    if (!numbers)
        return FAIL_NO_MEMORY(error);
    memcpy(numbers, replies->helper->payload + replies->offset, (size_t)size);
    replies->offset += (int32_t)size;
    *record = (Record){RECORD_CHAT,     record->line, .ids = numbers,
                       numbers + count, count,        .label = record->label};
    return STATUS_OK;
}
