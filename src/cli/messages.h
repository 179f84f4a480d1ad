// The user's side of a conversation: a message on each line of standard input.
#pragma once

#include "base/pool.h"
#include "base/progress.h"

// Zeroed, it is at the start of the input. Free its pool afterwards.
typedef struct {
    Pool pool;
    Bytes pending; // has been read; the first `taken` bytes are the latest line
    int32_t taken;
    int64_t line;
    bool ended;
    bool detached; // from the controlling terminal
} Messages;

// Lets a rank that this program has started read the command's terminal.
void messages_reach_terminal(Messages *messages);

// Waits for the next line that is not blank, for however long. The message is UTF-8, and lasts
// until the next call. It is NULL at the end of the input.
Status messages_next(Messages *messages, const Progress *progress, const char **message,
                     Error *error);
