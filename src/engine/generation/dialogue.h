// A chat's messages, which the Python helper keeps and puts through the chat template. Nothing here
// is collective.
#pragma once

#include "data/read/helper.h"
#include "engine/model_files.h"

// Closed when zeroed.
typedef struct {
    Helper helper;
    int32_t ends[2]; // the tokens that end the assistant's turn, and one of tool calls; or -1
    bool has_message;
} Dialogue;

// Loads the template of the model's tokenizer, which must have been fetched, or of --chat-template.
// It refuses one that cannot take --system. Call dialogue_close whatever the status.
Status dialogue_open(Dialogue *dialogue, ModelFiles *model, Error *error);
void dialogue_close(Dialogue *dialogue);

// Adds the reply to any earlier message, without its end token, and then the user's next message,
// which is UTF-8. `prompt` becomes the ids of the whole chat, up to the start of the next reply.
Status dialogue_hear(Dialogue *dialogue, Ids reply, const char *message, Pool *pool, Ids *prompt,
                     Error *error);
