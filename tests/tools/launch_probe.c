// The least program that launches as the command does: launch_probe RANKS ACTION [STATUS].
// Every rank prints a line of JSON on its place and surroundings, and then acts:
//   exit    all exit with STATUS        abort   the last rank ends the job with STATUS
//   wait    until a signal ends it      stop    until SIGTERM, then two seconds more, and exits 75
#include "cli/launch/launch.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

static void describe(const World *world) {
    struct winsize terminal = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &terminal);
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    printf("{\"rank\": %d, \"size\": %d, \"local_rank\": %d, \"local_size\": %d, \"mpi\": %d, "
           "\"pid\": %d, \"parent\": %d, \"columns\": %d, \"cores\": %d}\n",
           world->rank, world->size, world->local_rank, world->local_size, world->link != NULL,
           getpid(), getppid(), terminal.ws_col, CPU_COUNT(&cores));
    fflush(stdout);
}

static volatile sig_atomic_t told_to_stop;

static void note_signal(int number) {
    told_to_stop = number;
}

static int act(const World *world, const char *action, int status) {
    Error error;
    if (world_agree(world, STATUS_OK, &error) != STATUS_OK)
        return 1;
    if (strcmp(action, "exit") == 0) {
        if (status != 0 && world->rank == 0)
            fputs("failed\n", stderr);
        return status;
    }
    if (strcmp(action, "stop") == 0) {
        while (!told_to_stop)
            usleep(10000);
        sleep(2); // longer than any mpiexec allows after SIGTERM
        return 75;
    }
    if (strcmp(action, "abort") == 0 && world->rank == world->size - 1)
        world_abort(world, status);
    sleep(120);
    return 1;
}

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    if (strcmp(argv[2], "stop") == 0)
        signal(SIGTERM, note_signal);

    World world;
    Error error;
    Status status = launch_begin((int32_t)strtol(argv[1], NULL, 10), 600, argv, &world, &error);
    if (status != STATUS_OK) {
        if (launch_is_first())
            fprintf(stderr, "error: %s\n", error.message);
        return launch_end(&world, status == STATUS_BAD_INPUT ? 2 : 1);
    }
    describe(&world);
    int exit_status = argc > 3 ? (int)strtol(argv[3], NULL, 10) : 0;
    return launch_end(&world, act(&world, argv[2], exit_status));
}
