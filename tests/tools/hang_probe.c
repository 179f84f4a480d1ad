// Ranks that misbehave under a watchdog: hang_probe RANKS TIMEOUT ACTION. The last rank acts while
// the others wait for its message.
//   deadlock   waits for rank 0 in turn       block   sleeps for ever       spin   loops for ever
//   work       gives signs of life for four timeouts, and then sends
#include "cli/launch/launch.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static Status act(const World *world, const char *action, double timeout, Error *error) {
    char byte = 0;
    int32_t last = world->size - 1;
    activity_set_step(world->activity, 7);
    activity_set(world->activity, "probing");
    if (world->rank == last) {
        if (strcmp(action, "deadlock") == 0)
            return world_receive(world, 0, &byte, 1, error);
        while (strcmp(action, "block") == 0)
            pause();
        for (volatile bool spinning = strcmp(action, "spin") == 0; spinning;) {
        }
        pulse_sleep(4 * timeout);
    }
    return world_broadcast(world, last, &byte, 1, error);
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    World world;
    Error error;
    double timeout = strtod(argv[2], NULL);
    Status status = launch_begin((int32_t)strtol(argv[1], NULL, 10), timeout, argv, &world, &error);
    if (status == STATUS_OK)
        status = act(&world, argv[3], timeout, &error);
    return launch_end(&world, status == STATUS_OK ? 0 : 2);
}
