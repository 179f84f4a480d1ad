// Shardline: trains language models, sharded over processes, on batches that you supply.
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
// Errors    A call that can fail returns a status, and sl_message says why. A _create function that
//           fails gives a NULL handle. SL_BAD_INPUT changes nothing.
// Host      Nothing here prints, exits or installs a signal handler. The caller's locale,
//           floating-point mode and OpenMP thread count make no difference, and are kept.
// Ranks     Every sl_trainer_ function is collective unless it says otherwise: all ranks call it,
//           in the same order, with the same options, names, folders and learning rate.
//           SL_BAD_INPUT on one rank is returned on all, unless it is for a NULL trainer, a bad
//           communicator or bad sockets. Ranks that make different calls all get SL_BAD_STATE.
// Failure   After SL_FAILED or SL_NO_MEMORY from a step, an evaluation or a resume, or once another
//           rank has destroyed it, a trainer answers every call but sl_trainer_destroy with
//           SL_BAD_STATE. Such a step or evaluation may fail on one rank alone, while the others
//           wait: exit, or call MPI_Abort.
// Threads   One thread at a time may use a handle. Handles are independent of each other, but
//           threads that create trainers at the same time need different communicators.
//           A call may leave the trainer's GPU as the thread's current CUDA device.
// Forks     A forked child gets SL_BAD_STATE from its parent's trainers, and may destroy them.
//           It can create its own on a thread that has not used one, unless a trainer of its
//           parent's had several ranks.
// Pointers  Arguments are borrowed for the call only. An output that is "optional" may be NULL.
#ifndef SHARDLINE_H
#define SHARDLINE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SL_API __attribute__((visibility("default")))

typedef enum sl_status {
    SL_OK = 0,
    SL_BAD_INPUT = 1, // an argument, an option or a file is at fault
    SL_FAILED = 2,    // the system or the run has failed
    SL_NO_MEMORY = 3,
    SL_BAD_STATE = 4, // the call was made in the wrong order, or follows a failure
} sl_status;

// The library's version, such as "0.1.0".
SL_API const char *sl_version(void);

// A one-line message about this thread's latest failure, or "". It lasts until the thread's next
// call that fails. It names an option as seq_len=, and one with a value as sharding="full".
SL_API const char *sl_message(void);

// Options

typedef struct sl_options sl_options;

SL_API sl_status sl_options_create(sl_options **options);
SL_API void sl_options_destroy(sl_options *options); // NULL is allowed

// Names and values are those of `shardline train`, without the dashes in front: ("sharding",
// "full"), ("lora_rank", "8"), ("paranoid", "on"). A list option is appended to. Options of the
// command's own loop (data, learning rate and schedule, run folder, timeout, trace) are refused.
//
// In a step or an evaluation, each rank may have up to "batch-size" / ranks rows, rounded up, of up
// to "seq-len" tokens, padding included.
SL_API sl_status sl_options_set(sl_options *options, const char *name, const char *value);

// Plans

typedef struct sl_plan sl_plan;

// Plans and verifies a step for "ranks" ranks, or for one. It needs no weights, MPI or GPU.
SL_API sl_status sl_plan_create(const sl_options *options, sl_plan **plan);
SL_API void sl_plan_destroy(sl_plan *plan); // NULL is allowed

// The object that `shardline plan --json` prints. It lasts as long as the plan.
SL_API sl_status sl_plan_json(const sl_plan *plan, const char **json);

// Trainers

typedef struct sl_trainer sl_trainer;

// Plans, reserves all the memory that steps will use, and loads the model. What saves and exports
// need of the model's files is copied to "offload-dir" or the cache folder, so they may then go.
//
// `communicator` points to an MPI_Comm, which is duplicated. With NULL, the ranks are those of the
// mpirun or srun that started this process, or this process alone. "ranks", if set, must agree.
//
// If you start MPI, ask for MPI_THREAD_MULTIPLE; MPI_THREAD_SERIALIZED will do while no other
// thread uses MPI during a call. If the library has to, it first adds settings for MPI to the
// environment, and it shuts MPI down when the process exits with 0. A lone process never starts it.
SL_API sl_status sl_trainer_create(const sl_options *options, const void *communicator,
                                   sl_trainer **trainer);

// As sl_trainer_create, but without MPI, for launchers such as torchrun. This process is `rank` of
// `ranks`, and sockets[r] is a stream socket that you have connected to rank r; its own is ignored.
// Only this trainer may use them. Close them once it is destroyed, or if this call fails. If a
// rank dies or fails, the others' calls return SL_FAILED.
SL_API sl_status sl_trainer_create_connected(const sl_options *options, int rank, int ranks,
                                             const int *sockets, sl_trainer **trainer);

SL_API void sl_trainer_destroy(sl_trainer *trainer); // NULL is allowed

// Not collective. `name` is "rank", "ranks", "steps" (taken so far, skipped ones included),
// "updates" (steps not skipped), "max_rows" (of a step, on this rank), "max_length", "vocabulary"
// or "parameters" (how many sl_trainer_parameter lists).
SL_API sl_status sl_trainer_count(const sl_trainer *trainer, const char *name, int64_t *count);

// Not collective. As sl_plan_json, for the plan that this trainer runs.
SL_API sl_status sl_trainer_plan_json(const sl_trainer *trainer, const char **json);

#define SL_IGNORE (-100) // a label that is not trained

// One optimizer step on all ranks' rows. The arrays are this rank's, each `rows` × `length`, row
// after row. The shape may differ between ranks and between steps, and `rows` may be 0.
//
// As in transformers, labels line up with the tokens: position i is trained to predict label i + 1.
// NULL labels stand for the tokens, and labels that are shifted already are refused. `mask` is 0 at
// padding, on either side, and 1 elsewhere; NULL means no padding. Tokens and labels under padding
// are ignored. Positions count from a row's first token, which is never a target.
//
// The outputs are optional, and the same on all ranks. `loss` is the mean over all ranks' targets,
// with any z-loss, and `gradient_norm` is before clipping; both are NaN without targets. A step
// with no targets, or whose loss or gradient is not finite, changes no weight, sets `skipped` to 1
// and returns SL_OK.
SL_API sl_status sl_trainer_step(sl_trainer *trainer, const int64_t *tokens, const int64_t *labels,
                                 const int64_t *mask, int64_t rows, int64_t length,
                                 double learning_rate, double *loss, double *gradient_norm,
                                 int *skipped);

// The mean loss and the count of all ranks' targets, without dropout or z-loss. Both are optional.
SL_API sl_status sl_trainer_evaluate(sl_trainer *trainer, const int64_t *tokens,
                                     const int64_t *labels, const int64_t *mask, int64_t rows,
                                     int64_t length, double *loss, int64_t *targets);

// Any loss on log-probabilities

// One rank's rows. Zero it, and set `size` and what you need, so that later members keep their
// defaults: sl_batch batch = {.size = sizeof batch, .tokens = tokens, .rows = 2, .length = 16};
typedef struct sl_batch {
    size_t size;
    const int64_t *tokens, *labels, *mask; // as for sl_trainer_step
    int64_t rows, length;
    const float *weights; // for sl_trainer_step_weighted: `rows` × `length`, all finite
    const double *loss;   // likewise, optional: this rank's term of the loss that it reports
    int dropout;          // for sl_trainer_logprobs: 1 applies the masks of the next step
} sl_batch;

// Fills `logprobs`, which is `rows` × `length`, with the log-probability of each label given the
// tokens before it. It is 0 at a row's first token, at padding and where the label is SL_IGNORE.
SL_API sl_status sl_trainer_logprobs(sl_trainer *trainer, const sl_batch *batch, float *logprobs);

// As sl_trainer_step, for the loss -Σ weight·logprob over all ranks, which is divided by nothing.
// Weights may be negative, and have no effect where sl_trainer_logprobs gives 0 by rule. Weights of
// 0 still make a step, with a gradient of 0. A trainer with a "z-loss" gives SL_BAD_INPUT.
SL_API sl_status sl_trainer_step_weighted(sl_trainer *trainer, const sl_batch *batch,
                                          double learning_rate, double *loss, double *gradient_norm,
                                          int *skipped);

// Given this rank's log-probabilities, it sets the rank's term of the loss, and that term's
// gradient by each of them, which starts as 0 and must be finite. It returns 0, or anything else
// for SL_BAD_INPUT on all ranks.
typedef int sl_loss_function(void *context, const float *logprobs, double *loss, float *gradients);

// As sl_trainer_step, for the sum of the ranks' terms. It takes one more forward pass, with the
// step's own dropout masks. The function runs on the calling thread, and must not take a step.
SL_API sl_status sl_trainer_step_with_loss(sl_trainer *trainer, const sl_batch *batch,
                                           sl_loss_function *function, void *context,
                                           double learning_rate, double *loss,
                                           double *gradient_norm, int *skipped);

// Parameters and files

// Not collective. Gives parameter `index`'s name and shape in transformers. A tied head is not
// listed, and an adapter is <module>.lora_A.weight and <module>.lora_B.weight. Beside it, the
// rows of "train-tokens" are <module>.token_adapter.trainable_tokens_delta, in the order of their
// ids. A vector has 0 columns. The outputs are optional; the name lasts as long as the trainer.
SL_API sl_status sl_trainer_parameter(const sl_trainer *trainer, int64_t index, const char **name,
                                      int64_t *rows, int64_t *columns, int *trainable);

// Not collective. A parameter of experts, or a convolution's, has one more axis, which comes first.
// This gives its size, or else 0. sl_trainer_parameter's `rows` is the product of the first two.
SL_API sl_status sl_trainer_parameter_stack(const sl_trainer *trainer, int64_t index,
                                            int64_t *stack);

// Every rank receives the whole parameter, in fp32. `count` must be its number of elements.
SL_API sl_status sl_trainer_read_parameter(sl_trainer *trainer, const char *name, float *values,
                                           int64_t count);

// Every rank receives the whole gradient of the latest step's loss, in fp32, before clipping and
// without any loss scale. A frozen parameter gives SL_BAD_INPUT. Any other gives SL_BAD_STATE
// before the first step, after a resume, and after a step without targets.
SL_API sl_status sl_trainer_read_gradient(sl_trainer *trainer, const char *name, float *values,
                                          int64_t count);

// Writes a checkpoint, atomically, as `folder`, which all ranks must share. It replaces an empty
// folder, or a checkpoint that this trainer saved or resumed from; files that you added there stay.
// Another checkpoint is kept as <folder>.previous-N, unless "overwrite" is on. Anything else is
// refused. Weights that have diverged (their loss is not finite, or is far above the first step's)
// never replace a checkpoint. The call then returns SL_FAILED, and the trainer remains usable.
SL_API sl_status sl_trainer_save(sl_trainer *trainer, const char *folder);

// Takes the weights, the optimizer's state, the loss scale and the counts of steps from a
// checkpoint that the library or the command wrote, on any number of ranks. The trainer keeps its
// own options. Its config must describe the same model, except for dropout. "optimizer", "freeze",
// "lora-rank", "lora-alpha" and "lora-targets" must match, and with LoRA the trained tokens and the
// base model's weights.
SL_API sl_status sl_trainer_resume(sl_trainer *trainer, const char *folder);

// Writes a Hugging Face model as `folder`. With LoRA that is the merged model, or under "merge" off
// the PEFT adapter. It replaces an earlier export as sl_trainer_save does a checkpoint, but never
// a model by an adapter. Weights that have diverged give SL_FAILED.
SL_API sl_status sl_trainer_export(sl_trainer *trainer, const char *folder);

// Generation

#define SL_AUTO (-1) // a setting that follows the model's generation_config.json

// Begin with SL_GENERATION_INIT, and set what you need. Settings may differ between ranks.
typedef struct sl_generation {
    size_t size; // of this struct, to which later versions may add

    int64_t prompts;        // how many this rank has: any number, or 0
    const int64_t *tokens;  // the prompts', end to end
    const int64_t *lengths; // of each prompt

    int64_t max_new_tokens; // 64 if the file has none
    // These mean what they do in transformers. Temperature 0 takes the likeliest token. A top_k,
    // top_p or min_p that you set makes it sample, unless the temperature is 0.
    double temperature;
    int64_t top_k; // 0 is off
    double top_p, min_p, repetition_penalty;
    int64_t end_token_count; // 0 for none
    const int64_t *end_tokens;

    // The same seed gives the same samples, by each prompt's place among all ranks' prompts. With
    // SL_AUTO each call draws anew, from the option "seed", the steps taken, and the calls since.
    int64_t seed;

    // Optional. It receives the names of the file's fields that would change the text and are not
    // obeyed, such as num_beams, or "". They last as long as the trainer.
    const char **ignored;
} sl_generation;

#define SL_GENERATION_INIT                                                                         \
    {                                                                                              \
        sizeof(sl_generation), 0, 0, 0, SL_AUTO, SL_AUTO, SL_AUTO, SL_AUTO, SL_AUTO, SL_AUTO,      \
            SL_AUTO, 0, SL_AUTO, 0                                                                 \
    }

typedef enum sl_stop {
    SL_STOP_END_TOKEN = 1,
    SL_STOP_MAX_NEW_TOKENS = 2,
    SL_STOP_MODEL_LENGTH = 3, // with its prompt, the reply fills the model's positions
} sl_stop;

typedef struct sl_reply {
    int64_t count; // of new tokens, an end token included; at least 1
    const int64_t *tokens;
    const float *logprobs; // under the model's own softmax, whatever the settings
    sl_stop stop;
} sl_reply;

// Continues each prompt with the weights as they are now, without dropout. It changes nothing that
// a step depends on, and neither "batch-size" nor "seq-len" limits it. `replies` receives one for
// each of this rank's prompts. They last until the trainer's next call of this, or its end.
//
// The first call plans a KV cache within "memory-limit", and reserves it; so does one that needs
// more, or far less. If not even one text fits, it gives SL_BAD_INPUT. Logits that are not finite
// give SL_FAILED on all ranks, and the trainer remains usable. Other failures are as a step's.
SL_API sl_status sl_trainer_generate(sl_trainer *trainer, const sl_generation *generation,
                                     const sl_reply **replies);

#ifdef __cplusplus
}
#endif

#endif
