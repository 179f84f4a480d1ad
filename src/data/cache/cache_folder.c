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

void cache_folder_protect(const DatasetOptions *options) {
    FolderWalk walk = {.folder = options->cache_folder};
    while (folder_next(&walk))
        if (strspn(walk.name, "0123456789abcdef") == KEY_DIGITS)
            close_to_others(walk.path);
    if (walk.cause)
        return;
    close_to_others(options->cache_folder);

    // The cache's parent is Shardline's folder in the user's cache, unless it is --out.
    char parent[PATH_MAX];
    path_parent(parent, options->cache_folder);
    const char *out = options->excluded_folder;
    if (text_ends_with(parent, "/shardline") && !(out && path_lies_within(parent, out)))
        close_to_others(parent);
}

Status cache_folder_create(const DatasetOptions *options, Error *error) {
    TRY(folder_create(options->cache_folder, error));
    cache_folder_protect(options);
    return STATUS_OK;
}

void cache_file_protect(const File *file) {
    fchmod(file->descriptor, S_IRUSR | S_IWUSR);
}
