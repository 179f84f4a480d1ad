// Passes text through a tokenizer's parts: added tokens, normalising, added tokens again, splitting
// into words, and merging. Each function below hands its pieces to the one above it.
#include "data/tokenizer_parts.h"

#include "base/pulse.h"
#include "base/text.h"
#include "data/unicode.h"

#include <string.h>

enum { TEXT_LIMIT = 64 * MIB }; // so that counts fit 32 bits, however much normalising adds

struct Encoder {
    Pool pool;
    const Tokenizer *tokenizer;
    Normalized normalized;
    Bytes prefixed;
    pcre2_match_data *match;
    BpeScratch scratch;
    Ids ids;
};

Status encoder_create(Encoder **encoder, const Tokenizer *tokenizer, Error *error) {
    Pool pool = {0};
    *encoder = POOL_NEW(&pool, Encoder, 1);
    pcre2_match_data *match = *encoder ? pcre2_match_data_create(1, NULL) : NULL;
    if (!match) {
        pool_free(&pool);
        *encoder = NULL;
        return FAIL_NO_MEMORY(error);
    }
    **encoder = (Encoder){.pool = pool, .tokenizer = tokenizer, .match = match};
    return STATUS_OK;
}

void encoder_free(Encoder *encoder) {
    if (!encoder)
        return;
    pcre2_match_data_free(encoder->match);
    pool_free(&encoder->pool);
}

static Status encode_piece(Encoder *encoder, int32_t split, const char *text, int64_t size,
                           Error *error) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (size == 0)
        return STATUS_OK;
    pulse_beat();
    if (split == tokenizer->pre.prefix_before && *text != ' ') {
        if (!ARRAY_RESERVE(&encoder->pool, &encoder->prefixed, size + 1))
            return FAIL_NO_MEMORY(error);
        encoder->prefixed.items[0] = ' ';
        memcpy(encoder->prefixed.items + 1, text, (size_t)size++);
        text = encoder->prefixed.items;
    }
    if (split == tokenizer->pre.split_count)
        return bpe_encode(&tokenizer->bpe, &encoder->pool, &encoder->scratch, text, (int32_t)size,
                          &encoder->ids)
                   ? STATUS_OK
                   : FAIL_NO_MEMORY(error);
    Range match;
    for (int64_t at = 0; at < size; at = match.end) {
        TRY(pattern_find(&tokenizer->pre.splits[split], encoder->match, text, size, at, &match,
                         error));
        if (match.begin > at)
            TRY(encode_piece(encoder, split + 1, text + at, match.begin - at, error));
        TRY(encode_piece(encoder, split + 1, text + match.begin, range_size(match), error));
    }
    return STATUS_OK;
}

static Status encode_stage(Encoder *encoder, AddedStage stage, const char *text, int64_t size,
                           Error *error) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (stage == ADDED_NORMALIZED && tokenizer->nfc) {
        if (!normalize_nfc(&encoder->pool, text, (int32_t)size, &encoder->normalized))
            return FAIL_NO_MEMORY(error);
        text = encoder->normalized.text.items;
        size = encoder->normalized.text.count;
    }
    for (AddedMatch match = {0};;) {
        bool found = added_tokens_next(&tokenizer->added, stage, text, size, &match);
        const char *before = text + match.before.begin;
        if (stage == ADDED_RAW)
            TRY(encode_stage(encoder, ADDED_NORMALIZED, before, range_size(match.before), error));
        else
            TRY(encode_piece(encoder, 0, before, range_size(match.before), error));
        if (!found)
            return STATUS_OK;
        if (!ARRAY_PUSH(&encoder->pool, &encoder->ids, match.id))
            return FAIL_NO_MEMORY(error);
    }
}

Status encoder_encode(Encoder *encoder, const char *text, int64_t size, Tokens *tokens,
                      Error *error) {
    if (size > TEXT_LIMIT)
        return FAIL(error, STATUS_BAD_INPUT, "one text may have at most %s, and this has %s",
                    text_bytes(TEXT_LIMIT).text, text_bytes(size).text);
    Ids *ids = &encoder->ids;
    ids->count = 0;
    if (!ARRAY_RESERVE(&encoder->pool, ids, size + 1))
        return FAIL_NO_MEMORY(error);
    if (encoder->tokenizer->plain_bytes) {
        for (int64_t i = 0; i < size; i++)
            ids->items[ids->count++] = (uint8_t)text[i];
    } else {
        TRY(encode_stage(encoder, ADDED_RAW, text, size, error));
    }
    *tokens = (Tokens){ids->items, ids->count};
    return STATUS_OK;
}

// Whether a word break is also beyond the reach of added tokens and of normalising.
static bool separates_all(const Tokenizer *tokenizer, const char *at) {
    if (tokenizer->added.binds[(uint8_t)at[-1]][(uint8_t)at[0]])
        return false;
    return !tokenizer->nfc ||
           (is_inert_in_nfc(character_before(at).point) && is_inert_in_nfc(character_at(at).point));
}

int64_t encoder_find_cut(Encoder *encoder, const char *text, int64_t size, int64_t from) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (tokenizer->plain_bytes)
        return size;
    const Pattern *word_break = &tokenizer->pre.word_break;
    Error ignored;
    for (Range match = {from, from}; word_break->code && match.end < size;)
        if (pattern_find(word_break, encoder->match, text, size, match.end, &match, &ignored) ==
                STATUS_OK &&
            match.begin < size && separates_all(tokenizer, text + match.begin))
            return match.begin;
    return 0;
}
