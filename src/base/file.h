// Reading regular files, and writing files that appear whole or not at all.
#pragma once

#include "base/path.h"
#include "base/pool.h"

// A zeroed File is closed.
typedef struct {
    bool open;
    bool temporary; // created, and not yet committed
    bool nameless;  // likewise, and it has no temporary name yet
    int descriptor;
    int64_t size; // when it was opened, and what file_append has added
    char path[PATH_MAX];
    char temporary_path[PATH_MAX];
} File;

// Refuses anything but a regular file, without blocking on a pipe. Failures are STATUS_BAD_INPUT.
Status file_open(File *file, const char *path, Error *error);

// Starts a file under a hidden temporary name beside `path`. Only file_commit gives it that name.
// It has the permissions of any file that it will replace.
Status file_create(File *file, const char *path, Error *error);

// Does the same in a folder that nobody sweeps. Where the file system allows, the file has no name
// until it is committed, so a process that is killed leaves nothing behind.
Status file_create_nameless(File *file, const char *path, Error *error);

// Creates a private file in `folder` with `size` bytes of zeros reserved on disk, and no name.
Status file_create_scratch(File *file, const char *folder, int64_t size, Error *error);

// Gives an open file one more name, if the system can. One that has lost its last name gets none.
bool file_link(const File *file, const char *path);

// Both move all the bytes or fail. Several threads may call them at once.
Status file_read(const File *file, int64_t offset, void *data, int64_t size, Error *error);
Status file_write(const File *file, int64_t offset, const void *data, int64_t size, Error *error);

Status file_append(File *file, const void *data, int64_t size, Error *error); // at `size`
Status file_append_range(File *to, const File *from, int64_t offset, int64_t bytes, Error *error);
Status file_sync(const File *file, Error *error); // for a file that grows after its commit

// For a large file that will not be read soon. Called after each append, with `*dropped` starting
// at 0, it keeps only the file's end in the kernel's cache, whose pages are then used again.
Status file_drop_behind(const File *file, int64_t *dropped, Error *error);

// Syncs the file, renames it and syncs its folder. The file stays open.
Status file_commit(File *file, Error *error);

// Removes a file that was created and not committed.
void file_close(File *file);

// Commits the file if `status`, that of writing it, is STATUS_OK, and closes it in any case.
Status file_finish(File *file, Status status, Error *error);

// Reads a file's first `size` bytes. If it is shorter, the rest of `data` stays as it was.
Status file_read_start(const char *path, void *data, int64_t size, Error *error);

// Reads the whole of a file of at most `limit` bytes, with a NUL after it.
Status file_read_whole(Pool *pool, const char *path, int64_t limit, char **data, int64_t *size,
                       Error *error);
Status file_write_whole(const char *path, const void *data, int64_t size, Error *error);

// Whether file_create may have given this name to a file that is not yet committed.
bool file_name_is_temporary(const char *name);

// Removes a folder's uncommitted files. No process may be writing there.
void folder_sweep(const char *path);
