// Keeps the token cache to its owner, since tokens give their text away.
#pragma once

#include "base/file.h"
#include "data/dataset.h"

// Keeps other users out of the cache folder and its entries, as far as this user may.
void cache_folder_protect(const DatasetOptions *options);

Status cache_folder_create(const DatasetOptions *options, Error *error); // it may exist

// Makes an entry private. Call it while the entry is still empty.
void cache_file_protect(const File *file);
