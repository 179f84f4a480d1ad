// `--tokenizer bytes` as a tokenizer's files, so that a model trained with it can be used alone.
#pragma once

#include "base/error.h"

#define BYTE_TOKENIZER "bytes"

Status byte_tokenizer_write(const char *folder, Error *error);
