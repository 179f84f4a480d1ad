// Sets permissions. Some file systems have none, so failures are not errors.
#include "data/cache/cache_folder.h"

#include "base/text.h"

#include <string.h>
#include <sys/stat.h>

enum { KEY_DIGITS = 16 };

// A link is skipped, since what it leads to is not the cache's own.
static void close_to_others(const char *path) {
    struct stat facts;
    if (lstat(path, &facts) == 0 && !S_ISLNK(facts.st_mode) &&
        (facts.st_mode & (S_IRWXG | S_IRWXO)))
        chmod(path, facts.st_mode & S_IRWXU);
}

void cache_folder_protect(const CacheRequest *request) {
    FolderWalk walk = {.folder = request->folder};
    while (folder_next(&walk))
        if (strspn(walk.name, "0123456789abcdef") == KEY_DIGITS)
            close_to_others(walk.path);
    if (walk.cause)
        return;
    close_to_others(request->folder);

    // The cache's parent is Shardline's folder in the user's cache, unless it is --out.
    char parent[PATH_MAX];
    path_parent(parent, request->folder);
    const char *out = request->options->excluded_folder;
    if (text_ends_with(parent, "/shardline") && !(out && path_lies_within(parent, out)))
        close_to_others(parent);
}

Status cache_folder_create(const CacheRequest *request, Error *error) {
    TRY(folder_create(request->folder, error));
    cache_folder_protect(request);
    return STATUS_OK;
}

void cache_file_protect(const File *file) {
    fchmod(file->descriptor, S_IRUSR | S_IWUSR);
}

Status cache_refuse_stale(const CacheRequest *request, Error *error) {
    error_prefix(error,
                 "%s changed after it was prepared, or this rank sees other files or another "
                 "cache folder than the rank that prepared it",
                 request->options->option);
    return STATUS_BAD_INPUT;
}
