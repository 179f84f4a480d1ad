// Swaps folders by renaming them, and clears out the one that was replaced.
#include "base/folder_swap.h"

#include "base/listing.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

Status folder_name_spare(char out[PATH_MAX], const char *folder, const char *word, Error *error) {
    int32_t number = 0;
    do {
        if (snprintf(out, PATH_MAX, "%s.%s-%d", folder, word, ++number) >= PATH_MAX)
            return FAIL(error, STATUS_BAD_INPUT, "the path %.200s... is too long", folder);
    } while (path_exists(out));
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
    DIR *entries = opendir(folder);
    if (!entries)
        return false;
    bool cleared = true;
    for (const struct dirent *entry; (entry = readdir(entries));) {
        const char *name = entry->d_name;
        char moved[PATH_MAX];
        if (path_is_component(name) && strcmp(name, inventory->index) != 0)
            cleared &= heir && inventory->origin(inventory->list, folder, name) == FILE_FOREIGN &&
                       path_join(moved, heir, name, &(Error){0}) == STATUS_OK &&
                       !path_exists(moved) && renameat(dirfd(entries), name, AT_FDCWD, moved) == 0;
    }
    closedir(entries);
    return cleared;
}

Status folder_clear(const char *folder, const Inventory *inventory, const char *heir, bool *cleared,
                    Error *error) {
    Pool pool = {0};
    Listing names;
    Status status = folder_list(&pool, folder, &names, error);
    for (int32_t i = 0; status == STATUS_OK && i < names.count; i++)
        if (inventory->origin(inventory->list, folder, names.items[i]) == FILE_OWN)
            status = listed_file_remove(folder, names.items[i], error);
    pool_free(&pool);
    *cleared = hand_on(folder, inventory, heir);
    return status;
}
