// Any JSON, which the scan before Jansson's parser must not change.
#include "format/json.h"
#include "fuzzing.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data;
    size_t flags = size % 2 ? JSON_ALLOW_NUL : JSON_REJECT_DUPLICATES;
    json_t *ours = NULL;
    Error error = {""};
    bool valid = accepted(json_parse(text, (int64_t)size, "it", flags, &ours, &error), &error);
    json_error_t fault;
    json_t *theirs = json_loadb(text, size, flags | JSON_DECODE_ANY, &fault);
    // We take a byte-order mark and huge integers, and have limits. Jansson skips some NUL bytes.
    bool may_differ = theirs ? strstr(error.message, "levels deep") || memchr(text, 0, size)
                             : (size > 0 && *data == 0xef) ||
                                   json_error_code(&fault) == json_error_numeric_overflow;
    require(may_differ || (valid ? json_equal(ours, theirs) : !theirs), "Jansson agrees");
    json_decref(ours);
    json_decref(theirs);
    return 0;
}
