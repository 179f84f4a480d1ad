// The list of stop signals, which is made before any library has had a chance to change them.
#include "cli/launch/stop_signals.h"

#include "base/size.h"

#include <stddef.h>

static const int NAMED_SIGNALS[] = {SIGHUP,  SIGINT,  SIGQUIT,  SIGTERM,   SIGUSR1,
                                    SIGUSR2, SIGALRM, SIGXCPU,  SIGVTALRM, SIGPROF,
                                    SIGIO,   SIGPWR,  SIGSTKFLT};
static const int PROFILER_SIGNALS[] = {SIGPROF, SIGVTALRM};

static sigset_t stops, ignored;

static sighandler_t handler_of(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 ? action.sa_handler : SIG_ERR;
}

static void sort_signal(int number) {
    sigaddset(handler_of(number) == SIG_IGN ? &ignored : &stops, number);
}

static void before_libraries(void) {
    sigemptyset(&stops);
    sigemptyset(&ignored);
    for (int32_t i = 0; i < COUNT_OF(NAMED_SIGNALS); i++)
        sort_signal(NAMED_SIGNALS[i]);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
        sort_signal(number);
    stop_signals_block();
}

__attribute__((section(".preinit_array"),
               used)) static void (*const first_of_all)(void) = before_libraries;

// Libraries' constructors, a profiler's among them, run before the program's own.
__attribute__((constructor)) static void after_libraries(void) {
    for (int32_t i = 0; i < COUNT_OF(PROFILER_SIGNALS); i++) {
        if (handler_of(PROFILER_SIGNALS[i]) == SIG_DFL ||
            handler_of(PROFILER_SIGNALS[i]) == SIG_IGN)
            continue;
        sigdelset(&stops, PROFILER_SIGNALS[i]);
        sigdelset(&ignored, PROFILER_SIGNALS[i]);
    }
    stop_signals_claim(&(struct sigaction){.sa_handler = SIG_DFL});
}

const sigset_t *stop_signals(void) {
    return &stops;
}

void stop_signals_block(void) {
    sigprocmask(SIG_BLOCK, &stops, NULL);
}

void stop_signals_unblock(void) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

void stop_signals_claim(const struct sigaction *action) {
    for (int number = 1; number < NSIG; number++) {
        if (sigismember(&stops, number) == 1)
            sigaction(number, action, NULL);
        if (sigismember(&ignored, number) == 1)
            signal(number, SIG_IGN);
    }
}
