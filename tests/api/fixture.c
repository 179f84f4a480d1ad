// The model has dropout, so that two trainers agree only if their masks do.
#include "fixture.h"

#include <stdlib.h>
#include <string.h>

int fixture_enter(void **state) {
    if (setenv("CUDA_VISIBLE_DEVICES", "", 1) != 0 || data_folder_enter(state) != 0)
        return -1;
    write_text("model/config.json", "{\"model_type\": \"gpt2\", \"n_layer\": 1, \"n_embd\": 16, "
                                    "\"n_head\": 2, \"vocab_size\": 50, \"n_positions\": 8}");
    return setenv("XDG_CACHE_HOME", *state, 1);
}

void check_call(sl_status status, sl_status expected, const char *words, const char *file,
                int line) {
    if (status == expected && strstr(sl_message(), words))
        return;
    print_error("status %d, not %d with \"%s\": %s\n", status, expected, words, sl_message());
    _fail(file, line);
}

static void set_pairs(sl_options *options, const char *const *pairs) {
    for (; *pairs; pairs += 2)
        assert_done(sl_options_set(options, pairs[0], pairs[1]));
}

sl_options *make_options(const char *const *pairs) {
    sl_options *options = NULL;
    assert_done(sl_options_create(&options));
    set_pairs(options,
              WITH("model", "model", "from-scratch", "on", "batch-size", "6", "threads", "1"));
    set_pairs(options, pairs);
    return options;
}

sl_trainer *make_trainer(const void *communicator, const char *const *pairs) {
    sl_options *options = make_options(pairs);
    sl_trainer *trainer = NULL;
    assert_done(sl_trainer_create(options, communicator, &trainer));
    sl_options_destroy(options);
    return trainer;
}

void assert_not_created(const void *communicator, const char *const *pairs, const char *words) {
    sl_options *options = make_options(pairs);
    sl_trainer *trainer = NULL;
    assert_refused(sl_trainer_create(options, communicator, &trainer), words);
    assert_null(trainer);
    sl_options_destroy(options);
}

TokenRows make_tokens(int32_t seed) {
    Dice dice = {.seed = (uint64_t)seed};
    TokenRows tokens;
    for (int32_t at = 0; at < ROWS * LENGTH; at++)
        tokens.ids[at] = dice_between(&dice, 0, VOCABULARY - 1);
    return tokens;
}

double step_on(sl_trainer *trainer, int32_t seed) {
    TokenRows tokens = make_tokens(seed);
    int64_t rows = count_of(trainer, "max_rows");
    const int64_t *own = tokens.ids + count_of(trainer, "rank") * rows * LENGTH;
    double loss = 0;
    assert_done(sl_trainer_step(trainer, own, NULL, NULL, rows, LENGTH, 0.01, &loss, NULL, NULL));
    return loss;
}

int64_t count_of(const sl_trainer *trainer, const char *name) {
    int64_t count = -1;
    assert_done(sl_trainer_count(trainer, name, &count));
    return count;
}

Table read_table(sl_trainer *trainer) {
    Table table = {{0}};
    assert_done(sl_trainer_read_parameter(trainer, TABLE, table.values, TABLE_SIZE));
    return table;
}

void assert_same_tables(Table a, Table b) {
    assert_memory_equal(a.values, b.values, sizeof a.values);
}
