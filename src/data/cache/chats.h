// Has the helper turn chats into ids and labels, with the tokenizer's chat template.
#pragma once

#include "data/dataset.h"

// Adds to the hash what decides the ids of chats, beyond tokenizer_fingerprint.
Status chats_fingerprint(const DatasetOptions *options, uint64_t *hash, Error *error);

// Loads the template in the helper, and notes its traits. `names` is as records_chat_names gives.
Status chats_start(const DatasetOptions *options, json_t *names, ExampleOrigins *origins,
                   Error *error);

// What the helper made of some chats, to be taken in order. It lasts until the helper's next call.
typedef struct {
    const Helper *helper;
    size_t next;
    int32_t offset; // in the payload
} ChatReplies;

Status chats_convert(Helper *helper, Bytes lines, ChatReplies *replies, Error *error);

// A template that rewrites earlier turns makes several examples of one chat. A pair makes two.
typedef struct {
    const json_t *lengths; // of the examples; NULL if the chat is refused
    bool empty;            // all its replies are
    const char *refusal;
    bool skippable; // no option would settle the refusal
} ChatReply;

ChatReply chats_next(ChatReplies *replies);

// Copies an example of the latest chat into the pool.
Status chats_take_example(ChatReplies *replies, const json_t *length, Pool *pool, Record *record,
                          Error *error);
