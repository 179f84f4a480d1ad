// Holds a file open by its newest name. On NFS, removing a name that is open leaves a hidden file
// in its folder, and the older folders are the ones that get removed.
#include "format/linked_file.h"

#include <sys/stat.h>

Status linked_file_take(LinkedFile *linked, File *file, Digest digest, Error *error) {
    file_close(&linked->file);
    *linked = (LinkedFile){*file, digest, {0}};
    *file = (File){0};
    struct stat facts;
    if (fstat(linked->file.descriptor, &facts) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot read %s", linked->file.path);
    linked->modified = facts.st_mtim;
    return STATUS_OK;
}

Status linked_file_open(LinkedFile *linked, const char *path, Digest digest, Error *error) {
    File file;
    TRY(file_open(&file, path, error));
    return linked_file_take(linked, &file, digest, error);
}

void linked_file_close(LinkedFile *linked) {
    file_close(&linked->file);
    *linked = (LinkedFile){0};
}

Status linked_file_check(LinkedFile *linked, FileCheck check, bool *intact, Error *error) {
    struct stat facts;
    *intact = linked->file.open && fstat(linked->file.descriptor, &facts) == 0 &&
              facts.st_size == linked->digest.bytes;
    if (!*intact || (check == CHECK_IF_TOUCHED && facts.st_mtim.tv_sec == linked->modified.tv_sec &&
                     facts.st_mtim.tv_nsec == linked->modified.tv_nsec))
        return STATUS_OK;
    Digest found;
    Status status = digest_open_file(&linked->file, &found, error);
    *intact = status == STATUS_OK && found.checksum == linked->digest.checksum;
    if (status != STATUS_NO_MEMORY)
        linked->modified = *intact ? facts.st_mtim : (struct timespec){0};
    return status == STATUS_NO_MEMORY ? status : STATUS_OK;
}

Status linked_file_link(LinkedFile *linked, const char *path, bool *made, Error *error) {
    TRY(linked_file_check(linked, CHECK_IF_TOUCHED, made, error));
    *made = *made && file_link(&linked->file, path);
    if (!*made)
        return STATUS_OK;
    TRY(file_sync(&linked->file, error));
    TRY(folder_sync_parent(path, error));
    File newest;
    TRY(file_open(&newest, path, error));
    file_close(&linked->file);
    linked->file = newest;
    return STATUS_OK;
}

Status linked_file_place(LinkedFile *linked, const char *path, Error *error) {
    bool made = false;
    TRY(linked_file_link(linked, path, &made, error));
    if (made)
        return STATUS_OK;
    File copy;
    TRY(file_create(&copy, path, error));
    Status status = file_append_range(&copy, &linked->file, 0, linked->digest.bytes, error);
    bool intact = false;
    if (status == STATUS_OK)
        status = linked_file_check(linked, CHECK_IF_TOUCHED, &intact, error);
    if (status == STATUS_OK && !intact)
        status = FAIL(error, STATUS_FAILED, "%s has been changed", linked->file.path);
    TRY(file_finish(&copy, status, error));
    return linked_file_open(linked, path, linked->digest, error);
}
