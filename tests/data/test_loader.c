// How steps divide rows among ranks and micro-batches. The data counts up from 0, so a token tells
// its row and position.
#include "data/loader.h"

#include "base/size.h"
#include "support/check.h"
#include "support/data_folder.h"

enum { MOST_ROWS = 40, MOST_RANKS = 6 };

typedef struct {
    int64_t row_at[MOST_ROWS]; // each place of the step; -1 until it is seen
    int64_t targets;
} Seen;

static Loader *create(Dataset *dataset, LoaderOptions options) {
    Error error;
    Loader *loader = NULL;
    Mixture data = mixture_of(dataset);
    assert_ok(loader_create(&loader, &data, &options, &error));
    return loader;
}

// Returns how many real rows the batch has.
static int32_t check_batch(Batch batch, int32_t row_length, int32_t targets, Seen *seen) {
    const Slot padding = {.target = NO_TARGET};
    if (batch.slots[0].target == NO_TARGET) {
        assert_int_equal(batch.rows * batch.length, 1);
        assert_memory_equal(batch.slots, &padding, sizeof padding);
        return 0;
    }
    int64_t longest = 0;
    for (int64_t row = 0; row < batch.rows; row++) {
        const Slot *slots = batch.slots + row * batch.length;
        int32_t first = slots[0].token;
        int64_t length = size_min(row_length, targets - first);
        assert_int_equal(first % row_length, 0);
        assert_int_equal(seen->row_at[slots[0].example], -1);
        seen->row_at[slots[0].example] = first / row_length;
        seen->targets += length;
        longest = size_max(longest, length);
        for (int32_t i = 0; i < batch.length; i++) {
            Slot real = {first + i, first + i + 1, i, slots[0].example, 1, 0};
            assert_memory_equal(&slots[i], i < length ? &real : &padding, sizeof real);
        }
    }
    assert_int_equal(batch.length, longest);
    return batch.rows;
}

static DataPosition check_step(Loader **loaders, const LoaderOptions *options, DatasetFacts facts,
                               DataPosition position) {
    Error error;
    Sampler sampler = {options->row_limit ? size_min(options->row_limit, facts.rows) : facts.rows,
                       options->shuffle, options->seed};
    int64_t rows = size_min(options->batch_size, sampler.rows - position.row);
    int64_t most = divide_up(rows, options->ranks);
    Seen seen = {0};
    for (int32_t place = 0; place < MOST_ROWS; place++)
        seen.row_at[place] = -1;

    StepData step;
    DataPlace next = {{{.next = position}}};
    assert_ok(loader_begin_step(loaders[0], &next, &step, &error));
    assert_int_equal(step.rows, rows);
    assert_int_equal(step.micro_batches, divide_up(most, options->micro_batch));
    for (int32_t rank = 0; rank < options->ranks; rank++) {
        StepData own;
        assert_ok(
            loader_begin_step(loaders[rank], &(DataPlace){{{.next = position}}}, &own, &error));
        assert_memory_equal(&own, &step, sizeof step);
        int64_t own_rows = 0;
        for (int32_t micro_batch = 0; micro_batch < step.micro_batches; micro_batch++) {
            Batch batch;
            assert_ok(loader_fill(loaders[rank], micro_batch, &batch, &error));
            assert_in_range(batch.rows, 1, options->micro_batch);
            own_rows += check_batch(batch, facts.longest_row, (int32_t)facts.targets, &seen);
        }
        assert_in_range(own_rows, rows / options->ranks, most);
    }
    assert_int_equal(seen.targets, step.targets);
    for (int64_t place = 0; place < rows; place++, position.row++)
        assert_int_equal(seen.row_at[place],
                         options->shuffle ? sampler_row(&sampler, position) : position.row);
    return next.sources[0].next;
}

static void any_layout_uses_each_row_once_an_epoch(void **state) {
    (void)state;
    Dice dice = {.seed = 1};
    write_counting_tokens("a.npy", 0, 13);
    write_counting_tokens("b.npy", 13, 1);
    write_counting_tokens("c.npy", 14, 23);
    for (int trial = 0; trial < 300; trial++) {
        DatasetOptions data = DATA("*.npy");
        data.row_length = dice_between(&dice, 1, trial % 4 ? 7 : 50);
        Dataset *dataset = prepare_and_open(&data);
        DatasetFacts facts = dataset_facts(dataset);
        assert_int_equal(facts.targets, 36);

        LoaderOptions options = {.shuffle = trial % 2, .seed = (uint64_t)trial};
        options.batch_size = dice_between(&dice, 1, 12);
        options.micro_batch = dice_between(&dice, 1, 5);
        options.ranks = dice_between(&dice, 1, MOST_RANKS);
        options.row_limit = trial % 3 ? 0 : dice_between(&dice, 1, 9);
        Loader *loaders[MOST_RANKS] = {0};
        for (options.rank = 0; options.rank < options.ranks; options.rank++)
            loaders[options.rank] = create(dataset, options);

        DataPosition position = {0, 0};
        for (int64_t epoch = 0; epoch < 2; epoch++) {
            for (int64_t step = 0; step < loader_steps_per_epoch(loaders[0]); step++) {
                assert_int_equal(position.epoch, epoch);
                assert_int_equal(position.row, step * options.batch_size);
                position = check_step(loaders, &options, facts, position);
            }
        }
        assert_int_equal(position.epoch, 2);
        for (int32_t rank = 0; rank < options.ranks; rank++)
            loader_free(loaders[rank]);
        dataset_close(dataset);
    }
}

enum { RANDOM_ROWS = 6, RANDOM_LENGTH = 500, RANDOM_VOCABULARY = 3 };
typedef Slot RandomStep[RANDOM_ROWS][RANDOM_LENGTH];

static void draw_step(uint64_t seed, int32_t ranks, int64_t first_row, RandomStep out) {
    Error error;
    DatasetOptions data = DATA("random");
    data.seed = seed;
    data.row_length = RANDOM_LENGTH;
    data.vocabulary = RANDOM_VOCABULARY;
    Dataset *dataset = prepare_and_open(&data);
    assert_true(dataset_facts(dataset).endless);
    for (int32_t rank = 0; rank < ranks; rank++) {
        Loader *loader =
            create(dataset, (LoaderOptions){RANDOM_ROWS, 1, rank, ranks, .shuffle = true});
        StepData step;
        assert_ok(
            loader_begin_step(loader, &(DataPlace){{{.next = {0, first_row}}}}, &step, &error));
        for (int32_t micro_batch = 0; micro_batch < step.micro_batches; micro_batch++) {
            Batch batch;
            assert_ok(loader_fill(loader, micro_batch, &batch, &error));
            for (int32_t i = 0; i < batch.length; i++)
                out[batch.slots[0].example][i] =
                    (Slot){.token = batch.slots[i].token, .target = batch.slots[i].target};
        }
        loader_free(loader);
    }
    dataset_close(dataset);
}

static void random_tokens_depend_on_seed_and_row_alone(void **state) {
    (void)state;
    RandomStep one = {0};
    RandomStep other = {0};
    draw_step(5, 1, 0, one);
    draw_step(5, 3, 1, other);
    assert_memory_equal(one[1], other[0], (RANDOM_ROWS - 1) * sizeof one[0]);
    draw_step(6, 1, 0, other);
    assert_memory_not_equal(one, other, sizeof one);
    draw_step(5, 1, (int64_t)1 << 32, other);
    assert_memory_not_equal(one, other, sizeof one);

    int counts[RANDOM_VOCABULARY] = {0};
    for (int32_t row = 0; row < RANDOM_ROWS; row++) {
        for (int32_t i = 0; i < RANDOM_LENGTH; i++) {
            assert_true(i == 0 || one[row][i].token == one[row][i - 1].target);
            assert_in_range(one[row][i].target, 0, RANDOM_VOCABULARY - 1);
            counts[one[row][i].target]++;
        }
    }
    for (int32_t token = 0; token < RANDOM_VOCABULARY; token++)
        assert_in_range(counts[token], 1000 - 130, 1000 + 130); // five standard deviations
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(any_layout_uses_each_row_once_an_epoch, data_folder_enter,
                                        data_folder_leave),
        cmocka_unit_test(random_tokens_depend_on_seed_and_row_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
