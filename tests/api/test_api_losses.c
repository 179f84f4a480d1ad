// The library's log-probabilities, weights and loss functions. Python's tests hold their numbers to
// PyTorch's.
#include "fixture.h"

#include <math.h>

enum { COUNT = ROWS * LENGTH };

static sl_batch batch_of(const TokenRows *tokens) {
    return (sl_batch){
        .size = sizeof(sl_batch), .tokens = tokens->ids, .rows = ROWS, .length = LENGTH};
}

// Half the sum of squares. The context is what it returns.
static int squares(void *context, const float *logprobs, double *loss, float *gradients) {
    for (int32_t at = 0; at < COUNT; at++) {
        *loss += 0.5 * logprobs[at] * logprobs[at];
        gradients[at] += logprobs[at];
    }
    return *(const int *)context;
}

static void a_function_takes_the_step_of_its_weights_under_the_same_dropout(void **state) {
    (void)state;
    sl_trainer *first = make_trainer(NULL, WITH("dropout", "0.2"));
    sl_trainer *second = make_trainer(NULL, WITH("dropout", "0.2"));
    TokenRows tokens = make_tokens(1);
    sl_batch batch = batch_of(&tokens);
    double loss = 0, weighted = 0;
    assert_done(
        sl_trainer_step_with_loss(first, &batch, squares, &(int){0}, 0.01, &loss, NULL, NULL));

    float plain[COUNT], weights[COUNT];
    assert_done(sl_trainer_logprobs(second, &batch, plain));
    batch.dropout = 1;
    assert_done(sl_trainer_logprobs(second, &batch, weights));
    assert_true(plain[0] == 0 && weights[0] == 0 && plain[1] < 0 && plain[1] != weights[1]);
    for (int32_t at = 0; at < COUNT; at++)
        weights[at] = -weights[at];
    batch.weights = weights;
    assert_done(sl_trainer_step_weighted(second, &batch, 0.01, &weighted, NULL, NULL));
    assert_same_tables(read_table(first), read_table(second));
    assert_true(fabs(weighted / (2 * loss) - 1) < 1e-6); // other masks would differ by 1e-3
    sl_trainer_destroy(first);
    sl_trainer_destroy(second);
}

static void bad_batches_and_failed_functions_change_nothing(void **state) {
    (void)state;
    sl_trainer *trainer = make_trainer(NULL, WITH(NULL));
    Table before = read_table(trainer);
    TokenRows tokens = make_tokens(1);
    sl_batch batch = batch_of(&tokens);
    float values[COUNT] = {0};
    assert_refused(sl_trainer_logprobs(NULL, &batch, values), "trainer is NULL");
    assert_refused(sl_trainer_logprobs(trainer, NULL, values), "batch is NULL");
    assert_refused(sl_trainer_logprobs(trainer, &batch, NULL), "logprobs is NULL");
    assert_refused(sl_trainer_logprobs(trainer, &(sl_batch){0}, values), "batch has the size 0");
    assert_refused(sl_trainer_step_weighted(trainer, &batch, 1, NULL, NULL, NULL),
                   "weights is NULL");
    assert_refused(sl_trainer_step_with_loss(trainer, &batch, NULL, NULL, 1, NULL, NULL, NULL),
                   "function is NULL");
    assert_refused(
        sl_trainer_step_with_loss(trainer, &batch, squares, &(int){7}, 1, NULL, NULL, NULL),
        "the loss function returned 7");
    batch.weights = values;
    batch.loss = &(double){INFINITY};
    assert_refused(sl_trainer_step_weighted(trainer, &batch, 1, NULL, NULL, NULL),
                   "the loss is inf");
    assert_int_equal(count_of(trainer, "steps"), 0);
    assert_same_tables(read_table(trainer), before);
    sl_trainer_destroy(trainer);
}

static void a_batch_of_another_release_is_taken_unless_it_asks_for_more(void **state) {
    (void)state;
    sl_trainer *trainer = make_trainer(NULL, WITH("dropout", "0.2"));
    TokenRows tokens = make_tokens(1);
    struct {
        sl_batch batch;
        int64_t more;
    } later = {batch_of(&tokens), 0};
    float wanted[COUNT], found[COUNT];
    assert_done(sl_trainer_logprobs(trainer, &later.batch, wanted));
    later.batch.size = sizeof later;
    assert_done(sl_trainer_logprobs(trainer, &later.batch, found));
    later.more = 1;
    assert_refused(sl_trainer_logprobs(trainer, &later.batch, found), "sets a member that");
    later.batch.size = offsetof(sl_batch, dropout);
    later.batch.dropout = 1;
    assert_done(sl_trainer_logprobs(trainer, &later.batch, found));
    assert_memory_equal(found, wanted, sizeof found);
    sl_trainer_destroy(trainer);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, fixture_enter, data_folder_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_function_takes_the_step_of_its_weights_under_the_same_dropout),
        TEST(bad_batches_and_failed_functions_change_nothing),
        TEST(a_batch_of_another_release_is_taken_unless_it_asks_for_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
