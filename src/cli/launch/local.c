// Both ends of the socket between the command and the ranks that it starts.
#include "cli/launch/local.h"

#include "cli/launch/mpiexec.h"
#include "cli/launch/stop_signals.h"
#include "cli/launch/watchdog.h"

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

// How often the parent looks for signals that were sent to mpiexec.
enum { POLL_MILLISECONDS = 50 };

// Open MPI 4's mpiexec now and then deadlocks as it ends a job whose rank did not exit with 0. So
// ranks tell the parent their status, and after a death mpiexec gets only this long to explain it.
enum { POLLS_AFTER_A_DEATH = 10 * 1000 / POLL_MILLISECONDS };

// A rank sends one byte when it has joined the job, and then one with its exit status.
enum { JOINED = 255, UNREPORTED = -1 };

// A rank's end of the socket. It stays open, since its closing tells that the rank has ended.
static volatile sig_atomic_t to_parent = -1;

// The descriptors that a rank is given.
typedef struct {
    int input, output, errors, note;
    int lifeline; // the reading end of a pipe that nobody writes to
} Descriptors;

// A message of one byte that carries the descriptors. It points into itself, so it must not move.
typedef struct {
    char byte;
    struct iovec data;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(Descriptors))];
    struct msghdr header;
} Message;

static struct cmsghdr *message_prepare(Message *message) {
    *message = (Message){.data = {&message->byte, 1},
                         .header = {.msg_iov = &message->data,
                                    .msg_iovlen = 1,
                                    .msg_control = message->control,
                                    .msg_controllen = sizeof message->control}};
    return (struct cmsghdr *)message->control;
}

static bool send_descriptors(int connection, Descriptors given) {
    Message message;
    struct cmsghdr *control = message_prepare(&message);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof given);
    memcpy(CMSG_DATA(control), &given, sizeof given);
    return sendmsg(connection, &message.header, MSG_NOSIGNAL) == 1;
}

// When the parent's end closes, the kernel sends SIGKILL, whatever this process is doing.
static bool die_with(int lifeline) {
    return fcntl(lifeline, F_SETOWN, getpid()) == 0 && fcntl(lifeline, F_SETSIG, SIGKILL) == 0 &&
           fcntl(lifeline, F_SETFL, O_ASYNC) == 0 &&
           poll(&(struct pollfd){.fd = lifeline}, 1, 0) == 0;
}

static bool adopt_descriptors(int connection, int *note) {
    Message message;
    struct cmsghdr *control = message_prepare(&message);
    Descriptors given;
    if (recvmsg(connection, &message.header, MSG_CMSG_CLOEXEC) != 1 ||
        control->cmsg_len != CMSG_LEN(sizeof given))
        return false;
    memcpy(&given, CMSG_DATA(control), sizeof given);
    *note = given.note;
    bool adopted = dup2(given.input, STDIN_FILENO) >= 0 && dup2(given.output, STDOUT_FILENO) >= 0 &&
                   dup2(given.errors, STDERR_FILENO) >= 0;
    close(given.input);
    close(given.output);
    close(given.errors);
    return adopted && die_with(given.lifeline);
}

bool local_rank_is_unattached(void) {
    return getenv(PARENT_VARIABLE) && to_parent < 0;
}

Status local_rank_attach(int *note, Error *error) {
    *note = -1;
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
        !adopt_descriptors(connection, note)) {
        close(connection);
        return FAIL(error, STATUS_FAILED, "the command that started this rank has gone");
    }
    to_parent = connection;
    return STATUS_OK;
}

static void tell_parent(uint8_t news) {
    if (to_parent >= 0)
        send(to_parent, &news, 1, MSG_NOSIGNAL);
}

void local_rank_report_joined(void) {
    tell_parent(JOINED);
}

pid_t local_rank_parent(void) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(to_parent, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

void local_rank_report_exit(int exit_status) {
    tell_parent((uint8_t)exit_status);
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
    bool lost_one;      // a rank has ended
    WatchdogNote first; // of the rank that ended first
    int code;           // the exit status that it reported, or UNREPORTED
    int32_t polls_since_death;
    Mpiexec mpiexec;
    sigset_t relayed;
    int last_signal; // that was relayed, or 0
} Job;

static Status catch_signals(Job *job, Error *error) {
    sigset_t caught = *stop_signals();
    sigaddset(&caught, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    struct sigaction suspension;
    if (sigaction(SIGTSTP, NULL, &suspension) == 0 && suspension.sa_handler != SIG_IGN)
        sigaddset(&caught, SIGTSTP);
    sigemptyset(&job->relayed);
    sigprocmask(SIG_BLOCK, &caught, NULL);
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
        close(connection); // another user may connect to an abstract socket
        return STATUS_OK;
    }
    int ends[2] = {-1, -1};
    Status status = STATUS_OK;
    int note = memfd_create("rank", MFD_CLOEXEC);
    struct epoll_event ending = {EPOLLRDHUP, {.u32 = (uint32_t)job->attached}};
    // A rank may have been stopped since it connected, and EPIPE is then the first news of its end.
    if (note < 0 || pipe2(ends, O_CLOEXEC) != 0 ||
        epoll_ctl(job->endings, EPOLL_CTL_ADD, connection, &ending) != 0 ||
        (!send_descriptors(connection, (Descriptors){STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO,
                                                     note, ends[0]}) &&
         errno != EPIPE))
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
    if (number == SIGCHLD)
        return !mpiexec_has_ended(&job->mpiexec);
    if (number == SIGTSTP) {
        signal_ranks(job, SIGSTOP);
        raise(SIGSTOP);
        signal_ranks(job, SIGCONT);
        return true;
    }
    job->last_signal = number;
    sigaddset(&job->relayed, number);
    signal_ranks(job, number);
    return job->attached == job->rank_count;
}

// A stop signal to mpiexec counts as one to this process. It stays pending there, so only once.
static bool handle_mpiexec_signals(Job *job) {
    pid_t rank = job->attached > 0 ? job->ranks[0].process : 0;
    uint64_t pending = mpiexec_pending_signals(&job->mpiexec, rank);
    for (int number = 1; pending != 0; number++, pending >>= 1)
        if ((pending & 1) && sigismember(stop_signals(), number) == 1 &&
            sigismember(&job->relayed, number) == 0)
            return handle_signal(job, number);
    return true;
}

// Returns whether the job goes on. Once one rank is lost, the launcher will kill the others, and
// their notes would only mislead.
static bool handle_first_ending(Job *job) {
    struct epoll_event ending;
    if (epoll_wait(job->endings, &ending, 1, 0) != 1)
        return true;
    const Rank *rank = &job->ranks[ending.data.u32];
    if (pread(rank->note, &job->first, sizeof job->first, 0) != sizeof job->first)
        job->first = (WatchdogNote){0};
    uint8_t news[2];
    ssize_t count = recv(rank->connection, news, sizeof news, MSG_DONTWAIT | MSG_PEEK);
    if (count > 0 && news[count - 1] != JOINED)
        job->code = news[count - 1];
    job->lost_one = true;
    return !job->first.expired && job->code <= EXIT_SUCCESS;
}

// Returns whether the job goes on.
static bool await_explanation(Job *job) {
    if (!job->lost_one || job->code != UNREPORTED || ++job->polls_since_death < POLLS_AFTER_A_DEATH)
        return true;
    job->code = 128 + (job->last_signal ? job->last_signal : SIGKILL);
    return false;
}

static Status supervise(Job *job, Error *error) {
    for (;;) {
        struct pollfd sources[] = {{.fd = job->signals, .events = POLLIN},
                                   {.fd = job->lost_one ? -1 : job->endings, .events = POLLIN},
                                   {.fd = job->listener, .events = POLLIN}};
        nfds_t count = job->attached < job->rank_count ? 3 : 2;
        if (poll(sources, count, POLL_MILLISECONDS) < 0 && errno != EINTR)
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot wait for the ranks");
        if (sources[1].revents && !handle_first_ending(job))
            return STATUS_OK;
        if (sources[2].revents)
            TRY(attach_rank(job, error));
        struct signalfd_siginfo caught;
        if (sources[0].revents && read(job->signals, &caught, sizeof caught) == sizeof caught &&
            !handle_signal(job, (int)caught.ssi_signo))
            return STATUS_OK;
        if (!handle_mpiexec_signals(job) || !await_explanation(job))
            return STATUS_OK;
    }
}

// Ends every process that is left. Returns how many ranks had joined the job.
static int32_t end_processes(Job *job) {
    close(job->listener);
    signal_ranks(job, SIGKILL);
    for (int32_t i = 0; i < job->attached; i++)
        close(job->ranks[i].lifeline);
    mpiexec_end(&job->mpiexec);
    int32_t joined = 0;
    for (int32_t i = 0; i < job->attached; i++) {
        uint8_t news;
        joined += recv(job->ranks[i].connection, &news, 1, MSG_DONTWAIT) == 1 && news == JOINED;
        close(job->ranks[i].connection);
        close(job->ranks[i].note);
        waitpid(job->ranks[i].process, NULL, 0); // ours only if mpiexec left it behind
    }
    if (*job->mpiexec.folder)
        folder_discard(job->mpiexec.folder);
    return joined;
}

static void show_log(int log) {
    char text[4096];
    ssize_t size = 0;
    for (off_t offset = 0; (size = pread(log, text, sizeof text, offset)) > 0; offset += size)
        fwrite(text, 1, (size_t)size, stderr);
}

// Does to this process what the signal did to the job, so that a shell loop stops at Ctrl-C. While
// the ranks are starting, any handler of the command's own decides.
static _Noreturn void end_by_signal(int number, bool started) {
    if (started)
        signal(number, SIG_DFL);
    raise(number);
    stop_signals_unblock();
    exit(128 + number);
}

// Ranks that exit with one of our own statuses have said why.
static Status conclude(const Job *job, int32_t joined, Error *error) {
    int outcome = job->mpiexec.outcome;
    int code = WIFEXITED(outcome) ? WEXITSTATUS(outcome) : 128 + WTERMSIG(outcome);
    bool reported = job->code > EXIT_SUCCESS;
    if (reported)
        code = job->code;
    if (job->first.expired)
        exit(EXIT_FAILURE);
    bool started = joined == job->rank_count;
    if (code == EX_TEMPFAIL || (started && code == EXIT_SUCCESS))
        exit(code);
    if (!started && job->last_signal)
        end_by_signal(job->last_signal, started);
    if (!started && code > 128 && sigismember(stop_signals(), code - 128) == 1)
        end_by_signal(code - 128, started); // the signal reached a rank that was still loading
    bool ours = code == EXIT_FAILURE || code == 2;
    // Open MPI adds 128 to the number of a signal that ends a rank, and MPICH does not.
    if (sigismember(&job->relayed, code % 128) == 1 && !(ours && reported))
        end_by_signal(code % 128, started);
    if (started && ours)
        exit(code);
    if (started && code % 128 == SIGPIPE) // our output's reader has gone, as `head` does
        end_by_signal(SIGPIPE, started);

    if (!started && code % 128 == SIGBUS) // MPICH can keep its files nowhere else
        return FAIL(error, STATUS_FAILED,
                    "a rank died of SIGBUS while MPI started, as happens when /dev/shm is full; "
                    "make room there, or enlarge it (in Docker, with --shm-size)");
    stop_signals_unblock();
    show_log(job->log);
    if (WIFSIGNALED(outcome) && !reported)
        return FAIL(error, STATUS_FAILED, "mpiexec died of signal %d", WTERMSIG(outcome));
    if (!started)
        return FAIL(error, STATUS_FAILED,
                    "mpiexec could not start %d ranks; check that MPI's programs are installed, "
                    "and that `mpiexec -n 2 true` works",
                    job->rank_count);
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
    return mpiexec_start(&job->mpiexec, job->rank_count, program, arguments, job->log, error);
}

Status local_job_run(int32_t ranks, char *program, char **arguments, Error *error) {
    Job job = {.rank_count = ranks,
               .listener = -1,
               .signals = -1,
               .log = -1,
               .endings = -1,
               .code = UNREPORTED};
    Status status = start(&job, program, arguments, error);
    if (status == STATUS_OK)
        status = supervise(&job, error);
    int32_t joined = end_processes(&job);
    free(job.ranks);
    close(job.signals);
    close(job.endings);
    if (status == STATUS_OK)
        status = conclude(&job, joined, error);
    stop_signals_unblock();
    close(job.log);
    return status;
}
