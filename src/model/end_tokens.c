// Reads and amends eos_token_id, which may be an id, a list of them or null, and eos_token.
#include "model/end_tokens.h"

#include "base/file.h"
#include "base/size.h"

#define EOS_FIELD "eos_token_id"

static const int64_t SETTINGS_LIMIT = 256 * MIB;

bool token_list_has(const TokenList *list, int32_t id) {
    for (int32_t i = 0; i < list->count; i++)
        if (list->items[i] == id)
            return true;
    return false;
}

static void add_id(const json_t *value, Pool *pool, TokenList *list) {
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    if (id >= 0 && id <= INT32_MAX && !token_list_has(list, (int32_t)id))
        ARRAY_PUSH(pool, list, (int32_t)id);
}

static void add_ids(const json_t *settings, Pool *pool, TokenList *list) {
    const json_t *value = json_object_get(settings, EOS_FIELD);
    add_id(value, pool, list);
    for (size_t i = 0; i < json_array_size(value); i++)
        add_id(json_array_get(value, i), pool, list);
}

// Leaves `object` NULL if there is no such file.
static Status read_if_present(const char *folder, const char *name, char path[PATH_MAX],
                              json_t **object, Error *error) {
    *object = NULL;
    TRY(path_join(path, folder, name, error));
    return path_exists(path) ? json_read_object(path, SETTINGS_LIMIT, object, error) : STATUS_OK;
}

Status end_tokens_read(const Source *source, Pool *pool, TokenList *list, Error *error) {
    char path[PATH_MAX];
    json_t *settings = NULL;
    if (source->folder)
        TRY(read_if_present(source->folder, GENERATION_FILE, path, &settings, error));
    add_ids(settings, pool, list);
    add_ids(source->config, pool, list);
    json_decref(settings);
    return POOL_STATUS(pool, error);
}

// What transformers takes from the config only so long as there is no generation_config.json.
static json_t *settings_from(const json_t *config) {
    return json_pack("{sO* sO* sO*}", "bos_token_id", json_object_get(config, "bos_token_id"),
                     EOS_FIELD, json_object_get(config, EOS_FIELD), "pad_token_id",
                     json_object_get(config, "pad_token_id"));
}

static Status put_first(json_t *settings, int32_t id, Pool *pool, Error *error) {
    TokenList list = {0};
    ARRAY_PUSH(pool, &list, id);
    add_ids(settings, pool, &list);
    TRY(POOL_STATUS(pool, error));
    json_t *ids = list.count == 1 ? json_integer(id) : json_array();
    int failed = json_object_set_new(settings, EOS_FIELD, ids);
    for (int32_t i = 0; !failed && list.count > 1 && i < list.count; i++)
        failed = json_array_append_new(ids, json_integer(list.items[i]));
    json_object_del(settings, "_from_model_config"); // lets transformers 4 prefer the config
    return failed ? FAIL_NO_MEMORY(error) : STATUS_OK;
}

static Status write_generation_file(const Source *source, const char *folder, int32_t id,
                                    Error *error) {
    char path[PATH_MAX];
    json_t *settings = NULL;
    TRY(read_if_present(folder, GENERATION_FILE, path, &settings, error));
    settings = settings ? settings : settings_from(source->config);
    Pool pool = {0};
    Status status = settings ? put_first(settings, id, &pool, error) : FAIL_NO_MEMORY(error);
    if (status == STATUS_OK)
        status = json_write_file(path, settings, error);
    pool_free(&pool);
    json_decref(settings);
    return status;
}

static Status name_end_token(const char *folder, const char *file, bool create, const char *name,
                             Error *error) {
    char path[PATH_MAX];
    json_t *settings = NULL;
    TRY(read_if_present(folder, file, path, &settings, error));
    if (!settings && !create)
        return STATUS_OK;
    settings = settings ? settings : json_object();
    Status status = json_object_set_new(settings, "eos_token", json_string(name)) == 0
                        ? json_write_file(path, settings, error)
                        : FAIL_NO_MEMORY(error);
    json_decref(settings);
    return status;
}

Status end_tokens_write(const Source *source, const char *folder, const EndToken *end,
                        Error *error) {
    if (!end->known)
        return STATUS_OK;
    TRY(write_generation_file(source, folder, end->id, error));
    if (!end->name)
        return STATUS_OK;
    TRY(name_end_token(folder, "tokenizer_config.json", true, end->name, error));
    return name_end_token(folder, "special_tokens_map.json", false, end->name, error);
}
