// Prints a tokenizer's prefix ids on one line. Then, for each line of ids in a file, prints the
// bytes that they decode to, in hexadecimal.
//
//     print_decoded TOKENIZER IDS
#include "base/file.h"
#include "base/size.h"
#include "tokenizer/tokenizer.h"

#include <stdio.h>
#include <stdlib.h>

static void print_lines(const Tokenizer *tokenizer, char *at, const char *end) {
    Tokens prefix = tokenizer_missing_prefix(tokenizer, (Tokens){0});
    for (int64_t i = 0; i < prefix.count; i++)
        printf("%d ", prefix.ids[i]);
    for (printf("\n"); at < end; at++) {
        while (at < end && *at != '\n') {
            int32_t id = (int32_t)strtol(at, &at, 10);
            TokenText text = tokenizer_decode(tokenizer, id);
            for (int32_t i = 0; i < text.size; i++)
                printf("%02x", (uint8_t)text.bytes[i]);
        }
        printf("\n");
    }
}

int main(int count, const char **arguments) {
    if (count != 3)
        return 1;
    Pool pool = {0};
    Tokenizer *tokenizer = NULL;
    char *ids = NULL;
    int64_t size = 0;
    Error error;
    Status status = tokenizer_load(&tokenizer, &(TokenizerOptions){.path = arguments[1]}, &error);
    if (status == STATUS_OK)
        status = file_read_whole(&pool, arguments[2], GIB, &ids, &size, &error);
    if (status == STATUS_OK)
        print_lines(tokenizer, ids, ids + size);
    else
        fprintf(stderr, "%s\n", error.message);
    tokenizer_free(tokenizer);
    pool_free(&pool);
    return status != STATUS_OK;
}
