// After a fork, the child's calls work or fail but never hang, and the parent goes on unharmed.
#include "fixture.h"

#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HANG_SECONDS = 120 };

#define THREADED WITH("threads", "2")

// The child must not use cmocka's assertions, which would go on to the next test in it.
typedef struct {
    sl_trainer *inherited;
    sl_options *options;
    double first_loss;
} Family;

static sl_status take_step(sl_trainer *trainer, double *loss) {
    TokenRows tokens = make_tokens(1);
    return sl_trainer_step(trainer, tokens.ids, NULL, NULL, ROWS, LENGTH, 0.01, loss, NULL, NULL);
}

static int32_t awake_threads(void) {
    glob_t threads;
    int32_t awake = 0;
    assert_int_equal(glob("/proc/self/task/*/stat", 0, NULL, &threads), 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char line[128] = "";
        FILE *file = fopen(threads.gl_pathv[i], "r");
        if (!file) // it has ended
            continue;
        awake += fgets(line, sizeof line, file) && !strstr(line, ") S ");
        fclose(file);
    }
    globfree(&threads);
    return awake;
}

// Some releases of AddressSanitizer do not lock their allocator for a fork, so a child would wait
// for ever on a lock that another thread held.
static void let_the_sanitizers_allocator_rest(void) {
    extern void __asan_init(void) __attribute__((weak)); // NOLINT(*-reserved-identifier,cert-dcl*)
    while (__asan_init && awake_threads() > 1)
        usleep(1000);
}

static void assert_holds_in_a_child(bool (*check)(Family *)) {
    Family family = {make_trainer(NULL, THREADED), make_options(THREADED), 0};
    sl_trainer *twin = make_trainer(NULL, THREADED);
    family.first_loss = step_on(family.inherited, 1);
    let_the_sanitizers_allocator_rest();
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        alarm(HANG_SECONDS);
        _exit(check(&family) ? 0 : 1);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    step_on(twin, 1);
    assert_true(step_on(family.inherited, 2) == step_on(twin, 2));
    sl_trainer_destroy(twin);
    sl_trainer_destroy(family.inherited);
    sl_options_destroy(family.options);
}

static bool is_refused_for_the_fork(sl_status status) {
    return status == SL_BAD_STATE && strstr(sl_message(), "forked");
}

static bool use_the_inherited_trainer(Family *family) {
    bool refused = is_refused_for_the_fork(take_step(family->inherited, NULL)) &&
                   is_refused_for_the_fork(sl_trainer_save(family->inherited, "saved"));
    sl_trainer_destroy(family->inherited);
    return refused;
}

static void an_inherited_trainer_is_refused_and_may_be_destroyed(void **state) {
    (void)state;
    assert_holds_in_a_child(use_the_inherited_trainer);
}

static bool create_on_this_thread(Family *family) {
    sl_trainer *trainer = NULL;
    return is_refused_for_the_fork(sl_trainer_create(family->options, NULL, &trainer));
}

static void the_thread_that_forked_gets_no_new_trainer(void **state) {
    (void)state;
    assert_holds_in_a_child(create_on_this_thread);
}

static void *repeat_the_first_step(void *argument) {
    const Family *family = argument;
    sl_trainer *trainer = NULL;
    double loss = 0;
    bool same = sl_trainer_create(family->options, NULL, &trainer) == SL_OK &&
                take_step(trainer, &loss) == SL_OK && loss == family->first_loss;
    sl_trainer_destroy(trainer);
    return same ? argument : NULL;
}

static bool train_on_a_new_thread(Family *family) {
    pthread_t thread;
    void *result = NULL;
    return pthread_create(&thread, NULL, repeat_the_first_step, family) == 0 &&
           pthread_join(thread, &result) == 0 && result;
}

static void a_new_thread_in_the_child_trains(void **state) {
    (void)state;
    assert_holds_in_a_child(train_on_a_new_thread);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_inherited_trainer_is_refused_and_may_be_destroyed),
        cmocka_unit_test(the_thread_that_forked_gets_no_new_trainer),
        cmocka_unit_test(a_new_thread_in_the_child_trains),
    };
    return cmocka_run_group_tests(tests, fixture_enter, data_folder_leave);
}
