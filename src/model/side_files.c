// Finds the files that transformers loads by names of their own, as it finds them.
#include "model/side_files.h"

#include "base/file.h"
#include "base/size.h"
#include "base/text.h"

#include <string.h>

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

static const int64_t FILE_LIMIT = 256 * MIB;

Status side_file_copy_as(const char *file, const char *to, const char *name, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, to, name, error));
    Pool pool = {0};
    char *data = NULL;
    int64_t size = 0;
    Status status = file_read_whole(&pool, file, FILE_LIMIT, &data, &size, error);
    if (status == STATUS_OK)
        status = file_write_whole(path, data, size, error);
    pool_free(&pool);
    return status;
}

Status side_file_copy(const char *from, const char *to, const char *name, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, from, name, error));
    return path_exists(path) ? side_file_copy_as(path, to, name, error) : STATUS_OK;
}

Status side_files_copy_templates(const char *from, const char *to, Error *error) {
    char source[PATH_MAX], target[PATH_MAX];
    TRY(path_join(source, from, TEMPLATES_FOLDER, error));
    TRY(path_join(target, to, TEMPLATES_FOLDER, error));
    if (!path_is_folder(source))
        return STATUS_OK;
    FolderWalk walk = {source, .error = error};
    while (folder_next(&walk)) {
        if (!text_ends_with(walk.name, ".jinja") || walk.name[0] == '.')
            continue;
        walk.status = folder_create(target, error);
        if (walk.status == STATUS_OK)
            walk.status = side_file_copy_as(walk.path, target, walk.name, error);
    }
    return walk.cause ? STATUS_BAD_INPUT : walk.status;
}

typedef struct {
    Pool pool;
    Names files;
    FetchFile *fetch; // or NULL
    void *context;
    bool complete; // every file was found
} Modules;

// `name` starts with a module's, as in "modeling.Model".
static void add_module(Modules *modules, const char *name) {
    int length = (int)strspn(name, NAME_LETTERS);
    const char *file = length > 0 ? pool_format(&modules->pool, "%.*s.py", length, name) : NULL;
    for (int32_t i = 0; file && i < modules->files.count; i++)
        if (strcmp(file, modules->files.items[i]) == 0)
            return;
    if (file)
        ARRAY_PUSH(&modules->pool, &modules->files, file);
}

// A class in another repository is written "owner/name--module.Class", and needs no file.
static void add_classes(Modules *modules, json_t *value) {
    if (json_is_string(value) && !strstr(json_string_value(value), "--"))
        add_module(modules, json_string_value(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        add_classes(modules, json_array_get(value, i));
    const char *key = NULL;
    json_t *member = NULL;
    json_object_foreach(value, key, member) {
        add_classes(modules, member);
    }
}

// Adds the modules that lines of the form "from .module import ..." name.
static void add_imports(Modules *modules, const char *code) {
    for (const char *at = code; *at; at += strcspn(at, "\n")) {
        at += strspn(at, " \t\n");
        if (!text_starts_with(at, "from "))
            continue;
        at += strlen("from") + strspn(at + strlen("from"), " ");
        if (*at == '.')
            add_module(modules, at + 1);
    }
}

static Status find_modules(Modules *modules, const char *from, const json_t *settings,
                           Error *error) {
    add_classes(modules, json_object_get(settings, "auto_map"));
    for (int32_t i = 0; i < modules->files.count; i++) {
        if (modules->fetch)
            TRY(modules->fetch(modules->context, modules->files.items[i], error));
        if (!from || !folder_has(from, modules->files.items[i]))
            return STATUS_OK;
        char path[PATH_MAX], *code = NULL;
        int64_t size = 0;
        TRY(path_join(path, from, modules->files.items[i], error));
        TRY(file_read_whole(&modules->pool, path, FILE_LIMIT, &code, &size, error));
        add_imports(modules, code);
    }
    modules->complete = true;
    return POOL_STATUS(&modules->pool, error);
}

Status side_files_copy_code(const char *from, const char *to, json_t *settings, Error *error) {
    Modules modules = {0};
    Status status = find_modules(&modules, from, settings, error);
    if (!modules.complete)
        json_object_del(settings, "auto_map");
    for (int32_t i = 0; status == STATUS_OK && modules.complete && i < modules.files.count; i++)
        status = side_file_copy(from, to, modules.files.items[i], error);
    pool_free(&modules.pool);
    return status;
}

Status side_files_fetch_code(const char *from, const json_t *settings, FetchFile *fetch,
                             void *context, Error *error) {
    Modules modules = {.fetch = fetch, .context = context};
    Status status = find_modules(&modules, from, settings, error);
    pool_free(&modules.pool);
    return status;
}
