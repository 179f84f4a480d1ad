// Cuts a UTF-8 file at every place that the tokenizer allows, encodes the pieces separately, and
// prints each one's ids on a line.
//
//     print_cuts TOKENIZER FILE
#include "base/file.h"
#include "base/size.h"
#include "tokenizer/tokenizer.h"

#include <stdio.h>

static Status print_pieces(Encoder *encoder, const char *text, int64_t size, Error *error) {
    for (bool first = true; size > 0; first = false) {
        int64_t cut = encoder_find_cut(encoder, text, size, 0);
        cut = cut > 0 ? cut : size;
        Tokens tokens;
        TRY((first ? encoder_encode : encoder_continue)(encoder, text, cut, &tokens, error));
        for (int64_t i = 0; i < tokens.count; i++)
            printf("%d ", tokens.ids[i]);
        printf("\n");
        text += cut;
        size -= cut;
    }
    return STATUS_OK;
}

int main(int count, char **arguments) {
    if (count != 3)
        return 1;
    Pool pool = {0};
    Tokenizer *tokenizer = NULL;
    Encoder *encoder = NULL;
    char *text = NULL;
    int64_t size = 0;
    Error error;
    Status status = file_read_whole(&pool, arguments[2], GIB, &text, &size, &error);
    if (status == STATUS_OK)
        status = tokenizer_load(&tokenizer, &(TokenizerOptions){.path = arguments[1]}, &error);
    if (status == STATUS_OK)
        status = tokenizer_new_encoder(tokenizer, &encoder, &error);
    if (status == STATUS_OK)
        status = print_pieces(encoder, text, size, &error);
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error.message);
    encoder_free(encoder);
    tokenizer_free(tokenizer);
    pool_free(&pool);
    return status != STATUS_OK;
}
