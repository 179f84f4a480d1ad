// Rounding weights to 16 bits: its mean, its limits, and its noise from one export to the next.
#include "base/rounding.h"
#include "support/check.h"

#include <math.h>

enum { COUNT = 100000 };

static float values[COUNT];
static uint16_t stored[COUNT];

static void fill(float value) {
    for (int32_t i = 0; i < COUNT; i++)
        values[i] = value;
}

static void round_trip(DataType type) {
    round_weights(stored, values, type, "weight", (Range){0, COUNT});
    floats_from_stored(values, stored, type, COUNT);
}

static void the_mean_is_kept(void **state) {
    (void)state;
    static const struct {
        DataType type;
        float from, step;
    } cases[] = {
        {TYPE_BF16, 1, 0x1p-7F},          {TYPE_BF16, 1, -0x1p-8F},  {TYPE_BF16, -3, -0x1p-6F},
        {TYPE_FP16, 1, 0x1p-10F},         {TYPE_FP16, -1, 0x1p-11F}, {TYPE_FP16, 0, -0x1p-24F},
        {TYPE_FP16, 0x1p-14F, -0x1p-24F},
    };
    for (int32_t c = 0; c < COUNT_OF(cases); c++) {
        fill(cases[c].from + cases[c].step / 8);
        round_trip(cases[c].type);
        int32_t moved = 0;
        for (int32_t i = 0; i < COUNT; i++) {
            assert_true(values[i] == cases[c].from || values[i] == cases[c].from + cases[c].step);
            moved += values[i] != cases[c].from;
        }
        assert_in_range(moved, COUNT / 8 - 525, COUNT / 8 + 525); // five standard deviations
    }
}

static void the_largest_values_stay_finite(void **state) {
    (void)state;
    fill(65519);
    round_trip(TYPE_FP16);
    for (int32_t i = 0; i < COUNT; i++)
        assert_true(values[i] == 65504);
    fill(-0x1.fefp127F);
    round_trip(TYPE_BF16);
    for (int32_t i = 0; i < COUNT; i++)
        assert_true(values[i] == -0x1.fep127F);
}

// With the same draws each time, an eighth of the weights would take all eight steps.
static void a_model_that_is_tuned_again_meets_fresh_noise(void **state) {
    (void)state;
    fill(1);
    for (int32_t turn = 0; turn < 8; turn++) {
        for (int32_t i = 0; i < COUNT; i++)
            values[i] += 0x1p-10F;
        round_trip(TYPE_BF16);
    }
    double variance = 0;
    for (int32_t i = 0; i < COUNT; i++)
        variance += pow(((double)values[i] - 1) * 128 - 1, 2) / COUNT;
    assert_true(fabs(variance - 7.0 / 8) < 0.03); // the binomial's, whose error here is 0.005
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_mean_is_kept),
        cmocka_unit_test(the_largest_values_stay_finite),
        cmocka_unit_test(a_model_that_is_tuned_again_meets_fresh_noise),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
