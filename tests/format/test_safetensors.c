// Writing and reading safetensors files, valid and damaged.
#include "format/safetensors_writer.h"
#include "support/check.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

static int make_folder(void **state) {
    char *folder = *state = malloc(PATH_MAX);
    const char *parent = getenv("TMPDIR");
    snprintf(folder, PATH_MAX, "%s/shardline-test-XXXXXX", parent ? parent : "/tmp");
    return mkdtemp(folder) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts;
    (void)kind;
    (void)walk;
    return remove(path);
}

static int remove_folder(void **state) {
    int result = nftw(*state, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

// Small whole numbers, which every type holds exactly.
static float pattern(int32_t tensor, int64_t element) {
    return (float)((element * 7 + tensor) % 251 - 125);
}

static Status read_pattern(void *scale, int32_t tensor, Range elements, float *out, Error *error) {
    (void)error;
    assert_in_range(range_size(elements), 1, TENSORS_CHUNK);
    for (int64_t i = elements.begin; i < elements.end; i++)
        out[i - elements.begin] = *(float *)scale * pattern(tensor, i);
    return STATUS_OK;
}

static const NamedShape shapes[] = {
    {"small", {1, {3}}}, {"large", {2, {1031, 1021}}}, {"a", {2, {5, 7}}}, {"b", {1, {1}}}};

static Status write_pattern(const char *folder, DataType type, float scale, Error *error) {
    TensorStream stream = {.tensors = shapes,
                           .count = COUNT_OF(shapes),
                           .type = type,
                           .read = read_pattern,
                           .context = &scale};
    json_t *checksums = json_object();
    Status status = tensors_write_folder(&stream, folder, KIB, checksums, error);
    json_decref(checksums);
    return status;
}

static void any_range_reads_back_in_every_type(void **state) {
    Error error;
    Dice dice = {.seed = 1};
    enum { MOST = 40000 };
    static float values[MOST];
    for (DataType type = TYPE_FP32; type <= TYPE_FP16; type++) {
        assert_ok(write_pattern(*state, type, 1, &error));
        TensorFiles set = {0};
        assert_ok(tensors_open_folder(&set, *state, &error));
        assert_int_equal(set.files.count, 3);
        for (int32_t draw = 0; draw < 40; draw++) {
            int32_t index = draw % COUNT_OF(shapes);
            const StoredTensor *tensor = tensors_find(&set, shapes[index].name);
            assert_int_equal(tensor->type, type);
            int64_t end = draw < COUNT_OF(shapes)
                              ? tensor->elements
                              : dice_between(&dice, 0, (int32_t)tensor->elements);
            Range range = {size_max(0, end - dice_between(&dice, 0, MOST)), end};
            assert_ok(tensors_read(&set, tensor, range, values, &error));
            for (int64_t i = range.begin; i < range.end; i++)
                assert_true(values[i - range.begin] == pattern(index, i));
        }
        assert_fails(tensors_read(&set, tensors_find(&set, "b"), (Range){0, 2}, values, &error),
                     STATUS_FAILED, "cannot read elements");
        tensors_close(&set);
    }
}

static void values_that_a_type_cannot_hold_are_refused(void **state) {
    Error error;
    assert_ok(write_pattern(*state, TYPE_FP16, 524, &error)); // 125 × 524 rounds to 65504
    assert_fails(write_pattern(*state, TYPE_FP16, 525, &error), STATUS_FAILED,
                 "small holds -65625, which is too large for fp16");
    assert_ok(write_pattern(*state, TYPE_BF16, 525, &error));
    assert_fails(write_pattern(*state, TYPE_FP32, 1e38F, &error), STATUS_FAILED, "holds -inf");
}

typedef struct {
    char bytes[512];
    int64_t size;
} Image;

// Headers are written with ' for ", to be legible.
static Image make_image(const char *header, int64_t data_size) {
    int64_t length = (int64_t)strlen(header);
    Image image = {.size = 8 + length + data_size};
    memcpy(image.bytes, &length, sizeof length);
    for (int64_t i = 0; i < length; i++)
        image.bytes[8 + i] = header[i] == '\'' ? '"' : header[i];
    return image;
}

// Also reads every tensor, so that the sanitizers see where an accepted header leads.
static Status open_image(const char *folder, const Image *image, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, "x.safetensors", error));
    FILE *file = fopen(path, "wb");
    assert_int_equal(fwrite(image->bytes, 1, (size_t)image->size, file), image->size);
    fclose(file);
    TensorFiles set = {0};
    Status status = tensors_open_file(&set, path, error);
    for (int32_t i = 0; status == STATUS_OK && i < set.tensors.count; i++) {
        const StoredTensor *tensor = &set.tensors.items[i];
        float values[sizeof image->bytes];
        if (tensor->readable)
            assert_int_equal(
                tensors_read(&set, tensor, (Range){0, tensor->elements}, values, error), STATUS_OK);
    }
    tensors_close(&set);
    return status;
}

#define ENTRY(name, shape, offsets)                                                                \
    "'" name "':{'dtype':'F32','shape':[" shape "],'data_offsets':[" offsets "]}"

static void damaged_headers_are_refused(void **state) {
    static const struct {
        const char *header;
        int64_t data_size;
        const char *words;
    } cases[] = {
        {"{" ENTRY("a", "2", "0,8") "}", 7, "is cut off"},
        {"{" ENTRY("a", "2", "0,8") "}", 9, "1 bytes follow"},
        {"{" ENTRY("a", "2", "4,12") "}", 12, "a does not begin"},
        {"{" ENTRY("a", "2", "0,8") "," ENTRY("b", "2", "4,12") "}", 12, "b does not begin"},
        {"{" ENTRY("a", "2", "0,8") "," ENTRY("a", "2", "8,16") "}", 16, "duplicate"},
        {"{" ENTRY("a", "3", "0,8") "}", 8, "does not fit its shape"},
        {"{" ENTRY("a", "-2", "0,8") "}", 8, "no valid shape"},
        {"{" ENTRY("a", "4294967296,4294967296", "0,0") "}", 0, "impossibly large"},
        {"{" ENTRY("a", "4611686018427387904", "0,0") "}", 0, "does not fit its shape"},
        {"{" ENTRY("a", "2", "8,0") "}", 8, "no valid data_offsets"},
        {"{'a':3}", 0, "no dtype"},
        {"[1, 2]", 0, "not a safetensors file"},
    };
    Error error;
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        Image image = make_image(cases[i].header, cases[i].data_size);
        assert_fails(open_image(*state, &image, &error), STATUS_BAD_INPUT, cases[i].words);
    }
    Image pointer = {"version https://git-lfs.github.com/spec/v1\n", 43};
    assert_fails(open_image(*state, &pointer, &error), STATUS_BAD_INPUT, "git lfs pull");
}

static void no_cut_or_changed_byte_leads_outside_the_file(void **state) {
    Error error;
    Dice dice = {.seed = 2};
    const Image valid =
        make_image("{" ENTRY("scalar", "", "24,28") "," ENTRY("empty", "0", "24,24") "," ENTRY(
                       "matrix", "2,3", "0,24") "}",
                   28);
    assert_ok(open_image(*state, &valid, &error));
    for (int64_t at = 0; at < valid.size; at++) {
        Image image = valid;
        image.bytes[at] = (char)dice_between(&dice, '0', '9');
        assert_in_range(open_image(*state, &image, &error), STATUS_OK, STATUS_BAD_INPUT);
        image = valid;
        image.size = at;
        assert_fails(open_image(*state, &image, &error), STATUS_BAD_INPUT, "cut off");
    }
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_folder, remove_folder)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(any_range_reads_back_in_every_type),
        IN_FOLDER(values_that_a_type_cannot_hold_are_refused),
        IN_FOLDER(damaged_headers_are_refused),
        IN_FOLDER(no_cut_or_changed_byte_leads_outside_the_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
