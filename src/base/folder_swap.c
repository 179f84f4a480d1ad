// Swaps folders by renaming them, and clears out the one that was replaced.
#include "base/folder_swap.h"

#include "base/listing.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

Status folder_name_spare(char out[PATH_MAX], const char *folder, const char *word, Error *error) {
    int32_t number = 0;
    do
        TRY(path_format(out, error, "%s.%s-%d", folder, word, ++number));
    while (path_exists(out));
    return STATUS_OK;
}

static Status swap(const char *fresh, const char *target, char previous[PATH_MAX], Error *error) {
    TRY(folder_name_spare(previous, target, "previous", error));
    if (rename(fresh, previous) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot replace %s", target);
    if (renameat2(AT_FDCWD, previous, AT_FDCWD, target, RENAME_EXCHANGE) == 0)
        return STATUS_OK;
    // NFS cannot exchange, so there the target is absent for a moment.
    if (rename(previous, fresh) != 0 || rename(target, previous) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot replace %s", target);
    if (rename(fresh, target) == 0)
        return STATUS_OK;
    error_write_errno(error, "cannot replace %s", target);
    rename(previous, target);
    return STATUS_FAILED;
}

Status folder_swap_in(const char *fresh, const char *target, char previous[PATH_MAX],
                      Error *error) {
    if (previous)
        TRY(swap(fresh, target, previous, error));
    else if (rename(fresh, target) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", target);
    return folder_sync_parent(target, error);
}

// Returns whether only the index is left.
static bool hand_on(const char *folder, const Inventory *inventory, const char *heir) {
    bool cleared = true;
    FolderWalk walk = {.folder = folder};
    while (folder_next(&walk)) {
        char moved[PATH_MAX];
        if (strcmp(walk.name, inventory->index) != 0)
            cleared &= heir &&
                       inventory->origin(inventory->list, folder, walk.name) == FILE_FOREIGN &&
                       path_join(moved, heir, walk.name, IGNORED_ERROR) == STATUS_OK &&
                       !path_exists(moved) && rename(walk.path, moved) == 0;
    }
    return cleared && walk.status == STATUS_OK;
}

Status folder_clear(const char *folder, const Inventory *inventory, const char *heir, bool *cleared,
                    Error *error) {
    Pool pool = {0};
    Names names;
    Status status = folder_list(&pool, folder, &names, error);
    for (int32_t i = 0; status == STATUS_OK && i < names.count; i++)
        if (inventory->origin(inventory->list, folder, names.items[i]) == FILE_OWN)
            status = listed_file_remove(folder, names.items[i], error);
    pool_free(&pool);
    *cleared = hand_on(folder, inventory, heir);
    return status;
}
