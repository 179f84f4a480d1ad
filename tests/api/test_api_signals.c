// A host program's signal handlers may run at any moment of a step, on any of its threads.
#include "fixture.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

// Deep enough for oneDNN to work on the heap, which narrow models never make it do.
enum { WIDE_ROWS = 10, WIDE_LENGTH = 256, STEPS = 2 };

typedef struct {
    sl_trainer *trainer;
    sl_status status;
    double loss, gradient_norm;
    atomic_bool done;
} Training;

static void *take_steps(void *argument) {
    Training *training = argument;
    int64_t ids[WIDE_ROWS * WIDE_LENGTH];
    for (int32_t at = 0; at < WIDE_ROWS * WIDE_LENGTH; at++)
        ids[at] = at * 7 % VOCABULARY;
    for (int32_t step = 0; step < STEPS && training->status == SL_OK; step++)
        training->status =
            sl_trainer_step(training->trainer, ids, NULL, NULL, WIDE_ROWS, WIDE_LENGTH, 1e-3,
                            &training->loss, &training->gradient_norm, NULL);
    training->done = true;
    return NULL;
}

// Trains on other threads, with the matrix library, while this one calls `disturb` again and again.
static void train_beside(void (*disturb)(void), const char *precision, Training *training) {
    write_text("wide.json", "{\"model_type\": \"gpt2\", \"n_layer\": 1, \"n_embd\": 256, "
                            "\"n_head\": 2, \"vocab_size\": 50, \"n_positions\": 256}");
    assert_int_equal(setenv("SHARDLINE_CPU_KERNELS", "baseline", 1), 0);
    training->trainer = make_trainer(NULL, WITH("model", "wide.json", "batch-size", "10", "threads",
                                                "2", "precision", precision));
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, take_steps, training), 0);
    while (disturb && !training->done) {
        disturb();
        usleep(200);
    }
    pthread_join(thread, NULL);
    assert_done(training->status);
    sl_trainer_destroy(training->trainer);
}

static void assert_undisturbed_by(void (*disturb)(void), const char *precision) {
    Training quiet = {0}, disturbed = {0};
    train_beside(NULL, precision, &quiet);
    train_beside(disturb, precision, &disturbed);
    assert_true(disturbed.loss == quiet.loss);
    assert_true(disturbed.gradient_norm == quiet.gradient_norm);
}

static atomic_int frames, frames_off_the_stack;

// Outside the main thread, glibc keeps a thread's own variables just above its stack.
static void locate_frame(int number) {
    (void)number;
    static _Thread_local char above_the_stack;
    uintptr_t depth = (uintptr_t)&above_the_stack - (uintptr_t)__builtin_frame_address(0);
    frames++;
    frames_off_the_stack += depth > 1 << 20;
}

static void signal_other_threads(void) {
    DIR *threads = opendir("/proc/self/task");
    assert_non_null(threads);
    for (const struct dirent *entry; (entry = readdir(threads));) {
        pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
        if (thread > 0 && thread != getpid())
            tgkill(getpid(), thread, SIGPROF);
    }
    closedir(threads);
}

static void a_profilers_handler_always_runs_on_its_threads_stack(void **state) {
    (void)state;
    struct sigaction action = {.sa_handler = locate_frame, .sa_flags = SA_RESTART};
    assert_int_equal(sigaction(SIGPROF, &action, NULL), 0);
    assert_undisturbed_by(signal_other_threads, "fp32");
    assert_undisturbed_by(signal_other_threads, "bf16");
    assert_true(frames > 0);
    assert_int_equal(frames_off_the_stack, 0);
}

// glibc passes this to every thread by a signal of its own.
static void set_the_same_user(void) {
    assert_int_equal(seteuid(geteuid()), 0);
}

static void setting_the_user_during_a_step_changes_nothing(void **state) {
    (void)state;
    assert_undisturbed_by(set_the_same_user, "fp32");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_profilers_handler_always_runs_on_its_threads_stack),
        cmocka_unit_test(setting_the_user_during_a_step_changes_nothing),
    };
    return cmocka_run_group_tests(tests, fixture_enter, data_folder_leave);
}
