// Reads and amends bos_token_id, pad_token_id and eos_token_id, which may also be a list.
#include "model/end_tokens.h"

#include "base/size.h"

#include <string.h>

#define EOS_FIELD "eos_token_id"

bool token_list_has(const TokenList *list, int32_t id) {
    for (int32_t i = 0; i < list->count; i++)
        if (list->items[i] == id)
            return true;
    return false;
}

static void add_id(const json_t *value, Pool *pool, TokenList *list) {
    if (json_id(value) >= 0 && !token_list_has(list, json_id(value)))
        ARRAY_PUSH(pool, list, json_id(value));
}

static void add_ids(const json_t *settings, Pool *pool, TokenList *list) {
    const json_t *value = json_object_get(settings, EOS_FIELD);
    add_id(value, pool, list);
    for (size_t i = 0; i < json_array_size(value); i++)
        add_id(json_array_get(value, i), pool, list);
}

Status end_tokens_read_folder(const char *folder, Pool *pool, TokenList *list, Error *error) {
    json_t *settings = NULL;
    if (folder)
        TRY(json_read_if_present(folder, GENERATION_FILE, TOKENIZER_FILE_LIMIT, &settings, error));
    add_ids(settings, pool, list);
    json_decref(settings);
    return POOL_STATUS(pool, error);
}

Status end_tokens_read(const Source *source, Pool *pool, TokenList *list, Error *error) {
    TRY(end_tokens_read_folder(source->folder, pool, list, error));
    add_ids(source->config, pool, list);
    return POOL_STATUS(pool, error);
}

// Frees the pool, which holds the list.
static Status set_end_tokens(json_t *settings, const TokenList *list, Pool *pool, Error *error) {
    json_t *ids = list->count == 0   ? json_null()
                  : list->count == 1 ? json_integer(list->items[0])
                                     : json_array();
    for (int32_t i = 0; list->count > 1 && i < list->count; i++)
        ids = json_with_item(ids, json_integer(list->items[i]));
    bool failed = json_object_set_new(settings, EOS_FIELD, ids) != 0 || pool->failed;
    pool_free(pool);
    return failed ? FAIL_NO_MEMORY(error) : STATUS_OK;
}

Status end_token_put_first(json_t *settings, int32_t id, bool stays, Error *error) {
    Pool pool = {0};
    TokenList list = {0};
    ARRAY_PUSH(&pool, &list, id);
    if (stays || json_is_array(json_object_get(settings, EOS_FIELD)))
        add_ids(settings, &pool, &list);
    return set_end_tokens(settings, &list, &pool, error);
}

// An id says nothing of its tokenizer, so only the name of the token there shows that it fits.
static const char *const start_words[] = {"<s>", "bos", "begin", "start", NULL};
static const char *const end_words[] = {"</s>", "eos", "eot", "eom", "eod", "end", NULL};
// Gemma 4 and GLM stop at these.
static const char *const other_ends[] = {"<turn|>", "<|tool_response>", "<|user|>",
                                         "<|observation|>", NULL};
static const char *const padding_words[] = {"pad", NULL};

static int32_t named_id(const TokenizerFiles *tokenizer, const char *field) {
    return tokenizer_files_id(tokenizer, tokenizer_files_name(tokenizer, field));
}

static bool is_marker(const TokenizerFiles *tokenizer, int64_t id, const char *const *words) {
    const char *name = tokenizer_files_special(tokenizer, id);
    for (; name && *words; words++)
        if (strcasestr(name, *words))
            return true;
    return false;
}

static bool is_end(const TokenizerFiles *tokenizer, int64_t id) {
    return id == named_id(tokenizer, "eos_token") || is_marker(tokenizer, id, end_words) ||
           is_marker(tokenizer, id, other_ends);
}

// Many models start and pad with their end token.
static Status adopt_one(json_t *settings, const char *field, int64_t named,
                        const char *const *words, const TokenizerFiles *tokenizer,
                        int64_t vocabulary, Error *error) {
    int64_t id = json_id(json_object_get(settings, field));
    if (named >= 0 || !(is_marker(tokenizer, id, words) || is_end(tokenizer, id)))
        id = named;
    json_t *value = id >= 0 && id < vocabulary ? json_integer(id) : json_null();
    return json_put(settings, field, value, error);
}

// If an end token does not fit, the settings are another tokenizer's, and so are their other ids.
static Status adopt_ends(json_t *settings, const TokenizerFiles *tokenizer, int64_t vocabulary,
                         Error *error) {
    static const char *const other_ids[] = {"bad_words_ids",          "begin_suppress_tokens",
                                            "decoder_start_token_id", "force_words_ids",
                                            "forced_bos_token_id",    "forced_eos_token_id",
                                            "sequence_bias",          "suppress_tokens"};
    Pool pool = {0};
    TokenList old = {0}, kept = {0};
    add_ids(settings, &pool, &old);
    int32_t named = named_id(tokenizer, "eos_token");
    if (named >= 0 && named < vocabulary)
        ARRAY_PUSH(&pool, &kept, named);
    bool foreign = false;
    for (int32_t i = 0; i < old.count; i++) {
        int32_t id = old.items[i];
        bool fits = id < vocabulary && is_end(tokenizer, id);
        foreign |= !fits;
        if (fits && id != named)
            ARRAY_PUSH(&pool, &kept, id);
    }
    for (int32_t i = 0; foreign && i < COUNT_OF(other_ids); i++)
        json_object_del(settings, other_ids[i]);
    return set_end_tokens(settings, &kept, &pool, error);
}

Status token_ids_adopt(json_t *settings, const TokenizerFiles *tokenizer, int64_t vocabulary,
                       Error *error) {
    TRY(adopt_one(settings, "bos_token_id", named_id(tokenizer, "bos_token"), start_words,
                  tokenizer, vocabulary, error));
    TRY(adopt_one(settings, "pad_token_id", named_id(tokenizer, "pad_token"), padding_words,
                  tokenizer, vocabulary, error));
    return adopt_ends(settings, tokenizer, vocabulary, error);
}
