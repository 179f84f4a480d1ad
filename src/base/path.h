// Putting paths together, asking what they name, and making and removing folders.
#pragma once

#include "base/error.h"

#include <limits.h>
#include <stdbool.h>

// These look only at the text. The first three refuse a result that is too long.
Status path_copy(char out[PATH_MAX], const char *path, Error *error);
Status path_join(char out[PATH_MAX], const char *folder, const char *name, Error *error);
Status path_trim(char out[PATH_MAX], const char *path, Error *error); // drops trailing slashes
void path_parent(char out[PATH_MAX], const char *path); // `path` must not end in a slash
const char *path_name(const char *path);                // what follows the last slash
bool path_is_component(const char *name); // not empty, "." or "..", and without a slash

bool path_exists(const char *path); // a broken link does
bool path_is_folder(const char *path);
bool path_matches_any(const char *pattern); // as a path, or else as a glob

// Whether both exist, and the first is or lies in the second once links are followed.
bool path_lies_within(const char *path, const char *place);

bool folder_has(const char *folder, const char *name);
bool folder_is_empty(const char *path);               // false if it cannot be read
Status folder_create(const char *path, Error *error); // and its parents; may exist already
Status folder_sync(const char *path, Error *error);
Status folder_sync_parent(const char *path, Error *error); // makes a new name durable

// Removes a folder of Shardline's own with all that is in it, as far as it can. Follows no link.
void folder_discard(const char *path);
