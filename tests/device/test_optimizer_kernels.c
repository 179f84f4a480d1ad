// The gradient's norm, clipping the update and Muon's iteration, on every device.
#include "base/size.h"
#include "graph/muon.h"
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
                                      .correction2_root = 0.6F,
                                      .muon_epsilon = 1e-7F};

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
    rig->device->add_squares(rig->device, placed + split, TYPE_FP32, COUNT - split, placed_settings,
                             placed_sum);
    rig->device->add_squares(rig->device, placed, TYPE_FP32, split, placed_settings, placed_sum);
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

static double stored_at(const void *array, DataType type, int64_t index) {
    float value;
    floats_from_stored(&value, (const char *)array + index * type_size(type), type, 1);
    return value;
}

// The two launches follow each other without the iteration, and leave the direction in `second`.
static void check_muons_launches(Rig *rig, DataType type, bool skips) {
    State before, after;
    draw_state(&before);
    State *placed = rig_place(rig, &before, sizeof before);
    Clipping clipping = {.factor = 0.5F, .skip = skips};
    UpdateLaunch first = {.count = COUNT,
                          .settings = rig_place(rig, &settings, sizeof settings),
                          .clipping = rig_place(rig, &clipping, sizeof clipping),
                          .decays = true,
                          .type = type,
                          .direction = placed->second};
    UpdateLaunch second = first;
    first.gradient = placed->gradient;
    first.first_moment = placed->first;
    second.master = placed->master;
    rig->device->update(rig->device, &first);
    rig->device->update(rig->device, &second);
    rig_fetch(rig, &after, placed, sizeof after);
    rig_reset(rig);
    double tolerance = skips ? 0 : 4 * 0x1p-24, rounding = type == TYPE_FP32 ? 0 : 0x1p-8;
    for (int i = 0; i < COUNT; i++) {
        double gradient = before.gradient[i] * 0.5;
        double momentum = skips ? before.first[i] : 0.95 * before.first[i] + 0.05 * gradient;
        double direction = skips ? 0 : 0.95 * momentum + 0.05 * gradient;
        double found = stored_at(after.second, muon_type(type), i);
        assert_true(fabs(after.first[i] - momentum) <= tolerance);
        assert_true(fabs(found - direction) <= tolerance + rounding * fabs(direction));
        double master = before.master[i] * (skips ? 1 : 0.99) - 0.1 * found;
        assert_true(fabs(after.master[i] - master) <= tolerance);
    }
}

static void muons_two_launches_match_their_formula(void **state) {
    Rigs *all = *state;
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++)
        for (int bits = 0; bits < 3 * 2; bits++)
            check_muons_launches(rig, (DataType)(bits / 2), bits % 2);
}

enum { MOST_ELEMENTS = 33 * 1024 };

// Runs the iteration on a matrix that lies `skew` elements into its buffer.
static void orthogonalise(Rig *rig, OrthogonaliseLaunch launch, float *values, int64_t skew) {
    static char stored[4 * (MOST_ELEMENTS + 1)];
    int64_t count = launch.rows * launch.columns, size = type_size(launch.type);
    floats_to_stored(stored + skew * size, values, launch.type, count);
    launch.direction = (char *)rig_place(rig, stored, (count + skew) * size) + skew * size;
    launch.settings = rig_place(rig, &settings, sizeof settings);
    launch.workspace = rig_place(
        rig, NULL,
        rig->target.iteration_bytes(&rig->target, launch.rows, launch.columns, launch.type));
    rig->device->orthogonalise(rig->device, &launch);
    rig_fetch(rig, stored, launch.direction, count * size);
    rig_reset(rig);
    floats_from_stored(values, stored, launch.type, count);
}

// An element of the `index`th of some orthonormal vectors of this length.
static double cosine(int64_t index, int64_t element, int64_t length) {
    return sqrt(2.0 / (double)length) *
           cos(M_PI * ((double)index + 0.5) * ((double)element + 0.5) / (double)length);
}

// Makes a matrix with known singular values, and what the iteration must make of it: it keeps the
// singular vectors, and applies its polynomial to each value.
static void make_matrix(int64_t rows, int64_t columns, double norm, float *matrix, float *result) {
    int64_t side = size_min(rows, columns);
    double squares = 0;
    for (int64_t k = 0; k < side; k++)
        squares += pow((double)(k + 1), -2);
    memset(matrix, 0, (size_t)(rows * columns) * sizeof *matrix);
    memset(result, 0, (size_t)(rows * columns) * sizeof *result);
    for (int64_t k = 0; k < side; k++) {
        double value = norm / sqrt(squares) / (double)(k + 1), x = value / fmax(norm, 1e-7);
        for (int step = 0; step < 5; step++)
            x = 3.4445 * x - 4.7750 * pow(x, 3) + 2.0315 * pow(x, 5);
        for (int64_t i = 0; i < rows * columns; i++) {
            double term = cosine(k, i / columns, rows) * cosine(k, i % columns, columns);
            matrix[i] += (float)(value * term);
            result[i] += (float)(0.2 * sqrt((double)size_max(rows, columns)) * x * term);
        }
    }
}

// Between steps the polynomial's slope is up to 4, so a rounding grows to tens of itself. A wrong
// coefficient, step count or scale is a matter of 20% or more.
static void the_iteration_maps_singular_values_wherever_its_matrix_lies(void **state) {
    static const struct {
        int64_t rows, columns;
        double norm;
    } cases[] = {{19, 45, 3}, {88, 24, 1e-3}, {37, 37, 1e-9}, {1, 7, 1}, {33, 1024, 1}, {8, 8, 0}};
    static float matrix[MOST_ELEMENTS], expected[MOST_ELEMENTS], found[2][MOST_ELEMENTS];
    Rigs *all = *state;
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        int64_t count = cases[i].rows * cases[i].columns;
        make_matrix(cases[i].rows, cases[i].columns, cases[i].norm, matrix, expected);
        for (int32_t turn = 0; turn < 2 * all->count; turn++) {
            OrthogonaliseLaunch launch = {cases[i].rows, cases[i].columns,
                                          .type = turn % 2 ? TYPE_BF16 : TYPE_FP32};
            for (int skew = 0; skew < 2; skew++)
                orthogonalise(&all->rigs[turn / 2], launch,
                              memcpy(found[skew], matrix, sizeof matrix), skew);
            assert_memory_equal(found[0], found[1], (size_t)count * sizeof(float));
            double distance = 0, size = 0;
            for (int64_t at = 0; at < count; at++) {
                distance += pow(found[0][at] - expected[at], 2);
                size += pow(expected[at], 2);
            }
            assert_true(sqrt(distance) <= (turn % 2 ? 16 * 0x1p-8 : 256 * 0x1p-24) * sqrt(size));
        }
    }
}

static const Noise noises[] = {{7, 0x1234567}, {0xfffffff0, 99}, {1U << 20, 0xdeadbeef}};

// The work is done in two launches, divided at `split`.
static void round_at_random(Rig *rig, uint16_t *rounded, const float *values, int64_t count,
                            Noise noise, int64_t split) {
    const float *from = rig_place(rig, values, count * (int64_t)sizeof *values);
    uint16_t *to = rig_place(rig, NULL, count * (int64_t)sizeof *rounded);
    Noise later = {noise.first + (uint32_t)split, noise.key};
    rig->device->convert(rig->device, &(ConvertLaunch){split, to, from, true, noise});
    rig->device->convert(rig->device,
                         &(ConvertLaunch){count - split, to + split, from + split, true, later});
    rig_fetch(rig, rounded, to, count * (int64_t)sizeof *rounded);
    rig_reset(rig);
}

// Of 16,384 draws, the share that rounds up has a standard deviation of at most 1/256.
static void stochastic_rounding_has_no_bias_and_neighbours_are_independent(void **state) {
    enum { DRAWS = 16384 };
    static float values[DRAWS];
    static uint16_t rounded[DRAWS], elsewhere[DRAWS];
    const uint32_t fractions[] = {0, 0x0400, 0x8000, 0xe000};
    Rigs *all = *state;
    for (int32_t turn = 0; turn < COUNT_OF(fractions); turn++) {
        uint16_t below = turn % 2 ? 0xbf80 : 0x3c11;
        for (int i = 0; i < DRAWS; i++)
            values[i] = float_from_bits((uint32_t)below << 16 | fractions[turn]);
        round_at_random(all->rigs, rounded, values, DRAWS, noises[turn % 3], 0);
        double up = 0, both = 0, chance = fractions[turn] / 65536.0;
        for (int i = 0; i < DRAWS; i++) {
            assert_in_range(rounded[i], below, below + (chance > 0));
            up += rounded[i] > below;
            both += rounded[i] > below && rounded[(i + 1) % DRAWS] > below;
        }
        assert_true(fabs(up / DRAWS - chance) < 4.0 / 256);
        assert_true(fabs(both / DRAWS - chance * chance) < 6.0 / 256);
        for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
            round_at_random(rig, elsewhere, values, DRAWS, noises[turn % 3], 131);
            assert_memory_equal(elsewhere, rounded, sizeof rounded);
        }
    }
}

static void what_is_not_finite_stays_so_in_bf16_and_back(void **state) {
    const uint32_t bits[] = {0x7f800000, 0xff800000, 0x7fffffff,
                             0xffffffff, 0x7f800001, 0x3fc00000};
    enum { SIZE = COUNT_OF(bits) };
    Rigs *all = *state;
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        float values[SIZE];
        uint16_t rounded[SIZE];
        memcpy(values, bits, sizeof bits);
        round_at_random(rig, rounded, values, SIZE, noises[0], 0);
        float *placed = rig_place(rig, NULL, sizeof values);
        rig->device->convert(rig->device,
                             &(ConvertLaunch){SIZE, placed, rig_place(rig, rounded, sizeof rounded),
                                              .rounds = false});
        rig_fetch(rig, values, placed, sizeof values);
        rig_reset(rig);
        assert_true(values[0] == INFINITY && values[1] == -INFINITY && values[5] == 1.5F);
        assert_true(isnan(values[2]) && isnan(values[3]) && isnan(values[4]));
    }
}

typedef struct {
    _Alignas(16) uint16_t values[COUNT];
} Narrow;

// It must be the update in fp32 of the same values, and then each array's rounding.
static void an_update_in_bf16_is_that_in_fp32_rounded_at_random(void **state) {
    Rigs *all = *state;
    for (Rig *rig = all->rigs; rig < all->rigs + all->count; rig++) {
        State wide;
        draw_state(&wide);
        float *arrays[] = {wide.master, wide.first, wide.second, wide.gradient};
        Narrow narrow[4], expected;
        for (int i = 0; i < 4; i++) {
            floats_to_stored(narrow[i].values, arrays[i], TYPE_BF16, COUNT);
            floats_from_stored(arrays[i], narrow[i].values, TYPE_BF16, COUNT);
        }
        ExactSum squares = {{0}}, wide_squares = sum_squares(rig, wide.gradient, 0);
        update(rig, &wide, (Mode){.adam = true, .decays = true}, 0);

        Narrow *placed = rig_place(rig, narrow, sizeof narrow);
        ExactSum *sum = rig_place(rig, &squares, sizeof squares);
        UpdateLaunch launch = {COUNT,
                               rig_place(rig, &settings, sizeof settings),
                               rig_place(rig, &(Clipping){.factor = 0.5F}, sizeof(Clipping)),
                               &placed[3],
                               &placed[0],
                               &placed[1],
                               &placed[2],
                               .decays = true,
                               .type = TYPE_BF16,
                               .state_type = TYPE_BF16,
                               .noise = {noises[0], noises[1], noises[2]}};
        rig->device->add_squares(rig->device, &placed[3], TYPE_BF16, COUNT, launch.settings, sum);
        rig->device->update(rig->device, &launch);
        rig_fetch(rig, narrow, placed, sizeof narrow);
        rig_fetch(rig, &squares, sum, sizeof squares);
        rig_reset(rig);
        assert_memory_equal(&squares, &wide_squares, sizeof squares);
        for (int i = 0; i < 3; i++) {
            round_at_random(rig, expected.values, arrays[i], COUNT, noises[i], 0);
            assert_memory_equal(narrow[i].values, expected.values, sizeof expected.values);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(squares_sum_alike_however_they_are_sharded),
        cmocka_unit_test(large_gradients_are_clipped_and_overflow_skips_the_step),
        cmocka_unit_test(updates_match_their_formula_wherever_a_launch_begins),
        cmocka_unit_test(the_16_bit_copy_rounds_as_the_host_does),
        cmocka_unit_test(muons_two_launches_match_their_formula),
        cmocka_unit_test(the_iteration_maps_singular_values_wherever_its_matrix_lies),
        cmocka_unit_test(stochastic_rounding_has_no_bias_and_neighbours_are_independent),
        cmocka_unit_test(what_is_not_finite_stays_so_in_bf16_and_back),
        cmocka_unit_test(an_update_in_bf16_is_that_in_fp32_rounded_at_random),
    };
    return cmocka_run_group_tests(tests, rigs_open, rigs_close);
}
