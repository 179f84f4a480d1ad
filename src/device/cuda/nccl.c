// NCCL, loaded when it is first wanted. Its communicators are non-blocking, the only kind that can
// be aborted safely, although NCCL then starts a thread to queue each collective. All use the
// communication stream, so their collectives have one order.
#include "device/cuda/gpu.h"

#ifndef SHARDLINE_NCCL

static Status load(Device *device, Error *error) {
    (void)device;
    return FAIL(error, STATUS_FAILED, "the CUDA module was built without nccl.h");
}

const NcclFunctions gpu_nccl_functions = {.load = load};

void gpu_watch_nccl(Gpu *gpu) {
    (void)gpu;
}

void gpu_close_nccl(Gpu *gpu) {
    (void)gpu;
}

#else

#include "device/cuda/kernels/kernels.h"

#include <assert.h>
#include <dlfcn.h>
#include <nccl.h>
#include <stdlib.h>

enum { OLDEST_VERSION = NCCL_VERSION(2, 18, 0) };

static_assert(sizeof(NcclKey) == sizeof(ncclUniqueId), "a key holds an id");

struct NcclGroup {
    NcclGroup *next;
    ncclComm_t communicator; // NULL once aborted
};

struct Nccl {
    __typeof__(ncclGetVersion) *get_version;
    __typeof__(ncclGetErrorString) *get_error_string;
    __typeof__(ncclGetUniqueId) *get_unique_id;
    __typeof__(ncclCommInitRankConfig) *init_rank;
    __typeof__(ncclCommGetAsyncError) *get_async_error;
    __typeof__(ncclCommFinalize) *finalize;
    __typeof__(ncclCommDestroy) *destroy;
    __typeof__(ncclCommAbort) *abort;
    __typeof__(ncclAllGather) *all_gather;
    __typeof__(ncclReduceScatter) *reduce_scatter;
    __typeof__(ncclAllReduce) *all_reduce;
    __typeof__(ncclGroupStart) *group_start;
    __typeof__(ncclGroupEnd) *group_end;
    __typeof__(ncclSend) *send;
    __typeof__(ncclRecv) *receive;
    NcclGroup *groups;
};

static bool find_functions(Nccl *nccl, void *library) {
    return (nccl->get_version = dlsym(library, "ncclGetVersion")) &&
           (nccl->get_error_string = dlsym(library, "ncclGetErrorString")) &&
           (nccl->get_unique_id = dlsym(library, "ncclGetUniqueId")) &&
           (nccl->init_rank = dlsym(library, "ncclCommInitRankConfig")) &&
           (nccl->get_async_error = dlsym(library, "ncclCommGetAsyncError")) &&
           (nccl->finalize = dlsym(library, "ncclCommFinalize")) &&
           (nccl->destroy = dlsym(library, "ncclCommDestroy")) &&
           (nccl->abort = dlsym(library, "ncclCommAbort")) &&
           (nccl->all_gather = dlsym(library, "ncclAllGather")) &&
           (nccl->reduce_scatter = dlsym(library, "ncclReduceScatter")) &&
           (nccl->all_reduce = dlsym(library, "ncclAllReduce")) &&
           (nccl->group_start = dlsym(library, "ncclGroupStart")) &&
           (nccl->group_end = dlsym(library, "ncclGroupEnd")) &&
           (nccl->send = dlsym(library, "ncclSend")) &&
           (nccl->receive = dlsym(library, "ncclRecv"));
}

// The library stays loaded, as its threads may outlive its communicators.
static Status load(Device *device, Error *error) {
    Gpu *gpu = gpu_select(device);
    if (gpu->nccl)
        return STATUS_OK;
    const char *path = getenv("SHARDLINE_NCCL");
    if (!path || !*path)
        path = "libnccl.so.2";
    if (strcmp(path, "off") == 0)
        return FAIL(error, STATUS_FAILED, "SHARDLINE_NCCL is off");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(error, STATUS_FAILED, "NCCL cannot be loaded (%s)", dlerror());
    Nccl *nccl = POOL_NEW(&gpu->pool, Nccl, 1);
    if (!nccl)
        return FAIL_NO_MEMORY(error);
    int version = 0;
    if (!find_functions(nccl, library) || nccl->get_version(&version) != ncclSuccess ||
        version < OLDEST_VERSION)
        return FAIL(error, STATUS_FAILED, "%s is not NCCL 2.18 or newer", path);
    gpu->nccl = nccl;
    return STATUS_OK;
}

static void fail(Gpu *gpu, const char *action, const char *cause) {
    Error error;
    error_write(&error,
                "NCCL cannot %s: %s; NCCL_DEBUG=WARN tells more, and SHARDLINE_NCCL=off uses MPI "
                "instead",
                action, cause);
    cuda_fail(&gpu->context, STATUS_FAILED, &error);
}

static ncclResult_t state_of(const Nccl *nccl, const NcclGroup *group) {
    ncclResult_t state = ncclSuccess;
    ncclResult_t result = nccl->get_async_error(group->communicator, &state);
    return result == ncclSuccess ? state : result;
}

// Waits until a call has done its part on the host. Only then is a collective in the stream.
static void settle(Gpu *gpu, const NcclGroup *group, ncclResult_t result, const char *action) {
    double waited = 0;
    while (result == ncclInProgress && (result = state_of(gpu->nccl, group)) == ncclInProgress) {
        if (waited > gpu->timeout_seconds) {
            fail(gpu, action, "the other ranks did not answer in time");
            return;
        }
        waited += gpu_pause(waited);
    }
    if (result != ncclSuccess)
        fail(gpu, action, gpu->nccl->get_error_string(result));
}

void gpu_watch_nccl(Gpu *gpu) {
    const Nccl *nccl = gpu->nccl;
    if (!nccl)
        return;
    for (const NcclGroup *group = nccl->groups; group && gpu_works(gpu); group = group->next)
        settle(gpu, group, ncclInProgress, "finish a collective");
    for (NcclGroup *group = nccl->groups; group && !gpu_works(gpu); group = group->next) {
        if (group->communicator)
            nccl->abort(group->communicator);
        group->communicator = NULL;
    }
}

void gpu_close_nccl(Gpu *gpu) {
    Nccl *nccl = gpu->nccl;
    while (nccl && nccl->groups && gpu_works(gpu)) {
        NcclGroup *group = nccl->groups;
        settle(gpu, group, nccl->finalize(group->communicator), "shut down");
        if (!gpu_works(gpu))
            break;
        nccl->destroy(group->communicator);
        nccl->groups = group->next;
    }
    gpu_watch_nccl(gpu); // aborts any that are left
}

static Status make_key(Device *device, NcclKey *key, Error *error) {
    Gpu *gpu = gpu_select(device);
    ncclUniqueId id = {0};
    ncclResult_t result = gpu->nccl->get_unique_id(&id);
    if (result != ncclSuccess)
        fail(gpu, "start", gpu->nccl->get_error_string(result));
    memcpy(key, &id, sizeof id);
    return cuda_failure(&gpu->context, error);
}

static Status join(Device *device, const NcclKey *key, int32_t place, int32_t size,
                   NcclGroup **group, Error *error) {
    Gpu *gpu = gpu_select(device);
    NcclGroup *made = *group = POOL_NEW(&gpu->pool, NcclGroup, 1);
    if (!made)
        return FAIL_NO_MEMORY(error);
    made->next = gpu->nccl->groups;
    gpu->nccl->groups = made;
    ncclUniqueId id;
    memcpy(&id, key, sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = gpu->nccl->init_rank(&made->communicator, size, id, place, &config);
    settle(gpu, made, result, "connect the ranks");
    gpu_watch_nccl(gpu);
    return cuda_failure(&gpu->context, error);
}

static cudaStream_t stream_of(const Gpu *gpu) {
    return gpu->streams[STREAM_COMMUNICATE];
}

static ncclDataType_t nccl_type(DataType type) {
    return type == TYPE_FP32 ? ncclFloat32 : type == TYPE_BF16 ? ncclBfloat16 : ncclFloat16;
}

// A collective of one member only copies.
static void copy_alone(Gpu *gpu, void *to, const void *from, int64_t bytes) {
    if (to != from)
        cuda_check(
            &gpu->context,
            cudaMemcpyAsync(to, from, (size_t)bytes, cudaMemcpyDeviceToDevice, stream_of(gpu)),
            "copy on the GPU");
}

static void all_gather(Device *device, NcclGroup *group, void *whole, const void *shard,
                       int64_t shard_bytes) {
    Gpu *gpu = gpu_select(device);
    if (!gpu_works(gpu) || shard_bytes == 0)
        return;
    if (!group) {
        copy_alone(gpu, whole, shard, shard_bytes);
        return;
    }
    ncclResult_t result = gpu->nccl->all_gather(shard, whole, (size_t)shard_bytes, ncclUint8,
                                                group->communicator, stream_of(gpu));
    settle(gpu, group, result, "gather weights");
}

static void reduce_scatter(Device *device, NcclGroup *group, void *shard, const void *whole,
                           int64_t shard_count, DataType type) {
    Gpu *gpu = gpu_select(device);
    if (!gpu_works(gpu) || shard_count == 0)
        return;
    if (!group) {
        copy_alone(gpu, shard, whole, shard_count * type_size(type));
        return;
    }
    ncclResult_t result =
        gpu->nccl->reduce_scatter(whole, shard, (size_t)shard_count, nccl_type(type), ncclSum,
                                  group->communicator, stream_of(gpu));
    settle(gpu, group, result, "reduce gradients");
}

static void sum_in_place(Gpu *gpu, NcclGroup *group, void *values, int64_t count,
                         ncclDataType_t type) {
    if (!gpu_works(gpu) || count == 0 || !group)
        return;
    ncclResult_t result = gpu->nccl->all_reduce(values, values, (size_t)count, type, ncclSum,
                                                group->communicator, stream_of(gpu));
    settle(gpu, group, result, "sum over the ranks");
}

static void all_reduce(Device *device, NcclGroup *group, void *values, int64_t count,
                       DataType type) {
    sum_in_place(gpu_select(device), group, values, count, nccl_type(type));
}

static void join_sums(Device *device, NcclGroup *group, ExactSum *sum) {
    sum_in_place(gpu_select(device), group, sum, EXACT_SUM_WORDS, ncclInt64);
}

static bool is_accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
}

// NCCL runs the calls between a start and an end at once. Every start needs its end.
static void send_receive(Device *device, NcclGroup *group, Transfer out, Transfer in) {
    Gpu *gpu = gpu_select(device);
    const Nccl *nccl = gpu->nccl;
    if (!gpu_works(gpu) || out.bytes + in.bytes == 0)
        return;
    if (!group) {
        copy_alone(gpu, in.memory, out.memory, out.bytes);
        return;
    }
    ncclResult_t result = nccl->group_start();
    if (is_accepted(result)) {
        if (out.bytes > 0)
            result = nccl->send(out.memory, (size_t)out.bytes, ncclUint8, out.peer,
                                group->communicator, stream_of(gpu));
        if (in.bytes > 0 && is_accepted(result))
            result = nccl->receive(in.memory, (size_t)in.bytes, ncclUint8, in.peer,
                                   group->communicator, stream_of(gpu));
        ncclResult_t ended = nccl->group_end();
        result = is_accepted(result) ? ended : result;
    }
    settle(gpu, group, result, "exchange Muon's matrices");
}

static void cast(Device *device, void *to, DataType to_type, const void *from, DataType from_type,
                 int64_t count, bool accumulate) {
    Gpu *gpu = gpu_select(device);
    if (!gpu_works(gpu))
        return;
    cuda_cast(stream_of(gpu), matrix_of(to, to_type, count), matrix_of(from, from_type, count), 1,
              count, accumulate);
    cuda_check(&gpu->context, cudaGetLastError(), "cast gradients on the GPU");
}

const NcclFunctions gpu_nccl_functions = {.load = load,
                                          .make_key = make_key,
                                          .join = join,
                                          .all_gather = all_gather,
                                          .reduce_scatter = reduce_scatter,
                                          .all_reduce = all_reduce,
                                          .join_sums = join_sums,
                                          .send_receive = send_receive,
                                          .cast = cast};

#endif
