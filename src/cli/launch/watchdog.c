// A thread that counts ticks of silence. Ticks stand still while the process is suspended.
#include "cli/launch/watchdog.h"

#include "base/size.h"
#include "base/ticker.h"
#include "comm/heartbeat.h"

#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

// News takes up to two ticks over each edge of the heartbeats' tree, and must cross it in time.
static const double TICKS_IN_TIMEOUT = 40;
static const double LONGEST_TICK_SECONDS = 0.1;
static const double SUSPECT_SECONDS = 0.7; // mpirun kills a second after its SIGTERM
static const double GIVE_UP_SECONDS = 3;   // after this much silence, no save is expected
static const double MPI_PATIENCE_SECONDS = 600;

// Many ranks notice one fault. The rank that knows its cause reports it first. The others wait for
// later turns, so that the launcher ends them before they repeat it.
typedef enum { TURN_WITNESS, TURN_STUCK, TURN_FIRST_WAITER, TURN_OTHERS } Turn;
static const double TURN_SECONDS = 1;

static struct {
    WatchdogSetup setup;
    double tick_seconds;
    pid_t launcher;
    Ticker ticker;
    Activity activity;
    Heartbeat *heartbeat; // this and `watching` change only while the ticker is stopped
    bool watching;
    int64_t idle_ticks;     // since any rank worked
    int64_t unwaited_ticks; // since this rank waited for another
    int64_t peak_memory;
    _Atomic(const atomic_bool *) signalled;
    bool named_neighbour, orphaned;
    atomic_bool suspicious; // a neighbour is silent just now
    atomic_bool threatened; // the launcher is about to kill this rank
    atomic_bool released;   // nothing more can be saved, so the launcher may go on
    WatchdogNote note;
} state;

// Wakes a suspended launcher. Another rank may suspend it again, so each tick repeats this.
static void release_launcher(void) {
    state.released = true;
    if (state.threatened && getppid() == state.launcher)
        kill(state.launcher, SIGCONT);
}

static void leave_note(bool expired) {
    WatchdogNote note = {.rank = state.setup.rank, .expired = expired};
    const char *operation = state.activity.operation;
    int64_t step = state.activity.step;
    if (step > 0)
        snprintf(note.place, sizeof note.place, "at step %" PRId64 ", in %s", step, operation);
    else
        snprintf(note.place, sizeof note.place, "before the first step, in %s", operation);
    state.note = note;
    if (state.setup.note >= 0 && pwrite(state.setup.note, &note, sizeof note, 0) < 0)
        state.setup.note = -1;
}

// A full pipe must not hold the watchdog up, hence the poll.
static void say(const char *cause) {
    char line[512];
    int length = snprintf(line, sizeof line, "shardline: rank %d, %s: %s\n", state.note.rank,
                          state.note.place, cause);
    if (poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 1000) == 1)
        (void)!write(STDERR_FILENO, line, (size_t)length);
}

static _Noreturn PRINTF_LIKE(1) void expire(const char *format, ...) {
    leave_note(true);
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    say(cause);
    release_launcher();
    _exit(EXIT_FAILURE);
}

static double seconds_in(int64_t ticks) {
    return (double)ticks * state.tick_seconds;
}

static bool is_overdue(int64_t ticks, Turn turn) {
    double timeout = state.setup.timeout;
    return seconds_in(ticks) >= timeout + (double)turn * fmin(TURN_SECONDS, timeout / 4);
}

static void check_neighbours(const HeartbeatNews *news) {
    int32_t rank = state.setup.rank;
    bool has_earlier_sibling = news->quietest < rank && (rank - 1) % HEARTBEAT_CHILDREN != 0;
    if (is_overdue(news->unheard_calls, has_earlier_sibling ? TURN_OTHERS : TURN_WITNESS))
        expire("rank %d has been silent for %g seconds (--timeout); it is stopped or dead, or its "
               "host cannot be reached",
               news->quietest, state.setup.timeout);

    double silence = seconds_in(news->unheard_calls);
    state.suspicious = silence >= SUSPECT_SECONDS;
    if (state.threatened && silence >= GIVE_UP_SECONDS)
        release_launcher();
    const atomic_bool *signalled = state.signalled;
    if (signalled && *signalled && state.suspicious && !has_earlier_sibling &&
        !state.named_neighbour) {
        char cause[64];
        snprintf(cause, sizeof cause, "told to stop, but rank %d does not answer", news->quietest);
        say(cause);
        state.named_neighbour = true;
    }
}

static void check_progress(void) {
    bool waiting = seconds_in(state.unwaited_ticks) < state.setup.timeout / 2;
    if (!waiting && is_overdue(state.idle_ticks, state.heartbeat ? TURN_STUCK : TURN_WITNESS))
        expire("this rank has got nothing done for %g seconds (--timeout); a disk, a server or a "
               "device may have stopped answering",
               state.setup.timeout);
    if (is_overdue(state.idle_ticks, state.setup.rank == 0 ? TURN_FIRST_WAITER : TURN_OTHERS))
        expire("the ranks have waited for each other for %g seconds (--timeout)",
               state.setup.timeout);
}

// The first touch of memory can be a hundred times slower than any later access, and happens
// inside single calls of memcpy or MPI. Growth is bounded, so it cannot hide a hang for long.
static bool has_grown(void) {
    struct rusage usage;
    if (getrusage(RUSAGE_SELF, &usage) != 0 || usage.ru_maxrss * KIB < state.peak_memory + MIB)
        return false;
    state.peak_memory = usage.ru_maxrss * KIB;
    return true;
}

static void check_launcher(void) {
    if (state.released || state.activity.aborting)
        release_launcher();
    if (!state.setup.managed || state.orphaned || getppid() == state.launcher)
        return;
    if (!state.signalled)
        expire("the launcher has gone");
    state.orphaned = true;
    kill(getpid(), SIGTERM);
    say("the launcher has gone, so the run stops");
}

static void tick(void *context) {
    (void)context;
    leave_note(false);
    check_launcher();

    unsigned pulse = pulse_take();
    bool worked = has_grown() || (pulse & PULSE_WORKED);
    HeartbeatNews news =
        state.heartbeat ? heartbeat_trade(state.heartbeat, worked) : (HeartbeatNews){0};
    state.idle_ticks = worked || news.worked ? 0 : state.idle_ticks + 1;
    state.unwaited_ticks = pulse & PULSE_WAITED ? 0 : state.unwaited_ticks + 1;

    double patience = fmax(state.setup.timeout, MPI_PATIENCE_SECONDS);
    if (state.watching) {
        check_neighbours(&news);
        check_progress();
    } else if (seconds_in(state.idle_ticks) >= patience) {
        expire("the other ranks have not answered for %g seconds", patience);
    }
}

static Status enter_phase(const char *operation, bool watching, Heartbeat *heartbeat,
                          Error *error) {
    ticker_stop(&state.ticker);
    activity_set(&state.activity, operation);
    state.watching = watching;
    state.heartbeat = heartbeat;
    state.idle_ticks = 0;
    leave_note(false);
    return ticker_start(&state.ticker, state.tick_seconds, tick, NULL, error);
}

Status watchdog_start(const WatchdogSetup *setup, Error *error) {
    state.setup = *setup;
    state.tick_seconds = fmin(setup->timeout / TICKS_IN_TIMEOUT, LONGEST_TICK_SECONDS);
    state.launcher = getppid();
    return enter_phase("starting MPI", false, NULL, error);
}

Status watchdog_watch(World *world, Error *error) {
    world->activity = &state.activity;
    Heartbeat *heartbeat = NULL;
    if (world->size > 1) {
        Status status = heartbeat_start(world, state.tick_seconds, &heartbeat, error);
        if (status != STATUS_OK) {
            heartbeat_stop(heartbeat);
            return status;
        }
    }
    return world_agree(world, enter_phase("set-up", true, heartbeat, error), error);
}

void watchdog_heed(const atomic_bool *signalled) {
    state.signalled = signalled;
}

void watchdog_hold_launcher(pid_t sender) {
    if (!state.setup.impatient || sender != state.launcher)
        return;
    state.threatened = true;
    if (state.suspicious)
        state.released = true;
    if (!state.released)
        kill(sender, SIGSTOP);
}

void watchdog_release(const World *world) {
    Error ignored;
    Heartbeat *heartbeat = state.heartbeat;
    activity_set(&state.activity, "waiting for the other ranks to finish");
    if (heartbeat)
        world_agree(world, STATUS_OK, &ignored);
    release_launcher();
    if (!heartbeat)
        return;
    enter_phase("shutting MPI down", false, NULL, &ignored);
    heartbeat_stop(heartbeat);
}

void watchdog_stop(void) {
    ticker_stop(&state.ticker);
}
