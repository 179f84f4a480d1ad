// What is worked out once about some data files, and kept in the cache folder under a key:
// KEY.npy holds the tokens of the text files, and KEY.index, written last, describes the stream.
#pragma once

#include "data/dataset.h"
#include "data/token_stream.h"

Status token_cache_prepare(const DatasetOptions *options, const Progress *progress, Error *error);

// The stream lives in the pool, and the hash is of its tokens.
Status token_cache_open(Pool *pool, const DatasetOptions *options, TokenStream *stream,
                        uint64_t *hash, Error *error);
