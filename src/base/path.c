// Builds paths, and creates, reads, syncs and removes folders with POSIX calls.
#include "base/path.h"

#include "base/pulse.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

Status path_format(char out[PATH_MAX], Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(out, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length < PATH_MAX)
        return STATUS_OK;
    error_write(error, "the path %.200s... is too long", out);
    *out = '\0';
    return STATUS_BAD_INPUT;
}

Status path_copy(char out[PATH_MAX], const char *path, Error *error) {
    return path_format(out, error, "%s", path);
}

Status path_join(char out[PATH_MAX], const char *folder, const char *name, Error *error) {
    size_t length = strlen(folder);
    const char *slash = length == 0 || folder[length - 1] == '/' ? "" : "/";
    return path_format(out, error, "%s%s%s", folder, slash, name);
}

Status path_unique(char out[PATH_MAX], const char *folder, const char *prefix, const char *suffix,
                   Error *error) {
    uint64_t unique = 0;
    if (getrandom(&unique, sizeof unique, 0) < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot choose a new name in %s", folder);
    return path_format(out, error, "%s/%s%016" PRIx64 "%s", folder, prefix, unique, suffix);
}

Status path_trim(char out[PATH_MAX], const char *path, Error *error) {
    TRY(path_copy(out, path, error));
    for (size_t length = strlen(out); length > 1 && out[length - 1] == '/'; length--)
        out[length - 1] = '\0';
    return STATUS_OK;
}

const char *path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

void path_parent(char out[PATH_MAX], const char *path) {
    const char *slash = strrchr(path, '/');
    if (slash)
        snprintf(out, PATH_MAX, "%.*s", (int)(slash - path) + (slash == path), path);
    else
        snprintf(out, PATH_MAX, ".");
}

bool path_is_component(const char *name) {
    return *name && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

bool path_exists(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0;
}

bool path_is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool path_is_true_folder(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool path_lies_within(const char *path, const char *place) {
    char real_path[PATH_MAX];
    char real_place[PATH_MAX];
    if (!realpath(path, real_path) || !realpath(place, real_place) ||
        !text_starts_with(real_path, real_place))
        return false;
    char next = real_path[strlen(real_place)];
    return next == '\0' || next == '/';
}

bool folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    return path_join(path, folder, name, IGNORED_ERROR) == STATUS_OK && path_exists(path);
}

Status folder_create(const char *path, Error *error) {
    char part[PATH_MAX];
    TRY(path_copy(part, path, error));
    size_t length = strlen(path);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        part[end] = '\0';
        int cause = mkdir(part, 0777) == 0 ? 0 : errno;
        if (cause != 0 && !path_is_folder(part)) {
            errno = cause == EEXIST ? ENOTDIR : cause;
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot create the folder %s", part);
        }
        part[end] = path[end];
    }
    return STATUS_OK;
}

Status folder_create_parent(const char *path, Error *error) {
    char parent[PATH_MAX];
    path_parent(parent, path);
    return folder_create(parent, error);
}

Status folder_sync(const char *path, Error *error) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot open the folder %s", path);
    // Some network file systems cannot sync a folder, and say so with EINVAL.
    Status status = fsync(descriptor) == 0 || errno == EINVAL
                        ? STATUS_OK
                        : FAIL_ERRNO(error, STATUS_FAILED, "cannot sync the folder %s", path);
    close(descriptor);
    return status;
}

Status folder_sync_parent(const char *path, Error *error) {
    char parent[PATH_MAX];
    path_parent(parent, path);
    return folder_sync(parent, error);
}

static int discard_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts;
    (void)place;
    pulse_beat();
    (void)(kind == FTW_DP ? rmdir(path) : unlink(path));
    return 0;
}

void folder_discard(const char *path) {
    if (path_is_true_folder(path))
        nftw(path, discard_entry, 4, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

// Returns NULL with errno 0 at the end, and with another errno after a failure.
static const char *next_name(FolderWalk *walk) {
    if (!walk->entries && !(walk->entries = opendir(walk->folder)))
        return NULL;
    errno = 0;
    const struct dirent *entry = readdir(walk->entries);
    while (entry && !path_is_component(entry->d_name))
        entry = readdir(walk->entries);
    return entry ? entry->d_name : NULL;
}

bool folder_next(FolderWalk *walk) {
    Error *error = walk->error ? walk->error : IGNORED_ERROR;
    if (walk->status == STATUS_OK && (walk->name = next_name(walk)))
        walk->status = path_join(walk->path, walk->folder, walk->name, error);
    else if (walk->status == STATUS_OK && (walk->cause = errno) != 0)
        walk->status = FAIL_ERRNO(error, STATUS_FAILED, "cannot read the folder %s", walk->folder);
    bool found = walk->name && walk->status == STATUS_OK;
    if (!found && walk->entries)
        closedir(walk->entries);
    return found;
}

bool folder_is_empty(const char *path) {
    FolderWalk walk = {.folder = path};
    while (folder_next(&walk))
        walk.status = STATUS_FAILED;
    return walk.status == STATUS_OK;
}

bool path_matches_any(const char *pattern) {
    // glob knows no **, so anything at its place will do.
    char head[PATH_MAX];
    const char *deep = strstr(pattern, "**");
    snprintf(head, sizeof head, "%.*s", deep ? (int)(deep + 1 - pattern) : PATH_MAX, pattern);
    glob_t found = {0};
    errno = 0; // glob takes a folder that it has no memory to open for an empty one
    bool matches = path_exists(pattern) || glob(head, GLOB_NOSORT, NULL, &found) != GLOB_NOMATCH ||
                   errno == ENOMEM;
    globfree(&found);
    return matches;
}
