// A tokenizer and text for it. Parts: tokenizer.json, tokenizer_config.json, and the text.
#include "fuzzing.h"
#include "tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

// An encoder is given valid UTF-8 only.
static int64_t valid_length(Part text) {
    int64_t length = 0;
    int32_t point = 0;
    for (int64_t size = 1; size > 0; length += size > 0 ? size : 0)
        size = utf8proc_iterate(text.data + length, (int64_t)text.size - length, &point);
    return length;
}

static void check_cut(Encoder *encoder, const char *text, int64_t size, Tokens whole) {
    int64_t cut = encoder_find_cut(encoder, text, size, 0);
    if (cut == 0)
        return;
    int32_t *ids = calloc((size_t)whole.count + 1, sizeof *ids);
    require(ids, "there is memory");
    memcpy(ids, whole.ids, (size_t)whole.count * sizeof *ids);
    int64_t done = 0;
    for (int second = 0; second < 2; second++) {
        Tokens half;
        Error error;
        require((second ? encoder_continue : encoder_encode)(encoder, second ? text + cut : text,
                                                             second ? size - cut : cut, &half,
                                                             &error) == STATUS_OK &&
                    half.count <= whole.count - done &&
                    memcmp(half.ids, ids + done, (size_t)half.count * sizeof *ids) == 0,
                "a cut changes no ids");
        done += half.count;
    }
    require(done == whole.count, "a cut loses no ids");
    free(ids);
}

static void encode(const Tokenizer *tokenizer, const char *text, int64_t size) {
    Encoder *encoder = NULL;
    Error error = {""};
    Tokens tokens;
    if (accepted(tokenizer_new_encoder(tokenizer, &encoder, &error), &error) &&
        accepted(encoder_encode(encoder, text, size, &tokens, &error), &error)) {
        for (int64_t i = 0; i < tokens.count; i++) {
            require(tokens.ids[i] >= 0, "no id is negative");
            TokenText piece = tokenizer_decode(tokenizer, tokens.ids[i]);
            require(piece.bytes && piece.size >= 0, "every id can be decoded");
        }
        check_cut(encoder, text, size, tokens);
    }
    encoder_free(encoder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Part input = {data, size};
    write_part("tokenizer.json", part_take(&input, PART_END));
    write_part("tokenizer_config.json", part_take(&input, PART_END));
    Path folder = path_of("");
    Tokenizer *tokenizer = NULL;
    Error error = {""};
    if (accepted(tokenizer_load(&tokenizer, &(TokenizerOptions){.path = folder.text}, &error),
                 &error))
        encode(tokenizer, (const char *)input.data, valid_length(input));
    tokenizer_free(tokenizer);
    return 0;
}
