// Passes text through a tokenizer's stages: added tokens, normalising, added tokens again,
// splitting into words, and merging. Each function below hands its pieces to the one above it.
#include "tokenizer/encoder.h"

#include "base/pulse.h"
#include "base/text.h"
#include "tokenizer/pipeline.h"

#include <string.h>

enum { TEXT_LIMIT = 64 * MIB }; // so that counts fit 32 bits, however much normalising adds

// What comes before a piece of text, which decides whether it gets a leading space.
typedef enum { AFTER_NOTHING, AFTER_TOKEN, AFTER_TEXT } Place;

struct Encoder {
    Pool pool;
    const Pipeline *pipeline;
    Normalized normalized;
    Bytes prefixed;
    pcre2_match_data *match;
    BpeScratch scratch;
    Ids ids;
};

Status encoder_create(Encoder **encoder, const Pipeline *pipeline, Error *error) {
    Pool pool = {0};
    *encoder = POOL_NEW(&pool, Encoder, 1);
    pcre2_match_data *match = *encoder ? pcre2_match_data_create(1, NULL) : NULL;
    if (!match) {
        pool_free(&pool);
        *encoder = NULL;
        return FAIL_NO_MEMORY(error);
    }
    **encoder = (Encoder){.pool = pool, .pipeline = pipeline, .match = match};
    return STATUS_OK;
}

void encoder_free(Encoder *encoder) {
    if (!encoder)
        return;
    pcre2_match_data_free(encoder->match);
    pool_free(&encoder->pool);
}

static Status encode_word(Encoder *encoder, const char *text, int64_t size, Error *error) {
    pulse_beat();
    return bpe_encode(&encoder->pipeline->bpe, &encoder->pool, &encoder->scratch, text,
                      (int32_t)size, &encoder->ids)
               ? STATUS_OK
               : FAIL_NO_MEMORY(error);
}

// The characters are those that the model sees, with marks for spaces.
static bool starts_word(const Pipeline *pipeline, int32_t before, int32_t point) {
    const Metaspace *metaspace = &pipeline->pre.metaspace;
    return (metaspace->splits && point == metaspace->mark.point) ||
           characters_separate(&pipeline->bpe.characters, before, point);
}

static Status encode_characters(Encoder *encoder, Place place, const char *text, int64_t size,
                                Error *error) {
    const Metaspace *metaspace = &encoder->pipeline->pre.metaspace;
    if (size == 0)
        return STATUS_OK;
    if (metaspace->mark.size > 0) {
        bool wants_mark = metaspace->scheme == MARK_ALWAYS
                              ? place != AFTER_TEXT
                              : metaspace->scheme == MARK_FIRST && place == AFTER_NOTHING;
        bool has_mark = *text == ' ' || character_at(text).point == metaspace->mark.point;
        Mark first = wants_mark && !has_mark ? metaspace->mark : (Mark){0};
        if (!mark_spaces(&encoder->pool, first, metaspace->mark, text, size, &encoder->prefixed))
            return FAIL_NO_MEMORY(error);
        text = encoder->prefixed.items;
        size = encoder->prefixed.count;
    }
    int64_t begin = 0;
    Character character = character_at(text);
    for (int64_t at = character.size; at < size; at += character.size) {
        int32_t before = character.point;
        character = character_at(text + at);
        if (starts_word(encoder->pipeline, before, character.point)) {
            TRY(encode_word(encoder, text + begin, at - begin, error));
            begin = at;
        }
    }
    return encode_word(encoder, text + begin, size - begin, error);
}

static Status encode_bytes(Encoder *encoder, int32_t split, Place place, const char *text,
                           int64_t size, Error *error) {
    const Pipeline *pipeline = encoder->pipeline;
    if (size == 0)
        return STATUS_OK;
    if (split == pipeline->pre.prefix_before && place != AFTER_TEXT && *text != ' ') {
        if (!ARRAY_RESERVE(&encoder->pool, &encoder->prefixed, size + 1))
            return FAIL_NO_MEMORY(error);
        encoder->prefixed.items[0] = ' ';
        memcpy(encoder->prefixed.items + 1, text, (size_t)size++);
        text = encoder->prefixed.items;
    }
    if (split == pipeline->pre.split_count)
        return encode_word(encoder, text, size, error);
    Range match;
    for (int64_t at = 0; at < size; at = match.end) {
        TRY(pattern_find(&pipeline->pre.splits[split], encoder->match, text, size, at, &match,
                         error));
        if (match.begin > at)
            TRY(encode_bytes(encoder, split + 1, at == 0 ? place : AFTER_TOKEN, text + at,
                             match.begin - at, error));
        TRY(encode_bytes(encoder, split + 1, match.begin == 0 ? place : AFTER_TOKEN,
                         text + match.begin, range_size(match), error));
    }
    return STATUS_OK;
}

static Status encode_stage(Encoder *encoder, AddedStage stage, Place place, const char *text,
                           int64_t size, Error *error) {
    const Pipeline *pipeline = encoder->pipeline;
    if (stage == ADDED_NORMALIZED &&
        !normalize(&pipeline->normalizer, &encoder->pool, &encoder->normalized, place == AFTER_TEXT,
                   &text, &size))
        return FAIL_NO_MEMORY(error);
    for (AddedMatch match = {0};; place = AFTER_TOKEN) {
        bool found = added_tokens_next(&pipeline->added, stage, text, size, &match);
        const char *before = text + match.before.begin;
        int64_t length = range_size(match.before);
        if (stage == ADDED_RAW)
            TRY(encode_stage(encoder, ADDED_NORMALIZED, place, before, length, error));
        else if (pipeline->pre.byte_level)
            TRY(encode_bytes(encoder, 0, place, before, length, error));
        else
            TRY(encode_characters(encoder, place, before, length, error));
        if (!found)
            return STATUS_OK;
        if (!ARRAY_PUSH(&encoder->pool, &encoder->ids, match.id))
            return FAIL_NO_MEMORY(error);
    }
}

static Status encode(Encoder *encoder, Place place, const char *text, int64_t size, Tokens *tokens,
                     Error *error) {
    if (size > TEXT_LIMIT)
        return FAIL(error, STATUS_BAD_INPUT, "one text may have at most %s, and this has %s",
                    text_bytes(TEXT_LIMIT).text, text_bytes(size).text);
    Ids *ids = &encoder->ids;
    ids->count = 0;
    if (!ARRAY_RESERVE(&encoder->pool, ids, size))
        return FAIL_NO_MEMORY(error);
    if (encoder->pipeline->plain_bytes) {
        for (int64_t i = 0; i < size; i++)
            ids->items[ids->count++] = (uint8_t)text[i];
    } else {
        TRY(encode_stage(encoder, ADDED_RAW, place, text, size, error));
    }
    *tokens = (Tokens){ids->items, ids->count};
    return STATUS_OK;
}

Status encoder_encode(Encoder *encoder, const char *text, int64_t size, Tokens *tokens,
                      Error *error) {
    return encode(encoder, AFTER_NOTHING, text, size, tokens, error);
}

Status encoder_continue(Encoder *encoder, const char *text, int64_t size, Tokens *tokens,
                        Error *error) {
    return encode(encoder, AFTER_TEXT, text, size, tokens, error);
}

// Whether a word starts here, and the character before is surely no part of an added token: text
// after one would get a mark, which encoder_continue leaves out.
static bool separates_characters(const Pipeline *pipeline, const char *at) {
    const AddedTokens *added = &pipeline->added;
    int32_t before = character_before(at).point;
    uint8_t last = (uint8_t)at[-1];
    if (is_white_space(before) || added->is_last_byte[last] || added->binds[last][(uint8_t)*at])
        return false;
    const Mark *space = &pipeline->normalizer.space;
    if (space->size == 0)
        space = &pipeline->pre.metaspace.mark;
    if (*at != ' ' || space->size == 0)
        return starts_word(pipeline, before, character_at(at).point);
    return !added->binds[last][(uint8_t)*space->bytes] &&
           starts_word(pipeline, before, space->point);
}

// Whether a word break is also beyond the reach of added tokens and of normalising.
static bool separates_all(const Pipeline *pipeline, const char *at) {
    if (pipeline->added.binds[(uint8_t)at[-1]][(uint8_t)at[0]])
        return false;
    return !pipeline->normalizer.nfc ||
           (is_inert_in_nfc(character_before(at).point) && is_inert_in_nfc(character_at(at).point));
}

int64_t encoder_find_cut(Encoder *encoder, const char *text, int64_t size, int64_t from) {
    const Pipeline *pipeline = encoder->pipeline;
    if (pipeline->plain_bytes)
        return size;
    if (!pipeline->pre.byte_level) {
        for (int64_t at = size_max(from, 1); at < size; at++)
            if (starts_character(text[at]) && separates_characters(pipeline, text + at))
                return at;
        return 0;
    }
    const Pattern *word_break = &pipeline->pre.word_break;
    for (Range match = {from, from}; word_break->code && match.end < size;)
        if (pattern_find(word_break, encoder->match, text, size, match.end, &match,
                         IGNORED_ERROR) == STATUS_OK &&
            match.begin < size && separates_all(pipeline, text + match.begin))
            return match.begin;
    return 0;
}
