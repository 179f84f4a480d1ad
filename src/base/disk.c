// Asks the file system of a folder, or of the nearest one above it that exists.
#include "base/disk.h"

#include "base/path.h"
#include "base/size.h"

#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

Disk disk_holding(const char *folder) {
    Disk disk = {.free_bytes = INT64_MAX / 2, .largest_file = INT64_MAX};
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < INT64_MAX)
        disk.largest_file = (int64_t)limit.rlim_cur;

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder[0] == '/' ? "/." : ".", folder);
    struct stat facts;
    while (stat(path, &facts) != 0) {
        char *slash = strrchr(path, '/');
        if (!slash)
            return disk;
        *slash = '\0';
    }
    disk.device = facts.st_dev;
    struct statfs space;
    if (statfs(path, &space) != 0)
        return disk;
    disk.in_memory = space.f_type == TMPFS_MAGIC || space.f_type == RAMFS_MAGIC;
    int64_t bytes = 0;
    if (space.f_blocks > 0 &&
        size_multiply((int64_t)space.f_bavail, (int64_t)space.f_frsize, &bytes))
        disk.free_bytes = size_min(bytes, disk.free_bytes);
    return disk;
}
