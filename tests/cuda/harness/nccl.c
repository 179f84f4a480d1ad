// NCCL between the processes of one host. Every operation is made of messages between pairs, and
// a message is a file in shared memory, which its receiver removes.
#include "internal.h"

#include <glob.h>
#include <nccl.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

enum { PATH_BYTES = 4096, MOST_RANKS = 16 };

typedef struct Call Call;

struct ncclComm {
    ncclUniqueId id; // the start of its files' names
    int rank, size;
    bool blocking, aborted;
    ncclResult_t state;
    int64_t issued, finished;                        // operations
    int64_t sent[MOST_RANKS], collected[MOST_RANKS]; // number the messages of each pair
    Call *unqueued;
};

typedef enum { JOIN, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, SEND_RECEIVE } Kind;

// What both ends must agree on.
typedef struct {
    Kind kind;
    ncclDataType_t type;
    size_t count;
} Envelope;

struct Call {
    ncclComm_t comm;
    Envelope envelope;
    cudaStream_t stream;
    const char *send;
    char *receive;
    bool started, hangs;
    // For SEND_RECEIVE, whose envelope is that of what it sends. A peer of -1 is none.
    int to, from;
    Envelope awaited;
};

static size_t bytes_of(Envelope envelope) {
    static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    REQUIRE(envelope.type <= ncclBfloat16, "NCCL's type %d is not modelled", envelope.type);
    return envelope.count * sizes[envelope.type];
}

static const char *folder(void) {
    const char *chosen = getenv("HARNESS_FOLDER");
    return chosen ? chosen : "/dev/shm";
}

static char *name_message(char *path, ncclComm_t comm, int from, int to, int64_t number) {
    snprintf(path, PATH_BYTES, "%s/%s-%d-%d-%lld", folder(), comm->id.internal, from, to,
             (long long)number);
    return path;
}

static void post(ncclComm_t comm, int to, Envelope envelope, const void *data) {
    char path[PATH_BYTES], draft[PATH_BYTES];
    FILE *file = fopen(name_message(draft, comm, -1 - comm->rank, to, 0), "wb");
    REQUIRE(file && fwrite(&envelope, sizeof envelope, 1, file) == 1 &&
                fwrite(data, 1, bytes_of(envelope), file) == bytes_of(envelope) &&
                fclose(file) == 0,
            "cannot write %s", draft);
    rename(draft, name_message(path, comm, comm->rank, to, comm->sent[to]++));
}

static bool has_posted(ncclComm_t comm, int from) {
    char path[PATH_BYTES];
    return access(name_message(path, comm, from, comm->rank, comm->collected[from]), F_OK) == 0;
}

static bool all_have_posted(ncclComm_t comm) {
    for (int from = 0; from < comm->size; from++)
        if (!has_posted(comm, from))
            return false;
    return true;
}

static void collect(ncclComm_t comm, int from, Envelope envelope, void *data) {
    char path[PATH_BYTES];
    Envelope theirs;
    FILE *file = fopen(name_message(path, comm, from, comm->rank, comm->collected[from]++), "rb");
    unlink(path);
    REQUIRE(file && fread(&theirs, sizeof theirs, 1, file) == 1, "cannot read %s", path);
    REQUIRE(memcmp(&theirs, &envelope, sizeof theirs) == 0,
            "ranks %d and %d make NCCL calls that do not match", comm->rank, from);
    REQUIRE(fread(data, 1, bytes_of(envelope), file) == bytes_of(envelope), "%s is short", path);
    fclose(file);
}

// Rounds at every addition, as NCCL does.
static void add(char *sum, const char *term, Envelope envelope) {
    if (envelope.type == ncclInt64 || envelope.type == ncclUint64) {
        for (size_t i = 0; i < envelope.count; i++)
            ((uint64_t *)sum)[i] += ((const uint64_t *)term)[i];
        return;
    }
    REQUIRE(envelope.type == ncclFloat32 || envelope.type == ncclBfloat16,
            "sums of NCCL's type %d are not modelled", envelope.type);
    DataType type = envelope.type == ncclFloat32 ? TYPE_FP32 : TYPE_BF16;
    for (size_t at = 0; at < bytes_of(envelope); at += (size_t)type_size(type)) {
        float a, b;
        floats_from_stored(&a, sum + at, type, 1);
        floats_from_stored(&b, term + at, type, 1);
        floats_to_stored(sum + at, &(float){a + b}, type, 1);
    }
}

// Sums go round a ring, so not in the order of ranks.
static void combine(const Call *call) {
    ncclComm_t comm = call->comm;
    Kind kind = call->envelope.kind;
    size_t bytes = bytes_of(call->envelope);
    char *term = zeros(bytes);
    for (int i = 0; i < comm->size; i++) {
        int rank = (i + 1 + (kind == REDUCE_SCATTER ? comm->rank : 0)) % comm->size;
        bool adds = i > 0 && kind != ALL_GATHER;
        char *place = call->receive + (kind == ALL_GATHER ? (size_t)rank * bytes : 0);
        collect(comm, rank, call->envelope, adds ? term : place);
        if (adds)
            add(place, term, call->envelope);
    }
    free(term);
}

static bool run_collective(Call *call) {
    ncclComm_t comm = call->comm;
    size_t step = call->envelope.kind == REDUCE_SCATTER ? bytes_of(call->envelope) : 0;
    for (int rank = 0; rank < comm->size && !call->started; rank++)
        post(comm, rank, call->envelope, call->send + (size_t)rank * step);
    call->started = true;
    if (!all_have_posted(comm))
        return false;
    combine(call);
    return true;
}

// As in NCCL, a send does not end before its receive has begun.
static bool run_send_receive(Call *call) {
    ncclComm_t comm = call->comm;
    char path[PATH_BYTES];
    if (!call->started && call->to >= 0)
        post(comm, call->to, call->envelope, call->send);
    call->started = true;
    if (call->from >= 0 && has_posted(comm, call->from)) {
        collect(comm, call->from, call->awaited, call->receive);
        call->from = -1;
    }
    return call->from < 0 && (call->to < 0 || access(name_message(path, comm, comm->rank, call->to,
                                                                  comm->sent[call->to] - 1),
                                                     F_OK) != 0);
}

static bool run_call(void *argument) {
    Call *call = argument;
    ncclComm_t comm = call->comm;
    if (!comm->aborted) {
        if (call->hangs) {
            comm->state = ncclRemoteError;
            return false;
        }
        if (!(call->envelope.kind == SEND_RECEIVE ? run_send_receive : run_collective)(call))
            return false;
    }
    comm->finished++;
    return true;
}

// A communicator that does not block may queue its work only once it is polled.
static ncclResult_t make_progress(ncclComm_t comm) {
    if (comm->state != ncclInProgress || (!comm->blocking && draw(2)))
        return comm->state;
    if (comm->unqueued)
        enqueue(comm->unqueued->stream, run_call, comm->unqueued);
    comm->unqueued = NULL;
    return comm->state = ncclSuccess;
}

static ncclResult_t submit(Call call) {
    static Call last;
    ncclComm_t comm = call.comm;
    REQUIRE(comm && !comm->aborted, "a call on a communicator that has ended");
    REQUIRE(comm->state != ncclInProgress, "a call on a communicator that is still in progress");
    REQUIRE(!last.comm || last.comm->finished == last.comm->issued || last.stream == call.stream,
            "NCCL operations on two streams at once may deadlock");
    if (comm->state != ncclSuccess)
        return comm->state;
    last = call;
    last.hangs = comm->rank == 1 && comm->issued == setting("HARNESS_NCCL_FAILS_AT", 0);
    comm->unqueued = memcpy(zeros(sizeof last), &last, sizeof last);
    comm->issued++;
    harness_counts.nccl_operations++;
    comm->state = ncclInProgress;
    return make_progress(comm);
}

static ncclResult_t issue(ncclComm_t comm, Envelope envelope, const char *send, char *receive,
                          cudaStream_t stream) {
    enter("a collective");
    REQUIRE(comm, "a call without a communicator");
    size_t bytes = bytes_of(envelope), own = bytes * (size_t)comm->rank;
    size_t sent = bytes * (size_t)(envelope.kind == REDUCE_SCATTER ? comm->size : 1);
    size_t received = bytes * (size_t)(envelope.kind == ALL_GATHER ? comm->size : 1);
    REQUIRE(!overlap(send, sent, receive, received) ||
                send + (sent > bytes ? own : 0) == receive + (received > bytes ? own : 0),
            "a collective's buffers overlap, but not in place");
    return submit((Call){comm, envelope, stream, .send = device_view(send, sent, "what NCCL sends"),
                         .receive = device_view(receive, received, "what NCCL receives")});
}

// A group has at most one send and one receive, which share a communicator and a stream.
static Call grouped;
static bool in_group;

// nccl.h declares these two without a prototype.
ncclResult_t ncclGroupStart(void), ncclGroupEnd(void); // NOLINT(readability-redundant-declaration)

ncclResult_t ncclGroupStart(void) {
    ENTER();
    REQUIRE(!in_group, "groups within groups are not modelled");
    grouped = (Call){.envelope.kind = SEND_RECEIVE, .to = -1, .from = -1};
    in_group = true;
    return ncclSuccess;
}

static void join_group(ncclComm_t comm, cudaStream_t stream, int peer, int *place) {
    REQUIRE(in_group && *place < 0, "only one send and one receive in a group are modelled");
    REQUIRE(!grouped.comm || (grouped.comm == comm && grouped.stream == stream),
            "a group has two communicators or streams");
    REQUIRE(comm && peer >= 0 && peer < comm->size, "there is no peer %d", peer);
    grouped.comm = comm;
    grouped.stream = stream;
    *place = peer;
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    ENTER();
    join_group(comm, stream, peer, &grouped.to);
    grouped.envelope = (Envelope){SEND_RECEIVE, datatype, count};
    grouped.send = device_view(sendbuff, bytes_of(grouped.envelope), "what NCCL sends");
    return ncclSuccess;
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    ENTER();
    join_group(comm, stream, peer, &grouped.from);
    grouped.awaited = (Envelope){SEND_RECEIVE, datatype, count};
    grouped.receive = device_view(recvbuff, bytes_of(grouped.awaited), "what NCCL receives");
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    ENTER();
    REQUIRE(in_group, "a group ends that never began");
    in_group = false;
    return grouped.comm ? submit(grouped) : ncclSuccess;
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return issue(comm, (Envelope){ALL_GATHER, datatype, sendcount}, sendbuff, recvbuff, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    REQUIRE(op == ncclSum, "only sums are modelled");
    Envelope envelope = {REDUCE_SCATTER, datatype, recvcount};
    return issue(comm, envelope, sendbuff, recvbuff, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    REQUIRE(op == ncclSum, "only sums are modelled");
    return issue(comm, (Envelope){ALL_REDUCE, datatype, count}, sendbuff, recvbuff, stream);
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    unsigned long long number;
    *uniqueId = (ncclUniqueId){{0}};
    if (getrandom(&number, sizeof number, 0) < 0)
        return ncclSystemError;
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "cuda-harness-%llx", number);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    ENTER();
    REQUIRE(!config || config->magic == 0xcafebeef, "a config without NCCL_CONFIG_INITIALIZER");
    REQUIRE(rank >= 0 && rank < nranks && nranks <= MOST_RANKS, "rank %d of %d", rank, nranks);
    ncclComm_t made = *comm = zeros(sizeof *made);
    *made = (struct ncclComm){commId, rank, nranks, .blocking = !config || config->blocking != 0};
    Envelope envelope = {JOIN, ncclInt32, 1};
    for (int peer = 0; peer < nranks; peer++)
        post(made, peer, envelope, &current_gpu);
    while (!all_have_posted(made))
        usleep(200);
    int sharers = 0;
    for (int peer = 0, gpu; peer < nranks; peer++) {
        collect(made, peer, envelope, &gpu);
        sharers += gpu == current_gpu;
    }
    REQUIRE(sharers == 1, "two ranks of a communicator share a GPU");
    made->issued = made->finished = 1;
    made->state = ncclInProgress;
    return make_progress(made);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    ENTER();
    REQUIRE(comm && !comm->aborted, "polling a communicator that has ended");
    *asyncError = make_progress(comm);
    return ncclSuccess;
}

// The communicator is kept, so that queued work can end and any later use is noticed.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    ENTER();
    REQUIRE(comm && !comm->aborted, "a communicator ends twice");
    comm->aborted = true;
    char pattern[PATH_BYTES];
    snprintf(pattern, sizeof pattern, "%s/%s-*-%d-*", folder(), comm->id.internal, comm->rank);
    glob_t unread = {0};
    glob(pattern, 0, NULL, &unread);
    for (size_t i = 0; i < unread.gl_pathc; i++)
        unlink(unread.gl_pathv[i]);
    globfree(&unread);
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    REQUIRE(comm->state == ncclSuccess, "a communicator that failed or is busy must be aborted");
    if (comm->finished < comm->issued)
        wait_for_all_streams();
    comm->state = ncclInProgress;
    return make_progress(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ncclCommFinalize(comm);
    return ncclCommAbort(comm);
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "a pretend peer has gone" : "a pretend failure";
}
