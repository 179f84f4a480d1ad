// Work that goes on in a thread of its own while its owner does something else.
#pragma once

#include "base/pool.h"
#include "base/progress.h"

#include <pthread.h>
#include <stdatomic.h>

typedef Status (*TaskWork)(void *context, const Progress *progress, Error *error);

// A zeroed one is idle. It must not move between task_start and task_finish.
typedef struct {
    TaskWork work;
    void *context;
    pthread_t thread;
    bool has_thread;
    atomic_bool busy;
    Status status;
    Error error;
    Pool pool;
    Names notes;
} Task;

// If the system gives no thread, the work is done before this returns.
void task_start(Task *task, TaskWork work, void *context);

static inline bool task_is_busy(const Task *task) {
    return task->busy;
}

// Waits for the work, passes its notes on, and gives its status. The task is then idle.
Status task_finish(Task *task, const Progress *progress, Error *error);
