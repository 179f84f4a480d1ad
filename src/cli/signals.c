// The handler, which does only what is safe in one.
#include "cli/signals.h"

#include "cli/commands.h"
#include "cli/launch/local.h"
#include "cli/launch/stop_signals.h"
#include "cli/launch/watchdog.h"
#include "cli/output.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

// Only someone who has read the offer gives a run up. A Ctrl-C that follows another sooner than
// this is a held key, a double tap, or a wrapper such as `timeout` passing the first one on.
enum { READING_MILLISECONDS = 1000 };

static atomic_bool deferring, speaking, offers_to_quit, stop_wanted;
static atomic_llong last_interrupt; // in milliseconds; 0 before the first

static void interrupt(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    long long now = time.tv_sec * 1000 + time.tv_nsec / 1000000 + 1;
    long long last = atomic_exchange(&last_interrupt, now);
    if (last == 0 && speaking)
        output_announce(offers_to_quit
                            ? "\nSaving after this step; Ctrl-C again to quit without saving\n"
                            : "\nSaving after this step\n");
    if (last != 0 && offers_to_quit && now - last >= READING_MILLISECONDS) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
}

static void handle(int number, siginfo_t *origin, void *context) {
    (void)context;
    if (!deferring) {
        local_rank_report_exit(EXIT_STOPPED);
        _exit(EXIT_STOPPED);
    }
    int cause = errno;
    stop_wanted = true;
    if (number == SIGINT)
        interrupt();
    if (number == SIGTERM && origin->si_code == SI_USER)
        watchdog_hold_launcher(origin->si_pid);
    errno = cause;
}

void signals_catch(void) {
    stop_signals_claim(&(struct sigaction){
        .sa_sigaction = handle, .sa_mask = *stop_signals(), .sa_flags = SA_RESTART | SA_SIGINFO});
    signal(SIGPIPE, SIG_IGN);
}

const atomic_bool *signals_defer(bool speaks) {
    speaking = speaks;
    offers_to_quit = isatty(STDERR_FILENO);
    deferring = true;
    return &stop_wanted;
}
