// Keeps the token cache to its owner, since tokens give their text away.
#pragma once

#include "base/file.h"
#include "data/dataset.h"

// Closes the cache folder and the entries that it has to others, as far as this user may.
void cache_folder_protect(const DatasetOptions *options);

Status cache_folder_create(const DatasetOptions *options, Error *error); // it may exist

// For an entry that was just created, and is still empty.
void cache_file_protect(const File *file);
