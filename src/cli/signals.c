// The handler, which does only what is safe in one.
#include "cli/signals.h"

#include "base/size.h"
#include "cli/commands.h"

#include <errno.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

static const int STOP_SIGNALS[] = {SIGINT, SIGTERM, SIGUSR1};

// `timeout` signals its child and then the whole group, which is not a second Ctrl-C.
enum { ECHO_MILLISECONDS = 100 };

static atomic_bool deferring, speaking, stop_wanted;
static atomic_llong first_interrupt; // in milliseconds; 0 before it

static void interrupt(void) {
    static const char notice[] = "\nSaving after this step; Ctrl-C again to quit without saving\n";
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    long long now = time.tv_sec * 1000 + time.tv_nsec / 1000000 + 1;
    long long first = 0;
    if (atomic_compare_exchange_strong(&first_interrupt, &first, now)) {
        if (speaking && write(STDERR_FILENO, notice, sizeof notice - 1) < 0)
            speaking = false;
    } else if (now - first >= ECHO_MILLISECONDS) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
}

static void handle(int number) {
    if (!deferring)
        _exit(EXIT_STOPPED);
    int cause = errno;
    stop_wanted = true;
    if (number == SIGINT)
        interrupt();
    errno = cause;
}

void signals_catch(void) {
    struct sigaction action = {.sa_handler = handle, .sa_flags = SA_RESTART};
    for (int32_t index = 0; index < COUNT_OF(STOP_SIGNALS); index++) {
        struct sigaction old;
        if (sigaction(STOP_SIGNALS[index], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            sigaction(STOP_SIGNALS[index], &action, NULL);
    }
}

const atomic_bool *signals_defer(bool speaks) {
    speaking = speaks;
    deferring = true;
    return &stop_wanted;
}
