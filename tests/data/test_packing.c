// What any packing must respect, and that it does save rows.
#include "data/packing.h"

#include "base/size.h"
#include "support/check.h"

enum { MOST_EXAMPLES = 60 };

// Returns the lengths of the shortest and the longest row.
static Range check_rows(const Packing *packing, int32_t count, int32_t row_length) {
    int seen[MOST_EXAMPLES] = {0};
    Range lengths = {row_length, 0};
    for (int64_t row = 0; row < packing->row_count; row++) {
        int32_t length = 0;
        for (int32_t at = packing->rows[row].first; at != NO_EXAMPLE;
             at = packing->examples[at].next) {
            assert_int_equal(seen[at]++, 0);
            length += packing->examples[at].length;
        }
        assert_int_equal(length, packing->rows[row].length);
        assert_in_range(length, 0, row_length);
        lengths = (Range){size_min(lengths.begin, length), size_max(lengths.end, length)};
    }
    for (int32_t at = 0; at < count; at++)
        assert_int_equal(seen[at], packing->examples[at].length > 0);
    return lengths;
}

static void each_example_gets_one_place_in_few_even_rows(void **state) {
    (void)state;
    Error error;
    Dice dice = {.seed = 1};
    for (int trial = 0; trial < 3000; trial++) {
        int32_t count = dice_between(&dice, 1, MOST_EXAMPLES);
        int32_t ranks = dice_between(&dice, 1, 7);
        int32_t row_length = dice_between(&dice, 1, 64);
        int32_t longest = dice_between(&dice, 1, row_length);
        Pool pool = {0};
        Packing packing;
        assert_ok(packing_init(&packing, &pool, count, ranks, &error));
        int64_t total = 0;
        for (int32_t at = 0; at < count; at++) {
            packing.examples[at].length = dice_between(&dice, 0, longest);
            total += packing.examples[at].length;
        }
        packing_pack(&packing, count, row_length);

        assert_int_equal(packing.row_count % ranks, 0);
        assert_in_range(packing.row_count, ranks, round_up(count, ranks));
        assert_in_range(range_size(check_rows(&packing, count, row_length)), 0, longest);
        // With a row less for each rank, all rows were more than half full.
        int64_t fewer = packing.row_count - ranks - packing.row_count / 32;
        assert_true(fewer * row_length <= 2 * total);
        pool_free(&pool);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_example_gets_one_place_in_few_even_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
