// `--tokenizer bytes` as a tokenizer's files, so that a model trained with it can be used alone.
#pragma once

#include "format/tokenizer_files.h"

#define BYTE_TOKENIZER "bytes"

Status byte_tokenizer_open(TokenizerFiles *files, Error *error); // close them whatever the result
Status byte_tokenizer_write(const char *folder, Error *error);
