// Looks for the NVIDIA driver's files, and loads the CUDA module.
#include "device/cuda/loader.h"

#include "base/file.h"
#include "base/size.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MODULE_FILE "libshardline_cuda.so"

static const char *named_module(void) {
    const char *path = getenv("SHARDLINE_CUDA_MODULE");
    return path && *path ? path : NULL;
}

// Slurm sets NoDevFiles for a job without GPUs.
static bool gpus_are_hidden(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && (!*visible || *visible == '-' || strcmp(visible, "NoDevFiles") == 0);
}

// EPERM comes from a cgroup that gives the device to some other job.
static bool has_file(const char *root, const char *pattern) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s", root, pattern);
    glob_t matches = {0};
    bool found = false;
    if (glob(path, GLOB_NOSORT, NULL, &matches) == 0)
        for (size_t i = 0; i < matches.gl_pathc; i++)
            found = found || access(matches.gl_pathv[i], R_OK) == 0 || errno != EPERM;
    globfree(&matches);
    return found;
}

GpuPresence cuda_gpu_presence(const char *root) {
    if (gpus_are_hidden())
        return GPU_ABSENT;
    if (has_file(root, "/dev/nvidia[0-9]*"))
        return GPU_PRESENT;
    // A driver may make its device files on first use, but a container sees /proc's entries even
    // for GPUs that it was not given. WSL has neither.
    bool possible = named_module() || has_file(root, "/proc/driver/nvidia/gpus/*") ||
                    has_file(root, "/usr/lib/wsl/lib/libcuda.so.1");
    return possible ? GPU_POSSIBLE : GPU_ABSENT;
}

// Where the module lies, as seen from the program or the shared library: in the build tree, from
// bin/ or lib/, and from a folder such as lib/x86_64-linux-gnu/.
static const char *const places[] = {MODULE_FILE, "../lib/shardline/" MODULE_FILE,
                                     "../shardline/" MODULE_FILE};

// Finds the folder of the file that holds this code. To the dynamic linker, only a program has no
// name.
static Status find_own_folder(char folder[PATH_MAX], Error *error) {
    Dl_info symbol;
    struct link_map *file = NULL;
    if (dladdr1(places, &symbol, (void **)&file, RTLD_DL_LINKMAP) && *file->l_name &&
        dlinfo(file, RTLD_DI_ORIGIN, folder) == 0)
        return STATUS_OK;
    ssize_t length = readlink("/proc/self/exe", folder, PATH_MAX - 1);
    if (length < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot find this program at /proc/self/exe");
    folder[length] = '\0';
    *strrchr(folder, '/') = '\0';
    return STATUS_OK;
}

static Status find_module(char path[PATH_MAX], Error *error) {
    char folder[PATH_MAX];
    TRY(find_own_folder(folder, error));
    for (int32_t i = 0; i < COUNT_OF(places); i++) {
        TRY(path_join(path, folder, places[i], error));
        if (path_exists(path))
            return STATUS_OK;
    }
    return FAIL(error, STATUS_BAD_INPUT,
                "the CUDA module is missing: there is no " MODULE_FILE " in %s; build again with "
                "the CUDA toolkit's nvcc on the PATH, or name the file in SHARDLINE_CUDA_MODULE",
                folder);
}

Status cuda_module_load(const CudaModule **module, Error *error) {
    char found[PATH_MAX];
    const char *path = named_module();
    if (!path) {
        TRY(find_module(found, error));
        path = found;
    } else if (!path_exists(path)) {
        return FAIL(error, STATUS_BAD_INPUT,
                    "the CUDA module is missing: there is no %s; correct or unset "
                    "SHARDLINE_CUDA_MODULE",
                    path);
    }
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the CUDA module %s cannot be loaded: %s; if a library is missing, add the "
                    "CUDA toolkit's to LD_LIBRARY_PATH",
                    path, dlerror());
    const CudaModule *(*entry)(void) = dlsym(library, "shardline_cuda_module");
    *module = entry ? entry() : NULL;
    if (*module && (*module)->abi == CUDA_MODULE_ABI &&
        strcmp((*module)->version, SHARDLINE_VERSION) == 0)
        return STATUS_OK;
    *module = NULL;
    dlclose(library);
    return FAIL(error, STATUS_BAD_INPUT,
                "%s is not the CUDA module of Shardline " SHARDLINE_VERSION
                "; build the program and the module together",
                path);
}
