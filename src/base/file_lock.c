// Takes and releases file locks with flock.
#include "base/file_lock.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

// The holder before may have removed the file between our opening and locking it.
static bool is_still_named(const FileLock *lock) {
    struct stat opened;
    struct stat named;
    return fstat(lock->descriptor, &opened) == 0 && stat(lock->path, &named) == 0 &&
           opened.st_ino == named.st_ino;
}

Status file_lock_try(FileLock *lock, const char *path, Error *error) {
    *lock = (FileLock){0};
    TRY(path_copy(lock->path, path, error));
    lock->descriptor = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (lock->descriptor < 0)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot write %s", path);
    bool locked = flock(lock->descriptor, LOCK_EX | LOCK_NB) == 0;
    lock->enforced = locked || errno == EWOULDBLOCK;
    lock->held = !lock->enforced || (locked && is_still_named(lock));
    if (!lock->held)
        close(lock->descriptor);
    return STATUS_OK;
}

void file_lock_release(FileLock *lock) {
    if (lock->held) {
        unlink(lock->path);
        close(lock->descriptor);
    }
    lock->held = false;
}
