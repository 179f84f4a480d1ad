// Paths that are too long, and walks through a folder.
#include "base/path.h"
#include "support/check.h"
#include "support/data_folder.h"

#include <errno.h>
#include <string.h>

// A path that was cut short could name another file, which a cleanup might then remove.
static void a_path_that_is_too_long_is_left_empty(void **state) {
    (void)state;
    Error error;
    char folder[PATH_MAX] = "", path[PATH_MAX];
    memset(folder, 'a', PATH_MAX - 3);
    assert_ok(path_join(path, folder, "b", &error));
    assert_fails(path_join(path, folder, "bc", &error), STATUS_BAD_INPUT, "is too long");
    assert_string_equal(path, "");
}

static void a_walk_sees_each_entry_until_it_is_stopped(void **state) {
    (void)state;
    write_text("d/.hidden", "");
    write_text("d/inner/file", "");
    int32_t seen = 0;
    FolderWalk walk = {.folder = "d"};
    while (folder_next(&walk))
        seen += strcmp(walk.path, "d/.hidden") == 0 ? 1
                : strcmp(walk.name, "inner") == 0   ? 10
                                                    : 100;
    assert_int_equal(seen, 11);
    assert_int_equal(walk.status, STATUS_OK);

    for (walk = (FolderWalk){.folder = "d"}; folder_next(&walk); seen++)
        walk.status = STATUS_NO_MEMORY;
    assert_int_equal(seen, 12);
    assert_int_equal(walk.status, STATUS_NO_MEMORY);
    assert_int_equal(walk.cause, 0);
}

static void a_walk_says_why_a_folder_cannot_be_read(void **state) {
    (void)state;
    Error error;
    FolderWalk walk = {"absent", .error = &error};
    assert_false(folder_next(&walk));
    assert_fails(walk.status, STATUS_FAILED, "cannot read the folder absent");
    assert_int_equal(walk.cause, ENOENT);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, data_folder_enter, data_folder_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_path_that_is_too_long_is_left_empty),
        IN_FOLDER(a_walk_sees_each_entry_until_it_is_stopped),
        IN_FOLDER(a_walk_says_why_a_folder_cannot_be_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
