// Trainers over sockets that the application has connected, with a thread for each rank.
#include "fixture.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { RANKS = 3, STEPS = 2 };

// Sums in another order differ by about 1e-7 a step. Other rows differ by 1e-3.
static const double LOSS_TOLERANCE = 1e-5;

// Only the main thread may use cmocka's assertions.
typedef struct {
    const sl_options *options;
    int rank;
    int sockets[RANKS];
    bool dies; // after its first step
    sl_status status;
    char message[1024];
    double losses[STEPS];
} Rank;

static void *train(void *argument) {
    Rank *self = argument;
    sl_trainer *trainer = NULL;
    self->status =
        sl_trainer_create_connected(self->options, self->rank, RANKS, self->sockets, &trainer);
    for (int32_t step = 0; step < STEPS && self->status == SL_OK; step++) {
        TokenRows tokens = make_tokens(step);
        int64_t rows = ROWS / RANKS;
        self->status = sl_trainer_step(trainer, tokens.ids + self->rank * rows * LENGTH, NULL, NULL,
                                       rows, LENGTH, 0.01, &self->losses[step], NULL, NULL);
        for (int peer = 0; self->dies && peer < RANKS; peer++)
            shutdown(self->sockets[peer], SHUT_RDWR);
    }
    snprintf(self->message, sizeof self->message, "%s", sl_message());
    sl_trainer_destroy(trainer);
    return NULL;
}

static void run_ranks(Rank ranks[RANKS]) {
    sl_options *options = make_options(WITH("sharding", "full"));
    pthread_t threads[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        ranks[rank].options = options;
        ranks[rank].rank = rank;
        ranks[rank].sockets[rank] = -1;
        for (int peer = rank + 1; peer < RANKS; peer++) {
            int ends[2];
            assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
            ranks[rank].sockets[peer] = ends[0];
            ranks[peer].sockets[rank] = ends[1];
        }
        assert_int_equal(pthread_create(&threads[rank], NULL, train, &ranks[rank]), 0);
    }
    for (int rank = 0; rank < RANKS; rank++)
        assert_int_equal(pthread_join(threads[rank], NULL), 0);
    for (int rank = 0; rank < RANKS; rank++)
        for (int peer = 0; peer < RANKS; peer++)
            assert_true(peer == rank || close(ranks[rank].sockets[peer]) == 0);
    sl_options_destroy(options);
}

static void connected_ranks_train_as_one_would(void **state) {
    (void)state;
    Rank ranks[RANKS] = {0};
    run_ranks(ranks);
    sl_trainer *alone = make_trainer(NULL, WITH(NULL));
    for (int32_t step = 0; step < STEPS; step++) {
        double loss = step_on(alone, step);
        for (int rank = 0; rank < RANKS; rank++) {
            assert_string_equal(ranks[rank].message, "");
            assert_float_equal(ranks[rank].losses[step], loss, LOSS_TOLERANCE);
        }
    }
    sl_trainer_destroy(alone);
}

static void the_loss_of_a_rank_fails_all_the_others(void **state) {
    (void)state;
    Rank ranks[RANKS] = {[2].dies = true};
    run_ranks(ranks);
    assert_int_equal(ranks[0].status, SL_FAILED);
    assert_int_equal(ranks[1].status, SL_FAILED);
    assert_non_null(strstr(ranks[0].message, "lost the connection to rank 2"));
}

static void bad_sockets_and_strange_peers_are_refused(void **state) {
    (void)state;
    sl_options *options = make_options(WITH(NULL));
    sl_trainer *trainer = NULL;
    int ends[] = {-1, -1};
    assert_refused(sl_trainer_create_connected(options, 0, 2, NULL, &trainer), "sockets is NULL");
    assert_refused(sl_trainer_create_connected(options, 2, 2, ends, &trainer), "no rank 2 of 2");
    assert_refused(sl_trainer_create_connected(options, 0, 2, ends, &trainer), "sockets[1] is not");
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_int_equal(write(ends[0], "hello", 5), 5);
    assert_status(sl_trainer_create_connected(options, 0, 2, ends, &trainer), SL_FAILED,
                  "rank 1 is out of step");
    assert_null(trainer);
    close(ends[0]);
    close(ends[1]);
    sl_options_destroy(options);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(connected_ranks_train_as_one_would),
        cmocka_unit_test(the_loss_of_a_rank_fails_all_the_others),
        cmocka_unit_test(bad_sockets_and_strange_peers_are_refused),
    };
    return cmocka_run_group_tests(tests, fixture_enter, data_folder_leave);
}
