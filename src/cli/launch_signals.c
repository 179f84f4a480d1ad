// The list of stop signals.
#include "cli/launch_signals.h"

#include "base/size.h"

#include <stdbool.h>

static const int NAMED_SIGNALS[] = {SIGHUP,  SIGINT,  SIGQUIT,  SIGTERM,   SIGUSR1,
                                    SIGUSR2, SIGALRM, SIGXCPU,  SIGVTALRM, SIGPROF,
                                    SIGIO,   SIGPWR,  SIGSTKFLT};

static void add_if_fatal(sigset_t *set, int number) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
        sigaddset(set, number);
}

const sigset_t *stop_signals(void) {
    static sigset_t set;
    static bool decided;
    if (decided)
        return &set;
    decided = true;
    sigemptyset(&set);
    for (int32_t i = 0; i < COUNT_OF(NAMED_SIGNALS); i++)
        add_if_fatal(&set, NAMED_SIGNALS[i]);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
        add_if_fatal(&set, number);
    return &set;
}

void stop_signals_block(void) {
    sigprocmask(SIG_BLOCK, stop_signals(), NULL);
}

void stop_signals_unblock(void) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}
