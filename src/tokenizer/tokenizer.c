// Finds a tokenizer's files, loads its stages, and settles on its end token.
#include "tokenizer/tokenizer.h"

#include "base/file.h"
#include "base/hash.h"
#include "tokenizer/decoder.h"
#include "tokenizer/pipeline.h"
#include "tokenizer/post_processor.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

struct Tokenizer {
    Pool pool;
    Pipeline pipeline;
    Ids prefix, suffix;
    int32_t end_token;
    Spellings spellings;
};

bool tokenizer_is_plain_bytes(const TokenizerOptions *options) {
    return options->path && strcmp(options->path, "bytes") == 0;
}

// Fails if the path is, or holds, a tokenizer in a format that came before tokenizer.json.
static Status refuse_older_format(const char *path, Error *error) {
    static const char *const names[] = {"tokenizer.model", "tekken.json", "vocab.json",
                                        "merges.txt"};
    for (int32_t i = 0; i < COUNT_OF(names); i++)
        if (folder_has(path, names[i]) ||
            (path_exists(path) && strcmp(path_name(path), names[i]) == 0))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: %s cannot be read, only tokenizer.json; write that with transformers, "
                        "by AutoTokenizer.from_pretrained(FOLDER).save_pretrained(NEW), and give "
                        "--tokenizer NEW",
                        path, names[i]);
    return STATUS_OK;
}

// Close `files`, which must be zeroed, whatever the result.
static Status open_files(const TokenizerOptions *options, TokenizerFiles *files, Error *error) {
    const char *path = options->path;
    const char *advice = "give --tokenizer a tokenizer.json, a folder that holds one, or bytes";
    if (!path)
        return FAIL(error, STATUS_BAD_INPUT, "text needs a tokenizer, and the model has none; %s",
                    advice);
    TokenizerPlace place;
    TRY(tokenizer_place_find(&place, path, error));
    if (!path_is_folder(path) || !path_exists(place.file))
        TRY(refuse_older_format(path, error));
    if (!path_exists(place.file))
        return FAIL(error, STATUS_BAD_INPUT, "text needs a tokenizer, and there is no %s; %s",
                    place.file, advice);
    TRY(tokenizer_files_open(files, path, options->literally, error));
    return tokenizer_files_add(files, options->new_tokens, error);
}

// Accepts a token as the file spells it, or text that encodes to one token. Gives -1 otherwise.
static Status find_token(const Tokenizer *tokenizer, const TokenizerFiles *files, const char *text,
                         int32_t *id, Error *error) {
    *id = tokenizer_files_id(files, text);
    json_t *valid_utf8 = *id < 0 ? json_string(text) : NULL;
    if (!valid_utf8)
        return STATUS_OK;
    json_decref(valid_utf8);

    Encoder *encoder = NULL;
    TRY(tokenizer_new_encoder(tokenizer, &encoder, error));
    Tokens tokens;
    Status status = encoder_continue(encoder, text, (int64_t)strlen(text), &tokens, error);
    if (status == STATUS_OK && tokens.count == 1 &&
        tokens.ids[0] != tokenizer->pipeline.bpe.unknown)
        *id = tokens.ids[0];
    encoder_free(encoder);
    return status;
}

static Status set_end_token(Tokenizer *tokenizer, const TokenizerFiles *files, const char *text,
                            Error *error) {
    TRY(find_token(tokenizer, files, text, &tokenizer->end_token, error));
    if (tokenizer->end_token < 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--end-token: the end token \"%s\" is not one token of the tokenizer; give the "
                    "text of one that is",
                    text);
    return STATUS_OK;
}

// Returns -1 if there is none.
static int32_t default_end_token(const TokenizerOptions *options, const TokenizerFiles *files) {
    if (!files->names_end && options->fallback_end_token >= 0)
        return options->fallback_end_token;
    return tokenizer_files_id(files, tokenizer_files_name(files, "eos_token"));
}

static Status choose_end_token(Tokenizer *tokenizer, const TokenizerOptions *options,
                               const TokenizerFiles *files, Error *error) {
    if (options->end_token)
        return set_end_token(tokenizer, files, options->end_token, error);
    if (options->literally && files->names_end)
        return set_end_token(tokenizer, files, tokenizer_files_name(files, "eos_token"), error);
    tokenizer->end_token = default_end_token(options, files);
    if (tokenizer->end_token < 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "neither the model nor a tokenizer_config.json names an end token of %s; "
                    "give its text with --end-token",
                    files->place.file);
    return STATUS_OK;
}

// Truncation and padding are left out: the rows' length decides both.
static Status load_stages(Tokenizer *tokenizer, const TokenizerOptions *options,
                          TokenizerFiles *files, Error *error) {
    TRY(open_files(options, files, error));
    Fields root = {files->tree, files->place.file, .error = error};
    Fields model = {field_find(&root, "model"), root.file, "model", .error = error};
    Pool *pool = &tokenizer->pool;
    Pipeline *pipeline = &tokenizer->pipeline;
    TRY(bpe_check_type(&model));
    TRY(normalizer_load(&pipeline->normalizer, &root));
    TRY(pre_tokenizer_load(&pipeline->pre, &root, &pipeline->normalizer, options->literally));
    TRY(bpe_load(pool, &pipeline->bpe, &model,
                 pre_tokenizer_ends_with(&pipeline->pre, STEP_BYTES)));
    TRY(added_tokens_load(pool, &pipeline->added, files, &pipeline->normalizer, error));
    TRY(post_processor_load(pool, &tokenizer->prefix, &tokenizer->suffix, &root));
    TRY(decoder_load(pool, &tokenizer->spellings, &root, files->vocabulary, pipeline,
                     affixes_read(&model)));
    return choose_end_token(tokenizer, options, files, error);
}

static Status load_plain_bytes(Tokenizer *tokenizer, const char *end_token, Error *error) {
    tokenizer->pipeline.plain_bytes = true;
    tokenizer->end_token = BYTES_END_TOKEN;
    tokenizer->pipeline.bpe.unknown = -1;
    TRY(decoder_load_plain_bytes(&tokenizer->pool, &tokenizer->spellings, error));
    return end_token ? set_end_token(tokenizer, &(TokenizerFiles){0}, end_token, error) : STATUS_OK;
}

Status tokenizer_load(Tokenizer **tokenizer, const TokenizerOptions *options, Error *error) {
    Pool pool = {0};
    *tokenizer = POOL_NEW(&pool, Tokenizer, 1);
    if (!*tokenizer)
        return FAIL_NO_MEMORY(error);
    (*tokenizer)->pool = pool;
    TokenizerFiles files = {0};
    Status status = tokenizer_is_plain_bytes(options)
                        ? load_plain_bytes(*tokenizer, options->end_token, error)
                        : load_stages(*tokenizer, options, &files, error);
    tokenizer_files_close(&files);
    if (status != STATUS_OK) {
        tokenizer_free(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

void tokenizer_free(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    pre_tokenizer_free(&tokenizer->pipeline.pre);
    pool_free(&tokenizer->pool);
}

int32_t tokenizer_end_token(const Tokenizer *tokenizer) {
    return tokenizer->end_token;
}

Status tokenizer_new_encoder(const Tokenizer *tokenizer, Encoder **encoder, Error *error) {
    return encoder_create(encoder, &tokenizer->pipeline, error);
}

Tokens tokenizer_missing_prefix(const Tokenizer *tokenizer, Tokens text) {
    static const int32_t none[1]; // so that callers may pass the ids to memcpy
    const Ids *prefix = &tokenizer->prefix;
    for (int64_t i = 0; i < prefix->count; i++)
        if (i >= text.count || text.ids[i] != prefix->items[i])
            return (Tokens){prefix->items, prefix->count};
    return (Tokens){none, 0};
}

Tokens tokenizer_suffix(const Tokenizer *tokenizer) {
    return (Tokens){tokenizer->suffix.items, tokenizer->suffix.count};
}

TokenText tokenizer_decode(const Tokenizer *tokenizer, int32_t id) {
    return decoder_find(&tokenizer->spellings, id);
}

// Of the files beside tokenizer.json only the effect counts, so that a checkpoint's amended copies
// find the tokens that its run has cached.
static Status hash_files(const TokenizerOptions *options, TokenizerFiles *files, Pool *pool,
                         uint64_t *hash, Error *error) {
    TRY(open_files(options, files, error));
    int32_t settings[] = {options->end_token ? -1 : default_end_token(options, files),
                          tokenizer_files_split_special(files), options->literally};
    *hash = XXH3_64bits_withSeed(settings, sizeof settings, *hash);
    char *added = json_print(files->added, JSON_COMPACT);
    if (!added)
        return FAIL_NO_MEMORY(error);
    *hash = hash_text(added, *hash);
    free(added);
    char *bytes = NULL;
    int64_t size = 0;
    TRY(file_read_whole(pool, files->place.file, TOKENIZER_FILE_LIMIT, &bytes, &size, error));
    *hash = XXH3_64bits_withSeed(bytes, (size_t)size, *hash);
    return STATUS_OK;
}

Status tokenizer_fingerprint(const TokenizerOptions *options, uint64_t *fingerprint, Error *error) {
    *fingerprint = options->end_token ? hash_text(options->end_token, 0) : 0;
    if (tokenizer_is_plain_bytes(options))
        return STATUS_OK;
    TokenizerFiles files = {0};
    Pool pool = {0};
    Status status = hash_files(options, &files, &pool, fingerprint, error);
    pool_free(&pool);
    tokenizer_files_close(&files);
    return status;
}

bool tokenizer_is_space(const Tokenizer *tokenizer, int32_t id) {
    TokenText text = tokenizer_decode(tokenizer, id);
    int32_t at = 0;
    while (at < text.size && isspace((uint8_t)text.bytes[at]))
        at++;
    return at > 0 && at == text.size;
}
