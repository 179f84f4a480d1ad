// Writes examples, and reads them back without trusting the disk.
#include "data/cache/example_file.h"

#include "data/read/records.h"
#include "graph/step.h"

static Status damaged(const File *file, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT, "%s is damaged; delete it, and it will be made again",
                file->path);
}

Status example_file_create(File *file, const char *path, Error *error) {
    TRY(file_create_nameless(file, path, error));
    file->size = FIRST_EXAMPLE_OFFSET;
    return STATUS_OK;
}

Status example_file_commit(File *file, const ExampleOrigins *origins, Error *error) {
    TRY(file_write(file, sizeof file->size, origins, sizeof *origins, error));
    TRY(file_write(file, 0, &file->size, sizeof file->size, error));
    return file_commit(file, error);
}

Status example_file_open(File *file, const char *path, ExampleOrigins *origins, Error *error) {
    int64_t size = 0;
    TRY(file_open(file, path, error));
    TRY(file_read(file, 0, &size, sizeof size, error));
    TRY(size == file->size ? STATUS_OK : damaged(file, error));
    return file_read(file, sizeof size, origins, sizeof *origins, error);
}

bool example_serialise(Pool *pool, Bytes *examples, const ExampleHeader *header, const int32_t *ids,
                       const int32_t *labels, const Label *class) {
    int64_t size = header->count * (int64_t)sizeof *ids;
    return bytes_append(pool, examples, header, sizeof *header) &&
           bytes_append(pool, examples, ids, size) &&
           (!(header->flags & EXAMPLE_HAS_LABELS) || bytes_append(pool, examples, labels, size)) &&
           (!(header->flags & EXAMPLE_HAS_CLASS) ||
            bytes_append(pool, examples, class, sizeof *class));
}

Status example_read_header(const File *file, int64_t offset, ExampleHeader *header, Error *error) {
    TRY(file_read(file, offset, header, sizeof *header, error));
    bool valid = header->count >= 0 && example_size(header) <= file->size - offset;
    return valid ? STATUS_OK : damaged(file, error);
}

Status example_read_class(const File *file, int64_t offset, const ExampleHeader *header,
                          Label *class, Error *error) {
    TRY(header->flags & EXAMPLE_HAS_CLASS ? STATUS_OK : damaged(file, error));
    TRY(file_read(file, offset + example_size(header) - (int64_t)sizeof *class, class,
                  sizeof *class, error));
    return label_is_valid(class) ? STATUS_OK : damaged(file, error);
}

Status example_read(const File *file, int64_t offset, const ExampleHeader *header, Range stretch,
                    const ExampleBuffer *buffer, Error *error) {
    int32_t *ids = buffer->ids;
    int32_t *labels = buffer->labels;
    int64_t width = sizeof *ids;
    int64_t count = range_size(stretch);
    bool has_labels = header->flags & EXAMPLE_HAS_LABELS;
    if (stretch.begin < 0 || stretch.end > header->count)
        return damaged(file, error);
    offset += (int64_t)sizeof *header + stretch.begin * width;
    TRY(file_read(file, offset, ids, count * width, error));
    if (has_labels)
        TRY(file_read(file, offset + header->count * width, labels, count * width, error));
    for (int32_t i = 0; i < count; i++) {
        if (!has_labels)
            labels[i] = stretch.begin + i < header->prompt_size ? LABEL_IGNORED : ids[i];
        if (i == 0 || labels[i] == LABEL_IGNORED)
            labels[i] = NO_TARGET;
        if (ids[i] < 0 || ids[i] >= buffer->vocabulary || labels[i] < NO_TARGET ||
            labels[i] >= buffer->vocabulary)
            return damaged(file, error);
    }
    return STATUS_OK;
}
