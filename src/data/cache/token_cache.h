// What is worked out once about some data files, and kept in the cache folder under a key:
// KEY.npy holds the tokens of the text files and rows, and KEY.index, written last, describes the
// stream and has a checksum for each block of it.
#pragma once

#include "data/cache/cache_folder.h"
#include "data/read/token_stream.h"

bool token_cache_has_stamps(const DataFiles *files); // which say what tokenizer made them

// Finds whether all of the request's crew would make the same tokens, and so can divide the work.
Status token_cache_can_divide(const CacheRequest *request, bool *can, Error *error);

// With a crew, every member calls it and gets the same status.
Status token_cache_prepare(const CacheRequest *request, Error *error);

// A zeroed CachedTokens is closed.
typedef struct {
    TokenStream stream;
    uint64_t hash;   // of its tokens
    int64_t skipped; // bad rows
    File index;
    int64_t checksums_offset;
    const char *text_path; // of the cache's own tokens
    int64_t *block;        // room for one block's ids
} CachedTokens;

// The pool holds the tokens' memory, and the request's files must last as long. Call
// token_cache_close whatever the status.
Status token_cache_open(CachedTokens *tokens, Pool *pool, const CacheRequest *request,
                        Error *error);
void token_cache_close(CachedTokens *tokens);

// Gives the tokens that were prepared, or fails, whatever has become of their files since.
Status token_cache_read(CachedTokens *tokens, int64_t first, int64_t count, int32_t *ids,
                        Error *error);
