// The tokens that each member of a crew has made of its stretch, and how they become one file.
#pragma once

#include "data/cache/cache_folder.h"
#include "format/npy.h"

// Finds whether all members' files have the same bytes, without which they cannot divide them.
Status token_exchange_compare_files(const CacheRequest *request, bool *differ, Error *error);

// Starts this member's part of the file at `path`. Close it whatever the status.
Status token_exchange_start(NpyFile *part, const CacheRequest *request, const char *path,
                            Error *error);

// Gives the file at `path` all the parts in order, on each member that `writes`. Every member calls
// it, and gets the same status. If member 0 writes, it does so alone, and in the first call.
Status token_exchange_join(NpyFile *part, const CacheRequest *request, const char *path,
                           bool writes, Error *error);
