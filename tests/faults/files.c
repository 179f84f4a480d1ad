// The file operations that can go wrong: all that open or change something below the folder.
#include "faults.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved

typedef char Path[2 * PATH_MAX];

// `name` is absolute, or within `descriptor`, or empty for the descriptor itself.
static bool is_watched(int descriptor, const char *name, Path path) {
    const char *folder = fault_folder();
    char base[PATH_MAX] = "";
    snprintf(path, sizeof(Path), "/proc/self/fd/%d", descriptor);
    if (!folder || (*name != '/' && readlink(path, base, sizeof base - 1) < 0))
        return false;
    snprintf(path, sizeof(Path), "%s%s%s", base, *base && *name ? "/" : "", name);
    return strncmp(path, folder, strlen(folder)) == 0;
}

static bool fails(const char *operation, int descriptor, const char *name, int cause) {
    Path path;
    if (!is_watched(descriptor, name, path) || !fault_strikes(operation, path))
        return false;
    errno = cause;
    return true;
}

static int open_within(int folder, const char *name, int flags, va_list rest) {
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    bool failed = flags & O_CREAT ? fails("create", folder, name, ENOSPC)
                                  : fails("open", folder, name, EMFILE);
    return failed ? -1 : REAL(openat64)(folder, name, flags, mode);
}

INTERPOSED int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int descriptor = open_within(AT_FDCWD, path, flags, rest);
    va_end(rest);
    return descriptor;
}

INTERPOSED int openat64(int folder, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int descriptor = open_within(folder, name, flags, rest);
    va_end(rest);
    return descriptor;
}

INTERPOSED DIR *opendir(const char *path) {
    return fails("list", AT_FDCWD, path, EMFILE) ? NULL : REAL(opendir)(path);
}

INTERPOSED int scandir64(const char *path, struct dirent64 ***entries,
                         int (*keep)(const struct dirent64 *),
                         int (*order)(const struct dirent64 **, const struct dirent64 **)) {
    return fails("list", AT_FDCWD, path, EMFILE) ? -1 : REAL(scandir64)(path, entries, keep, order);
}

INTERPOSED ssize_t write(int file, const void *data, size_t size) {
    return fails("write", file, "", ENOSPC) ? -1 : REAL(write)(file, data, size);
}

// The write that goes wrong is torn: its first half happens.
INTERPOSED ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    if (fault_is_next() && is_watched(file, "", (Path){0}) &&
        REAL(pwrite64)(file, data, size / 2, offset) < 0)
        return -1;
    return fails("write", file, "", ENOSPC) ? -1 : REAL(pwrite64)(file, data, size, offset);
}

INTERPOSED int posix_fallocate64(int file, off64_t offset, off64_t size) {
    return fails("reserve", file, "", ENOSPC) ? ENOSPC
                                              : REAL(posix_fallocate64)(file, offset, size);
}

INTERPOSED int ftruncate64(int file, off64_t size) {
    return fails("truncate", file, "", EIO) ? -1 : REAL(ftruncate64)(file, size);
}

// No real sync: nothing short of a power cut could tell, and a sweep would mostly wait for them.
INTERPOSED int fsync(int file) {
    return fails("sync", file, "", EIO) || fcntl(file, F_GETFD) < 0 ? -1 : 0;
}

INTERPOSED int fdatasync(int file) {
    return fsync(file);
}

INTERPOSED int renameat2(int from_folder, const char *from, int to_folder, const char *to,
                         unsigned flags) {
    if (fails("rename", to_folder, to, EIO))
        return -1;
    return REAL(renameat2)(from_folder, from, to_folder, to, flags);
}

INTERPOSED int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    return renameat2(from_folder, from, to_folder, to, 0);
}

INTERPOSED int rename(const char *from, const char *to) {
    return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

INTERPOSED int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    if (fails("link", to_folder, to, EPERM))
        return -1;
    return REAL(linkat)(from_folder, from, to_folder, to, flags);
}

INTERPOSED int mkdir(const char *path, mode_t mode) {
    return fails("mkdir", AT_FDCWD, path, ENOSPC) ? -1 : REAL(mkdir)(path, mode);
}

INTERPOSED int unlinkat(int folder, const char *name, int flags) {
    return fails("remove", folder, name, EIO) ? -1 : REAL(unlinkat)(folder, name, flags);
}

INTERPOSED int unlink(const char *path) {
    return unlinkat(AT_FDCWD, path, 0);
}

INTERPOSED int rmdir(const char *path) {
    return unlinkat(AT_FDCWD, path, AT_REMOVEDIR);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
