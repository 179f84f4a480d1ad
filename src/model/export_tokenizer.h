// Writes a tokenizer's files so that AutoTokenizer gives the ids that were trained.
#pragma once

#include "model/end_tokens.h"

// Copies the tokenizer at `path`, which may be "bytes", with any new tokens, for a model with this
// config. `padding_token`, unless it is NONE, is named as the tokenizer's. `files` is left open
// unless there is no tokenizer.json that can be read; close it whatever the result.
Status tokenizer_export(TokenizerFiles *files, const char *path, Names new_tokens,
                        const char *folder, const json_t *config, const EndToken *end,
                        int32_t padding_token, Error *error);

// Makes this text the only chat template of the tokenizer that was exported to the folder.
Status tokenizer_export_template(const char *folder, const char *template, Error *error);
