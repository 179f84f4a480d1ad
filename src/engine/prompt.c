// Encodes the prompt, and checks it against the model.
#include "engine/prompt.h"

#include "base/size.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

static Status check_text(const char *text, Error *error) {
    for (const char *at = text; *at;) {
        utf8proc_int32_t point = 0;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)at, -1, &point);
        if (length < 0)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--prompt is not UTF-8 at byte %td; convert it, as with iconv", at - text);
        at += length;
    }
    return STATUS_OK;
}

static void append(Prompt *prompt, Tokens tokens) {
    for (int64_t i = 0; i < tokens.count; i++)
        ARRAY_PUSH(&prompt->pool, &prompt->ids, tokens.ids[i]);
}

static Status encode(Prompt *prompt, Encoder *encoder, const char *text, Error *error) {
    Tokens tokens;
    TRY(encoder_encode(encoder, text, (int64_t)strlen(text), &tokens, error));
    append(prompt, tokenizer_missing_prefix(prompt->tokenizer, tokens));
    append(prompt, tokens);
    return POOL_STATUS(&prompt->pool, error);
}

static Status check_ids(const TokenList *ids, const ModelFacts *facts, Error *error) {
    if (ids->count == 0)
        return FAIL(error, STATUS_BAD_INPUT, "--prompt has no tokens; give some text");
    if (ids->count >= facts->max_positions)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--prompt has %d tokens, which leaves no room in the model's %" PRId64
                    " positions; shorten it",
                    ids->count, facts->max_positions);
    for (int32_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= facts->vocabulary)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--prompt has token %d, but the model's vocabulary has %" PRId64
                        "; give the --tokenizer that belongs to the model",
                        ids->items[i], facts->vocabulary);
    return STATUS_OK;
}

Status prompt_open(Prompt *prompt, const char *text, TokenizerOptions tokenizer,
                   const ModelFacts *facts, Error *error) {
    *prompt = (Prompt){0};
    TRY(check_text(text, error));
    // A model without an end token gets one that it cannot produce.
    if (tokenizer.fallback_end_token == NONE)
        tokenizer.fallback_end_token = (int32_t)facts->vocabulary;
    TRY(tokenizer_load(&prompt->tokenizer, &tokenizer, error));
    Encoder *encoder = NULL;
    TRY(tokenizer_new_encoder(prompt->tokenizer, &encoder, error));
    Status status = encode(prompt, encoder, text, error);
    encoder_free(encoder);
    return status == STATUS_OK ? check_ids(&prompt->ids, facts, error) : status;
}

void prompt_close(Prompt *prompt) {
    tokenizer_free(prompt->tokenizer);
    pool_free(&prompt->pool);
    *prompt = (Prompt){0};
}

int64_t prompt_row_length(const Prompt *prompt, int64_t new_tokens, const ModelFacts *facts) {
    return size_min(prompt->ids.count + new_tokens, facts->max_positions) - 1;
}
