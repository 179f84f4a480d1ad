// Loads a tokenizer once, and gives out its encoders by OpenMP's thread numbers.
#include "tokenizer/encoders.h"

#include <omp.h>
#include <stdlib.h>

Status encoders_open(Encoders *encoders, const TokenizerOptions *options, int32_t threads,
                     Error *error) {
    *encoders = (Encoders){0};
    TRY(tokenizer_load(&encoders->tokenizer, options, error));
    encoders->by_thread = calloc((size_t)threads, sizeof(Encoder *));
    if (!encoders->by_thread)
        return FAIL_NO_MEMORY(error);
    for (; encoders->count < threads; encoders->count++)
        TRY(encoder_create(&encoders->by_thread[encoders->count], encoders->tokenizer, error));
    return STATUS_OK;
}

void encoders_close(Encoders *encoders) {
    for (int32_t thread = 0; thread < encoders->count; thread++)
        encoder_free(encoders->by_thread[thread]);
    free(encoders->by_thread);
    tokenizer_free(encoders->tokenizer);
    *encoders = (Encoders){0};
}

Encoder *encoders_own(const Encoders *encoders) {
    return encoders->by_thread ? encoders->by_thread[omp_get_thread_num()] : NULL;
}
