// Finds a tokenizer's files, loads its parts, and settles on its end token.
#include "data/tokenizer_parts.h"

#include "base/file.h"
#include "data/post_processor.h"

#include <string.h>
#include <xxhash.h>

enum { FILE_LIMIT = 256 * MIB, BYTES_END_TOKEN = 256 };

typedef struct {
    char tokenizer[PATH_MAX];
    char config[PATH_MAX]; // empty if there is none
} Paths;

static bool is_plain_bytes(const TokenizerOptions *options) {
    return options->path && strcmp(options->path, "bytes") == 0;
}

// Fails if the path is, or holds, a tokenizer in a format that came before tokenizer.json.
static Status refuse_older_format(const char *path, Error *error) {
    static const char *const names[] = {"tokenizer.model", "vocab.json", "merges.txt"};
    const char *slash = strrchr(path, '/');
    for (int32_t i = 0; i < COUNT_OF(names); i++) {
        char inside[PATH_MAX];
        TRY(path_join(inside, path, names[i], error));
        if (path_exists(inside) ||
            (path_exists(path) && strcmp(slash ? slash + 1 : path, names[i]) == 0))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: %s cannot be read, only tokenizer.json; write that with transformers, "
                        "by AutoTokenizer.from_pretrained(FOLDER).save_pretrained(NEW), and give "
                        "--tokenizer NEW",
                        path, names[i]);
    }
    return STATUS_OK;
}

static Status find_paths(const char *path, Paths *paths, Error *error) {
    const char *advice = "give --tokenizer a tokenizer.json, a folder that holds one, or bytes";
    if (!path)
        return FAIL(error, STATUS_BAD_INPUT, "text needs a tokenizer, and the model has none; %s",
                    advice);
    bool is_folder = path_is_folder(path);
    TRY(is_folder ? path_join(paths->tokenizer, path, "tokenizer.json", error)
                  : path_copy(paths->tokenizer, path, error));
    if (!is_folder || !path_exists(paths->tokenizer))
        TRY(refuse_older_format(path, error));
    if (!path_exists(paths->tokenizer))
        return FAIL(error, STATUS_BAD_INPUT, "text needs a tokenizer, and there is no %s; %s",
                    paths->tokenizer, advice);
    const char *slash = strrchr(paths->tokenizer, '/');
    char folder[PATH_MAX] = "";
    if (slash)
        memcpy(folder, paths->tokenizer, (size_t)(slash + 1 - paths->tokenizer));
    TRY(path_join(paths->config, folder, "tokenizer_config.json", error));
    if (!path_exists(paths->config))
        paths->config[0] = '\0';
    return STATUS_OK;
}

// Accepts a token as the file spells it, or text that encodes to one token. Gives -1 otherwise.
static Status find_token(const Tokenizer *tokenizer, const json_t *vocabulary, const char *text,
                         int32_t *id, Error *error) {
    const json_t *known = json_object_get(vocabulary, text);
    *id = known ? (int32_t)json_integer_value(known) : added_tokens_id(&tokenizer->added, text);
    json_t *valid_utf8 = *id < 0 ? json_string(text) : NULL;
    if (!valid_utf8)
        return STATUS_OK;
    json_decref(valid_utf8);

    Encoder *encoder = NULL;
    TRY(encoder_create(&encoder, tokenizer, error));
    Tokens tokens;
    Status status = encoder_continue(encoder, text, (int64_t)strlen(text), &tokens, error);
    if (status == STATUS_OK && tokens.count == 1 && tokens.ids[0] != tokenizer->bpe.unknown)
        *id = tokens.ids[0];
    encoder_free(encoder);
    return status;
}

static Status set_end_token(Tokenizer *tokenizer, const json_t *vocabulary, const char *text,
                            const char *source, Error *error) {
    TRY(find_token(tokenizer, vocabulary, text, &tokenizer->end_token, error));
    if (tokenizer->end_token < 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s: the end token \"%s\" is not one token of the tokenizer; give --end-token "
                    "the text of one that is",
                    source, text);
    return STATUS_OK;
}

static Status choose_end_token(Tokenizer *tokenizer, const TokenizerOptions *options,
                               const Paths *paths, const json_t *vocabulary, Error *error) {
    if (options->end_token)
        return set_end_token(tokenizer, vocabulary, options->end_token, "--end-token", error);
    json_t *config = NULL;
    if (*paths->config)
        TRY(json_read_object(paths->config, FILE_LIMIT, &config, error));
    const json_t *eos = json_object_get(config, "eos_token");
    const char *text =
        json_string_value(json_is_object(eos) ? json_object_get(eos, "content") : eos);

    Status status = STATUS_OK;
    tokenizer->end_token = options->fallback_end_token;
    if (text)
        status = set_end_token(tokenizer, vocabulary, text, paths->config, error);
    else if (tokenizer->end_token < 0)
        status = FAIL(error, STATUS_BAD_INPUT,
                      "neither the model nor a tokenizer_config.json beside %s names an end token; "
                      "give its text with --end-token",
                      paths->tokenizer);
    json_decref(config);
    return status;
}

// Truncation and padding are left out: the rows' length decides both.
static Status load_parts(Tokenizer *tokenizer, const TokenizerOptions *options, const Paths *paths,
                         const json_t *tree, Error *error) {
    Fields root = {tree, paths->tokenizer, .error = error};
    Fields model = {field_find(&root, "model"), root.file, "model", .error = error};
    json_t *vocabulary = json_object_get(model.object, "vocab");
    TRY(pre_tokenizer_load(&tokenizer->pre, &root));
    bool byte_level = tokenizer->pre.byte_level;
    TRY(bpe_load(&tokenizer->pool, &tokenizer->bpe, &model, byte_level));
    TRY(normalizer_load(&tokenizer->normalizer, &root, byte_level));
    TRY(added_tokens_load(&tokenizer->pool, &tokenizer->added, &root, vocabulary,
                          &tokenizer->normalizer));
    TRY(post_processor_load(&tokenizer->pool, &tokenizer->prefix, &root));
    TRY(decoder_load(&tokenizer->pool, &tokenizer->spellings, &root, vocabulary, &tokenizer->added,
                     byte_level));
    return choose_end_token(tokenizer, options, paths, vocabulary, error);
}

static Status load(Tokenizer *tokenizer, const TokenizerOptions *options, Error *error) {
    if (is_plain_bytes(options)) {
        tokenizer->plain_bytes = true;
        tokenizer->end_token = BYTES_END_TOKEN;
        tokenizer->bpe.unknown = -1;
        TRY(decoder_load_plain_bytes(&tokenizer->pool, &tokenizer->spellings, error));
        return options->end_token
                   ? set_end_token(tokenizer, NULL, options->end_token, "--end-token", error)
                   : STATUS_OK;
    }
    Paths paths;
    json_t *tree = NULL;
    TRY(find_paths(options->path, &paths, error));
    TRY(json_read_object(paths.tokenizer, FILE_LIMIT, &tree, error));
    Status status = load_parts(tokenizer, options, &paths, tree, error);
    json_decref(tree);
    return status;
}

Status tokenizer_load(Tokenizer **tokenizer, const TokenizerOptions *options, Error *error) {
    Pool pool = {0};
    *tokenizer = POOL_NEW(&pool, Tokenizer, 1);
    if (!*tokenizer)
        return FAIL_NO_MEMORY(error);
    (*tokenizer)->pool = pool;
    Status status = load(*tokenizer, options, error);
    if (status != STATUS_OK) {
        tokenizer_free(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

void tokenizer_free(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    pre_tokenizer_free(&tokenizer->pre);
    pool_free(&tokenizer->pool);
}

int32_t tokenizer_end_token(const Tokenizer *tokenizer) {
    return tokenizer->end_token;
}

Tokens tokenizer_prefix(const Tokenizer *tokenizer) {
    static const int32_t none[1]; // so that callers may pass the ids to memcpy
    const Ids *prefix = &tokenizer->prefix;
    return (Tokens){prefix->count > 0 ? prefix->items : none, prefix->count};
}

Tokens tokenizer_missing_prefix(const Tokenizer *tokenizer, Tokens text) {
    Tokens prefix = tokenizer_prefix(tokenizer);
    for (int64_t i = 0; i < prefix.count; i++)
        if (i >= text.count || text.ids[i] != prefix.ids[i])
            return prefix;
    return (Tokens){prefix.ids, 0};
}

TokenText tokenizer_decode(const Tokenizer *tokenizer, int32_t id, bool opens_text) {
    const Spelling *spelling = decoder_find(&tokenizer->spellings, id);
    if (!spelling)
        return (TokenText){"", 0};
    return opens_text ? spelling->opening : spelling->text;
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    const Spelling *spelling = decoder_find(&tokenizer->spellings, id);
    return spelling && spelling->special;
}

static Status hash_file(const char *path, uint64_t *hash, Error *error) {
    Pool pool = {0};
    char *bytes = NULL;
    int64_t size = 0;
    Status status = file_read_whole(&pool, path, FILE_LIMIT, &bytes, &size, error);
    if (status == STATUS_OK)
        *hash = XXH3_64bits_withSeed(bytes, (size_t)size, *hash);
    pool_free(&pool);
    return status;
}

Status tokenizer_fingerprint(const TokenizerOptions *options, uint64_t *fingerprint, Error *error) {
    const char *end = options->end_token;
    *fingerprint = end ? XXH3_64bits(end, strlen(end)) : (uint64_t)options->fallback_end_token;
    if (is_plain_bytes(options))
        return STATUS_OK;
    Paths paths;
    TRY(find_paths(options->path, &paths, error));
    TRY(hash_file(paths.tokenizer, fingerprint, error));
    return *paths.config ? hash_file(paths.config, fingerprint, error) : STATUS_OK;
}
