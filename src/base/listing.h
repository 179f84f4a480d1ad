// The files of a model's folder or a checkpoint, which have at most one level of subfolders.
#pragma once

#include "base/path.h"
#include "base/pool.h"

// Lists the regular files, sorted, as "name" or "subfolder/name". Follows no link.
Status folder_list(Pool *pool, const char *folder, Names *names, Error *error);

bool listed_name_is_valid(const char *name); // one path component, or two

// Joins the folder and the name, and creates the name's subfolder if it has one.
Status listed_path_prepare(char out[PATH_MAX], const char *folder, const char *name, Error *error);

// Removes the file if it exists, and its subfolder if that is then empty.
Status listed_file_remove(const char *folder, const char *name, Error *error);

// Gives each of `folder`'s files and subfolders the permissions of its namesake in `earlier`. A
// file without one takes those of the file `usual` there.
Status folder_inherit_access(const char *folder, const char *earlier, const char *usual,
                             Error *error);
