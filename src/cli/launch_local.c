// Both ends of the socket between the command and the ranks that it starts.
#include "cli/launch_local.h"

#include "base/size.h"
#include "cli/launch_mpiexec.h"
#include "cli/launch_watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

// Holds the socket's name, which is abstract: it has no file to clean up.
static const char PARENT_VARIABLE[] = "SHARDLINE_PARENT";

static const int RELAYED_SIGNALS[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGTSTP};

// The descriptors that a rank is given.
typedef struct {
    int output, errors, note;
    int lifeline; // the reading end of a pipe that nobody writes to
} Gifts;

// One byte that carries them. It points into itself.
typedef struct {
    char byte;
    struct iovec data;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(Gifts))];
    struct msghdr header;
} Parcel;

static struct cmsghdr *parcel_prepare(Parcel *parcel) {
    *parcel = (Parcel){.data = {&parcel->byte, 1},
                       .header = {.msg_iov = &parcel->data,
                                  .msg_iovlen = 1,
                                  .msg_control = parcel->control,
                                  .msg_controllen = sizeof parcel->control}};
    return (struct cmsghdr *)parcel->control;
}

static bool send_gifts(int connection, Gifts gifts) {
    Parcel parcel;
    struct cmsghdr *control = parcel_prepare(&parcel);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof gifts);
    memcpy(CMSG_DATA(control), &gifts, sizeof gifts);
    return sendmsg(connection, &parcel.header, MSG_NOSIGNAL) == 1;
}

// When the parent's end closes, the kernel sends SIGKILL, whatever this process is doing.
static bool die_with(int lifeline) {
    return fcntl(lifeline, F_SETOWN, getpid()) == 0 && fcntl(lifeline, F_SETSIG, SIGKILL) == 0 &&
           fcntl(lifeline, F_SETFL, O_ASYNC) == 0 &&
           poll(&(struct pollfd){.fd = lifeline}, 1, 0) == 0;
}

static bool accept_gifts(int connection, int *note) {
    Parcel parcel;
    struct cmsghdr *control = parcel_prepare(&parcel);
    Gifts gifts;
    if (recvmsg(connection, &parcel.header, MSG_CMSG_CLOEXEC) != 1 ||
        control->cmsg_len != CMSG_LEN(sizeof gifts))
        return false;
    memcpy(&gifts, CMSG_DATA(control), sizeof gifts);
    *note = gifts.note;
    bool adopted = dup2(gifts.output, STDOUT_FILENO) >= 0 && dup2(gifts.errors, STDERR_FILENO) >= 0;
    close(gifts.output);
    close(gifts.errors);
    return adopted && die_with(gifts.lifeline);
}

Status local_rank_attach(LocalParent *parent, Error *error) {
    *parent = (LocalParent){-1, -1};
    const char *name = getenv(PARENT_VARIABLE);
    if (!name)
        return STATUS_OK;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, length);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);

    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot make a socket");
    if (connect(connection, (struct sockaddr *)&address, size) != 0 ||
        !accept_gifts(connection, &parent->note)) {
        close(connection);
        return FAIL(error, STATUS_FAILED, "the command that started this rank has gone");
    }
    parent->connection = connection;
    return STATUS_OK;
}

void local_rank_report_joined(const LocalParent *parent) {
    if (parent->connection >= 0) // it stays open: its closing tells of this rank's end
        send(parent->connection, "", 1, MSG_NOSIGNAL);
}

typedef struct {
    pid_t process;
    int connection, lifeline, note;
} Rank;

typedef struct {
    Rank *ranks;
    int32_t rank_count, attached;
    int listener, signals, log;
    int endings;        // an epoll instance, which lists the ranks in the order of their ending
    WatchdogNote first; // of the rank that ended first
    sigset_t old_mask;
    pid_t mpiexec;   // 0 once it has ended
    int outcome;     // as waitpid gives it
    int last_signal; // that was relayed, or 0
} Job;

// Signals that the caller ignores, as under nohup, stay ignored.
static Status catch_signals(Job *job, Error *error) {
    sigset_t caught;
    sigemptyset(&caught);
    sigaddset(&caught, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    for (int32_t i = 0; i < COUNT_OF(RELAYED_SIGNALS); i++) {
        struct sigaction action;
        if (sigaction(RELAYED_SIGNALS[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&caught, RELAYED_SIGNALS[i]);
    }
    sigprocmask(SIG_BLOCK, &caught, &job->old_mask);
    job->signals = signalfd(-1, &caught, SFD_CLOEXEC);
    return job->signals < 0 ? FAIL_ERRNO(error, STATUS_FAILED, "cannot catch signals") : STATUS_OK;
}

static Status open_listener(Job *job, Error *error) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    job->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    // Given no name, the kernel chooses one: a zero byte and five hexadecimal digits.
    if (job->listener < 0 ||
        bind(job->listener, (struct sockaddr *)&address, sizeof address.sun_family) != 0 ||
        listen(job->listener, job->rank_count) != 0 ||
        getsockname(job->listener, (struct sockaddr *)&address, &size) != 0 ||
        setenv(PARENT_VARIABLE, address.sun_path + 1, 1) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot make a socket for the ranks");
    return STATUS_OK;
}

static Status attach_rank(Job *job, Error *error) {
    int connection = accept4(job->listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot connect to %d ranks", job->rank_count);
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
        peer.uid != geteuid() || peer.pid <= 0) {
        close(connection); // anyone may connect to an abstract socket
        return STATUS_OK;
    }
    int ends[2] = {-1, -1};
    Status status = STATUS_OK;
    int note = memfd_create("rank", MFD_CLOEXEC);
    struct epoll_event ending = {EPOLLRDHUP, {.fd = note}};
    if (note < 0 || pipe2(ends, O_CLOEXEC) != 0 ||
        epoll_ctl(job->endings, EPOLL_CTL_ADD, connection, &ending) != 0 ||
        !send_gifts(connection, (Gifts){STDOUT_FILENO, STDERR_FILENO, note, ends[0]}))
        status = FAIL_ERRNO(error, STATUS_FAILED, "cannot connect to %d ranks", job->rank_count);
    close(ends[0]);
    job->ranks[job->attached++] = (Rank){peer.pid, connection, ends[1], note};
    return status;
}

// A rank that has ended is left alone, since its id may be another process's by now.
static void signal_ranks(const Job *job, int number) {
    for (int32_t i = 0; i < job->attached; i++)
        if (poll(&(struct pollfd){.fd = job->ranks[i].connection}, 1, 0) == 0)
            kill(job->ranks[i].process, number);
}

// Returns whether the job goes on.
static bool handle_signal(Job *job, int number) {
    if (number == SIGCHLD) {
        if (waitpid(job->mpiexec, &job->outcome, WNOHANG) == job->mpiexec)
            job->mpiexec = 0;
        return job->mpiexec != 0;
    }
    if (number == SIGTSTP) {
        signal_ranks(job, SIGSTOP);
        raise(SIGSTOP);
        signal_ranks(job, SIGCONT);
        return true;
    }
    job->last_signal = number;
    signal_ranks(job, number);
    return job->attached == job->rank_count;
}

// Returns whether the job goes on. Once one rank is lost, the launcher will kill the others, and
// their notes would only mislead.
static bool handle_first_ending(Job *job) {
    struct epoll_event ending;
    if (epoll_wait(job->endings, &ending, 1, 0) != 1)
        return true;
    if (pread(ending.data.fd, &job->first, sizeof job->first, 0) != sizeof job->first)
        job->first = (WatchdogNote){0};
    close(job->endings);
    job->endings = -1;
    return !job->first.expired;
}

static Status supervise(Job *job, Error *error) {
    for (;;) {
        struct pollfd sources[] = {{.fd = job->signals, .events = POLLIN},
                                   {.fd = job->endings, .events = POLLIN},
                                   {.fd = job->listener, .events = POLLIN}};
        if (poll(sources, job->attached < job->rank_count ? 3 : 2, -1) < 0 && errno != EINTR)
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot wait for the ranks");
        if (sources[1].revents && !handle_first_ending(job))
            return STATUS_OK;
        if (sources[2].revents)
            TRY(attach_rank(job, error));
        struct signalfd_siginfo caught;
        if (sources[0].revents && read(job->signals, &caught, sizeof caught) == sizeof caught &&
            !handle_signal(job, (int)caught.ssi_signo))
            return STATUS_OK;
    }
}

// Ends every process that is left. Returns how many ranks had joined the job.
static int32_t end_processes(Job *job) {
    close(job->listener);
    signal_ranks(job, SIGKILL);
    for (int32_t i = 0; i < job->attached; i++)
        close(job->ranks[i].lifeline);
    if (job->mpiexec > 0) {
        kill(job->mpiexec, SIGTERM);
        waitpid(job->mpiexec, &job->outcome, 0);
    }
    int32_t joined = 0;
    for (int32_t i = 0; i < job->attached; i++) {
        char byte;
        joined += recv(job->ranks[i].connection, &byte, 1, MSG_DONTWAIT) == 1;
        close(job->ranks[i].connection);
        close(job->ranks[i].note);
        waitpid(job->ranks[i].process, NULL, 0); // ours only if mpiexec left it behind
    }
    return joined;
}

static void show_log(int log) {
    char text[4096];
    ssize_t size = 0;
    for (off_t offset = 0; (size = pread(log, text, sizeof text, offset)) > 0; offset += size)
        fwrite(text, 1, (size_t)size, stderr);
}

// Ranks that exit with one of our own statuses have said why.
static Status conclude(const Job *job, int32_t joined, Error *error) {
    int code = WIFEXITED(job->outcome) ? WEXITSTATUS(job->outcome) : 128 + WTERMSIG(job->outcome);
    if (job->first.expired)
        exit(EXIT_FAILURE);
    bool started = joined == job->rank_count;
    if (started && (code == EXIT_SUCCESS || code == EX_TEMPFAIL))
        exit(code);
    // MPICH reports a rank's death from a signal as the signal's number.
    if (started && (code == EXIT_FAILURE || code == 2) && code != job->last_signal)
        exit(code);
    if (job->last_signal) {
        if (started) // before that, any handler of the command's own decides
            signal(job->last_signal, SIG_DFL);
        raise(job->last_signal); // so that a shell loop stops at Ctrl-C
        exit(128 + job->last_signal);
    }

    show_log(job->log);
    if (WIFSIGNALED(job->outcome))
        return FAIL(error, STATUS_FAILED, "mpiexec died of signal %d", WTERMSIG(job->outcome));
    if (!started)
        return FAIL(error, STATUS_FAILED,
                    "mpiexec could not start %d ranks; check that MPI's programs are installed, "
                    "and that `mpiexec -n 2 true` works",
                    job->rank_count);
    // Open MPI adds 128 to a signal's number, and MPICH does not.
    bool killed = code % 128 == SIGKILL;
    const char *fate = killed ? "was killed, perhaps for lack of memory" : "crashed";
    if (!*job->first.place)
        return FAIL(error, STATUS_FAILED, "a rank %s (mpiexec's exit status is %d)", fate, code);
    return FAIL(error, STATUS_FAILED,
                "rank %d %s; it was last seen %s (mpiexec's exit status is %d)", job->first.rank,
                fate, job->first.place, code);
}

static Status start(Job *job, char *program, char **arguments, Error *error) {
    TRY(catch_signals(job, error));
    job->ranks = calloc((size_t)job->rank_count, sizeof *job->ranks);
    if (!job->ranks)
        return FAIL_NO_MEMORY(error);
    TRY(open_listener(job, error));
    job->endings = epoll_create1(EPOLL_CLOEXEC);
    if (job->endings < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot watch the ranks");
    job->log = memfd_create("mpiexec", MFD_CLOEXEC);
    if (job->log < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot keep mpiexec's output");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    return mpiexec_start(job->rank_count, program, arguments, job->log, &job->mpiexec, error);
}

Status local_job_run(int32_t ranks, char *program, char **arguments, Error *error) {
    Job job = {.rank_count = ranks, .listener = -1, .signals = -1, .log = -1, .endings = -1};
    Status status = start(&job, program, arguments, error);
    if (status == STATUS_OK)
        status = supervise(&job, error);
    int32_t joined = end_processes(&job);
    free(job.ranks);
    close(job.signals);
    close(job.endings);
    sigprocmask(SIG_SETMASK, &job.old_mask, NULL);
    if (status == STATUS_OK)
        status = conclude(&job, joined, error);
    close(job.log);
    return status;
}
