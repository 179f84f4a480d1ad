// Generation through the library: its struct, how long replies last, and misuse.
#include "fixture.h"

#include <math.h>

static const int64_t PROMPTS[] = {3, 1, 4, 1, 5}, LENGTHS[] = {1, 4};

static sl_generation two_prompts(int64_t new_tokens) {
    sl_generation generation = SL_GENERATION_INIT;
    generation.prompts = 2;
    generation.tokens = PROMPTS;
    generation.lengths = LENGTHS;
    generation.max_new_tokens = new_tokens;
    generation.end_token_count = 0;
    return generation;
}

// Each call needs a larger cache than the one before.
static void replies_have_the_loss_that_evaluation_gives_them(void **state) {
    (void)state;
    sl_trainer *trainer =
        make_trainer(NULL, WITH("paranoid", "on", "offload", "all", "offload-dir", "."));
    for (int32_t count = 1; count <= LENGTH - 4; count += 3) {
        sl_generation generation = two_prompts(count);
        generation.temperature = 1;
        const sl_reply *replies = NULL;
        step_on(trainer, count);
        assert_done(sl_trainer_generate(trainer, &generation, &replies));
        int64_t tokens[LENGTH] = {1, 4, 1, 5},
                labels[LENGTH] = {SL_IGNORE, SL_IGNORE, SL_IGNORE, SL_IGNORE};
        double loss = 0, sum = 0;
        for (int32_t i = 0; i < count; i++)
            tokens[4 + i] = labels[4 + i] = replies[1].tokens[i];
        assert_done(sl_trainer_evaluate(trainer, tokens, labels, NULL, 1, 4 + count, &loss, NULL));
        for (int32_t i = 0; i < count; i++) // the replies outlast other calls
            sum -= replies[1].logprobs[i];
        assert_true(fabs(sum / count - loss) < 1e-5); // a few roundings of about 4
        assert_int_equal(replies[0].count, count);
        assert_int_equal(replies[0].stop, SL_STOP_MAX_NEW_TOKENS);
    }
    sl_trainer_destroy(trainer);
}

static void a_struct_that_is_not_whole_is_refused(void **state) {
    (void)state;
    sl_trainer *trainer = make_trainer(NULL, WITH("seed", "1"));
    const sl_reply *replies = NULL;
    sl_generation good = two_prompts(2), bad = {0};
    assert_refused(sl_trainer_generate(NULL, &good, &replies), "trainer is NULL");
    assert_refused(sl_trainer_generate(trainer, NULL, &replies), "generation is NULL");
    assert_refused(sl_trainer_generate(trainer, &good, NULL), "replies is NULL");
    assert_refused(sl_trainer_generate(trainer, &bad, &replies), "generation has the size");
    bad = good;
    bad.tokens = NULL;
    assert_refused(sl_trainer_generate(trainer, &bad, &replies), "tokens is NULL");
    bad.lengths = NULL;
    assert_refused(sl_trainer_generate(trainer, &bad, &replies), "lengths is NULL");
    bad.prompts = -1;
    assert_refused(sl_trainer_generate(trainer, &bad, &replies), "there cannot be -1 prompts");
    bad = good;
    bad.end_token_count = 1;
    assert_refused(sl_trainer_generate(trainer, &bad, &replies), "end_tokens is NULL");
    bad.top_k = -2;
    assert_refused(sl_trainer_generate(trainer, &bad, &replies), "top_k must be from 0");
    assert_null(replies);
    assert_done(sl_trainer_generate(trainer, &(sl_generation)SL_GENERATION_INIT, &replies));
    assert_done(sl_trainer_generate(trainer, &good, &replies));
    sl_trainer_destroy(trainer);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, fixture_enter, data_folder_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(replies_have_the_loss_that_evaluation_gives_them),
        TEST(a_struct_that_is_not_whole_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
