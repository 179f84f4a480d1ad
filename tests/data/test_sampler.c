// The order in which rows are used.
#include "data/sampler.h"

#include "support/check.h"

static int64_t row_at(int64_t rows, uint64_t seed, int64_t epoch, int64_t place) {
    return sampler_row(&(Sampler){rows, true, seed}, (DataPosition){epoch, place});
}

static void an_epoch_uses_every_row_once(void **state) {
    (void)state;
    enum { MOST = 1025 };
    for (int64_t rows = 1; rows <= MOST; rows += rows < 70 || rows > MOST - 3 ? 1 : 953) {
        bool used[MOST] = {false};
        for (int64_t place = 0; place < rows; place++) {
            int64_t row = row_at(rows, 7, rows, place);
            assert_in_range(row, 0, rows - 1);
            assert_false(used[row]);
            used[row] = true;
        }
    }
}

static void the_order_changes_with_seed_and_epoch(void **state) {
    (void)state;
    enum { ROWS = 1000 };
    int unmoved = 0;
    int same_next_epoch = 0;
    int same_other_seed = 0;
    for (int64_t place = 0; place < ROWS; place++) {
        int64_t row = row_at(ROWS, 0, 0, place);
        unmoved += row == place;
        same_next_epoch += row == row_at(ROWS, 0, 1, place);
        same_other_seed += row == row_at(ROWS, 1, 0, place);
    }
    // Unrelated orders agree in one place on average, and in more than 7 once in 100,000 times.
    assert_in_range(unmoved, 0, 7);
    assert_in_range(same_next_epoch, 0, 7);
    assert_in_range(same_other_seed, 0, 7);
}

static void all_orders_of_a_few_rows_are_equally_likely(void **state) {
    (void)state;
    enum { ROWS = 4, ORDERS = 24, EXPECTED = 200 };
    int counts[ROWS * ROWS * ROWS] = {0};
    for (int epoch = 0; epoch < ORDERS * EXPECTED; epoch++) {
        int64_t order = 0;
        for (int64_t place = 0; place < ROWS - 1; place++)
            order = order * ROWS + row_at(ROWS, 3, epoch, place);
        counts[order]++;
    }
    // Five standard deviations either way. With 24 orders in all, that leaves none out.
    int likely = 0;
    for (int order = 0; order < ROWS * ROWS * ROWS; order++)
        likely += counts[order] > EXPECTED - 70 && counts[order] < EXPECTED + 70;
    assert_int_equal(likely, ORDERS);
}

static void the_first_rows_come_from_all_over_a_huge_dataset(void **state) {
    (void)state;
    enum { PARTS = 10, EXPECTED = 200 };
    int64_t part_size = (int64_t)1 << 40;
    int counts[PARTS] = {0};
    for (int place = 0; place < PARTS * EXPECTED; place++)
        counts[row_at(PARTS * part_size, 0, 0, place) / part_size]++;
    for (int part = 0; part < PARTS; part++)
        assert_in_range(counts[part], EXPECTED - 70, EXPECTED + 70);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_epoch_uses_every_row_once),
        cmocka_unit_test(the_order_changes_with_seed_and_epoch),
        cmocka_unit_test(all_orders_of_a_few_rows_are_equally_likely),
        cmocka_unit_test(the_first_rows_come_from_all_over_a_huge_dataset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
