// Tells the formats of data files apart by their names.
#pragma once

#include "base/error.h"

#include <stdbool.h>

typedef enum {
    DATA_TEXT,
    DATA_NPY,
    DATA_BIN,
    DATA_JSON,
    DATA_CSV,
    DATA_TSV,
    DATA_PARQUET,
    DATA_ARROW,
} DataFormat;

// Refuses a format that is not supported, and says how to convert it.
Status data_format_find(const char *path, DataFormat *format, Error *error);

const char *data_format_name(DataFormat format); // as --data-format spells it, or the extension

// Whether the extension, beneath any of compression, is among these words, which spaces separate.
bool data_path_has_extension(const char *path, const char *extensions);
bool data_path_is_compressed(const char *path); // by its name; the readers go by the contents

static inline bool data_format_holds_tokens(DataFormat format) {
    return format == DATA_NPY || format == DATA_BIN;
}

// The Python helper reads these.
static inline bool data_format_is_columnar(DataFormat format) {
    return format == DATA_PARQUET || format == DATA_ARROW;
}

// These hold rows, which are examples unless --stream is on. The rest are text or tokens.
static inline bool data_format_holds_examples(DataFormat format) {
    return format == DATA_JSON || format == DATA_CSV || format == DATA_TSV ||
           data_format_is_columnar(format);
}
