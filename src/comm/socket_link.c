// Messages over sockets, and small collectives along a binary tree of them. A world and its parts
// use the same sockets, since their calls never overlap.
#include "comm/socket_link.h"

#include "base/hash.h"
#include "base/size.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

void socket_link_sever(const Link *link) {
    for (int32_t rank = 0; rank < link->socket_count; rank++)
        if (link->sockets[rank] >= 0)
            shutdown(link->sockets[rank], SHUT_RDWR);
}

// A message under way. Its size goes first, so that ranks out of step fail rather than misread.
typedef struct {
    Message message;
    int32_t peer;  // in the world
    int32_t size;  // as sent or received
    int64_t moved; // bytes of the size and the data
} Parcel;

static bool has_arrived(const Parcel *parcel) {
    return parcel->moved == (int64_t)sizeof parcel->size + parcel->message.bytes;
}

static bool is_next_on_its_socket(const Parcel *parcels, int32_t index) {
    const Parcel *parcel = &parcels[index];
    for (const Parcel *earlier = parcels; earlier < parcel; earlier++)
        if (earlier->peer == parcel->peer &&
            earlier->message.outgoing == parcel->message.outgoing && !has_arrived(earlier))
            return false;
    return !has_arrived(parcel);
}

// Moves as much as the socket takes or has, without waiting.
static Status advance(int socket, Parcel *parcel, Error *error) {
    const Message *message = &parcel->message;
    int64_t of_size = size_min(parcel->moved, sizeof parcel->size);
    int64_t of_data = parcel->moved - of_size;
    struct iovec rest[] = {{(char *)&parcel->size + of_size, sizeof parcel->size - (size_t)of_size},
                           {(char *)message->data + of_data, (size_t)(message->bytes - of_data)}};
    struct msghdr header = {.msg_iov = rest, .msg_iovlen = COUNT_OF(rest)};
    ssize_t moved = message->outgoing ? sendmsg(socket, &header, MSG_DONTWAIT | MSG_NOSIGNAL)
                                      : recvmsg(socket, &header, MSG_DONTWAIT);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return STATUS_OK;
    if (moved == 0 || (moved < 0 && (errno == EPIPE || errno == ECONNRESET)))
        return FAIL(error, STATUS_FAILED,
                    "lost the connection to rank %d, which has died, failed or left", parcel->peer);
    if (moved < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "lost the connection to rank %d", parcel->peer);
    parcel->moved += moved;
    pulse_beat();
    if (parcel->moved >= (int64_t)sizeof parcel->size && parcel->size != message->bytes)
        return FAIL(error, STATUS_FAILED, "rank %d is out of step: it sent %d bytes, not %d",
                    parcel->peer, parcel->size, message->bytes);
    return STATUS_OK;
}

static Status deliver(const Link *link, Parcel *parcels, int32_t count, Error *error) {
    for (;;) {
        struct pollfd waits[LINK_MOST_MESSAGES];
        nfds_t waiting = 0;
        for (int32_t i = 0; i < count; i++) {
            if (!is_next_on_its_socket(parcels, i))
                continue;
            int socket = link->sockets[parcels[i].peer];
            TRY(advance(socket, &parcels[i], error));
            if (!has_arrived(&parcels[i]))
                waits[waiting++] = (struct pollfd){
                    .fd = socket, .events = parcels[i].message.outgoing ? POLLOUT : POLLIN};
        }
        if (waiting == 0)
            return STATUS_OK;
        if (poll(waits, waiting, -1) < 0 && errno != EINTR)
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot wait for the other ranks");
    }
}

// A failure spreads from rank to rank, so that none waits for one that has given up.
static Status exchange(const Link *link, const Message *messages, int32_t count, Error *error) {
    Parcel parcels[LINK_MOST_MESSAGES];
    for (int32_t i = 0; i < count; i++)
        parcels[i] = (Parcel){.message = messages[i],
                              .peer = link->first + messages[i].peer * link->stride,
                              .size = messages[i].bytes};
    Status status = deliver(link, parcels, count, error);
    if (status != STATUS_OK)
        socket_link_sever(link);
    return status;
}

// In the tree, place p has the children 2p + 1 and 2p + 2. The root has place 0.
static Status broadcast(const Link *link, int32_t root, void *data, int32_t bytes, Error *error) {
    int32_t place = (link->rank - root + link->size) % link->size;
    Message from_parent = {data, bytes, ((place - 1) / 2 + root) % link->size, .outgoing = false};
    if (place > 0)
        TRY(exchange(link, &from_parent, 1, error));
    Message to_children[2];
    int32_t count = 0;
    for (int32_t child = 2 * place + 1; child < size_min(2 * place + 3, link->size); child++)
        to_children[count++] =
            (Message){data, bytes, (child + root) % link->size, .outgoing = true};
    return exchange(link, to_children, count, error);
}

static int64_t combined(Combine how, int64_t a, int64_t b) {
    if (how == COMBINE_SUM)
        return (int64_t)((uint64_t)a + (uint64_t)b); // which may wrap
    return how == COMBINE_MIN ? size_min(a, b) : size_max(a, b);
}

static Status combine(const Link *link, Combine how, int64_t *values, int32_t count, Error *error) {
    int64_t theirs[1024];
    int32_t rank = link->rank;
    for (int32_t begin = 0; begin < count; begin += COUNT_OF(theirs)) {
        int64_t *ours = values + begin;
        int32_t length = (int32_t)size_min(count - begin, COUNT_OF(theirs));
        int32_t bytes = length * (int32_t)sizeof *values;
        for (int32_t child = 2 * rank + 1; child < size_min(2 * rank + 3, link->size); child++) {
            TRY(exchange(link, &(Message){theirs, bytes, child, .outgoing = false}, 1, error));
            for (int32_t i = 0; i < length; i++)
                ours[i] = combined(how, ours[i], theirs[i]);
        }
        if (rank > 0)
            TRY(exchange(link, &(Message){ours, bytes, (rank - 1) / 2, .outgoing = true}, 1,
                         error));
        TRY(broadcast(link, 0, ours, bytes, error));
    }
    return STATUS_OK;
}

static Status split(const Link *link, int32_t first, int32_t stride, Link *part, Error *error) {
    (void)error;
    part->sockets = link->sockets;
    part->socket_count = link->socket_count;
    part->first = first;
    part->stride = stride;
    part->is_part = true;
    return STATUS_OK;
}

static void close_link(Link *link) {
    if (link->is_part)
        return;
    socket_link_sever(link);
    free(link->sockets);
}

const Transport socket_transport = {exchange, broadcast, combine, split, close_link};

static Status check_sockets(int32_t rank, int32_t size, const int *sockets, Error *error) {
    if (rank < 0 || rank >= size)
        return FAIL(error, STATUS_BAD_INPUT, "there is no rank %d of %d", rank, size);
    for (int32_t peer = 0; peer < size; peer++) {
        int type = 0;
        if (peer != rank && (getsockopt(sockets[peer], SOL_SOCKET, SO_TYPE, &type,
                                        &(socklen_t){sizeof type}) != 0 ||
                             type != SOCK_STREAM))
            return FAIL(error, STATUS_BAD_INPUT, "sockets[%d] is not a stream socket", peer);
    }
    return STATUS_OK;
}

// As for MPI, ranks share a host if they give the same name for it.
static Status find_place(World *world, Error *error) {
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, HOST_NAME_MAX);
    int64_t own = (int64_t)hash_text(name, 0);
    int64_t *hosts = calloc((size_t)world->size, sizeof *hosts);
    if (!hosts)
        return FAIL_NO_MEMORY(error);
    hosts[world->rank] = own;
    Status status = world_combine(world, COMBINE_SUM, hosts, world->size, error);
    for (int32_t rank = 0; rank < world->size; rank++) {
        world->local_rank += rank < world->rank && hosts[rank] == own;
        world->local_size += rank != world->rank && hosts[rank] == own;
    }
    free(hosts);
    return status;
}

Status socket_link_join(World *world, int32_t rank, int32_t size, const int *sockets,
                        Error *error) {
    *world = world_alone();
    TRY(check_sockets(rank, size, sockets, error));
    if (size == 1)
        return STATUS_OK;
    Link *link = malloc(sizeof *link);
    int *copy = calloc((size_t)size, sizeof *copy);
    if (!link || !copy) {
        free(link);
        free(copy);
        return FAIL_NO_MEMORY(error);
    }
    for (int32_t peer = 0; peer < size; peer++)
        copy[peer] = peer == rank ? -1 : sockets[peer];
    *link =
        (Link){&socket_transport, rank, size, .sockets = copy, .socket_count = size, .stride = 1};
    *world = (World){.rank = rank, .size = size, .local_size = 1, .link = link};
    Status status = find_place(world, error);
    if (status != STATUS_OK)
        world_drop(world);
    return status;
}
