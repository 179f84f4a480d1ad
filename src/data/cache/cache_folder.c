// Sets permissions. Some file systems have none, so failures are not errors.
#include "data/cache/cache_folder.h"

#include "base/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

enum { KEY_DIGITS = 16 };

// What a link leads to is not the cache's own.
static void close_to_others(int folder, const char *name) {
    struct stat facts;
    if (fstatat(folder, name, &facts, AT_SYMLINK_NOFOLLOW) == 0 && !S_ISLNK(facts.st_mode) &&
        (facts.st_mode & (S_IRWXG | S_IRWXO)))
        fchmodat(folder, name, facts.st_mode & S_IRWXU, 0);
}

void cache_folder_protect(const DatasetOptions *options) {
    DIR *entries = opendir(options->cache_folder);
    if (!entries)
        return;
    close_to_others(AT_FDCWD, options->cache_folder);
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (strspn(entry->d_name, "0123456789abcdef") == KEY_DIGITS)
            close_to_others(dirfd(entries), entry->d_name);
    closedir(entries);

    // The cache's parent is Shardline's folder in the user's cache, unless it is --out.
    char parent[PATH_MAX];
    path_parent(parent, options->cache_folder);
    const char *out = options->excluded_folder;
    if (text_ends_with(parent, "/shardline") && !(out && path_lies_within(parent, out)))
        close_to_others(AT_FDCWD, parent);
}

Status cache_folder_create(const DatasetOptions *options, Error *error) {
    TRY(folder_create(options->cache_folder, error));
    cache_folder_protect(options);
    return STATUS_OK;
}

void cache_file_protect(const File *file) {
    fchmod(file->descriptor, S_IRUSR | S_IWUSR);
}
