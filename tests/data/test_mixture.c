// Weighted sources: whose turn it is, and which of its rows that gives, also in a later phase.
#include "base/size.h"
#include "data/loader.h"
#include "support/check.h"
#include "support/data_folder.h"

#include <math.h>
#include <string.h>

static void rows_stay_within_one_of_their_proportions(void **state) {
    (void)state;
    Dice dice = {.seed = 3};
    for (int trial = 0; trial < 400; trial++) {
        Mixture mixture = {.count = trial % 100 ? dice_between(&dice, 1, 9) : MAX_SOURCES};
        double weights[MAX_SOURCES], sum = 0;
        for (int32_t i = 0; i < mixture.count; i++) {
            weights[i] =
                trial % 2 ? dice_between(&dice, i == 0, 4) : pow(1.1, dice_between(&dice, -40, 40));
            sum += weights[i];
        }
        mixture_set_weights(&mixture, weights);
        DataPlace place = {0};
        for (int64_t rows = 1; rows <= 2000; rows++) {
            place.sources[mixture_choose(&mixture, &place)].rows++;
            for (int32_t i = 0; i < mixture.count; i++)
                assert_true(fabs((double)place.sources[i].rows - (double)rows * weights[i] / sum) <
                            0.999);
        }
    }
}

static void weights_count_only_by_their_proportions(void **state) {
    (void)state;
    Mixture small = {.count = 2}, vast = small, plain = small;
    mixture_set_weights(&small, (double[]){0.7e-300, 0.3e-300});
    mixture_set_weights(&vast, (double[]){1.4e308, 0.6e308});
    mixture_set_weights(&plain, (double[]){7, 3});
    assert_memory_equal(small.sources, plain.sources, sizeof plain.sources);
    assert_memory_equal(vast.sources, plain.sources, sizeof plain.sources);
}

enum { LENGTH = 2, BATCH = 7, STEPS = 12, SECOND_BEGINS = 50 };

// Gives the first token of each row that the steps take.
static void draw(const Mixture *data, int32_t ranks, int32_t firsts[STEPS][BATCH]) {
    Error error;
    for (int32_t rank = 0; rank < ranks; rank++) {
        Loader *loader = NULL;
        LoaderOptions options = {BATCH, 1, rank, ranks, .shuffle = true};
        assert_ok(loader_create(&loader, data, &options, &error));
        DataPlace place = {0};
        for (int32_t number = 0; number < STEPS; number++) {
            StepData step;
            assert_ok(loader_begin_step(loader, &place, &step, &error));
            assert_int_equal(step.rows, BATCH);
            for (int32_t index = 0; index < step.micro_batches; index++) {
                Batch batch;
                assert_ok(loader_fill(loader, index, &batch, &error));
                if (batch.slots[0].target != NO_TARGET)
                    firsts[number][batch.slots[0].example] = batch.slots[0].token;
            }
        }
        assert_int_equal(place.sources[0].tokens, STEPS * BATCH * LENGTH * 3 / 4);
        loader_free(loader);
    }
}

static void each_source_goes_through_epochs_of_its_own_on_any_ranks(void **state) {
    (void)state;
    static const int32_t rows[] = {5, 8};
    write_counting_tokens("a.npy", 0, rows[0] * LENGTH + 1);
    write_counting_tokens("b.npy", SECOND_BEGINS, rows[1] * LENGTH + 1);
    DatasetOptions first = DATA("a.npy"), second = DATA("b.npy");
    first.row_length = second.row_length = LENGTH;
    Mixture data = {2, .sources = {{.dataset = prepare_and_open(&first)},
                                   {.dataset = prepare_and_open(&second)}}};
    mixture_set_weights(&data, (double[]){3, 1});

    int32_t alone[STEPS][BATCH], spread[STEPS][BATCH];
    draw(&data, 1, alone);
    draw(&data, 3, spread);
    assert_memory_equal(alone, spread, sizeof alone);
    int32_t taken[2] = {0}, times[2][8] = {0};
    for (int32_t at = 0; at < STEPS * BATCH; at++) {
        int32_t token = alone[at / BATCH][at % BATCH], source = token >= SECOND_BEGINS;
        assert_int_equal(times[source][token % SECOND_BEGINS / LENGTH]++,
                         taken[source]++ / rows[source]);
    }
    dataset_close(data.sources[0].dataset);
    dataset_close(data.sources[1].dataset);
}

// The data counts up, so a target tells its place.
static void a_split_keeps_its_targets_in_rows_of_any_length(void **state) {
    (void)state;
    enum { TARGETS = 103, FIRST_LENGTH = 5 };
    Error error;
    write_counting_tokens("a.npy", 0, TARGETS + 1);
    int32_t first_parts[TARGETS + 1] = {0};
    for (int32_t trial = 0; trial < 40; trial++) {
        int32_t parts[TARGETS + 1] = {0};
        for (int32_t held_out = 0; held_out < 2; held_out++) {
            DatasetOptions options = DATA("a.npy");
            options.row_length = trial == 0 ? FIRST_LENGTH : trial;
            options.split = (EvalSplit){0.3, 1, held_out, trial == 0 ? 0 : FIRST_LENGTH};
            Dataset *dataset = prepare_and_open(&options);
            for (int64_t row = 0; row < dataset_facts(dataset).rows; row++) {
                RowTokens tokens;
                assert_ok(dataset_read_tokens(dataset, row, 0, &tokens, &error));
                assert_in_range(tokens.shape.length, 1, options.row_length);
                assert_int_equal(tokens.ids[0] + 1, tokens.ids[1]);
                for (int32_t i = 1; i < tokens.count; i++)
                    parts[tokens.ids[i]] += 1 + 2 * held_out;
            }
            dataset_close(dataset);
        }
        for (int32_t target = 1; target <= TARGETS; target++)
            assert_true(parts[target] == 1 || parts[target] == 3);
        if (trial == 0)
            memcpy(first_parts, parts, sizeof parts);
        assert_memory_equal(parts, first_parts, sizeof parts);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_stay_within_one_of_their_proportions),
        cmocka_unit_test(weights_count_only_by_their_proportions),
        cmocka_unit_test_setup_teardown(each_source_goes_through_epochs_of_its_own_on_any_ranks,
                                        data_folder_enter, data_folder_leave),
        cmocka_unit_test_setup_teardown(a_split_keeps_its_targets_in_rows_of_any_length,
                                        data_folder_enter, data_folder_leave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
