// The manifest's size on many ranks, and what its reader makes of damaged and invalid text.
#include "checkpoint/folder.h"
#include "device/cpu/cpu.h"
#include "model/model.h"
#include "support/check.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    char *text;
    int64_t size;
} Text;

// GPT-2 XL's 580 weights, cut as a plan with one unit a block would cut them.
static Text print_large(int32_t ranks) {
    Error error;
    Source source;
    Graph graph = {0};
    ModelFacts facts;
    assert_ok(source_open(&source, &(SourceRequest){.name = "gpt2-xl"}, &error));
    assert_ok(model_build(&source, 0, (Tuning){0}, &graph, &facts, &error));
    PlanOptions options = {
        .training = true,
        .length = 8,
        .batch_rows = ranks,
        .ranks = ranks,
        .shard_group = ranks,
        .sharding = SHARDING_FULL,
        .wrap = WRAP_BLOCK,
        .micro_batch = 1,
        .reshard = 1,
    };
    Target target = cpu_target(1);
    Plan plan;
    assert_ok(plan_compile(&graph, &options, &target, &plan, &error));
    assert_true(plan.units.count > 48);

    Manifest manifest = {.counters.scaler.scale = 1};
    ARRAY_PUSH(&manifest.pool, &manifest.description, (SavedFile){CONFIG_FILE, {1, 2}});
    for (int32_t shard = 0; shard < plan.shards; shard++) {
        const char *name = pool_format(&manifest.pool, SHARD_PREFIX "%05d" SHARD_SUFFIX, shard);
        ARRAY_PUSH(&manifest.pool, &manifest.shards, (SavedFile){name, {GIB, ~(uint64_t)shard}});
    }
    for (int32_t i = 0; i < graph.parameters.count; i++)
        ARRAY_PUSH(&manifest.pool, &manifest.parameters,
                   parameter_as_planned(&plan, &graph.parameters.items[i]));
    Text printed;
    assert_ok(manifest_print(&manifest, &printed.text, &printed.size, &error));
    manifest_free(&manifest);
    plan_free(&plan);
    graph_free(&graph);
    source_close(&source);
    return printed;
}

static void it_grows_with_weights_plus_ranks(void **state) {
    (void)state;
    enum { RANKS = 16384, WEIGHTS = 580 };
    Error error;
    Text printed = print_large(RANKS);
    assert_in_range(printed.size, 0, 128 * RANKS + 256 * WEIGHTS);
    Manifest manifest;
    CheckpointFault fault;
    assert_ok(manifest_parse(&manifest, printed.text, printed.size, "large", &fault, &error));
    assert_int_equal(manifest.shards.count, RANKS);
    assert_int_equal(manifest.parameters.count, WEIGHTS);
    assert_int_equal(manifest.shards.items[RANKS - 1].digest.checksum, ~(uint64_t)(RANKS - 1));

    int64_t pieces = 0;
    for (int32_t i = 0; i < WEIGHTS; i++) {
        const SavedParameter *weight = &manifest.parameters.items[i];
        Range shards = saved_shards(weight, (Range){0, weight->elements});
        int64_t covered = 0;
        for (int64_t shard = shards.begin; shard < shards.end; shard++, pieces++) {
            Range piece = saved_piece(weight, shard);
            assert_true(piece.begin == covered && piece.end > covered);
            covered = piece.end;
        }
        assert_int_equal(covered, weight->elements);
    }
    assert_true(pieces > 40 * (int64_t)RANKS); // what a list of pieces would have had to hold
    manifest_free(&manifest);
    free(printed.text);
}

#define SMALL_FILE(name) "{'file': '" name "', 'bytes': 9, 'checksum': '0123456789abcdef'}"

static const char small[] =
    "{\n  'checksum': '................', 'format': 'shardline-checkpoint', 'version': 1, "
    "'steps': 5, 'updates': 4, 'optimizer': 'adamw', 'export_precision': 'bf16', 'run': {}, "
    "'loss_scaler': {'dynamic': true, 'scale': 0.5, 'clean_steps': 3, 'hopeless_steps': 1}, "
    "'description': [" SMALL_FILE(
        "config.json") "], "
                       "'shards': [" SMALL_FILE("one") ", " SMALL_FILE(
                           "two") "], "
                                  "'weights': [{'name': 'b', 'shape': [2, 3], 'frozen': false, "
                                  "'start': 2, 'stride': 4}, "
                                  "{'name': 'a', 'shape': [2], 'frozen': true, 'start': 0, "
                                  "'stride': 9}]}";

typedef struct {
    char text[1024];
    int64_t size;
} Sample;

// The small manifest with one change, and the right checksum.
static Sample sample(const char *old, const char *replacement) {
    Sample out;
    const char *place = strstr(small, old);
    assert_non_null(place);
    out.size = snprintf(out.text, sizeof out.text, "%.*s%s%s", (int)(place - small), small,
                        replacement, place + strlen(old));
    for (char *quote; (quote = strchr(out.text, '\''));)
        *quote = '"';
    manifest_seal(out.text, out.size);
    return out;
}

static void assert_refused(const Sample *text, CheckpointFault expected, const char *words) {
    Error error;
    Manifest manifest;
    CheckpointFault fault;
    assert_fails(manifest_parse(&manifest, text->text, text->size, "m", &fault, &error),
                 STATUS_BAD_INPUT, words);
    assert_int_equal(fault, expected);
    manifest_free(&manifest);
}

static void every_field_is_read_and_unknown_ones_are_ignored(void **state) {
    (void)state;
    Error error;
    Manifest manifest;
    CheckpointFault fault;
    Sample text = sample("'run': {}", "'later': [1], 'run': {'row': 7}");
    assert_ok(manifest_parse(&manifest, text.text, text.size, "m", &fault, &error));
    const LossScaler *scaler = &manifest.counters.scaler;
    assert_true(manifest.counters.steps == 5 && manifest.counters.updates == 4);
    assert_true(scaler->dynamic && scaler->scale == 0.5);
    assert_true(scaler->clean_steps == 3 && scaler->hopeless_steps == 1);
    assert_true(manifest.optimizer == OPTIMIZER_ADAMW && manifest.export_type == TYPE_BF16);
    assert_int_equal(json_integer_value(json_object_get(manifest.run, "row")), 7);
    assert_true(manifest_find(&manifest, "a")->frozen);
    assert_int_equal(saved_piece(manifest_find(&manifest, "b"), 1).begin, 2);
    assert_null(manifest_find(&manifest, "c"));
    manifest_free(&manifest);
}

static void any_flipped_bit_or_cut_is_damage(void **state) {
    (void)state;
    const Sample valid = sample("", "");
    for (int64_t at = 0; at < valid.size; at++) {
        for (int bit = 0; bit < 8; bit++) {
            Sample flipped = valid;
            flipped.text[at] = (char)(flipped.text[at] ^ 1 << bit);
            assert_refused(&flipped, FAULT_DAMAGED, "m is damaged");
        }
        Sample cut = valid;
        cut.size = at;
        assert_refused(&cut, FAULT_DAMAGED, "m is damaged");
    }
}

static void a_newer_version_is_not_damage_whatever_its_fields(void **state) {
    (void)state;
    Sample text = sample("'version': 1, 'steps': 5", "'version': 5, 'steps': 'many'");
    assert_refused(&text, FAULT_NEWER, "newer Shardline");
}

static void invalid_fields_are_named(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"shardline-checkpoint", "other", "\"format\""},
        {"'version': 1", "'version': 0", "\"version\""},
        {"'steps': 5,", "", "\"steps\" is absent"},
        {"'steps': 5", "'steps': 5, 'steps': 6", "duplicate"},
        {"'updates': 4", "'updates': 6", "\"updates\""},
        {"adamw", "lion", "\"optimizer\""},
        {"adamw", "muon", "\"optimizer\""},
        {"1, 'steps': 5, 'updates': 4, 'optimizer': 'adamw'",
         "2, 'steps': 5, 'updates': 4, 'optimizer': 'muon'", "weights.muon"},
        {"bf16", "int8", "\"export_precision\""},
        {"'run': {}", "'run': []", "\"run\""},
        {"'dynamic': true,", "", "loss_scaler.dynamic"},
        {"0.5", "0", "loss_scaler.scale"},
        {"'one'", "'../one'", "same folder"},
        {"'one'", "'..'", "same folder"},
        {"'one'", "'one\\u0000'", "NUL"},
        {"'config.json'", "''", "description.file"},
        {"'bytes': 9", "'bytes': -9", "description.bytes"},
        {"abcdef", "abcdeg", "hexadecimal"},
        {"'shards': [", "'shards': [], 'other': [", "\"shards\""},
        {"'weights': [", "'weights': [7, ", "weights.name"},
        {"'name': 'a'", "'name': 'b'", "b twice"},
        {"[2, 3]", "[2, 0]", "weights.shape"},
        {"[2, 3]", "[2, 3.0]", "weights.shape"},
        {"[2, 3]", "[4294967296, 4294967296]", "weights.shape"},
        {"[2, 3]", "[1, 1, 1, 1, 1, 1, 1, 1, 1]", "weights.shape"},
        {"'start': 2", "'start': 3", "beyond the last shard"},
        {"'start': 2", "'start': 9223372036854775807", "weights.start"},
        {"'stride': 4", "'stride': 0", "weights.stride"},
    };
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        Sample text = sample(cases[i][0], cases[i][1]);
        assert_refused(&text, FAULT_OTHER, cases[i][2]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_grows_with_weights_plus_ranks),
        cmocka_unit_test(every_field_is_read_and_unknown_ones_are_ignored),
        cmocka_unit_test(any_flipped_bit_or_cut_is_damage),
        cmocka_unit_test(a_newer_version_is_not_damage_whatever_its_fields),
        cmocka_unit_test(invalid_fields_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
