// Shapes fix every offset, so each header is written first and the values stream in behind it.
#include "format/safetensors_writer.h"

#include "base/rounding.h"

#include <math.h>
#include <stdio.h>
#define XXH_INLINE_ALL // so that a hash's state needs no allocation
#include <xxhash.h>

enum { HEADER_ALIGNMENT = 8 };

// Writes one file.
typedef struct {
    XXH3_state_t checksum;
    const TensorStream *stream;
    Pool pool;
    File *file;
    float *values;          // a chunk
    uint16_t *rounded;      // the same in a 16-bit type
    int64_t written, total; // of the whole stream's bytes
    int64_t dropped;
} Writer;

static DataType tensor_type(const TensorStream *stream, int32_t tensor) {
    return stream->types ? stream->types[tensor] : stream->type;
}

static const StoredTensor *original_of(const TensorStream *stream, int32_t tensor) {
    return stream->copied ? tensors_find(stream->copied, stream->tensors[tensor].name) : NULL;
}

static int64_t tensor_bytes(const TensorStream *stream, int32_t tensor) {
    const StoredTensor *original = original_of(stream, tensor);
    if (original)
        return range_size(original->bytes);
    const Shape *shape = &stream->tensors[tensor].shape;
    int64_t bytes = type_size(tensor_type(stream, tensor));
    for (int32_t axis = 0; axis < shape->rank; axis++)
        bytes *= shape->sizes[axis];
    return bytes;
}

static int64_t bytes_before(const TensorStream *stream, int32_t end) {
    int64_t bytes = 0;
    for (int32_t tensor = 0; tensor < end; tensor++)
        bytes += tensor_bytes(stream, tensor);
    return bytes;
}

static json_t *shape_to_json(const Shape *shape) {
    json_t *sizes = json_array();
    for (int32_t axis = 0; axis < shape->rank; axis++)
        sizes = json_with_item(sizes, json_integer(shape->sizes[axis]));
    return sizes;
}

// transformers refuses a file that does not declare the format "pt".
static json_t *make_header(const TensorStream *stream, int32_t first, int32_t end) {
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    json_int_t offset = 0;
    for (int32_t tensor = first; tensor < end; tensor++) {
        json_int_t next = offset + tensor_bytes(stream, tensor);
        const StoredTensor *original = original_of(stream, tensor);
        const char *dtype = original ? original->dtype : tensors_dtype(tensor_type(stream, tensor));
        json_t *entry =
            json_pack("{sssos[II]}", "dtype", dtype, "shape",
                      shape_to_json(&stream->tensors[tensor].shape), "data_offsets", offset, next);
        header = json_with_member(header, stream->tensors[tensor].name, entry);
        offset = next;
    }
    return header;
}

static Status append(Writer *writer, const void *data, int64_t bytes, Error *error) {
    XXH3_64bits_update(&writer->checksum, data, (size_t)bytes);
    return file_append(writer->file, data, bytes, error);
}

static Status write_header(Writer *writer, int32_t first, int32_t end, Error *error) {
    json_t *header = make_header(writer->stream, first, end);
    size_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    int64_t size = round_up((int64_t)length, HEADER_ALIGNMENT);
    char *text = length ? pool_allocate(&writer->pool, size, 1) : NULL;
    if (text) {
        memset(text, ' ', (size_t)size);
        length = json_dumpb(header, text, length, JSON_COMPACT);
    }
    json_decref(header);
    if (!text || length == 0)
        return FAIL_NO_MEMORY(error);
    TRY(append(writer, &size, sizeof size, error));
    return append(writer, text, size, error);
}

static Status check_values(const Writer *writer, int32_t tensor, int64_t count, Error *error) {
    // These are the least magnitudes that round to infinity.
    static const float limits[] = {
        [TYPE_FP32] = INFINITY, [TYPE_BF16] = 0x1.ffp127F, [TYPE_FP16] = 65520.0F};
    const char *name = writer->stream->tensors[tensor].name;
    DataType type = tensor_type(writer->stream, tensor);
    float limit = limits[type];
    int32_t beyond = 0; // without a branch, so that this loop is vectorised
    for (int64_t i = 0; i < count; i++)
        beyond |= !(fabsf(writer->values[i]) < limit);
    for (int64_t i = 0; beyond && i < count; i++) {
        float value = writer->values[i];
        if (fabsf(value) < limit)
            continue;
        if (!isfinite(value))
            return FAIL(error, STATUS_FAILED, "%s holds %g, so the model is not worth saving", name,
                        (double)value);
        return FAIL(error, STATUS_FAILED,
                    "%s holds %g, which is too large for %s; use --export-precision fp32", name,
                    (double)value, type_name(type));
    }
    return STATUS_OK;
}

static Status append_values(Writer *writer, const void *values, int64_t bytes, Error *error) {
    const TensorStream *stream = writer->stream;
    TRY(append(writer, values, bytes, error));
    if (stream->uncached)
        TRY(file_drop_behind(writer->file, &writer->dropped, error));
    writer->written += bytes;
    progress_advance(stream->progress, stream->task, PROGRESS_BYTES, writer->written,
                     writer->total);
    return STATUS_OK;
}

static Status copy_tensor(Writer *writer, const StoredTensor *original, Error *error) {
    const File *from = &writer->stream->copied->files.items[original->file];
    for (int64_t at = original->bytes.begin; at < original->bytes.end; at += TENSORS_CHUNK) {
        int64_t bytes = size_min(TENSORS_CHUNK, original->bytes.end - at);
        TRY(file_read(from, at, writer->values, bytes, error));
        TRY(append_values(writer, writer->values, bytes, error));
    }
    return STATUS_OK;
}

static Status write_tensor(Writer *writer, int32_t tensor, Error *error) {
    const TensorStream *stream = writer->stream;
    const StoredTensor *original = original_of(stream, tensor);
    if (original)
        return copy_tensor(writer, original, error);
    DataType type = tensor_type(stream, tensor);
    int64_t elements = tensor_bytes(stream, tensor) / type_size(type);
    for (int64_t begin = 0; begin < elements; begin += TENSORS_CHUNK) {
        int64_t count = size_min(TENSORS_CHUNK, elements - begin);
        int64_t bytes = count * type_size(type);
        Range range = {begin, begin + count};
        TRY(stream->read(stream->context, tensor, range, writer->values, error));
        TRY(check_values(writer, tensor, count, error));
        if (type != TYPE_FP32)
            round_weights(writer->rounded, writer->values, type, stream->tensors[tensor].name,
                          range);
        const void *stored = type == TYPE_FP32 ? (void *)writer->values : writer->rounded;
        TRY(append_values(writer, stored, bytes, error));
    }
    return STATUS_OK;
}

static Status write_tensors(const TensorStream *stream, File *file, int32_t first, int32_t end,
                            Digest *digest, Error *error) {
    Writer writer = {.stream = stream, .file = file, .written = bytes_before(stream, first)};
    writer.total = bytes_before(stream, stream->count);
    XXH3_64bits_reset(&writer.checksum);
    writer.values = POOL_NEW(&writer.pool, float, TENSORS_CHUNK);
    writer.rounded = POOL_NEW(&writer.pool, uint16_t, TENSORS_CHUNK);
    Status status =
        writer.pool.failed ? FAIL_NO_MEMORY(error) : write_header(&writer, first, end, error);
    for (int32_t tensor = first; tensor < end && status == STATUS_OK; tensor++)
        status = write_tensor(&writer, tensor, error);
    pool_free(&writer.pool);
    *digest = (Digest){file->size, XXH3_64bits_digest(&writer.checksum)};
    return status;
}

static Status write_file(const TensorStream *stream, const char *path, int32_t first, int32_t end,
                         Digest *digest, Error *error) {
    File file;
    TRY(file_create(&file, path, error));
    return file_finish(&file, write_tensors(stream, &file, first, end, digest, error), error);
}

Status tensors_write_into(const TensorStream *stream, File *file, Digest *digest, Error *error) {
    return write_tensors(stream, file, 0, stream->count, digest, error);
}

Status tensors_write_file(const TensorStream *stream, const char *path, Digest *digest,
                          Error *error) {
    return write_file(stream, path, 0, stream->count, digest, error);
}

// Returns the tensor after the last of a file that begins with `first`.
static int32_t file_end(const TensorStream *stream, int32_t first, int64_t limit) {
    int32_t end = first;
    for (int64_t bytes = 0; end < stream->count; end++) {
        bytes += tensor_bytes(stream, end);
        if (bytes > limit && end > first)
            break;
    }
    return end;
}

static Status write_files(const TensorStream *stream, const char *folder, int64_t limit,
                          json_t *index, json_t *checksums, Error *error) {
    json_t *weight_map = json_object_get(index, "weight_map");
    int32_t files = 1;
    for (int32_t end = file_end(stream, 0, limit); end < stream->count; files++)
        end = file_end(stream, end, limit);
    for (int32_t number = 1, first = 0; number <= files; number++) {
        int32_t end = file_end(stream, first, limit);
        char name[64] = TENSORS_FILE, path[PATH_MAX];
        if (files > 1)
            snprintf(name, sizeof name, "model-%05d-of-%05d.safetensors", number, files);
        Digest digest;
        TRY(path_join(path, folder, name, error));
        TRY(write_file(stream, path, first, end, &digest, error));
        TRY(json_put(checksums, name, json_hash(digest.checksum), error));
        for (; first < end; first++)
            TRY(json_put(weight_map, stream->tensors[first].name, json_string(name), error));
    }
    return files > 1 ? json_write_into(folder, TENSORS_INDEX, index, error) : STATUS_OK;
}

Status tensors_write_folder(const TensorStream *stream, const char *folder, int64_t file_limit,
                            json_t *checksums, Error *error) {
    json_int_t total = bytes_before(stream, stream->count);
    json_t *index = json_pack("{s{sI} s{}}", "metadata", "total_size", total, "weight_map");
    Status status = index ? write_files(stream, folder, file_limit, index, checksums, error)
                          : FAIL_NO_MEMORY(error);
    json_decref(index);
    return status;
}
