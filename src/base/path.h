// Putting paths together, asking what they name, and making and removing folders.
#pragma once

#include "base/error.h"

#include <dirent.h>
#include <limits.h>
#include <stdbool.h>

// These look only at the text. The first four refuse a result that is too long, and leave it empty.
Status path_format(char out[PATH_MAX], Error *error, const char *format, ...) PRINTF_LIKE(3);
Status path_copy(char out[PATH_MAX], const char *path, Error *error);
Status path_join(char out[PATH_MAX], const char *folder, const char *name, Error *error);
Status path_trim(char out[PATH_MAX], const char *path, Error *error); // drops trailing slashes
void path_parent(char out[PATH_MAX], const char *path); // `path` must not end in a slash
const char *path_name(const char *path);                // what follows the last slash
bool path_is_component(const char *name); // not empty, "." or "..", and without a slash

// Makes the path <folder>/<prefix><16 random hexadecimal digits><suffix>.
Status path_unique(char out[PATH_MAX], const char *folder, const char *prefix, const char *suffix,
                   Error *error);

bool path_exists(const char *path); // a broken link does
bool path_is_folder(const char *path);
bool path_is_true_folder(const char *path); // and not a link to one
bool path_matches_any(const char *pattern); // as a path, or else as a glob

// Whether both exist, and the first is or lies in the second once links are followed.
bool path_lies_within(const char *path, const char *place);

bool folder_has(const char *folder, const char *name);
bool folder_is_empty(const char *path);               // false if it cannot be read
Status folder_create(const char *path, Error *error); // and its parents; may exist already
Status folder_create_parent(const char *path, Error *error);
Status folder_sync(const char *path, Error *error);
Status folder_sync_parent(const char *path, Error *error); // makes a new name durable

// Removes a folder of Shardline's own with all that is in it, as far as it can. Follows no link.
void folder_discard(const char *path);

// Goes through a folder's entries, but for "." and "..", in no order: `while (folder_next(&walk))`.
// Only that call closes the folder, so leave the loop by setting `status`, never by a jump.
typedef struct {
    const char *folder; // set this, and `error` if a message is wanted, and zero the rest
    Error *error;
    const char *name; // of the current entry
    char path[PATH_MAX];
    Status status;
    int cause; // the errno, if the folder itself could not be read
    DIR *entries;
} FolderWalk;

bool folder_next(FolderWalk *walk);
