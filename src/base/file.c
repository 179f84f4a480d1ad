// Reads, writes and commits files with POSIX calls.
#include "base/file.h"

#include "base/access.h"
#include "base/pulse.h"
#include "base/size.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

// One system call moves at most this much, so that a slow disk still gives signs of life.
#define PIECE_BYTES (8 * MIB)
#define PIECES_AHEAD 4

#define TEMPORARY_PREFIX ".shardline-"
#define TEMPORARY_SUFFIX ".tmp"

Status file_open(File *file, const char *path, Error *error) {
    *file = (File){0};
    pulse_beat();
    TRY(path_copy(file->path, path, error));
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (file->descriptor < 0)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot open %s", path);
    file->open = true;
    struct stat facts;
    if (fstat(file->descriptor, &facts) != 0 || !S_ISREG(facts.st_mode)) {
        file_close(file);
        return FAIL(error, STATUS_BAD_INPUT, "%s is not a regular file", path);
    }
    file->size = facts.st_size;
    return STATUS_OK;
}

// mkstemp is not used, since its mode 0600 would outlive the rename.
static Status open_temporary(File *file, const char *folder, mode_t mode, Error *error) {
    TRY(path_unique(file->temporary_path, folder, TEMPORARY_PREFIX, TEMPORARY_SUFFIX, error));
    file->descriptor = open(file->temporary_path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (file->descriptor < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot create a file in %s", folder);
    file->open = true;
    file->temporary = true;
    return STATUS_OK;
}

Status file_create(File *file, const char *path, Error *error) {
    *file = (File){0};
    TRY(path_copy(file->path, path, error));
    char folder[PATH_MAX];
    path_parent(folder, path);
    struct stat earlier;
    bool replaces = stat(path, &earlier) == 0 && S_ISREG(earlier.st_mode);
    TRY(open_temporary(file, folder, replaces ? 0600 : 0666, error));
    if (replaces)
        access_copy(path, file->temporary_path);
    return STATUS_OK;
}

static ShortText descriptor_path(const File *file) {
    ShortText path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", file->descriptor);
    return path;
}

Status file_create_nameless(File *file, const char *path, Error *error) {
    *file = (File){0};
    TRY(path_copy(file->path, path, error));
    char folder[PATH_MAX];
    path_parent(folder, path);
    TRY(path_unique(file->temporary_path, folder, TEMPORARY_PREFIX, TEMPORARY_SUFFIX, error));
    file->descriptor = open(folder, O_RDWR | O_TMPFILE | O_CLOEXEC, 0666);
    file->open = file->nameless = file->descriptor >= 0;
    if (!file->open || !path_exists(descriptor_path(file).text)) {
        file_close(file);
        return file_create(file, path, error);
    }
    access_copy(path, descriptor_path(file).text);
    return STATUS_OK;
}

Status file_create_scratch(File *file, const char *folder, int64_t size, Error *error) {
    *file = (File){.size = size};
    snprintf(file->path, sizeof file->path, "a scratch file in %s", folder);
    file->descriptor = open(folder, O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);
    file->open = file->descriptor >= 0;
    if (!file->open) { // on NFS it needs a name for a moment
        TRY(open_temporary(file, folder, 0600, error));
        file->temporary = unlink(file->temporary_path) != 0;
    }
    if (!file->temporary)
        errno = size > 0 ? posix_fallocate(file->descriptor, 0, size) : 0;
    if (errno == 0)
        return STATUS_OK;
    error_write_errno(error, "cannot reserve %" PRId64 " bytes in %s", size, folder);
    file_close(file);
    return STATUS_FAILED;
}

bool file_link(const File *file, const char *path) {
    return linkat(AT_FDCWD, descriptor_path(file).text, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

Status file_append(File *file, const void *data, int64_t size, Error *error) {
    TRY(file_write(file, file->size, data, size, error));
    file->size += size;
    return STATUS_OK;
}

Status file_read(const File *file, int64_t offset, void *data, int64_t size, Error *error) {
    for (int64_t done = 0; done < size;) {
        size_t piece = (size_t)size_min(size - done, PIECE_BYTES);
        ssize_t got = pread(file->descriptor, (char *)data + done, piece, offset + done);
        if (got == 0)
            return FAIL(error, STATUS_BAD_INPUT, "%s is cut off: it ends before byte %" PRId64,
                        file->path, offset + size);
        if (got < 0 && errno != EINTR)
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot read %s", file->path);
        done += got < 0 ? 0 : got;
        pulse_beat();
    }
    return STATUS_OK;
}

Status file_write(const File *file, int64_t offset, const void *data, int64_t size, Error *error) {
    for (int64_t done = 0; done < size;) {
        size_t piece = (size_t)size_min(size - done, PIECE_BYTES);
        ssize_t put = pwrite(file->descriptor, (const char *)data + done, piece, offset + done);
        if (put < 0 && errno != EINTR)
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->path);
        done += put < 0 ? 0 : put;
        pulse_beat();
    }
    return STATUS_OK;
}

// Waits for the piece at `at` to reach the disk, and starts those after it. A file system need not
// offer that. An error that the wait reports, fsync would not repeat.
static bool flush_piece(int descriptor, int64_t at) {
    return (sync_file_range(descriptor, at, PIECES_AHEAD * PIECE_BYTES, SYNC_FILE_RANGE_WRITE) ==
                0 &&
            sync_file_range(descriptor, at, PIECE_BYTES, SYNC_FILE_RANGE_WAIT_BEFORE) == 0) ||
           (errno != EIO && errno != ENOSPC && errno != EDQUOT);
}

Status file_drop_behind(const File *file, int64_t *dropped, Error *error) {
    for (; *dropped + PIECES_AHEAD * PIECE_BYTES <= file->size; *dropped += PIECE_BYTES) {
        if (!flush_piece(file->descriptor, *dropped))
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->path);
        posix_fadvise(file->descriptor, *dropped, PIECE_BYTES, POSIX_FADV_DONTNEED);
    }
    return STATUS_OK;
}

// One fsync of gigabytes would be a long silence, so pieces go to the disk first.
static bool sync_in_pieces(int descriptor) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return false;
    for (int64_t at = 0; at + PIECE_BYTES < facts.st_size; at += PIECE_BYTES) {
        if (!flush_piece(descriptor, at))
            return false;
        pulse_beat();
    }
    bool synced = fsync(descriptor) == 0;
    pulse_beat();
    return synced;
}

Status file_append_range(File *to, const File *from, int64_t offset, int64_t bytes, Error *error) {
    char block[64 * KIB];
    for (int64_t done = 0; done < bytes; done += (int64_t)sizeof block) {
        int64_t size = size_min(bytes - done, sizeof block);
        TRY(file_read(from, offset + done, block, size, error));
        TRY(file_append(to, block, size, error));
    }
    return STATUS_OK;
}

Status file_sync(const File *file, Error *error) {
    if (!sync_in_pieces(file->descriptor))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->path);
    return STATUS_OK;
}

Status file_commit(File *file, Error *error) {
    TRY(file_sync(file, error));
    if (file->nameless && !file_link(file, file->temporary_path))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->path);
    file->temporary |= file->nameless;
    file->nameless = false;
    if (rename(file->temporary_path, file->path) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->path);
    file->temporary = false;
    return folder_sync_parent(file->path, error);
}

void file_close(File *file) {
    if (file->open)
        close(file->descriptor);
    if (file->temporary)
        unlink(file->temporary_path);
    file->open = false;
    file->temporary = false;
}

Status file_finish(File *file, Status status, Error *error) {
    if (status == STATUS_OK)
        status = file_commit(file, error);
    file_close(file);
    return status;
}

Status file_read_start(const char *path, void *data, int64_t size, Error *error) {
    File file;
    TRY(file_open(&file, path, error));
    Status status = file_read(&file, 0, data, size_min(size, file.size), error);
    file_close(&file);
    return status;
}

static Status read_opened(Pool *pool, const File *file, int64_t limit, char **data, Error *error) {
    if (file->size > limit)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has %" PRId64 " bytes, more than the limit of %" PRId64 " for such a file",
                    file->path, file->size, limit);
    *data = pool_allocate(pool, file->size + 1, 1);
    return *data ? file_read(file, 0, *data, file->size, error) : FAIL_NO_MEMORY(error);
}

Status file_read_whole(Pool *pool, const char *path, int64_t limit, char **data, int64_t *size,
                       Error *error) {
    File file;
    TRY(file_open(&file, path, error));
    *size = file.size;
    Status status = read_opened(pool, &file, limit, data, error);
    file_close(&file);
    return status;
}

Status file_write_whole(const char *path, const void *data, int64_t size, Error *error) {
    File file;
    TRY(file_create(&file, path, error));
    return file_finish(&file, file_write(&file, 0, data, size, error), error);
}

bool file_name_is_temporary(const char *name) {
    return fnmatch(TEMPORARY_PREFIX "????????????????" TEMPORARY_SUFFIX, name, 0) == 0;
}

void folder_sweep(const char *path) {
    for (FolderWalk walk = {.folder = path}; folder_next(&walk);)
        if (file_name_is_temporary(walk.name))
            unlink(walk.path);
}
