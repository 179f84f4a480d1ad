// Reads lines without stdio, so that it can show signs of life while the user thinks.
#include "cli/messages.h"

#include "base/pulse.h"
#include "base/size.h"
#include "base/text.h"
#include "cli/launch/local.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define BYTE_ORDER_MARK "\uFEFF"

enum { READ_SIZE = 64 * KIB, LINE_LIMIT = 8 * MIB, POLL_MILLISECONDS = 20 };

// The ranks are outside the foreground process group, where reading their controlling terminal
// would stop them. The command still gets the terminal's signals, and passes them on.
void messages_reach_terminal(Messages *messages) {
    if (isatty(STDIN_FILENO) && getsid(0) != getpid() && tcgetpgrp(STDIN_FILENO) != getpgrp())
        messages->detached = ioctl(STDIN_FILENO, TIOCNOTTY) == 0;
}

// What is typed then belongs to the shell. A rank that has left the terminal can no longer ask it.
static bool command_is_in_background(void) {
    pid_t command = local_rank_parent();
    char path[32], status[512];
    snprintf(path, sizeof path, "/proc/%d/stat", (int)command);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    status[fread(status, 1, sizeof status - 1, file)] = '\0';
    fclose(file);
    const char *field = strrchr(status, ')');
    for (int skipped = 0; field && skipped < 6; skipped++) // to the terminal's foreground group
        field = strchr(field + 1, ' ');
    long foreground = field ? strtol(field, NULL, 10) : 0; // -1 once the terminal has hung up
    return foreground > 0 && foreground != getpgid(command);
}

// A last line without a line break gets one.
static Status read_more(Messages *messages, Error *error) {
    Bytes *pending = &messages->pending;
    if (!ARRAY_RESERVE(&messages->pool, pending, READ_SIZE))
        return FAIL_NO_MEMORY(error);
    while (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, POLL_MILLISECONDS) == 0)
        pulse_beat();
    pulse_beat();
    if (messages->detached && command_is_in_background()) {
        pulse_sleep(POLL_MILLISECONDS / 1e3);
        return STATUS_OK;
    }
    ssize_t size = read(STDIN_FILENO, pending->items + pending->count, READ_SIZE);
    if (size < 0 && errno != EINTR && errno != EAGAIN)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot read a message from standard input");
    pending->count += size > 0 ? (int32_t)size : 0;
    messages->ended = size == 0;
    if (messages->ended)
        pending->items[pending->count++] = '\n';
    return STATUS_OK;
}

// Leaves the next line at the start of `pending`, with its line break.
static Status read_line(Messages *messages, Error *error) {
    Bytes *pending = &messages->pending;
    pending->count -= messages->taken;
    if (messages->taken > 0)
        memmove(pending->items, pending->items + messages->taken, (size_t)pending->count);
    messages->line++;
    for (messages->taken = 0; messages->taken <= LINE_LIMIT;) {
        if (messages->taken == pending->count)
            TRY(read_more(messages, error));
        else if (pending->items[messages->taken++] == '\n')
            return STATUS_OK;
    }
    return FAIL(error, STATUS_BAD_INPUT,
                "standard input, line %" PRId64 " is longer than %s; give a message on each line",
                messages->line, text_bytes(LINE_LIMIT).text);
}

// Gives NULL if the line is not text.
static const char *text_of_line(Messages *messages) {
    char *text = messages->pending.items;
    size_t size = (size_t)messages->taken - 1;
    size -= size > 0 && text[size - 1] == '\r';
    text[size] = '\0';
    if (strlen(text) < size || text_valid_size(text, size) < size)
        return NULL;
    return text_starts_with(text, BYTE_ORDER_MARK) ? text + strlen(BYTE_ORDER_MARK) : text;
}

// A slip at the keyboard does not end the conversation.
Status messages_next(Messages *messages, const Progress *progress, const char **message,
                     Error *error) {
    bool typed = isatty(STDIN_FILENO);
    for (*message = NULL; !*message && !messages->ended;) {
        if (typed)
            fputs("> ", stderr);
        TRY(read_line(messages, error));
        if (typed && messages->ended)
            fputc('\n', stderr);
        const char *text = text_of_line(messages);
        if (!text && !typed)
            return FAIL(error, STATUS_BAD_INPUT,
                        "standard input, line %" PRId64 " is not UTF-8; convert it, as with iconv",
                        messages->line);
        if (!text)
            progress_note(progress, "That line is not UTF-8, so it is left out");
        else if (text[strspn(text, " \t")])
            *message = text;
    }
    return STATUS_OK;
}
