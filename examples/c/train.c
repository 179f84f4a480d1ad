// Teaches a model to count, on rows that each rank makes for itself, and exports it.
//
//     mpirun -n 2 ./train MODEL FOLDER
#include <shardline.h>

#include <stdio.h>
#include <stdlib.h>

enum { BATCH_SIZE = 4, LENGTH = 16, STEPS = 30 };

static void check(sl_status status) {
    if (status != SL_OK) {
        fprintf(stderr, "train: %s\n", sl_message());
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL FOLDER\n", argv[0]);
        return EXIT_FAILURE;
    }
    sl_options *options = NULL;
    check(sl_options_create(&options));
    check(sl_options_set(options, "model", argv[1]));
    check(sl_options_set(options, "seq-len", "16"));
    check(sl_options_set(options, "batch-size", "4")); // the most rows a step, over all ranks

    sl_trainer *trainer = NULL;
    check(sl_trainer_create(options, NULL, &trainer));
    sl_options_destroy(options);
    int64_t rank = 0;
    int64_t rows = 0;
    check(sl_trainer_count(trainer, "rank", &rank));
    check(sl_trainer_count(trainer, "max_rows", &rows));

    for (int step = 1; step <= STEPS; step++) {
        int64_t tokens[BATCH_SIZE * LENGTH];
        for (int64_t row = 0; row < rows; row++)
            for (int64_t at = 0; at < LENGTH; at++)
                tokens[row * LENGTH + at] = (step + rank * rows + row + at) % 20;
        double loss = 0;
        check(sl_trainer_step(trainer, tokens, NULL, NULL, rows, LENGTH, 1e-3, &loss, NULL, NULL));
        if (rank == 0)
            printf("step %d loss %.6f\n", step, loss);
    }
    check(sl_trainer_export(trainer, argv[2]));
    sl_trainer_destroy(trainer);
    return EXIT_SUCCESS;
}
