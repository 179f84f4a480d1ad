// Shardline: trains GPT-2 and Llama models, sharded over processes, on batches that you supply.
//
//     sl_options *options;
//     sl_trainer *trainer;
//     sl_options_create(&options);
//     sl_options_set(options, "model", "gpt2");
//     sl_trainer_create(options, NULL, &trainer);
//     sl_trainer_step(trainer, tokens, labels, NULL, rows, length, 5e-5, &loss, NULL, NULL);
//     sl_trainer_export(trainer, "tuned");
//     sl_trainer_destroy(trainer);
//     sl_options_destroy(options);
//
// Errors    A call that can fail returns a status, and sl_message says why. Nothing here prints,
//           exits or installs a signal handler.
// Ranks     Every sl_trainer_ function is collective unless it says otherwise: all ranks call it,
//           in the same order. SL_BAD_INPUT on one rank is returned on all, and changes nothing.
// Failure   After any other failure of a step, an evaluation or a resume, the trainer answers
//           every call but sl_trainer_destroy with SL_BAD_STATE.
// Threads   One thread at a time may use a handle. Handles are independent of each other.
// Pointers  Arguments are borrowed for the call only. An output that is "optional" may be NULL.
#ifndef SHARDLINE_H
#define SHARDLINE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SL_API __attribute__((visibility("default")))

typedef enum sl_status {
    SL_OK = 0,
    SL_BAD_INPUT = 1, // an argument, an option or a file is at fault
    SL_FAILED = 2,    // the system or the run is
    SL_NO_MEMORY = 3,
    SL_BAD_STATE = 4, // the call is out of order, or follows a failure
} sl_status;

// The library's version, such as "0.1.0".
SL_API const char *sl_version(void);

// One line on this thread's latest failure. It lasts until the thread's next call that fails.
SL_API const char *sl_message(void);

// Options

typedef struct sl_options sl_options;

SL_API sl_status sl_options_create(sl_options **options);
SL_API void sl_options_destroy(sl_options *options); // NULL is allowed

// Names and values are those of `shardline train`, without the dashes in front: ("sharding",
// "full"), ("lora_rank", "8"), ("paranoid", "on"). A list gains the value. Options of the command's
// own loop (data, schedule, run folder) are refused by name.
//
// A step may have up to "batch-size" rows over all ranks, which is that divided by the ranks and
// rounded up on each, and up to "seq-len" tokens in a row.
SL_API sl_status sl_options_set(sl_options *options, const char *name, const char *value);

// Plans

typedef struct sl_plan sl_plan;

// Plans and verifies a step for "ranks" ranks. It needs no weights, MPI or GPU.
SL_API sl_status sl_plan_create(const sl_options *options, sl_plan **plan);
SL_API void sl_plan_destroy(sl_plan *plan); // NULL is allowed

// The object that `shardline plan --json` prints. It lasts as long as the plan.
SL_API sl_status sl_plan_json(const sl_plan *plan, const char **json);

// Trainers

typedef struct sl_trainer sl_trainer;

// Plans, reserves all the memory that the trainer will use, and loads the model.
//
// `communicator` points to an MPI_Comm, which is duplicated; MPI must have been started with
// MPI_THREAD_MULTIPLE. With NULL, the ranks are those of the mpirun or srun that started this
// process, or this process alone.
SL_API sl_status sl_trainer_create(const sl_options *options, const void *communicator,
                                   sl_trainer **trainer);
SL_API void sl_trainer_destroy(sl_trainer *trainer); // NULL is allowed

// Not collective. "rank", "ranks", "steps" (taken so far, skipped ones included), "updates" (steps
// not skipped), "max_rows" (of a step, on this rank), "max_length", "vocabulary" or "parameters"
// (how many sl_trainer_parameter lists).
SL_API sl_status sl_trainer_count(const sl_trainer *trainer, const char *name, int64_t *count);

// Not collective. As sl_plan_json, for the plan that this trainer runs.
SL_API sl_status sl_trainer_plan_json(const sl_trainer *trainer, const char **json);

#define SL_IGNORE (-100) // a label that is not trained

// One optimizer step on all ranks' rows. The arrays are this rank's, each `rows` × `length`, row
// after row. The shape may differ between ranks and between steps, and `rows` may be 0.
//
// As in transformers, labels line up with the tokens: position i is trained to predict label i + 1.
// NULL labels stand for the tokens. `mask` is 0 at padding, on either side, and 1 elsewhere; NULL
// means no padding.
//
// The outputs are optional, and the same on all ranks. `loss` is the mean over all ranks' targets,
// and `gradient_norm` is before clipping. A step with no targets, or whose gradient is not finite,
// changes no weight, sets `skipped` to 1 and returns SL_OK.
SL_API sl_status sl_trainer_step(sl_trainer *trainer, const int64_t *tokens, const int64_t *labels,
                                 const int64_t *mask, int64_t rows, int64_t length,
                                 double learning_rate, double *loss, double *gradient_norm,
                                 int *skipped);

// The mean loss and the count of all ranks' targets, without dropout. Both are optional.
SL_API sl_status sl_trainer_evaluate(sl_trainer *trainer, const int64_t *tokens,
                                     const int64_t *labels, const int64_t *mask, int64_t rows,
                                     int64_t length, double *loss, int64_t *targets);

// Not collective. Parameter `index`, by its name and shape in transformers, or in PEFT for an
// adapter. A vector has 0 columns. The outputs are optional; the name lasts as long as the trainer.
SL_API sl_status sl_trainer_parameter(const sl_trainer *trainer, int64_t index, const char **name,
                                      int64_t *rows, int64_t *columns, int *trainable);

// Every rank receives the whole parameter, in fp32. `count` must be its number of elements.
SL_API sl_status sl_trainer_read_parameter(sl_trainer *trainer, const char *name, float *values,
                                           int64_t count);

// Likewise the gradient of the latest step's loss, before clipping.
SL_API sl_status sl_trainer_read_gradient(sl_trainer *trainer, const char *name, float *values,
                                          int64_t count);

// Writes a checkpoint, atomically, as `folder`, which all ranks must share. It replaces an earlier
// checkpoint there, and nothing else.
SL_API sl_status sl_trainer_save(sl_trainer *trainer, const char *folder);

// Continues from a checkpoint of the same model, written on any number of ranks.
SL_API sl_status sl_trainer_resume(sl_trainer *trainer, const char *folder);

// Writes a Hugging Face model as `folder`. With LoRA that is the merged model, or under "merge" off
// the PEFT adapter.
SL_API sl_status sl_trainer_export(sl_trainer *trainer, const char *folder);

#ifdef __cplusplus
}
#endif

#endif
