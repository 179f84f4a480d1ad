// Sampled tokens follow the softmax, and greedy ones the first greatest logit.
#include "base/size.h"
#include "engine/generation/sampling.h"
#include "support/check.h"

#include <math.h>

static int32_t choose(const float *logits, int32_t count, double temperature, uint64_t seed,
                      int64_t position) {
    float scratch[256];
    Sampling sampling = {.repetition_penalty = 1, .temperature = temperature, .top_p = 1};
    SampleKey key = {.seed = seed, .position = position};
    return sampling_choose(&sampling, logits, count, (Ids){0}, key, scratch).token;
}

static void draws_follow_the_softmax(void **state) {
    (void)state;
    enum { COUNT = 6, DRAWS = 100000 };
    const float logits[COUNT] = {1000.5F, 999, 1002, 998, 1000, 1001};
    const double temperatures[] = {0.7, 1, 3};
    for (int32_t i = 0; i < COUNT_OF(temperatures); i++) {
        double seen[COUNT] = {0}, total = 0, chi_square = 0;
        for (int64_t draw = 0; draw < DRAWS; draw++)
            seen[choose(logits, COUNT, temperatures[i], (uint64_t)i, draw)]++;
        for (int32_t id = 0; id < COUNT; id++)
            total += exp((logits[id] - 1000) / temperatures[i]);
        for (int32_t id = 0; id < COUNT; id++) {
            double expected = DRAWS * exp((logits[id] - 1000) / temperatures[i]) / total;
            chi_square += (seen[id] - expected) * (seen[id] - expected) / expected;
        }
        assert_true(chi_square < 20.5); // one in a thousand exceeds it, at five degrees of freedom
    }
}

static void the_coldest_choice_is_the_likeliest(void **state) {
    (void)state;
    assert_int_equal(choose((float[]){-3, -1, -1, -2}, 4, 0, 0, 0), 1);
    for (int64_t draw = 0; draw < 100; draw++)
        assert_int_equal(choose((float[]){5, 5.001F, 4}, 3, 1e-300, 0, draw), 1);
}

static void logits_that_are_not_finite_give_no_token(void **state) {
    (void)state;
    assert_int_equal(choose((float[]){1, NAN}, 2, 0, 0, 0), -1);
    assert_int_equal(choose((float[]){INFINITY, 1}, 2, 1, 0, 0), -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_softmax),
        cmocka_unit_test(the_coldest_choice_is_the_likeliest),
        cmocka_unit_test(logits_that_are_not_finite_give_no_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
