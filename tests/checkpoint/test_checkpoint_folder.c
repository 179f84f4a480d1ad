// Removing checkpoints and leftovers deletes what a save writes, and nothing else.
#include "checkpoint/checkpoint.h"
#include "support/check.h"
#include "support/data_folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

static void add_file(const char *folder, const char *name) {
    Error error;
    char path[PATH_MAX];
    assert_ok(path_join(path, folder, name, &error));
    write_text(path, "text");
}

// Removal reads no shard. The manifest lists a config and no tokenizer.
static void make_checkpoint(const char *folder, char version) {
    Error error;
    SavedFile config = {.name = CONFIG_FILE, .digest = {4, XXH3_64bits("text", 4)}};
    SavedFile shard = {.name = "shard-00000.safetensors"};
    SavedParameter parameter = {.name = "w", .shape = {1, {1}}, .stride = 1};
    Manifest manifest = {
        .counters.scaler.scale = 1,
        .description = {&config, 1, 1},
        .shards = {&shard, 1, 1},
        .parameters = {&parameter, 1, 1},
    };
    add_file(folder, config.name);
    add_file(folder, shard.name);
    char *text = NULL;
    int64_t size = 0;
    assert_ok(manifest_print(&manifest, &text, &size, &error));
    text[size - 1] = '\0';
    *strchr(strstr(text, "\"version\""), '1') = version;
    manifest_seal(text, size - 1);
    char path[PATH_MAX];
    assert_ok(path_join(path, folder, MANIFEST_FILE, &error));
    write_text(path, text);
    free(text);
}

static void valid_and_damaged_checkpoints_leave_nothing(void **state) {
    (void)state;
    Error error;
    make_checkpoint("all/step-1", '1');
    make_checkpoint("all/step-2", '1');
    write_text("all/step-2/" MANIFEST_FILE, "{");
    assert_ok(checkpoint_remove("all/step-1/", NULL, &error));
    assert_ok(checkpoint_remove("all/step-2", NULL, &error));
    assert_int_equal(rmdir("all"), 0);
}

static void added_files_are_kept(void **state) {
    (void)state;
    Error error;
    static const char *const added[] = {TOKENIZER_FILE, "shard-best.safetensors", "notes/a.txt"};
    make_checkpoint("step-1", '1');
    add_file("step-1.kept-1", "earlier.txt");
    for (int32_t i = 0; i < COUNT_OF(added); i++)
        add_file("step-1", added[i]);
    assert_ok(checkpoint_remove("step-1", NULL, &error));
    assert_false(path_exists("step-1"));
    assert_true(path_exists("step-1.kept-1/earlier.txt"));
    for (int32_t i = 0; i < COUNT_OF(added); i++) {
        char path[PATH_MAX];
        assert_ok(path_join(path, "step-1.kept-2", added[i], &error));
        assert_int_equal(unlink(path), 0);
    }
    assert_int_equal(rmdir("step-1.kept-2/notes"), 0);
    assert_int_equal(rmdir("step-1.kept-2"), 0);
}

static void an_edited_file_is_kept_and_so_is_a_folder_of_another_program(void **state) {
    (void)state;
    Error error;
    make_checkpoint("step-1", '1');
    write_text("step-1/" CONFIG_FILE, "edit");
    assert_ok(checkpoint_remove("step-1", NULL, &error));
    assert_true(path_exists("step-1.kept-1/" CONFIG_FILE));
    add_file("step-2", CONFIG_FILE);
    assert_fails(checkpoint_remove("step-2", NULL, &error), STATUS_BAD_INPUT, "not a folder");
    assert_true(path_exists("step-2/" CONFIG_FILE));
}

static void links_and_newer_checkpoints_are_not_removed(void **state) {
    (void)state;
    Error error;
    make_checkpoint("newer", '5');
    make_checkpoint("elsewhere", '1');
    assert_int_equal(symlink("elsewhere", "link"), 0);
    assert_int_equal(symlink("elsewhere", ".shardline-saving-link"), 0);
    assert_fails(checkpoint_remove("newer", NULL, &error), STATUS_BAD_INPUT, "newer Shardline");
    assert_fails(checkpoint_remove("link/", NULL, &error), STATUS_BAD_INPUT, "not a folder");
    assert_ok(checkpoint_sweep(".", NULL, &error));
    assert_true(path_exists("newer/shard-00000.safetensors"));
    assert_true(path_exists("link/shard-00000.safetensors"));
}

static void a_sweep_clears_only_leftovers(void **state) {
    (void)state;
    Error error;
    make_checkpoint("all/step-2", '1');
    make_checkpoint("all/.shardline-removing-step-1", '1');
    add_file("all/.shardline-saving-step-3", TOKENIZER_FILE);
    add_file("all/.shardline-saving-step-3", ".shardline-0123456789abcdef.tmp");
    assert_ok(checkpoint_sweep("all", NULL, &error));
    assert_ok(checkpoint_sweep("absent", NULL, &error));
    assert_true(path_exists("all/step-2/shard-00000.safetensors"));
    assert_int_equal(rename("all/step-2", "step-2"), 0);
    assert_int_equal(rmdir("all"), 0);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, data_folder_enter, data_folder_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(valid_and_damaged_checkpoints_leave_nothing),
        IN_FOLDER(added_files_are_kept),
        IN_FOLDER(an_edited_file_is_kept_and_so_is_a_folder_of_another_program),
        IN_FOLDER(links_and_newer_checkpoints_are_not_removed),
        IN_FOLDER(a_sweep_clears_only_leftovers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
