// What changes from step to step: the learning rate, the loss scale and AdamW's corrections.
#include "engine/engine.h"
#include "job/schedule.h"
#include "support/check.h"

#include <math.h>

static Schedule make_schedule(ScheduleKind kind, double peak, double floor_ratio, int64_t warmup,
                              int64_t steps) {
    return (Schedule){.kind = kind,
                      .peak = peak,
                      .floor_ratio = floor_ratio,
                      .warmup_steps = warmup,
                      .steps = steps};
}

// `expected` is in units of the peak rate. The bound allows a few roundings of a double.
static void check_rates(Schedule schedule, const double *expected) {
    for (int64_t updates = 0; updates <= schedule.steps; updates++)
        assert_true(fabs(schedule_learning_rate(&schedule, updates) / schedule.peak -
                         expected[updates]) < 1e-15);
}

static void schedules_warm_up_from_zero_and_fall_to_their_floor(void **state) {
    (void)state;
    check_rates(make_schedule(SCHEDULE_CONSTANT, 3, 0, 2, 4), (double[]){0, 0.5, 1, 1, 1});
    check_rates(make_schedule(SCHEDULE_LINEAR, 3, 0, 0, 4), (double[]){1, 0.75, 0.5, 0.25, 0});
    check_rates(make_schedule(SCHEDULE_LINEAR, 3, 0.2, 2, 4), (double[]){0, 0.5, 1, 0.6, 0.2});
    check_rates(make_schedule(SCHEDULE_COSINE, 3, 0, 1, 4), (double[]){0, 1, 0.75, 0.25, 0});
    check_rates(make_schedule(SCHEDULE_COSINE, 3, 0.2, 0, 3), (double[]){1, 0.8, 0.4, 0.2});
    check_rates(make_schedule(SCHEDULE_LINEAR, 3, 0, 4, 2), (double[]){0, 0.25, 0.5});
}

static void wsd_holds_the_peak_until_its_last_steps(void **state) {
    (void)state;
    Schedule schedule = make_schedule(SCHEDULE_WSD, 3, 0, 2, 8);
    schedule.decay_steps = 4;
    check_rates(schedule, (double[]){0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25, 0});
    schedule.floor_ratio = 0.2;
    check_rates(schedule, (double[]){0, 0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2});
    schedule.decay_steps = 0;
    check_rates(schedule, (double[]){0, 0.5, 1, 1, 1, 1, 1, 1, 1});
    schedule = make_schedule(SCHEDULE_WSD, 3, 0, 0, 2);
    schedule.decay_steps = 4;
    check_rates(schedule, (double[]){0.5, 0.25, 0});
}

static void record_steps(LossScaler *scaler, int count, bool skipped, bool loss_is_finite) {
    for (int step = 0; step < count; step++)
        loss_scaler_record(scaler, skipped, loss_is_finite);
}

static void the_scale_halves_on_a_skip_and_doubles_after_2000_clean_steps(void **state) {
    (void)state;
    LossScaler scaler = loss_scaler_start(65536);
    record_steps(&scaler, 1999, false, true);
    record_steps(&scaler, 1, true, true);
    record_steps(&scaler, 1999, false, true);
    assert_true(scaler.scale == 32768);
    record_steps(&scaler, 1, false, true);
    assert_true(scaler.scale == 65536);
    record_steps(&scaler, 2000, false, true);
    assert_true(scaler.scale == 131072);
}

static void a_high_scale_may_fall_all_the_way_before_the_run_gives_up(void **state) {
    (void)state;
    LossScaler scaler = loss_scaler_start(0x1p40);
    record_steps(&scaler, 40 + SCALER_PATIENCE - 1, true, true);
    assert_false(loss_scaler_gave_up(&scaler));
    record_steps(&scaler, 1, true, true);
    assert_true(loss_scaler_gave_up(&scaler));
}

static void a_loss_that_is_not_finite_is_never_blamed_on_the_scale(void **state) {
    (void)state;
    LossScaler scaler = loss_scaler_start(0x1p40);
    record_steps(&scaler, SCALER_PATIENCE, true, false);
    assert_true(loss_scaler_gave_up(&scaler));
}

static void without_scaling_only_skips_in_a_row_end_the_run(void **state) {
    (void)state;
    LossScaler scaler = loss_scaler_start(0);
    record_steps(&scaler, SCALER_PATIENCE - 1, true, true);
    record_steps(&scaler, 2000, false, true);
    record_steps(&scaler, SCALER_PATIENCE - 1, true, true);
    assert_false(loss_scaler_gave_up(&scaler));
    assert_true(scaler.scale == 1);
    record_steps(&scaler, 1, true, true);
    assert_true(loss_scaler_gave_up(&scaler));
}

static void a_skipped_step_changes_the_dropout_key_but_not_adams_count(void **state) {
    (void)state;
    Options options = {.beta1 = 0.5, .beta2 = 0.75};
    Counters clean = {.steps = 1, .updates = 1, .scaler = loss_scaler_start(8)};
    Counters after_skip = {.steps = 2, .updates = 1, .scaler = loss_scaler_start(4)};
    StepSettings first = step_settings(&options, &clean, 16, 3);
    StepSettings second = step_settings(&options, &after_skip, 16, 3);
    assert_true(first.step_size == 4 && second.step_size == 4); // 3 / (1 - 0.5²)
    assert_true(second.correction2_root == sqrtf(7) / 4);
    assert_true(second.gradient_scale == 0.25F && second.inverse_loss_scale == 0.25F);
    assert_true(first.dropout_key != second.dropout_key);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(schedules_warm_up_from_zero_and_fall_to_their_floor),
        cmocka_unit_test(wsd_holds_the_peak_until_its_last_steps),
        cmocka_unit_test(the_scale_halves_on_a_skip_and_doubles_after_2000_clean_steps),
        cmocka_unit_test(a_high_scale_may_fall_all_the_way_before_the_run_gives_up),
        cmocka_unit_test(a_loss_that_is_not_finite_is_never_blamed_on_the_scale),
        cmocka_unit_test(without_scaling_only_skips_in_a_row_end_the_run),
        cmocka_unit_test(a_skipped_step_changes_the_dropout_key_but_not_adams_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
