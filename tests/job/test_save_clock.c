// Saving by the clock, which the command's own tests would have to wait a quarter of an hour for.
#include "base/size.h"
#include "job/job.h"
#include "support/check.h"
#include "support/data_folder.h"

// Takes three steps, with `minutes` passing during the second. Returns the step last saved.
static int64_t saved_step_after(double minutes, const char *save_every) {
    write_text("tiny.json", "{\"model_type\": \"gpt2\", \"n_layer\": 1, \"n_embd\": 8, "
                            "\"n_head\": 1, \"n_positions\": 4, \"vocab_size\": 11}");
    const char *const settings[][2] = {
        {"model", "tiny.json"}, {"data", "random"},  {"steps", "9"},
        {"out", "run"},         {"device", "cpu"},   {"threads", "1"},
        {"ranks", "1"},         {"overwrite", "on"}, {"save-every", save_every},
    };
    Error error;
    Options options;
    assert_ok(options_init(&options, COMMAND_TRAIN, &error));
    for (int32_t index = 0; index < COUNT_OF(settings); index++)
        assert_ok(options_set(&options, settings[index][0], settings[index][1], &error));
    World world = world_alone();
    Job job;
    StepMetrics metrics;
    assert_ok(job_plan(&job, &options, &world, NULL, &error));
    assert_ok(job_start(&job, &error));
    assert_ok(job_step(&job, &metrics, &error));
    job.saved_at -= minutes * 60;
    assert_ok(job_step(&job, &metrics, &error));
    assert_ok(job_step(&job, &metrics, &error));
    int64_t step = job.saved_step;
    job_close(&job);
    options_free(&options);
    return step;
}

static void only_the_default_saves_after_15_minutes_and_then_waits_again(void **state) {
    (void)state;
    assert_int_equal(saved_step_after(10, "auto"), NONE);
    assert_int_equal(saved_step_after(15, "0"), NONE);
    assert_int_equal(saved_step_after(15, "5"), NONE);
    assert_int_equal(saved_step_after(15, "auto"), 2);
    assert_true(path_is_folder("run/checkpoints/step-2"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(
            only_the_default_saves_after_15_minutes_and_then_waits_again, data_folder_enter,
            data_folder_leave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
