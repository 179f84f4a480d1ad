// How every function reports failure: it returns a status and fills a one-line message.
#pragma once

typedef enum {
    STATUS_OK,
    STATUS_BAD_INPUT, // the user's options or files are at fault
    STATUS_FAILED,    // the system or the run is
    STATUS_NO_MEMORY,
} Status;

typedef struct {
    char message[1024];
} Error;

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// These escape control characters, so a message may quote anything from a file.
void error_write(Error *error, const char *format, ...) PRINTF_LIKE(2);
void error_write_errno(Error *error, const char *format, ...) PRINTF_LIKE(2); // adds ": <errno>"
void error_prefix(Error *error, const char *format, ...) PRINTF_LIKE(2);      // "<prefix>: <old>"

// These are macros, so that compilers and analysers see which status comes back.
#define FAIL(error, status, ...) (error_write(error, __VA_ARGS__), (Status)(status))
#define FAIL_ERRNO(error, status, ...) (error_write_errno(error, __VA_ARGS__), (Status)(status))
#define FAIL_NO_MEMORY(error) FAIL(error, STATUS_NO_MEMORY, "out of memory")

#define IGNORED_ERROR (&(Error){0}) // for a call whose message nobody will read

#define TRY(call)                                                                                  \
    do {                                                                                           \
        Status tried = (call);                                                                     \
        if (tried != STATUS_OK)                                                                    \
            return tried;                                                                          \
    } while (0)
