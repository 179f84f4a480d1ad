// The lines of metrics.jsonl that tell of sources and phases.
#include "base/text.h"
#include "report/metrics.h"
#include "support/check.h"
#include "support/data_folder.h"

#include <math.h>

static const SourceUse sources[] = {{"web/*.txt", 5000000000, 0.25}, {"a\"b\xff", 7, 3}};
static const NamedLoss before[] = {{"web", 9}, {"code", 8}};
static const NamedLoss after[] = {{"web", 2.5}, {"code", NAN}};

static void a_line_has_its_sources_and_their_losses(void **state) {
    (void)state;
    Error error;
    File file;
    StepMetrics metrics = {.step = 1, .tokens = 4, .seconds = 1};
    assert_ok(metrics_create(&file, "metrics", "none", 0, &error));
    metrics.has_initial_eval_loss = metrics.begins_phase = true;
    metrics.sources = sources;
    metrics.initial_eval_losses = before;
    metrics.source_count = metrics.eval_loss_count = 2;
    assert_ok(metrics_append(&file, &metrics, &error));
    metrics = (StepMetrics){.eval_loss = 3, .eval_losses = after, .eval_loss_count = 2};
    assert_ok(metrics_add_evaluation(&file, &metrics, &error));
    assert_ok(metrics_append(&file, &(StepMetrics){.step = 2, .evaluated = true}, &error));
    file_close(&file);

    char text[1024] = "";
    assert_ok(file_read_start("metrics", text, sizeof text - 1, &error));
    assert_non_null(strstr(
        text, "\"skipped\": false, \"new_phase\": true, \"sources\": {"
              "\"web/*.txt\": {\"tokens\": 5000000000, \"epochs\": 0.25}, "
              "\"a\\\"b\\\\xff\": {\"tokens\": 7, \"epochs\": 3.0}}, "
              "\"initial_eval_loss\": 0.0, \"initial_eval_losses\": {\"web\": 9.0, \"code\": 8.0}, "
              "\"eval_loss\": 3.0, \"eval_losses\": {\"web\": 2.5, \"code\": null}}\n"));
    assert_true(text_ends_with(text, "\"skipped\": false, \"eval_loss\": 0.0}\n"));

    MetricsWalk walk = {"metrics", .error = &error};
    const StepMetrics *read = &walk.metrics;
    assert_true(metrics_next(&walk));
    assert_true(read->begins_phase && read->source_count == 2 && read->eval_loss_count == 2);
    assert_true(read->sources[0].tokens == 5000000000 && read->sources[1].epochs == 3);
    assert_string_equal(read->eval_losses[1].name, "code");
    assert_true(isnan(read->eval_losses[1].loss) && read->initial_eval_losses[1].loss == 8);
    assert_true(metrics_next(&walk));
    assert_true(!read->begins_phase && read->source_count == 0 && read->eval_loss_count == 0);
    assert_false(metrics_next(&walk));
    assert_ok(walk.status);
}

static void the_longest_line_is_written_copied_and_read(void **state) {
    (void)state;
    static char names[MAX_SOURCES][PATH_MAX];
    static SourceUse uses[MAX_SOURCES];
    static NamedLoss losses[MAX_SOURCES];
    for (int32_t index = 0; index < MAX_SOURCES; index++) {
        memset(names[index], '\1', PATH_MAX - 4);
        snprintf(names[index] + PATH_MAX - 4, 4, "%03d", index);
        uses[index] = (SourceUse){names[index], INT64_MAX, 1e-100 / 3};
        losses[index] = (NamedLoss){names[index], 1e-100 / 3};
    }
    StepMetrics metrics = {.step = 1,
                           .evaluated = true,
                           .has_initial_eval_loss = true,
                           .sources = uses,
                           .eval_losses = losses,
                           .initial_eval_losses = losses,
                           .source_count = MAX_SOURCES,
                           .eval_loss_count = MAX_SOURCES};
    Error error;
    File file;
    assert_ok(metrics_create(&file, "trunk", "none", 0, &error));
    assert_ok(metrics_append(&file, &metrics, &error));
    file_close(&file);
    assert_ok(metrics_create(&file, "branch", "trunk", 1, &error));
    file_close(&file);

    MetricsWalk walk = {"branch", .error = &error};
    assert_true(metrics_next(&walk));
    assert_int_equal(walk.metrics.source_count, MAX_SOURCES);
    assert_int_equal(walk.metrics.eval_loss_count, MAX_SOURCES);
    assert_string_equal(walk.metrics.sources[255].name, names[255]);
    assert_false(metrics_next(&walk));
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, data_folder_enter, data_folder_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(a_line_has_its_sources_and_their_losses),
        IN_FOLDER(the_longest_line_is_written_copied_and_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
