// Formats error messages.
#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

__attribute__((format(printf, 3, 0))) static void compose(Error *error, const char *tail,
                                                          const char *format, va_list arguments) {
    char head[sizeof error->message];
    char whole[2 * sizeof error->message + 2];
    vsnprintf(head, sizeof head, format, arguments);
    snprintf(whole, sizeof whole, "%s%s%s", head, tail ? ": " : "", tail ? tail : "");
    text_escape(error->message, sizeof error->message, whole);
}

void error_write(Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(error, NULL, format, arguments);
    va_end(arguments);
}

void error_write_errno(Error *error, const char *format, ...) {
    char buffer[128];
    const char *reason = strerror_r(errno, buffer, sizeof buffer);
    va_list arguments;
    va_start(arguments, format);
    compose(error, reason, format, arguments);
    va_end(arguments);
}

void error_prefix(Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(error, error->message, format, arguments);
    va_end(arguments);
}
