// Walks a folder and its subfolders.
#include "base/listing.h"

#include "base/access.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Lists the folder `inner` within `folder`. `subfolders` may be NULL.
static Status list_level(Pool *pool, const char *folder, const char *inner, Names *files,
                         Names *subfolders, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, inner, error));
    FolderWalk walk = {path, .error = error};
    while (folder_next(&walk)) {
        struct stat facts;
        if (lstat(walk.path, &facts) != 0)
            continue;
        Names *list = S_ISREG(facts.st_mode) ? files : S_ISDIR(facts.st_mode) ? subfolders : NULL;
        if (list)
            ARRAY_PUSH(pool, list,
                       pool_format(pool, "%s%s%s", inner, *inner ? "/" : "", walk.name));
        walk.status = POOL_STATUS(pool, error);
    }
    return walk.cause == EACCES && *inner ? STATUS_OK : walk.status; // skips another user's folder
}

Status folder_list(Pool *pool, const char *folder, Names *names, Error *error) {
    *names = (Names){0};
    Names subfolders = {0};
    TRY(list_level(pool, folder, "", names, &subfolders, error));
    for (int32_t index = 0; index < subfolders.count; index++)
        TRY(list_level(pool, folder, subfolders.items[index], names, NULL, error));
    names_sort(*names);
    return STATUS_OK;
}

bool listed_name_is_valid(const char *name) {
    const char *slash = strchr(name, '/');
    if (!slash)
        return path_is_component(name);
    char subfolder[PATH_MAX];
    snprintf(subfolder, sizeof subfolder, "%.*s", (int)(slash - name), name);
    return path_is_component(subfolder) && path_is_component(slash + 1);
}

Status listed_path_prepare(char out[PATH_MAX], const char *folder, const char *name, Error *error) {
    TRY(path_join(out, folder, name, error));
    return strchr(name, '/') ? folder_create_parent(out, error) : STATUS_OK;
}

Status listed_file_remove(const char *folder, const char *name, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    if (unlink(path) != 0 && errno != ENOENT)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s", path);
    char parent[PATH_MAX];
    path_parent(parent, path);
    if (strchr(name, '/'))
        rmdir(parent);
    return STATUS_OK;
}

static Status inherit(const char *folder, const char *earlier, const char *name, const char *usual,
                      Error *error) {
    char from[PATH_MAX];
    char to[PATH_MAX];
    TRY(path_join(to, folder, name, error));
    TRY(path_join(from, earlier, folder_has(earlier, name) ? name : usual, error));
    access_copy(from, to);
    return STATUS_OK;
}

Status folder_inherit_access(const char *folder, const char *earlier, const char *usual,
                             Error *error) {
    Pool pool = {0};
    Names names;
    Status status = folder_list(&pool, folder, &names, error);
    for (int32_t index = 0; status == STATUS_OK && index < names.count; index++) {
        char subfolder[PATH_MAX]; // "." for none
        path_parent(subfolder, names.items[index]);
        status = inherit(folder, earlier, subfolder, ".", error);
        if (status == STATUS_OK)
            status = inherit(folder, earlier, names.items[index], usual, error);
    }
    pool_free(&pool);
    return status;
}
