// The gradient's norm, clipping and the update, on every device.
#include "base/size.h"
#include "support/check.h"
#include "support/rigs.h"

enum { COUNT = 5 * 128 + 37 };

static const StepSettings settings = {.inverse_loss_scale = 0.25F,
                                      .clip = 2,
                                      .learning_rate = 0.1F,
                                      .decay_factor = 0.99F,
                                      .beta1 = 0.9F,
                                      .beta2 = 0.95F,
                                      .one_minus_beta1 = 0.1F,
                                      .one_minus_beta2 = 0.05F,
                                      .epsilon = 1e-2F,
                                      .step_size = 0.3F,
                                      .correction2_root = 0.6F};

typedef struct {
    float gradient[COUNT], master[COUNT], first[COUNT], second[COUNT];
    uint16_t weights[COUNT];
} State;

typedef struct {
    bool adam, decays, skips;
    DataType type;
} Mode;

static void draw_state(State *state) {
    Dice dice = {.seed = 1};
    memset(state, 0, sizeof *state);
    for (int i = 0; i < COUNT; i++) {
        state->gradient[i] = dice_real(&dice);
        state->master[i] = dice_real(&dice);
        state->first[i] = dice_real(&dice) / 8;
        state->second[i] = fabsf(dice_real(&dice));
    }
}

// The work is done in two launches, divided at `split`.
static ExactSum sum_squares(Rig *rig, const float *gradient, int64_t split) {
    ExactSum sum = {{0}};
    const float *placed = rig_place(rig, gradient, COUNT * sizeof(float));
    const StepSettings *placed_settings = rig_place(rig, &settings, sizeof settings);
    ExactSum *placed_sum = rig_place(rig, &sum, sizeof sum);
    rig->device->add_squares(rig->device, placed + split, COUNT - split, placed_settings,
                             placed_sum);
    rig->device->add_squares(rig->device, placed, split, placed_settings, placed_sum);
    rig_fetch(rig, &sum, placed_sum, sizeof sum);
    rig_reset(rig);
    return sum;
}

static void squares_sum_alike_however_they_are_sharded(void **state) {
    Rigs *all = *state;
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        State drawn;
        draw_state(&drawn);
        double expected = 0;
        for (int i = 0; i < COUNT; i++)
            expected += pow(drawn.gradient[i] * 0.25, 2);
        ExactSum together = sum_squares(rig, drawn.gradient, 0);
        ExactSum apart = sum_squares(rig, drawn.gradient, 256);
        assert_true(fabs(exact_sum_value(&together) / expected - 1) < 4 * 0x1p-24);
        assert_memory_equal(&together, &apart, sizeof apart);
        drawn.gradient[COUNT - 1] = INFINITY;
        together = sum_squares(rig, drawn.gradient, 0);
        assert_true(isnan(exact_sum_value(&together)));
    }
}

static Clipping decide(Rig *rig, float squares, float loss, float clip) {
    ExactSum sums[2] = {{{0}}, {{0}}};
    exact_sum_add(&sums[0], squares);
    exact_sum_add(&sums[1], loss);
    StepSettings chosen = settings;
    chosen.clip = clip;
    const ExactSum *placed = rig_place(rig, sums, sizeof sums);
    Clipping clipping, *result = rig_place(rig, NULL, sizeof clipping);
    rig->device->decide_clipping(rig->device, placed, placed + 1,
                                 rig_place(rig, &chosen, sizeof chosen), result);
    rig_fetch(rig, &clipping, result, sizeof clipping);
    rig_reset(rig);
    return clipping;
}

static void large_gradients_are_clipped_and_overflow_skips_the_step(void **state) {
    Rigs *all = *state;
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        Clipping clipped = decide(rig, 16, 3, 2);
        assert_true(clipped.gradient_norm == 4 && !clipped.skip);
        assert_true(clipped.factor == (float)(0.25 * 2 / 4.000001));
        assert_true(decide(rig, 1, 3, 2).factor == 0.25F);
        assert_true(decide(rig, 16, 3, 0).factor == 0.25F);
        assert_true(decide(rig, INFINITY, 3, 2).skip && decide(rig, 16, NAN, 2).skip);
    }
}

// The work is done in two launches, divided at `split`.
static void update(Rig *rig, State *state, Mode mode, int64_t split) {
    State *placed = rig_place(rig, state, sizeof *state);
    Clipping clipping = {.factor = 0.5F, .skip = mode.skips};
    for (int part = 0; part < 2; part++) {
        int64_t first = part ? split : 0;
        UpdateLaunch launch = {.count = part ? COUNT - split : split,
                               .settings = rig_place(rig, &settings, sizeof settings),
                               .clipping = rig_place(rig, &clipping, sizeof clipping),
                               .gradient = placed->gradient + first,
                               .master = placed->master + first,
                               .first_moment = mode.adam ? placed->first + first : NULL,
                               .second_moment = mode.adam ? placed->second + first : NULL,
                               .decays = mode.decays,
                               .type = mode.type,
                               .weights = mode.type == TYPE_FP32 ? NULL : placed->weights + first};
        rig->device->update(rig->device, &launch);
    }
    rig_fetch(rig, state, placed, sizeof *state);
    rig_reset(rig);
}

static void check_update(const State *before, const State *after, Mode mode) {
    for (int i = 0; i < COUNT; i++) {
        double gradient = before->gradient[i] * 0.5, master = before->master[i];
        double first = before->first[i], second = before->second[i];
        if (!mode.skips && mode.adam) {
            first = 0.9 * first + 0.1 * gradient;
            second = 0.95 * second + 0.05 * gradient * gradient;
        }
        if (!mode.skips)
            master = master * (mode.decays ? 0.99 : 1) -
                     (mode.adam ? 0.3 * first / (sqrt(second) / 0.6 + 1e-2) : 0.1 * gradient);
        double tolerance = mode.skips ? 0 : 4 * 0x1p-24; // a few roundings of numbers up to 1
        assert_true(fabs(after->first[i] - first) <= tolerance);
        assert_true(fabs(after->second[i] - second) <= tolerance);
        assert_true(fabs(after->master[i] - master) <= tolerance);
        uint16_t copy = 0;
        if (mode.type != TYPE_FP32)
            floats_to_stored(&copy, &after->master[i], mode.type, 1);
        assert_int_equal(after->weights[i], copy);
    }
}

static void updates_match_their_formula_wherever_a_launch_begins(void **state) {
    Rigs *all = *state;
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        for (int bits = 0; bits < 3 * 8; bits++) {
            Mode mode = {bits & 1, bits & 2, bits & 4, (DataType)(bits / 8)};
            State before, together, apart;
            draw_state(&before);
            draw_state(&together);
            draw_state(&apart);
            update(rig, &together, mode, 0);
            update(rig, &apart, mode, 131);
            check_update(&before, &together, mode);
            assert_memory_equal(&together, &apart, sizeof apart);
        }
    }
}

// A skipped step only copies, so it shows the conversion alone: ties, subnormals and overflow.
static void the_16_bit_copy_rounds_as_the_host_does(void **state) {
    Rigs *all = *state;
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        for (DataType type = TYPE_BF16; type <= TYPE_FP16; type++) {
            State before, after;
            draw_state(&before);
            for (int i = 0; i < COUNT; i++)
                before.master[i] =
                    ldexpf(roundf(before.master[i] * (i % 2 ? 4096 : 512)), i % 50 - 38);
            Mode mode = {.skips = true, .type = type};
            after = before;
            update(rig, &after, mode, 0);
            check_update(&before, &after, mode);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(squares_sum_alike_however_they_are_sharded),
        cmocka_unit_test(large_gradients_are_clipped_and_overflow_skips_the_step),
        cmocka_unit_test(updates_match_their_formula_wherever_a_launch_begins),
        cmocka_unit_test(the_16_bit_copy_rounds_as_the_host_does),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
