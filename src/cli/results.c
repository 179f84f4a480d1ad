// A full disk or a closed pipe shows only when the stream is flushed.
#include "cli/results.h"

Status result_flush(Error *error) {
    if (fflush(stdout) != 0 || ferror(stdout))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write the result");
    return STATUS_OK;
}

Status result_print_json(json_t *object, Error *error) {
    if (!object)
        return FAIL_NO_MEMORY(error);
    int failed = json_dumpf(object, stdout, JSON_INDENT(2));
    json_decref(object);
    putchar('\n');
    return failed ? FAIL_ERRNO(error, STATUS_FAILED, "cannot write the result")
                  : result_flush(error);
}
