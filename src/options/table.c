// Every option's name, type, range, default and help.
#include "options/table.h"

#include "base/size.h"
#include "data/dataset.h"

#include <float.h>
#include <math.h>

enum { TRAINING = COMMAND_TRAIN | COMMAND_PLAN, ALL = TRAINING | COMMAND_EVAL };
enum { RUNNING = ALL | COMMAND_GENERATE }; // those that run a model, with data or without
enum { READING = ALL | COMMAND_TOKENIZE }; // those that read data
enum { NAMING = RUNNING | READING };       // those that name a model
enum { LIBRARY = COMMAND_LIBRARY };

#define FIELD(member) .offset = offsetof(Options, member)
#define RANGE(low, high) .least = (low), .most = (high)

// clang-format off
static const Choice switches[] = {{"on", 1}, {"off", 0}, {"true", 1}, {"false", 0}, {0}};
static const Choice optimizers[] = {{"adamw", OPTIMIZER_ADAMW}, {"sgd", OPTIMIZER_SGD}, {0}};
static const Choice token_types[] = {{"uint16", TOKEN_UINT16}, {"uint32", TOKEN_UINT32}, {0}};
static const Choice devices[] = {{"cpu", DEVICE_CPU}, {"cuda", DEVICE_CUDA}, {0}};
static const Choice reduce_precisions[] = {{"fp32", TYPE_FP32}, {"bf16", TYPE_BF16}, {0}};
static const Choice precisions[] = {
    {"fp32", TYPE_FP32}, {"bf16", TYPE_BF16}, {"fp16", TYPE_FP16}, {0}};
static const Choice overlongs[] = {
    {"truncate", OVERLONG_TRUNCATE}, {"drop", OVERLONG_DROP}, {"error", OVERLONG_ERROR}, {0}};
static const Choice schedules[] = {
    {"constant", SCHEDULE_CONSTANT}, {"linear", SCHEDULE_LINEAR}, {"cosine", SCHEDULE_COSINE}, {0}};
static const Choice prefetches[] = {
    {"pre", PREFETCH_PRE}, {"post", PREFETCH_POST}, {"off", PREFETCH_OFF}, {0}};
static const Choice recomputes[] = {
    {"none", RECOMPUTE_NONE}, {"reentrant", RECOMPUTE_REENTRANT},
    {"non-reentrant", RECOMPUTE_NON_REENTRANT}, {"selective", RECOMPUTE_SELECTIVE}, {0}};
static const Choice offloads[] = {
    {"none", 0}, {"all", OFFLOAD_ALL}, {"optimizer", OFFLOAD_OPTIMIZER},
    {"params", OFFLOAD_PARAMETERS}, {"activations", OFFLOAD_ACTIVATIONS}, {0}};
static const Choice shardings[] = {
    {"none", SHARDING_NONE}, {"optimizer", SHARDING_OPTIMIZER},
    {"gradients", SHARDING_GRADIENTS}, {"full", SHARDING_FULL},
    {"0", SHARDING_NONE}, {"1", SHARDING_OPTIMIZER},
    {"2", SHARDING_GRADIENTS}, {"3", SHARDING_FULL},
    {"ddp", SHARDING_NONE}, {"zero1", SHARDING_OPTIMIZER},
    {"zero2", SHARDING_GRADIENTS}, {"zero3", SHARDING_FULL},
    {"no_shard", SHARDING_NONE}, {"shard_grad_op", SHARDING_GRADIENTS},
    {"full_shard", SHARDING_FULL}, {0}};

const Option option_table[] = {
    {.section = "Model", .name = "model", .kind = VALUE_TEXT, FIELD(model),
     .commands = NAMING | LIBRARY,
     .placeholder = "MODEL",
     .help = "A Hugging Face folder, a Hub name, or a config.json for random weights. The shapes "
             "of gpt2, gpt2-medium, gpt2-large, gpt2-xl and distilgpt2 are known offline."},
    {.name = "from-scratch", .kind = VALUE_FLAG, FIELD(from_scratch), .commands = RUNNING | LIBRARY,
     .initial = "off",
     .help = "Take only the model's shape, with random weights."},
    {.name = "tokenizer", .kind = VALUE_TEXT, FIELD(tokenizer), .commands = NAMING | LIBRARY,
     .placeholder = "TOKENIZER",
     .help = "A folder, a tokenizer.json, or bytes (ids 0 to 255, end token 256). Needed only "
             "for text.",
     .automatic = "the model's"},
    {.name = "end-token", .kind = VALUE_TEXT, FIELD(end_token), .commands = NAMING | LIBRARY,
     .placeholder = "TOKEN",
     .help = "The token that follows each text file and each example.",
     .automatic = "the tokenizer's eos_token"},
    {.name = "checkpoint", .kind = VALUE_TEXT, FIELD(checkpoint), .commands = COMMAND_EXPORT,
     .placeholder = "FOLDER", .command_line_only = true,
     .help = "The checkpoint to export, such as run/checkpoints/step-100."},

    {.section = "Data", .name = "data", .kind = VALUE_LIST, FIELD(data), .commands = READING,
     .placeholder = "PATH...",
     .help = "Files, folders or globs of text, examples or tokens, or random for uniform tokens."},
    {.name = "eval-data", .kind = VALUE_LIST, FIELD(eval_data), .commands = TRAINING,
     .placeholder = "PATH...",
     .help = "Evaluation data, whose loss is measured during the run."},
    {.name = "token-type", .kind = VALUE_CHOICE, FIELD(token_type), .commands = READING,
     .initial = "uint16", .choices = token_types,
     .help = "The type of the ids in .bin files that have no header, such as nanoGPT's."},
    {.name = "text-field", .kind = VALUE_TEXT, FIELD(text_field), .commands = READING,
     .placeholder = "NAME",
     .help = "The field or column that holds an example's text, all of which is trained.",
     .automatic = "text"},
    {.name = "prompt-field", .kind = VALUE_TEXT, FIELD(prompt_field), .commands = READING,
     .placeholder = "NAME",
     .help = "The field or column that holds an example's prompt, which is not trained.",
     .automatic = "prompt, or instruction and input"},
    {.name = "completion-field", .kind = VALUE_TEXT, FIELD(completion_field), .commands = READING,
     .placeholder = "NAME",
     .help = "The field or column that holds what follows the prompt, and is trained.",
     .automatic = "completion, or output"},
    {.name = "seq-len", .kind = VALUE_INTEGER, FIELD(seq_len), .commands = READING | LIBRARY,
     .placeholder = "N",
     RANGE(1, MAX_SEQ_LEN),
     .help = "Input positions in a row.",
     .automatic = "for a stream the model's, at most 1024; for examples the longest, at most the "
                  "model's"},
    {.name = "overlong", .kind = VALUE_CHOICE, FIELD(overlong), .commands = READING,
     .initial = "truncate", .choices = overlongs,
     .help = "What becomes of an example that does not fit in a row. Truncating keeps its start."},
    {.name = "packing", .kind = VALUE_SWITCH, FIELD(packing), .commands = ALL, .initial = "on",
     .help = "Lay a step's examples side by side in fewer rows, none attending to another."},
    {.name = "batch-size", .kind = VALUE_INTEGER, FIELD(batch_size), .commands = ALL | LIBRARY,
     .placeholder = "N", .initial = "8", RANGE(1, 1 << 30),
     .help = "Examples, or rows of a stream, in an optimizer step, over all ranks. It need not "
             "divide evenly."},
    {.name = "shuffle", .kind = VALUE_SWITCH, FIELD(shuffle), .commands = TRAINING, .initial = "on",
     .help = "Take the rows in a new random order each epoch."},
    {.name = "seed", .kind = VALUE_INTEGER, FIELD(seed),
     .commands = RUNNING | LIBRARY, .placeholder = "N",
     .initial = "0", RANGE(0, INFINITY),
     .help = "Decides random weights, random tokens, shuffling, dropout and sampling."},

    {.section = "Optimization", .name = "steps", .kind = VALUE_INTEGER, FIELD(steps),
     .commands = TRAINING, .placeholder = "N", RANGE(0, INT32_MAX),
     .help = "The run's length, which the schedule spans. Steps wrap into further epochs.",
     .automatic = "one epoch"},
    {.name = "epochs", .kind = VALUE_REAL, FIELD(epochs), .commands = TRAINING, .placeholder = "X",
     RANGE(0, INT32_MAX),
     .help = "The run's length in epochs, in place of --steps."},
    {.name = "optimizer", .kind = VALUE_CHOICE, FIELD(optimizer), .commands = TRAINING | LIBRARY,
     .initial = "adamw", .choices = optimizers,
     .help = "SGD has no momentum."},
    {.name = "lr", .kind = VALUE_REAL, FIELD(lr), .commands = TRAINING, .placeholder = "X",
     RANGE(0, FLT_MAX),
     .help = "The peak learning rate.",
     .automatic = "5e-5; 2e-4 with LoRA; 6e-4 from random weights"},
    {.name = "beta1", .kind = VALUE_REAL, FIELD(beta1),
     .commands = TRAINING | LIBRARY, .placeholder = "X",
     .initial = "0.9", RANGE(0, 1),
     .help = "AdamW's beta1; below 1."},
    {.name = "beta2", .kind = VALUE_REAL, FIELD(beta2),
     .commands = TRAINING | LIBRARY, .placeholder = "X",
     .initial = "0.999", RANGE(0, 1),
     .help = "AdamW's beta2; below 1."},
    {.name = "adam-eps", .kind = VALUE_REAL, FIELD(adam_eps), .commands = TRAINING | LIBRARY,
     .placeholder = "X", .initial = "1e-8", RANGE(FLT_MIN, FLT_MAX),
     .help = "Added to AdamW's denominator."},
    {.name = "weight-decay", .kind = VALUE_REAL, FIELD(weight_decay),
     .commands = TRAINING | LIBRARY,
     .placeholder = "X", .initial = "0", RANGE(0, FLT_MAX),
     .help = "Decoupled weight decay, never applied to biases or norms."},
    {.name = "schedule", .kind = VALUE_CHOICE, FIELD(schedule), .commands = TRAINING,
     .initial = "linear", .choices = schedules,
     .help = "The learning rate's course after warm-up. A skipped step does not advance it."},
    {.name = "warmup-steps", .kind = VALUE_INTEGER, FIELD(warmup_steps), .commands = TRAINING,
     .placeholder = "N", .initial = "0", RANGE(0, INT32_MAX),
     .help = "Steps over which the learning rate rises from 0."},
    {.name = "min-lr-ratio", .kind = VALUE_REAL, FIELD(min_lr_ratio), .commands = TRAINING,
     .placeholder = "X", .initial = "0", RANGE(0, 1),
     .help = "The fraction of --lr that the schedule falls to."},
    {.name = "clip", .kind = VALUE_REAL, FIELD(clip),
     .commands = TRAINING | LIBRARY, .placeholder = "X",
     .initial = "1", RANGE(0, FLT_MAX),
     .help = "The greatest global gradient norm; 0 turns clipping off."},
    {.name = "dropout", .kind = VALUE_REAL, FIELD(dropout), .commands = TRAINING | LIBRARY,
     .placeholder = "X", RANGE(0, 1),
     .help = "Overrides every dropout probability of the config; below 1.",
     .automatic = "the config's"},

    {.section = "Frozen weights and LoRA", .name = "freeze", .kind = VALUE_LIST, FIELD(freeze),
     .commands = TRAINING | LIBRARY, .placeholder = "GLOB...",
     .help = "Parameters to leave as they are, by their names in transformers. With LoRA, layers "
             "to leave without an adapter."},
    {.name = "lora-rank", .kind = VALUE_INTEGER, FIELD(lora_rank), .commands = TRAINING | LIBRARY,
     .placeholder = "N", .initial = "0", RANGE(0, 1 << 16),
     .help = "Freeze the model, and train adapters of this rank; 0 is off."},
    {.name = "lora-alpha", .kind = VALUE_REAL, FIELD(lora_alpha), .commands = TRAINING | LIBRARY,
     .placeholder = "X", RANGE(0, 1e9),
     .help = "An adapter's output is scaled by this over the rank.",
     .automatic = "the rank"},
    {.name = "lora-dropout", .kind = VALUE_REAL, FIELD(lora_dropout),
     .commands = TRAINING | LIBRARY,
     .placeholder = "X", .initial = "0", RANGE(0, 1),
     .help = "The dropout probability of an adapter's input; below 1."},
    {.name = "lora-targets", .kind = VALUE_TEXT, FIELD(lora_targets),
     .commands = TRAINING | LIBRARY,
     .placeholder = "NAMES",
     .help = "The layers that get adapters: ends of module names, joined with commas, or "
             "all-linear.",
     .automatic = "c_attn in GPT-2, else q_proj,v_proj"},
    {.name = "merge", .kind = VALUE_SWITCH, FIELD(merge),
     .commands = TRAINING | COMMAND_EXPORT | LIBRARY,
     .initial = "on",
     .help = "With LoRA, write the model with the adapters merged in. Off, a run writes only "
             "adapter/, and export writes the adapter in place of the model."},

    {.section = "Generation", .name = "prompt", .kind = VALUE_TEXT, FIELD(prompt),
     .commands = COMMAND_GENERATE, .placeholder = "TEXT",
     .help = "The text to continue. No chat template is applied."},
    {.name = "max-new-tokens", .kind = VALUE_INTEGER, FIELD(max_new_tokens),
     .commands = COMMAND_GENERATE, .placeholder = "N", .initial = "64", RANGE(1, 1 << 24),
     .help = "Stop after this many tokens, if no end token comes first."},
    {.name = "temperature", .kind = VALUE_REAL, FIELD(temperature), .commands = COMMAND_GENERATE,
     .placeholder = "X", .initial = "0", RANGE(0, FLT_MAX),
     .help = "Sample from the softmax of the logits divided by this; 0 takes the likeliest token."},

    {.section = "Processes and sharding", .name = "device", .kind = VALUE_CHOICE, FIELD(device),
     .commands = RUNNING | LIBRARY, .choices = devices,
     .help = "Where to compute.",
     .automatic = "cuda if there is a GPU, else cpu"},
    {.name = "ranks", .kind = VALUE_INTEGER, FIELD(ranks),
     .commands = RUNNING | LIBRARY, .placeholder = "N",
     RANGE(1, 1 << 24),
     .help = "Processes to start on this host. For plan, the ranks on all hosts.",
     .automatic = "one a GPU, 1 on CPU, or those of mpirun or srun"},
    {.name = "threads", .kind = VALUE_INTEGER, FIELD(threads), .commands = RUNNING | LIBRARY,
     .placeholder = "N",
     RANGE(1, 1024),
     .help = "Threads in each rank.",
     .automatic = "OMP_NUM_THREADS, or the cores divided by the host's ranks"},
    {.name = "timeout", .kind = VALUE_REAL, FIELD(timeout), .commands = RUNNING,
     .placeholder = "SECONDS", .initial = "600", RANGE(1, 1e9),
     .help = "End the job if a rank is silent, or no rank gets anything done, for this long."},
    {.name = "sharding", .kind = VALUE_CHOICE, FIELD(sharding), .commands = RUNNING | LIBRARY,
     .initial = "full",
     .choices = shardings,
     .help = "What is divided among ranks: nothing, optimizer state, gradients too, or weights "
             "too. 3, zero3 and full_shard also turn --reshard-after-forward on."},
    {.name = "shard-group", .kind = VALUE_INTEGER, FIELD(shard_group),
     .commands = RUNNING | LIBRARY,
     .placeholder = "N", RANGE(1, 1 << 24),
     .help = "Shard within groups of this many ranks, and replicate across groups.",
     .automatic = "all ranks"},
    {.name = "wrap", .kind = VALUE_TEXT, FIELD(wrap),
     .commands = RUNNING | LIBRARY, .placeholder = "POLICY",
     .initial = "block",
     .help = "What is gathered as one unit: block, root, size:N for at least N parameters, or a "
             "glob of module names."},
    {.name = "reshard-after-forward", .kind = VALUE_CHOICE, FIELD(reshard_after_forward),
     .commands = RUNNING | LIBRARY, .choices = switches,
     .help = "Release a unit's weights after its forward pass, and gather them again for its "
             "backward pass.",
     .automatic = "the planner's choice"},
    {.name = "forward-prefetch", .kind = VALUE_INTEGER, FIELD(forward_prefetch),
     .commands = RUNNING | LIBRARY,
     .placeholder = "N", RANGE(0, 1 << 16),
     .help = "Units to gather ahead in the forward pass.",
     .automatic = "the planner's choice"},
    {.name = "backward-prefetch", .kind = VALUE_CHOICE, FIELD(backward_prefetch),
     .commands = TRAINING | LIBRARY, .choices = prefetches,
     .help = "Gather the next unit before or after this one's backward pass, or only when it is "
             "needed.",
     .automatic = "the planner's choice"},

    {.section = "Memory", .name = "memory-limit", .kind = VALUE_BYTES, FIELD(memory_limit),
     .commands = RUNNING | LIBRARY, .placeholder = "SIZE", RANGE(1, INFINITY),
     .help = "A rank's memory. The planner picks the fastest plan that fits.",
     .automatic = "the GPU's, machine's or cgroup's total less a margin, divided by its ranks"},
    {.name = "micro-batch", .kind = VALUE_INTEGER, FIELD(micro_batch), .commands = ALL | LIBRARY,
     .placeholder = "N", RANGE(1, 1 << 30),
     .help = "Rows that a rank computes at once. Gradient accumulation follows from it.",
     .automatic = "the planner's choice"},
    {.name = "recompute", .kind = VALUE_CHOICE, FIELD(recompute), .commands = TRAINING | LIBRARY,
     .choices = recomputes,
     .help = "How a region's activations are made again for the backward pass: reentrant replays "
             "all of it, non-reentrant only what that pass reads, and selective keeps matmuls "
             "and attention.",
     .automatic = "the planner's choice"},
    {.name = "recompute-modules", .kind = VALUE_TEXT, FIELD(recompute_modules),
     .commands = TRAINING | LIBRARY, .placeholder = "GLOB|N",
     .help = "The regions: a glob of module names, or N for the first N blocks.",
     .automatic = "every block if --recompute is set, else the planner's choice"},
    {.name = "recompute-group", .kind = VALUE_INTEGER, FIELD(recompute_group),
     .commands = TRAINING | LIBRARY,
     .placeholder = "N", .initial = "0", RANGE(0, INT32_MAX),
     .help = "Also nest every N blocks in an outer region; 0 is off."},
    {.name = "offload", .kind = VALUE_SET, FIELD(offload),
     .commands = RUNNING | LIBRARY, .choices = offloads,
     .help = "What to keep in files, or in a GPU's host memory, between uses; several may be "
             "joined with commas.",
     .automatic = "the planner's choice on a GPU or under --memory-limit, else none"},
    {.name = "offload-dir", .kind = VALUE_TEXT, FIELD(offload_dir), .commands = RUNNING | LIBRARY,
     .placeholder = "FOLDER",
     .help = "Offload to files in this folder. On tmpfs they count as memory.",
     .automatic = "host memory from a GPU; else a folder in --out, or in the cache folder"},

    {.section = "Precision", .name = "precision", .kind = VALUE_CHOICE, FIELD(precision),
     .commands = RUNNING | LIBRARY, .choices = precisions,
     .help = "The type of gathered weights and activations. Master weights and optimizer state "
             "stay fp32.",
     .automatic = "bf16 on a GPU, fp32 on CPU"},
    {.name = "reduce-precision", .kind = VALUE_CHOICE, FIELD(reduce_precision),
     .commands = TRAINING | LIBRARY, .initial = "fp32", .choices = reduce_precisions,
     .help = "The reduce dtype, in which gradients are summed over ranks."},
    {.name = "loss-scale", .kind = VALUE_REAL, FIELD(loss_scale), .commands = TRAINING | LIBRARY,
     .placeholder = "X", RANGE(0, 0x1p100),
     .help = "The first scale of dynamic loss scaling; 0 is off.",
     .automatic = "65536 in fp16, otherwise off"},

    {.section = "Output", .name = "out", .kind = VALUE_TEXT, FIELD(out),
     .commands = TRAINING | COMMAND_TOKENIZE | COMMAND_EXPORT, .placeholder = "PATH",
     .help = "The run's folder, for model/, checkpoints/ and metrics.jsonl. "
             "For export, the model's folder. For tokenize, a .npy file."},
    {.name = "show", .kind = VALUE_INTEGER, FIELD(show), .commands = COMMAND_TOKENIZE,
     .placeholder = "N", RANGE(0, INFINITY), .command_line_only = true,
     .help = "Print the first N rows, with the trained tokens marked."},
    {.name = "overwrite", .kind = VALUE_FLAG, FIELD(overwrite),
     .commands = TRAINING | COMMAND_TOKENIZE | COMMAND_EXPORT | LIBRARY, .initial = "off",
     .help = "Replace the run, model or file that is in the output's place, once the new one is "
             "whole. Files that were added to a folder are kept."},
    {.name = "export-precision", .kind = VALUE_CHOICE, FIELD(export_precision),
     .commands = TRAINING | COMMAND_EXPORT | LIBRARY, .choices = precisions,
     .help = "The type of the exported weights.",
     .automatic = "the source file's; for export, the run's choice"},
    {.name = "max-file-size", .kind = VALUE_BYTES, FIELD(max_file_size), .commands = COMMAND_EXPORT,
     .placeholder = "SIZE", .initial = "5GB", RANGE(1, INFINITY), .command_line_only = true,
     .help = "Split larger weights into files of this size, with an index. A tensor is never "
             "split."},
    {.name = "eval-every", .kind = VALUE_INTEGER, FIELD(eval_every), .commands = TRAINING,
     .placeholder = "N", .initial = "0", RANGE(0, INT32_MAX),
     .help = "Also evaluate --eval-data every N steps, not only before training and at the end; "
             "0 is off."},
    {.name = "eval-rows", .kind = VALUE_INTEGER, FIELD(eval_rows), .commands = ALL,
     .placeholder = "N", RANGE(1, INFINITY),
     .help = "Evaluate only the first N rows.",
     .automatic = "all"},
    {.name = "json", .kind = VALUE_FLAG, FIELD(json),
     .commands = COMMAND_PLAN | COMMAND_EVAL | COMMAND_GENERATE,
     .initial = "off", .command_line_only = true,
     .help = "Print one JSON object, and nothing else."},
    {.name = "explain", .kind = VALUE_FLAG, FIELD(explain), .commands = COMMAND_PLAN,
     .initial = "off", .command_line_only = true,
     .help = "Also list the units and every instruction."},
    {.name = "html", .kind = VALUE_TEXT, FIELD(html), .commands = COMMAND_PLAN,
     .command_line_only = true, .placeholder = "FILE",
     .help = "Also draw a step's memory and streams, as one self-contained page."},

    {.section = "Checkpoints", .name = "save-every", .kind = VALUE_INTEGER, FIELD(save_every),
     .commands = TRAINING, .placeholder = "N", RANGE(0, INT32_MAX),
     .help = "Save a checkpoint every N steps and at the end; 0 saves only on a stop or a failure.",
     .automatic = "every 15 minutes and at the end"},
    {.name = "keep", .kind = VALUE_INTEGER, FIELD(keep), .commands = TRAINING, .placeholder = "N",
     .initial = "2", RANGE(1, INT32_MAX),
     .help = "How many checkpoints stay."},
    {.name = "resume", .kind = VALUE_TEXT, FIELD(resume), .commands = TRAINING,
     .placeholder = "FOLDER|auto",
     .help = "Continue from a checkpoint; options that are left out keep their saved values. auto "
             "takes the newest valid one in --out, and starts afresh if there never was one."},
    {.name = "stop-after", .kind = VALUE_INTEGER, FIELD(stop_after), .commands = TRAINING,
     .placeholder = "N", RANGE(0, INT32_MAX),
     .help = "Save and exit when step N is done. The schedule is unchanged.",
     .automatic = "the last step"},

    {.section = "Other", .name = "config", .kind = VALUE_TEXT, FIELD(config), .commands = NAMING,
     .placeholder = "FILE", .command_line_only = true,
     .help = "A JSON object of options, such as the one in plan --json. Flags override it."},
    {.name = "paranoid", .kind = VALUE_FLAG, FIELD(paranoid),
     .commands = RUNNING | LIBRARY, .initial = "off",
     .help = "Check the plan while it runs: fill released memory with NaN, and delay streams at "
             "random."},
    {.name = "trace", .kind = VALUE_TEXT, FIELD(trace), .commands = RUNNING, .placeholder = "FILE",
     .help = "Write a Chrome trace of every instruction on every rank."},
};
// clang-format on

_Static_assert(COUNT_OF(option_table) <= MAX_OPTIONS, "raise MAX_OPTIONS");
const int32_t option_count = COUNT_OF(option_table);
