// Sets the host's settings aside for the length of a call, and keeps each thread's last message.
#include "api/call.h"

#include <omp.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static _Thread_local Error latest_failure;

// The processes in which this thread led OpenMP's threads, and in which a trainer used MPI; or 0.
static _Thread_local pid_t openmp_process;
static _Atomic pid_t mpi_process;

const char *sl_version(void) {
    return SHARDLINE_VERSION;
}

const char *sl_message(void) {
    return latest_failure.message;
}

// glibc's C locale is static, so asking for it cannot fail.
Call call_begin(void) {
    Call call = {.locale = newlocale(LC_ALL_MASK, "C", (locale_t)0),
                 .host_threads = omp_get_max_threads()};
    call.host_locale = uselocale(call.locale);
    fegetenv(&call.host_mode);
    fesetenv(FE_DFL_ENV);
    return call;
}

sl_status call_end(Call *call, Status status) {
    static const sl_status statuses[] = {[STATUS_BAD_INPUT] = SL_BAD_INPUT,
                                         [STATUS_FAILED] = SL_FAILED,
                                         [STATUS_NO_MEMORY] = SL_NO_MEMORY};
    omp_set_num_threads(call->host_threads); // OpenBLAS changes it
    fesetenv(&call->host_mode);
    uselocale(call->host_locale);
    freelocale(call->locale);
    if (status == STATUS_OK)
        return SL_OK;
    keywords_respell(&call->error, &call->caller);
    latest_failure = call->error;
    return call->out_of_order ? SL_BAD_STATE : statuses[status];
}

// GNU OpenMP keeps a pool for each thread that has led one, and a forked child waits for it for
// ever. omp_pause_resource_all would free it, but the runtime that a host has loaded may predate
// that.
Status call_claim_thread(Call *call) {
    pid_t process = getpid();
    if (mpi_process && mpi_process != process)
        return FAIL_OUT_OF_ORDER(call,
                                 "this process was forked from a rank, and MPI does not survive "
                                 "a fork; start a new program instead");
    if (openmp_process && openmp_process != process)
        return FAIL_OUT_OF_ORDER(call,
                                 "this thread was forked after it had used a trainer, and OpenMP "
                                 "does not survive that; use a new thread, or fork earlier");
    openmp_process = process;
    return STATUS_OK;
}

void call_claim_mpi(void) {
    mpi_process = getpid();
}

Status call_read_struct(void *own, size_t size, const void *given, const char *name, Error *error) {
    enum { LARGEST = 4096 };
    memset(own, 0, size);
    if (!given)
        return FAIL(error, STATUS_BAD_INPUT, "%s is NULL", name);
    size_t stated = *(const size_t *)given;
    if (stated <= sizeof stated || stated > LARGEST || stated % sizeof stated != 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s has the size %zu; set that member to its sizeof",
                    name, stated);
    for (size_t at = size; at < stated; at++)
        if (((const char *)given)[at] != 0)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s sets a member that Shardline " SHARDLINE_VERSION " lacks; upgrade it",
                        name);
    memcpy(own, given, stated < size ? stated : size);
    return STATUS_OK;
}
