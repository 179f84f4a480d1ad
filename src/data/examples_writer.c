// zlib buffers the text, and compresses it if asked.
#include "data/examples_writer.h"

#include <unistd.h>
#include <zlib.h>

static void write_row(gzFile text, const RowTokens *row, const char *stamp) {
    gzputs(text, "{\"input_ids\":[");
    for (int32_t i = 0; i < row->count; i++)
        gzprintf(text, i > 0 ? ",%d" : "%d", row->ids[i]);
    gzputs(text, "],\"labels\":[");
    for (int32_t i = 0; i < row->count; i++)
        gzprintf(text, i > 0 ? ",%d" : "%d",
                 row->labels[i] == NO_TARGET ? LABEL_IGNORED : row->labels[i]);
    gzprintf(text, *stamp ? "],\"" STAMP_FIELD "\":\"%s\"}\n" : "]}\n", stamp);
}

Status examples_write(Dataset *dataset, const File *out, bool compress, const char *stamp,
                      const Progress *progress, int64_t *tokens, Error *error) {
    int descriptor = dup(out->descriptor); // gzclose closes it
    gzFile text = gzdopen(descriptor, compress ? "w" : "wT");
    if (!text) {
        error_write_errno(error, "cannot write %s", out->path);
        close(descriptor);
        return STATUS_FAILED;
    }
    int64_t rows = dataset_facts(dataset).rows;
    Status status = STATUS_OK;
    int result = Z_OK;
    for (int64_t number = 0; number < rows && status == STATUS_OK && result == Z_OK; number++) {
        RowTokens row = {0};
        status = dataset_read_tokens(dataset, number, 0, &row, error);
        write_row(text, &row, stamp);
        gzerror(text, &result);
        *tokens += row.count;
        progress_advance(progress, "writing", PROGRESS_ITEMS, number + 1, rows);
    }
    if ((gzclose(text) != Z_OK || result != Z_OK) && status == STATUS_OK)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", out->path);
    return status;
}
