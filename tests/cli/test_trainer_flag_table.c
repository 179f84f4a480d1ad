// Trainer's flags on a job of several hosts, as one of its ranks sees it.
#include "options/trainer_flags.h"
#include "support/check.h"

static void give(Options *options, const char *name, const char *value) {
    Error error;
    Meaning meaning;
    assert_ok(meaning_find(name, COMMAND_TRAIN, &meaning, &error));
    assert_ok(aliases_note(options, name, meaning, value, NULL, &error));
}

static Options hybrid_on_six_ranks(void) {
    Error error;
    Options options;
    assert_ok(options_init(&options, COMMAND_TRAIN, &error));
    options.ranks = 6;
    give(&options, "fsdp", "hybrid_shard");
    give(&options, "per_device_train_batch_size", "5");
    return options;
}

static void a_host_is_a_shard_group_and_all_hosts_make_the_batch(void **state) {
    (void)state;
    Error error;
    Options options = hybrid_on_six_ranks();
    World world = {.rank = 4, .size = 6, .local_rank = 1, .local_size = 3};
    assert_ok(aliases_apply(&options, &world, &error));
    assert_int_equal(options.shard_group, 3);
    assert_int_equal(options.batch_size, 30);
    options_free(&options);
}

static void ranks_that_were_dealt_to_hosts_in_turn_form_no_group(void **state) {
    (void)state;
    Error error;
    Options options = hybrid_on_six_ranks();
    World world = {.rank = 2, .size = 6, .local_rank = 1, .local_size = 3};
    assert_fails(aliases_apply(&options, &world, &error), STATUS_BAD_INPUT, "numbered in a row");
    options_free(&options);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_host_is_a_shard_group_and_all_hosts_make_the_batch),
        cmocka_unit_test(ranks_that_were_dealt_to_hosts_in_turn_form_no_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
