// Draws tokens from one row of logits, and prints each with its log-probability.
//
//     draw_tokens LOGITS DRAWS PENALTY TEMPERATURE TOP_K TOP_P MIN_P EARLIER_ID...
//
// LOGITS is a file of fp32 values. The draws take turns among three rows.
#include "base/file.h"
#include "engine/generation/sampling.h"

#include <stdio.h>
#include <stdlib.h>

enum { FIRST_ID = 8 };

int main(int count, char **arguments) {
    Pool pool = {0};
    char *bytes = NULL;
    int64_t size = 0;
    if (count < FIRST_ID ||
        file_read_whole(&pool, arguments[1], INT32_MAX, &bytes, &size, IGNORED_ERROR) != STATUS_OK)
        return 1;
    int32_t vocabulary = (int32_t)(size / (int64_t)sizeof(float));
    Sampling sampling = {.repetition_penalty = strtod(arguments[3], NULL),
                         .temperature = strtod(arguments[4], NULL),
                         .top_k = strtol(arguments[5], NULL, 10),
                         .top_p = strtod(arguments[6], NULL),
                         .min_p = strtod(arguments[7], NULL)};
    Ids earlier = {0};
    for (int i = FIRST_ID; i < count; i++)
        ARRAY_PUSH(&pool, &earlier, (int32_t)strtol(arguments[i], NULL, 10));
    void *scratch = pool_allocate(&pool, sampling_scratch_bytes(vocabulary), 1);
    for (int64_t draw = 0; !pool.failed && draw < strtol(arguments[2], NULL, 10); draw++) {
        SampleKey key = {.row = draw % 3, .position = draw / 3};
        Sample sample =
            sampling_choose(&sampling, (void *)bytes, vocabulary, earlier, key, scratch);
        printf("%d %.9g\n", sample.token, sample.logprob);
    }
    bool failed = pool.failed;
    pool_free(&pool);
    return failed;
}
