// A Progress serves one thread, so a task's notes are kept until its owner takes them.
#include "base/task.h"

#include "base/ticker.h"

static void keep_note(void *context, const char *line) {
    Task *task = context;
    const char *copy = pool_copy_text(&task->pool, line);
    if (copy)
        ARRAY_PUSH(&task->pool, &task->notes, copy);
}

static void *run(void *argument) {
    Task *task = argument;
    task->status = task->work(task->context, &(Progress){task, .note = keep_note}, &task->error);
    task->busy = false;
    return NULL;
}

void task_start(Task *task, TaskWork work, void *context) {
    *task = (Task){work, context, .busy = true};
    task->has_thread = thread_start(&task->thread, run, task, IGNORED_ERROR) == STATUS_OK;
    if (!task->has_thread)
        run(task);
}

Status task_finish(Task *task, const Progress *progress, Error *error) {
    if (task->has_thread)
        pthread_join(task->thread, NULL);
    for (int32_t index = 0; index < task->notes.count; index++)
        progress_note(progress, "%s", task->notes.items[index]);
    Status status = task->status;
    if (status != STATUS_OK)
        *error = task->error;
    pool_free(&task->pool);
    *task = (Task){0};
    return status;
}
