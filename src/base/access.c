// Copies permissions over POSIX calls. Some file systems have none, so failures are not errors.
#include "base/access.h"

#include <stdbool.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

// Returns whether `to` now has the same list, or like `from` has none.
static bool copy_list(const char *from, const char *to, const char *name) {
    char list[16384];
    ssize_t size = getxattr(from, name, list, sizeof list);
    if (size > 0)
        return setxattr(to, name, list, (size_t)size, 0) == 0;
    removexattr(to, name); // `to` may have inherited a list from its folder
    return true;
}

void access_copy(const char *from, const char *to) {
    struct stat old;
    struct stat new;
    if (stat(from, &old) != 0 || stat(to, &new) != 0 || ((old.st_mode ^ new.st_mode) & S_IFMT))
        return;
    bool same_group =
        chown(to, old.st_uid, old.st_gid) == 0 || chown(to, (uid_t)-1, old.st_gid) == 0;
    bool same_list = copy_list(from, to, "system.posix_acl_access");
    mode_t mode = old.st_mode & ACCESSPERMS;
    if (S_ISDIR(old.st_mode)) {
        copy_list(from, to, "system.posix_acl_default");
        mode |= S_IRWXU | (old.st_mode & (S_ISGID | S_ISVTX));
    }
    if (!same_group || !same_list) // the group gets no more than everybody has
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3;
    chmod(to, mode);
}
