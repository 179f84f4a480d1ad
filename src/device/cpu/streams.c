// Streams as queues of tasks. An event is a mark in one queue, and has happened once that queue
// has finished so many tasks; a dropped task counts as finished, so a failure hangs no one.
#include "device/cpu/streams.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

enum { QUEUE_TASKS = 1024 };

typedef struct {
    Stream stream;
    int64_t tasks;
} Mark;

typedef struct {
    Mark after;
    HostFunction function; // NULL if the task only waits
    _Alignas(max_align_t) char argument[HOST_ARGUMENT_BYTES];
} Task;

typedef struct {
    Streams *streams;
    Task *tasks; // a ring
    int64_t queued, finished;
    pthread_cond_t has_work, has_finished;
    pthread_t thread;
    bool started;
} Queue;

struct Streams {
    pthread_mutex_t lock; // guards the queues' counts and the next three fields
    bool stopping;
    Status status;
    Error error;
    Queue queues[STREAM_COUNT]; // the compute stream's stays empty
    Mark *events;
};

void streams_fail(Streams *streams, Status status, const Error *error) {
    pthread_mutex_lock(&streams->lock);
    if (streams->status == STATUS_OK) {
        streams->status = status;
        streams->error = *error;
    }
    pthread_mutex_unlock(&streams->lock);
}

bool streams_failed(Streams *streams) {
    pthread_mutex_lock(&streams->lock);
    bool failed = streams->status != STATUS_OK;
    pthread_mutex_unlock(&streams->lock);
    return failed;
}

static void await_mark(Streams *streams, Mark mark) {
    Queue *queue = &streams->queues[mark.stream];
    pthread_mutex_lock(&streams->lock);
    while (queue->finished < mark.tasks)
        pthread_cond_wait(&queue->has_finished, &streams->lock);
    pthread_mutex_unlock(&streams->lock);
}

static void run_task(Streams *streams, Task *task) {
    await_mark(streams, task->after);
    if (!task->function || streams_failed(streams))
        return;
    Error error = {{0}};
    Status status = task->function(task->argument, &error);
    if (status != STATUS_OK)
        streams_fail(streams, status, &error);
}

static void *serve_queue(void *argument) {
    Queue *queue = argument;
    Streams *streams = queue->streams;
    pthread_mutex_lock(&streams->lock);
    while (queue->finished < queue->queued || !streams->stopping) {
        if (queue->finished == queue->queued) {
            pthread_cond_wait(&queue->has_work, &streams->lock);
            continue;
        }
        Task *task = &queue->tasks[queue->finished % QUEUE_TASKS];
        pthread_mutex_unlock(&streams->lock);
        run_task(streams, task);
        pthread_mutex_lock(&streams->lock);
        queue->finished++;
        pthread_cond_broadcast(&queue->has_finished);
    }
    pthread_mutex_unlock(&streams->lock);
    return NULL;
}

static void submit(Streams *streams, Stream stream, Task *task) {
    if (stream == STREAM_COMPUTE) {
        run_task(streams, task);
        return;
    }
    Queue *queue = &streams->queues[stream];
    await_mark(streams, (Mark){stream, queue->queued - QUEUE_TASKS + 1}); // room in the ring
    pthread_mutex_lock(&streams->lock);
    queue->tasks[queue->queued++ % QUEUE_TASKS] = *task;
    pthread_mutex_unlock(&streams->lock);
    pthread_cond_signal(&queue->has_work);
}

// The thread starts with signals blocked, which leaves them to the program's own threads.
static Status start_queue(Queue *queue, Error *error) {
    queue->tasks = calloc(QUEUE_TASKS, sizeof(Task));
    if (!queue->tasks)
        return FAIL_NO_MEMORY(error);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(&queue->thread, NULL, serve_queue, queue);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    queue->started = result == 0;
    errno = result;
    return queue->started ? STATUS_OK : FAIL_ERRNO(error, STATUS_FAILED, "cannot start a thread");
}

Status streams_create(Streams **streams, Error *error) {
    Streams *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_NO_MEMORY(error);
    made->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        made->queues[stream] = (Queue){.streams = made,
                                       .has_work = PTHREAD_COND_INITIALIZER,
                                       .has_finished = PTHREAD_COND_INITIALIZER};
    for (int stream = STREAM_COMPUTE + 1; stream < STREAM_COUNT; stream++) {
        Status status = start_queue(&made->queues[stream], error);
        if (status != STATUS_OK) {
            streams_destroy(made);
            return status;
        }
    }
    *streams = made;
    return STATUS_OK;
}

void streams_destroy(Streams *streams) {
    if (!streams)
        return;
    pthread_mutex_lock(&streams->lock);
    streams->stopping = true;
    pthread_mutex_unlock(&streams->lock);
    for (int stream = 0; stream < STREAM_COUNT; stream++) {
        Queue *queue = &streams->queues[stream];
        pthread_cond_signal(&queue->has_work);
        if (queue->started)
            pthread_join(queue->thread, NULL);
        free(queue->tasks);
    }
    free(streams->events);
    free(streams);
}

Status streams_create_events(Streams *streams, int32_t count, Error *error) {
    Mark *events = calloc((size_t)count + 1, sizeof *events);
    if (!events)
        return FAIL_NO_MEMORY(error);
    free(streams->events);
    streams->events = events;
    return STATUS_OK;
}

void streams_record(Streams *streams, Stream stream, int32_t event) {
    streams->events[event] = (Mark){stream, streams->queues[stream].queued};
}

void streams_wait(Streams *streams, Stream stream, int32_t event) {
    Mark mark = streams->events[event];
    if (mark.stream != stream && mark.tasks > 0)
        submit(streams, stream, &(Task){.after = mark});
}

void streams_call(Streams *streams, Stream stream, HostFunction function, const void *argument,
                  size_t size) {
    Task task = {.function = function};
    if (size > sizeof task.argument) {
        Error error;
        error_write(&error, "a host function's argument has %zu bytes; the most is %d", size,
                    HOST_ARGUMENT_BYTES);
        streams_fail(streams, STATUS_FAILED, &error);
        return;
    }
    if (size > 0)
        memcpy(task.argument, argument, size);
    submit(streams, stream, &task);
}

Status streams_finish(Streams *streams, Error *error) {
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        await_mark(streams, (Mark){stream, streams->queues[stream].queued});
    if (streams->status != STATUS_OK)
        *error = streams->error;
    return streams->status;
}
