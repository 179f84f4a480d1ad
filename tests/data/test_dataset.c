// Which files are read and in what order, and when the token cache is reused.
#include "data/dataset.h"

#include "base/size.h"
#include "data/read/token_stream.h"
#include "support/check.h"
#include "support/data_folder.h"

#include <fcntl.h>
#include <glob.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// The stream as text, with | for the end token.
static void assert_stream(DatasetOptions options, const char *expected) {
    Error error;
    enum { LONGEST = 64 };
    options.row_length = LONGEST;
    Dataset *dataset = prepare_and_open(&options);
    RowTokens row;
    assert_ok(dataset_read_tokens(dataset, 0, 0, &row, &error));
    char text[LONGEST + 2] = {(char)row.ids[0]};
    for (int32_t i = 1; i <= dataset_facts(dataset).longest_row; i++)
        text[i] = (char)(row.labels[i] == 256 ? '|' : row.labels[i]);
    dataset_close(dataset);
    assert_string_equal(text, expected);
}

static void assert_refused(DatasetOptions options, const char *words) {
    Error error;
    assert_fails(dataset_prepare(&options, NULL, &error), STATUS_BAD_INPUT, words);
}

static void arguments_keep_their_order_and_folders_go_by_bytes(void **state) {
    (void)state;
    write_text("d/b.txt", "b");
    write_text("d/Z.md", "Z");
    write_text("d/a/10", "ten");
    write_text("d/a/9", "nine");
    write_counting_tokens("d/ab.npy", '0', 3);
    write_text("d/.hidden.txt", "no");
    write_text("d/.git/config", "no");
    write_text("[1].txt", "one");
    assert_int_equal(symlink("..", "d/a/loop"), 0);
    assert_stream(DATA("d"), "Z|ten|nine|012b|");
    assert_stream(DATA("d/*.*"), "Z|012b|");
    assert_stream(DATA("d/b.txt", "[1].txt", "d/.hidden.txt", "d/b.txt"), "b|one|no|b|");
}

static void the_run_s_own_files_are_not_data(void **state) {
    (void)state;
    write_text("a.txt", "a");
    write_text("out/notes.txt", "no");
    write_text("outer/b.txt", "b");
    assert_stream(DATA("."), "a|b|");
    assert_stream(DATA("."), "a|b|"); // now with a cache folder
    assert_stream(DATA("*/*.txt"), "b|");
    assert_stream(DATA("out/notes.txt"), "no|");
    assert_refused(DATA("out"), "choose another --out");
}

static void arguments_without_readable_files_are_refused(void **state) {
    (void)state;
    write_text("hidden/.a.txt", "a");
    write_text("mixed/a.txt", "a");
    write_text("mixed/b.XLSX", "b");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_refused(DATA("absent.txt"), "--data: cannot open absent.txt");
    assert_refused(DATA("mixed/a.txt", "*.text"), "found no files in *.text");
    assert_refused(DATA("hidden"), "found no files in hidden");
    assert_refused(DATA("mixed"), "mixed/b.XLSX: .xlsx files are not supported");
    assert_refused(DATA("pipe"), "pipe is not a regular file");
    assert_refused(DATA("mixed/a.txt", "random"), "do not mix");
}

static void only_text_needs_a_tokenizer(void **state) {
    (void)state;
    Error error;
    write_counting_tokens("a.npy", 'a', 3);
    write_text("b.txt", "b");
    DatasetOptions cases[] = {DATA("a.npy"), DATA("random"), DATA("a.npy", "b.txt")};
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        TokenizerNeed need = TOKENIZER_WANTED;
        cases[i].tokenizer.path = NULL;
        assert_ok(dataset_needs_tokenizer(&cases[i], &need, &error));
        assert_int_equal(need, i == 2 ? TOKENIZER_NEEDED : TOKENIZER_UNUSED);
    }
    assert_stream(cases[0], "abc");
    assert_refused(cases[2], "text needs a tokenizer");
}

static void the_model_s_end_token_is_the_last_resort(void **state) {
    (void)state;
    write_text("a.txt", "aa");
    write_text("model/tokenizer.json", "{\"pre_tokenizer\": {\"type\": \"ByteLevel\"}, \"model\": "
                                       "{\"vocab\": {\"a\": 65, \"z\": 90}, \"merges\": []}}");
    DatasetOptions options = DATA("a.txt");
    options.tokenizer = (TokenizerOptions){"model", .fallback_end_token = '!'};
    assert_stream(options, "AA!");
    options.tokenizer.fallback_end_token = '?';
    assert_stream(options, "AA?");
    write_text("model/tokenizer_config.json", "{\"eos_token\": \"z\"}");
    assert_stream(options, "AAZ");
    options.tokenizer.end_token = "a";
    assert_stream(options, "AA"); // the text ends with it already
}

static void count_finished(void *context, const char *task, ProgressUnit unit, int64_t done,
                           int64_t total) {
    (void)unit;
    *(int *)context += strcmp(task, "tokenising") == 0 && done == total;
}

static int times_tokenised(DatasetOptions options) {
    Error error;
    int count = 0;
    assert_ok(dataset_prepare(&options, &(Progress){&count, count_finished, NULL}, &error));
    return count;
}

static void set_time(const char *path, long nanoseconds) {
    struct timespec times[] = {{1, nanoseconds}, {1, nanoseconds}};
    assert_int_equal(utimensat(AT_FDCWD, path, times, 0), 0);
}

static void tokens_are_reused_until_a_file_changes(void **state) {
    (void)state;
    Error error;
    write_text("a.txt", "old");
    set_time("a.txt", 1);
    DatasetOptions options = DATA("a.txt");
    assert_int_equal(times_tokenised(options), 1);
    assert_int_equal(times_tokenised(DATA("./a.txt")), 0);

    write_text("a.txt", "new");
    set_time("a.txt", 1000);
    Dataset *dataset = NULL;
    assert_fails(dataset_open(&dataset, &options, &error), STATUS_BAD_INPUT, "changed after");
    assert_stream(options, "new|");
    options.vocabulary = 100;
    assert_refused(options, "has 100 tokens");
}

static void a_damaged_cache_is_rebuilt(void **state) {
    (void)state;
    write_text("a.txt", "text");
    assert_stream(DATA("a.txt"), "text|");
    glob_t cached;
    assert_int_equal(glob("cache/*", 0, NULL, &cached), 0);
    assert_int_equal(cached.gl_pathc, 2);
    for (size_t i = 0; i < cached.gl_pathc; i++) {
        write_text(cached.gl_pathv[i], "longer than an index of one file");
        assert_int_equal(times_tokenised(DATA("a.txt")), 1);
        assert_stream(DATA("a.txt"), "text|");
    }
    globfree(&cached);
}

static uint64_t fingerprint(DatasetOptions options, int32_t row_length) {
    options.row_length = row_length;
    Dataset *dataset = prepare_and_open(&options);
    uint64_t result = dataset_facts(dataset).fingerprint;
    dataset_close(dataset);
    return result;
}

static void the_fingerprint_follows_the_rows_and_not_the_files(void **state) {
    (void)state;
    write_counting_tokens("whole.npy", 0, 20);
    write_counting_tokens("a.npy", 0, 7);
    write_counting_tokens("b.npy", 7, 13);
    uint64_t whole = fingerprint(DATA("whole.npy"), 4);
    assert_int_equal(fingerprint(DATA("a.npy", "b.npy"), 4), whole);
    assert_int_not_equal(fingerprint(DATA("b.npy", "a.npy"), 4), whole);
    assert_int_not_equal(fingerprint(DATA("whole.npy"), 5), whole);
}

static void tokens_are_read_beyond_32_bit_offsets(void **state) {
    (void)state;
    Error error;
    int64_t hole = ((int64_t)1 << 32) + 5; // takes no room on disk
    NpyFile npy;
    assert_ok(npy_create(&npy, "huge.npy", 1000, &error));
    npy.count = hole;
    assert_ok(npy_append(&npy, (int32_t[]){7, 999}, 2, &error));
    assert_ok(npy_commit(&npy, &error));
    file_close(&npy.file);
    write_counting_tokens("next.npy", 40, 1);

    Pool pool = {0};
    TokenStream stream = {.vocabulary = 1000};
    assert_ok(token_stream_append(&pool, &stream, "huge.npy", 0, hole + 2, &error));
    assert_ok(token_stream_append(&pool, &stream, "next.npy", 0, 1, &error));
    int64_t ids[4];
    assert_ok(token_stream_read(&stream, hole - 1, 4, ids, &error));
    assert_memory_equal(ids, ((int64_t[]){0, 7, 999, 40}), sizeof ids);
    stream.vocabulary = 999;
    assert_fails(token_stream_read(&stream, hole, 2, ids, &error), STATUS_BAD_INPUT,
                 "huge.npy: the token at offset 4294967302 is 999");
    token_stream_close(&stream);
    pool_free(&pool);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, data_folder_enter, data_folder_leave)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(arguments_keep_their_order_and_folders_go_by_bytes),
        IN_FOLDER(the_run_s_own_files_are_not_data),
        IN_FOLDER(arguments_without_readable_files_are_refused),
        IN_FOLDER(only_text_needs_a_tokenizer),
        IN_FOLDER(the_model_s_end_token_is_the_last_resort),
        IN_FOLDER(tokens_are_reused_until_a_file_changes),
        IN_FOLDER(a_damaged_cache_is_rebuilt),
        IN_FOLDER(the_fingerprint_follows_the_rows_and_not_the_files),
        IN_FOLDER(tokens_are_read_beyond_32_bit_offsets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
