// Reads safetensors, which has no C library. A file is an 8-byte length, a JSON header of that
// length, and the tensors' bytes end to end. Nothing in the header is trusted until it is checked
// against the file's size.
#include "format/safetensors.h"

#include "base/text.h"
#include "format/json.h"

#include <inttypes.h>
#include <stdlib.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read without swapping bytes");

enum { MAX_HEADER = 100000000, MAX_FILES = 4096, CONVERT_CHUNK = 16384 };

const char *tensors_dtype(DataType type) {
    return type == TYPE_FP32 ? "F32" : type == TYPE_BF16 ? "BF16" : "F16";
}

// Reads an array of at most `most` sizes, and returns how many; -1 for anything else.
static int32_t read_sizes(const json_t *array, int64_t *sizes, size_t most) {
    if (!json_is_array(array) || json_array_size(array) > most)
        return -1;
    for (size_t i = 0; i < json_array_size(array); i++) {
        sizes[i] = json_integer_value(json_array_get(array, i));
        if (!json_is_integer(json_array_get(array, i)) || sizes[i] < 0)
            return -1;
    }
    return (int32_t)json_array_size(array);
}

// Returns what is wrong with the entry, or NULL. Its bytes still count from the header's end.
static const char *read_entry(const json_t *entry, StoredTensor *tensor) {
    tensor->dtype = json_text(entry, "dtype");
    if (!tensor->dtype)
        return "has no dtype";
    for (DataType type = TYPE_FP32; type <= TYPE_FP16; type++) {
        if (strcmp(tensor->dtype, tensors_dtype(type)) == 0) {
            tensor->readable = true;
            tensor->type = type;
        }
    }
    Shape *shape = &tensor->shape;
    shape->rank = read_sizes(json_object_get(entry, "shape"), shape->sizes, SHAPE_MAX_RANK);
    if (shape->rank < 0)
        return "has no valid shape";
    tensor->elements = 1;
    for (int32_t axis = 0; axis < shape->rank; axis++)
        if (!size_multiply(tensor->elements, shape->sizes[axis], &tensor->elements))
            return "has an impossibly large shape";
    int64_t ends[2] = {0};
    if (read_sizes(json_object_get(entry, "data_offsets"), ends, 2) != 2 || ends[0] > ends[1])
        return "has no valid data_offsets";
    tensor->bytes = (Range){ends[0], ends[1]};
    int64_t size = 0;
    if (tensor->readable && (!size_multiply(tensor->elements, type_size(tensor->type), &size) ||
                             size != range_size(tensor->bytes)))
        return "has a number of bytes that does not fit its shape";
    return NULL;
}

static int compare_places(const void *first, const void *second) {
    Range a = ((const StoredTensor *)first)->bytes;
    Range b = ((const StoredTensor *)second)->bytes;
    if (a.begin != b.begin)
        return a.begin < b.begin ? -1 : 1;
    return (a.end > b.end) - (a.end < b.end);
}

static int compare_names(const void *first, const void *second) {
    return strcmp(((const StoredTensor *)first)->name, ((const StoredTensor *)second)->name);
}

// The file's tensors, those from `first` on, must cover the bytes from `start` exactly.
static Status place_tensors(TensorFiles *set, int32_t first, const File *file, int64_t start,
                            Error *error) {
    if (set->tensors.count > first)
        qsort(set->tensors.items + first, (size_t)(set->tensors.count - first),
              sizeof(StoredTensor), compare_places);
    int64_t covered = 0;
    for (int32_t i = first; i < set->tensors.count; i++) {
        StoredTensor *tensor = &set->tensors.items[i];
        if (tensor->bytes.begin != covered)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s is damaged: tensor %s does not begin where the one before it ends",
                        file->path, tensor->name);
        covered = tensor->bytes.end;
        if (covered > file->size - start)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s is cut off: its %" PRId64
                        " bytes end within tensor %s; download or copy it again",
                        file->path, file->size, tensor->name);
        tensor->bytes = range_shift(tensor->bytes, start);
    }
    if (start + covered < file->size)
        return FAIL(error, STATUS_BAD_INPUT, "%s is damaged: %" PRId64 " bytes follow its tensors",
                    file->path, file->size - start - covered);
    return STATUS_OK;
}

static Status add_tensors(TensorFiles *set, const File *file, json_t *header, Error *error) {
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        StoredTensor tensor = {.file = set->files.count - 1};
        const char *fault = read_entry(entry, &tensor);
        if (fault)
            return FAIL(error, STATUS_BAD_INPUT, "%s is damaged: tensor %s %s", file->path, name,
                        fault);
        tensor.name = pool_copy_text(&set->pool, name);
        tensor.dtype = pool_copy_text(&set->pool, tensor.dtype);
        ARRAY_PUSH(&set->pool, &set->tensors, tensor);
        TRY(POOL_STATUS(&set->pool, error));
    }
    return STATUS_OK;
}

static Status read_header_size(const File *file, int64_t *size, Error *error) {
    char opening[sizeof *size + 1];
    TRY(file_read(file, 0, opening, sizeof opening, error));
    memcpy(size, opening, sizeof *size);
    if (memcmp(opening, "version h", sizeof opening) == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
                    file->path);
    if (opening[sizeof *size] != '{' || *size < 2)
        return FAIL(error, STATUS_BAD_INPUT, "%s is not a safetensors file", file->path);
    if (*size > MAX_HEADER)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is not a safetensors file, or its header exceeds the limit of %d bytes",
                    file->path, MAX_HEADER);
    if (*size > file->size - (int64_t)sizeof *size)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is cut off within its header; download or copy it again", file->path);
    return STATUS_OK;
}

static Status read_header(TensorFiles *set, const File *file, Error *error) {
    int64_t size = 0;
    TRY(read_header_size(file, &size, error));
    char *text = pool_allocate(&set->pool, size, 1);
    if (!text)
        return FAIL_NO_MEMORY(error);
    TRY(file_read(file, sizeof size, text, size, error));
    json_t *header = NULL;
    Status status = json_parse(text, size, "its header", JSON_REJECT_DUPLICATES, &header, error);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "%s is damaged", file->path);
    TRY(status);
    pool_release(&set->pool, text);
    int32_t first = set->tensors.count;
    status = add_tensors(set, file, header, error);
    json_decref(header);
    TRY(status);
    return place_tensors(set, first, file, (int64_t)sizeof size + size, error);
}

static Status add_file(TensorFiles *set, const char *path, Error *error) {
    if (!ARRAY_PUSH(&set->pool, &set->files, (File){0}))
        return FAIL_NO_MEMORY(error);
    File *file = &set->files.items[set->files.count - 1];
    TRY(file_open(file, path, error));
    return read_header(set, file, error);
}

static Status sort_by_name(TensorFiles *set, Error *error) {
    StoredTensor *tensors = set->tensors.items;
    if (set->tensors.count > 0)
        qsort(tensors, (size_t)set->tensors.count, sizeof *tensors, compare_names);
    for (int32_t i = 1; i < set->tensors.count; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return FAIL(error, STATUS_BAD_INPUT, "tensor %s is in both %s and %s", tensors[i].name,
                        tensors_path(set, &tensors[i - 1]), tensors_path(set, &tensors[i]));
    return STATUS_OK;
}

Status tensors_open_file(TensorFiles *set, const char *path, Error *error) {
    TRY(add_file(set, path, error));
    return sort_by_name(set, error);
}

static Status list_files(Pool *pool, const char *path, json_t *map, json_t *seen, Names *names,
                         Error *error) {
    if (json_object_size(map) == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s has no \"weight_map\" of tensors to files", path);
    const char *tensor = NULL;
    json_t *value = NULL;
    json_object_foreach(map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || !path_is_component(name) || !text_ends_with(name, ".safetensors"))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s: the file of tensor %s must be a .safetensors file in the same folder",
                        path, tensor);
        if (json_object_get(seen, name))
            continue;
        if (json_object_size(seen) == MAX_FILES)
            return FAIL(error, STATUS_BAD_INPUT, "%s names more than the limit of %d files", path,
                        MAX_FILES);
        TRY(json_put(seen, name, json_null(), error));
        ARRAY_PUSH(pool, names, pool_copy_text(pool, name));
        TRY(POOL_STATUS(pool, error));
    }
    return STATUS_OK;
}

Status tensors_read_index(Pool *pool, const char *path, Names *names, Error *error) {
    json_t *index = NULL;
    TRY(json_read_object(path, MAX_HEADER, &index, error));
    json_t *seen = json_object();
    Status status =
        list_files(pool, path, json_object_get(index, "weight_map"), seen, names, error);
    json_decref(seen);
    json_decref(index);
    return status;
}

// Like transformers, prefers the single file where both are present.
Status tensors_open_folder(TensorFiles *set, const char *folder, Error *error) {
    char path[PATH_MAX];
    char index[PATH_MAX];
    TRY(path_join(path, folder, TENSORS_FILE, error));
    TRY(path_join(index, folder, TENSORS_INDEX, error));
    if (path_exists(path) || !path_exists(index))
        return tensors_open_file(set, path, error);
    Names names = {0};
    TRY(tensors_read_index(&set->pool, index, &names, error));
    for (int32_t i = 0; i < names.count; i++) {
        TRY(path_join(path, folder, names.items[i], error));
        TRY(add_file(set, path, error));
    }
    return sort_by_name(set, error);
}

void tensors_close(TensorFiles *set) {
    for (int32_t i = 0; i < set->files.count; i++)
        file_close(&set->files.items[i]);
    pool_free(&set->pool);
    *set = (TensorFiles){0};
}

const StoredTensor *tensors_find(const TensorFiles *set, const char *name) {
    StoredTensor key = {.name = name};
    if (set->tensors.count == 0)
        return NULL;
    return bsearch(&key, set->tensors.items, (size_t)set->tensors.count, sizeof key, compare_names);
}

const char *tensors_path(const TensorFiles *set, const StoredTensor *tensor) {
    return set->files.items[tensor->file].path;
}

Status tensors_read(const TensorFiles *set, const StoredTensor *tensor, Range elements, float *out,
                    Error *error) {
    if (!tensor->readable || elements.begin < 0 || elements.end < elements.begin ||
        elements.end > tensor->elements)
        return FAIL(error, STATUS_FAILED, "cannot read elements %" PRId64 " to %" PRId64 " of %s",
                    elements.begin, elements.end, tensor->name);
    const File *file = &set->files.items[tensor->file];
    int64_t width = type_size(tensor->type);
    int64_t start = tensor->bytes.begin + elements.begin * width;
    if (tensor->type == TYPE_FP32)
        return file_read(file, start, out, range_size(elements) * width, error);
    uint16_t stored[CONVERT_CHUNK];
    for (int64_t done = 0; done < range_size(elements); done += CONVERT_CHUNK) {
        int64_t count = size_min(CONVERT_CHUNK, range_size(elements) - done);
        TRY(file_read(file, start + done * width, stored, count * width, error));
        floats_from_stored(out + done, stored, tensor->type, count);
    }
    return STATUS_OK;
}
