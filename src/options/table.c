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
enum { WRITING = COMMAND_TOKENIZE | COMMAND_EXPORT | COMMAND_REPORT }; // one result, in --out
enum { LIBRARY = COMMAND_LIBRARY };

#define FIELD(member) offsetof(Options, member)
#define RANGE(low, high) .least = (low), .most = (high)

// clang-format off
static const Choice switches[] = {{"on", 1}, {"off", 0}, {"true", 1}, {"false", 0}, {0}};
static const Choice optimizers[] = {
    {"adamw", OPTIMIZER_ADAMW}, {"muon", OPTIMIZER_MUON}, {"sgd", OPTIMIZER_SGD}, {0}};
static const Choice objectives[] = {
    {"next-token", OBJECTIVE_NEXT_TOKEN}, {"dpo", OBJECTIVE_DPO}, {"reward", OBJECTIVE_REWARD},
    {"classify", OBJECTIVE_CLASSIFY}, {0}};
static const Choice token_types[] = {
    {"uint16", TOKEN_UINT16}, {"uint32", TOKEN_UINT32}, {"uint64", TOKEN_UINT64},
    {"int32", TOKEN_UINT32}, {"int64", TOKEN_UINT64}, {0}};
static const Choice only_off[] = {{"off", 0}, {"false", 0}, {0}};
static const Choice data_formats[] = {
    {"text", DATA_TEXT}, {"json", DATA_JSON}, {"csv", DATA_CSV}, {"tsv", DATA_TSV},
    {"parquet", DATA_PARQUET}, {"arrow", DATA_ARROW}, {0}};
static const Choice devices[] = {{"cpu", DEVICE_CPU}, {"cuda", DEVICE_CUDA}, {0}};
static const Choice gpus[] = {
    {"h100", CARD_H100}, {"h200", CARD_H200}, {"a100", CARD_A100}, {"a100-40gb", CARD_A100_40GB},
    {"l40s", CARD_L40S}, {"rtx4090", CARD_RTX4090}, {"rtx3090", CARD_RTX3090},
    {"a100-80gb", CARD_A100}, {"4090", CARD_RTX4090}, {"3090", CARD_RTX3090}, {0}};
static const Choice wide_precisions[] = {{"fp32", TYPE_FP32}, {"bf16", TYPE_BF16}, {0}};
static const Choice quantizations[] = {{"none", QUANTIZE_NONE}, {"nf4", QUANTIZE_NF4}, {0}};
static const Choice precisions[] = {
    {"fp32", TYPE_FP32}, {"bf16", TYPE_BF16}, {"fp16", TYPE_FP16}, {0}};
static const Choice overlongs[] = {
    {"truncate", OVERLONG_TRUNCATE}, {"drop", OVERLONG_DROP}, {"error", OVERLONG_ERROR}, {0}};
static const Choice bad_rows[] = {{"error", BAD_ROWS_ERROR}, {"skip", BAD_ROWS_SKIP}, {0}};
static const Choice schedules[] = {
    {"constant", SCHEDULE_CONSTANT}, {"linear", SCHEDULE_LINEAR}, {"cosine", SCHEDULE_COSINE},
    {"wsd", SCHEDULE_WSD}, {0}};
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
    {"model", VALUE_TEXT, FIELD(model), NAMING | LIBRARY, .placeholder = "MODEL",
     .section = "Model",
     .help = "A Hugging Face folder, a Hub name, or a config.json for random weights; for eval and "
             "generate, also a checkpoint. The shapes of gpt2, gpt2-medium, gpt2-large, gpt2-xl "
             "and distilgpt2 are known offline."},
    {"set", VALUE_LIST, FIELD(set), NAMING | LIBRARY, .placeholder = "FIELD=VALUE...",
     .help = "Change fields of the model's config, such as num_hidden_layers=8. A value is JSON or "
             "a word, and a dot reaches into an object."},
    {"from-scratch", VALUE_FLAG, FIELD(from_scratch), RUNNING | LIBRARY, .initial = "off",
     .help = "Take only the model's shape, with random weights."},
    {"tokenizer", VALUE_TEXT, FIELD(tokenizer), NAMING | LIBRARY, .placeholder = "TOKENIZER",
     .help = "A folder, a tokenizer.json, a Hub name, or bytes (ids 0 to 255, end token 256). Needed only for "
             "text.",
     .automatic = "the model's"},
    {"end-token", VALUE_TEXT, FIELD(end_token), NAMING | LIBRARY, .placeholder = "TOKEN",
     .help = "The token that follows each text file and each example.",
     .automatic = "the tokenizer's eos_token"},
    {"checkpoint", VALUE_TEXT, FIELD(checkpoint), COMMAND_EXPORT, .placeholder = "FOLDER",
     .command_line_only = true,
     .help = "The checkpoint to export, such as run/checkpoints/step-100."},

    {"data", VALUE_LIST, FIELD(data), READING, .placeholder = "PATH...", .section = "Data",
     .help = "Files, folders or globs of text, examples or tokens; hf://datasets/OWNER/NAME for a data set on the Hub; or random for uniform tokens."},
    {"objective", VALUE_CHOICE, FIELD(objective), READING, .initial = "next-token",
     .choices = objectives,
     .help = "The loss. dpo and reward take rows of prompt, chosen and rejected, and classify "
             "rows of text and label. eval takes it from a local model's score head."},
    {"data-weights", VALUE_LIST, FIELD(data_weights), TRAINING, .placeholder = "W...",
     .help = "One number for each --data path: the proportions in which rows are taken from them. "
             "A source that runs out starts its next epoch.",
     .automatic = "all paths are one source"},
    {"stream", VALUE_SWITCH, FIELD(stream), READING, .initial = "off",
     .help = "Join the texts of rows into one stream, as text files are, in place of one example "
             "for each."},
    {"eval-data", VALUE_LIST, FIELD(eval_data), TRAINING, .placeholder = "PATH...",
     .help = "Evaluation data, whose loss is measured during the run, and for each path apart."},
    {"eval-split", VALUE_REAL, FIELD(eval_split), TRAINING, .initial = "0", RANGE(0, 1),
     .help = "Hold out this fraction of the rows of --data, chosen by --seed, as evaluation data."},
    {"data-format", VALUE_CHOICE, FIELD(data_format), READING, .choices = data_formats,
     .help = "How to read the files of --data and --eval-data, whatever their names. JSON Lines is "
             "json.",
     .automatic = "by each file's extension"},
    {"token-type", VALUE_CHOICE, FIELD(token_type), READING, .choices = token_types,
     .help = "The type of the ids in .bin and .npy files that have no header or index.",
     .automatic = "uint16 for a .bin that looks so, such as nanoGPT's"},
    {"bos", VALUE_CHOICE, FIELD(bos), READING, .choices = only_off,
     .help = "Whether each document of a stream begins with the tokenizer's start token.",
     .automatic = "if the tokenizer adds one"},
    {"text-field", VALUE_TEXT, FIELD(text_field), READING, .placeholder = "NAME",
     .help = "The field or column that holds an example's text, all of which is trained.",
     .automatic = "text"},
    {"prompt-field", VALUE_TEXT, FIELD(prompt_field), READING, .placeholder = "NAME",
     .help = "The field or column that holds an example's prompt, which is not trained.",
     .automatic = "prompt, or instruction and input"},
    {"completion-field", VALUE_TEXT, FIELD(completion_field), READING, .placeholder = "NAME",
     .help = "The field or column that holds what follows the prompt, and is trained.",
     .automatic = "completion, or output"},
    {"label-field", VALUE_TEXT, FIELD(label_field), READING, .placeholder = "NAME",
     .help = "The field or column that holds an example's class, for --objective classify.",
     .automatic = "label"},
    {"ignore-fields", VALUE_LIST, FIELD(ignore_fields), READING, .placeholder = "NAME...",
     .help = "Fields of rows or of messages that look meant for training, and are to be left out."},
    {"chat-template", VALUE_TEXT, FIELD(chat_template), READING | COMMAND_GENERATE,
     .placeholder = "on|FILE",
     .help = "on also puts prompts with completions, and Alpaca rows, through the model's chat "
             "template. A Jinja file does the same with its own template, which is exported.",
     .automatic = "the model's template, for rows with messages"},
    {"bad-rows", VALUE_CHOICE, FIELD(bad_rows), READING, .initial = "error", .choices = bad_rows,
     .help = "Refuse a row that is malformed or lacks a field, or skip it and give the count."},
    {"seq-len", VALUE_INTEGER, FIELD(seq_len), READING | LIBRARY, RANGE(1, MAX_SEQ_LEN),
     .help = "Input positions in a row, or in each side of a pair.",
     .automatic = "for a stream the model's, at most 1024; for examples the longest, at most the "
                  "model's"},
    {"overlong", VALUE_CHOICE, FIELD(overlong), READING, .choices = overlongs,
     .help = "What becomes of an example that does not fit in a row. Truncating keeps its start.",
     .automatic = "a text is split into several rows, and any other example is an error"},
    {"packing", VALUE_SWITCH, FIELD(packing), ALL, .initial = "on",
     .help = "Lay a step's examples side by side in fewer rows, none attending to another."},
    {"batch-size", VALUE_INTEGER, FIELD(batch_size), ALL | LIBRARY, .initial = "8",
     RANGE(1, 1 << 30),
     .help = "Examples, pairs, or rows of a stream in an optimizer step, over all ranks. It need "
             "not divide evenly."},
    {"shuffle", VALUE_SWITCH, FIELD(shuffle), TRAINING, .initial = "on",
     .help = "Take the rows in a new random order each epoch."},
    {"seed", VALUE_INTEGER, FIELD(seed), RUNNING | LIBRARY, .initial = "0", RANGE(0, INFINITY),
     .help = "Decides random weights, random tokens, shuffling, dropout and sampling."},

    {"steps", VALUE_INTEGER, FIELD(steps), TRAINING, RANGE(0, INT32_MAX), .section = "Optimization",
     .help = "The run's length, which the schedule spans. Steps wrap into further epochs.",
     .automatic = "one epoch"},
    {"epochs", VALUE_REAL, FIELD(epochs), TRAINING, RANGE(0, INT32_MAX),
     .help = "The run's length in epochs, in place of --steps."},
    {"tokens", VALUE_INTEGER, FIELD(tokens), TRAINING, RANGE(1, 0x1p53), .abbreviated = true,
     .help = "The run's length in tokens, such as 500M or 2.5B, in place of --steps. It is rounded "
             "up to whole steps."},
    {"optimizer", VALUE_CHOICE, FIELD(optimizer), TRAINING | LIBRARY, .initial = "adamw",
     .choices = optimizers,
     .help = "Muon trains the blocks' matrices, and leaves the rest to AdamW. SGD has no momentum."},
    {"lr", VALUE_REAL, FIELD(lr), TRAINING, RANGE(0, FLT_MAX),
     .help = "The peak learning rate.",
     .automatic = "5e-5; 2e-4 with LoRA; 6e-4 from random weights. For DPO 1e-6, or 1e-5 with LoRA"},
    {"beta1", VALUE_REAL, FIELD(beta1), TRAINING | LIBRARY, .initial = "0.9", RANGE(0, 1),
     .help = "AdamW's beta1; below 1."},
    {"beta2", VALUE_REAL, FIELD(beta2), TRAINING | LIBRARY, .initial = "0.999", RANGE(0, 1),
     .help = "AdamW's beta2; below 1."},
    {"adam-eps", VALUE_REAL, FIELD(adam_eps), TRAINING | LIBRARY, .initial = "1e-8",
     RANGE(FLT_MIN, FLT_MAX),
     .help = "Added to AdamW's denominator."},
    {"weight-decay", VALUE_REAL, FIELD(weight_decay), TRAINING | LIBRARY, .initial = "0",
     RANGE(0, FLT_MAX),
     .help = "Decoupled weight decay, never applied to biases or norms."},
    {"schedule", VALUE_CHOICE, FIELD(schedule), TRAINING, .initial = "linear", .choices = schedules,
     .help = "The learning rate's course after warm-up. A skipped step does not advance it."},
    {"warmup-steps", VALUE_REAL, FIELD(warmup_steps), TRAINING, .initial = "0",
     RANGE(0, INT32_MAX), .count_or_ratio = true, .placeholder = "N",
     .help = "Steps over which the learning rate rises from 0. Below 1, that ratio of the run's "
             "steps, rounded up."},
    {"decay-steps", VALUE_REAL, FIELD(decay_steps), TRAINING, RANGE(0, INT32_MAX),
     .count_or_ratio = true, .placeholder = "N",
     .help = "The last steps, over which --schedule wsd falls in a straight line. Below 1, that "
             "ratio of the run's steps, rounded up.",
     .automatic = "0.1"},
    {"min-lr-ratio", VALUE_REAL, FIELD(min_lr_ratio), TRAINING, .initial = "0", RANGE(0, 1),
     .help = "The fraction of --lr that the schedule falls to."},
    {"clip", VALUE_REAL, FIELD(clip), TRAINING | LIBRARY, .initial = "1", RANGE(0, FLT_MAX),
     .help = "The greatest global gradient norm; 0 turns clipping off."},
    {"z-loss", VALUE_REAL, FIELD(z_loss), TRAINING | LIBRARY, .initial = "0", RANGE(0, 1),
     .help = "Add this times the squared log-sum-exp of each target's logits to the training loss, "
             "which keeps logits from drifting. 1e-4 is usual."},
    {"dpo-beta", VALUE_REAL, FIELD(dpo_beta), TRAINING, .initial = "0.1", RANGE(0, 1e6),
     .help = "DPO's beta, above 0. A higher one keeps the model nearer to where it started."},
    {"dropout", VALUE_REAL, FIELD(dropout), TRAINING | LIBRARY, RANGE(0, 1),
     .help = "Overrides every dropout probability of the config; below 1.",
     .automatic = "the config's; 0 for --objective dpo and reward"},

    {"freeze", VALUE_LIST, FIELD(freeze), TRAINING | LIBRARY, .placeholder = "GLOB...",
     .section = "Frozen weights and LoRA",
     .help = "Parameters to leave as they are, by their names in transformers. With LoRA, layers "
             "to leave without an adapter."},
    {"lora-rank", VALUE_INTEGER, FIELD(lora_rank), TRAINING | LIBRARY, .initial = "0",
     RANGE(0, 1 << 16),
     .help = "Freeze the model, and train adapters of this rank; 0 is off."},
    {"lora-alpha", VALUE_REAL, FIELD(lora_alpha), TRAINING | LIBRARY, RANGE(0, 1e9),
     .help = "An adapter's output is scaled by this over the rank.",
     .automatic = "the rank"},
    {"lora-dropout", VALUE_REAL, FIELD(lora_dropout), TRAINING | LIBRARY, .initial = "0",
     RANGE(0, 1),
     .help = "The dropout probability of an adapter's input; below 1."},
    {"lora-targets", VALUE_TEXT, FIELD(lora_targets), TRAINING | LIBRARY, .placeholder = "NAMES",
     .help = "The layers that get adapters: ends of module names, with commas or spaces between, "
             "or all-linear.",
     .automatic = "q_proj,v_proj, or the layer that fuses them"},
    {"adapter", VALUE_TEXT, FIELD(adapter), RUNNING | LIBRARY, .placeholder = "FOLDER",
     .help = "A PEFT adapter to start from. It sets the rank, alpha and targets, and --model if "
             "that is not given."},
    {"train-tokens", VALUE_LIST, FIELD(train_tokens), TRAINING | COMMAND_TOKENIZE | LIBRARY,
     .placeholder = "TOKEN...",
     .help = "With LoRA, also train these tokens' rows of the embedding and the head. A token "
             "that the tokenizer lacks is added, in full tuning too."},
    {"merge", VALUE_SWITCH, FIELD(merge), TRAINING | COMMAND_EXPORT | LIBRARY, .initial = "on",
     .help = "With LoRA, write the model with the adapters merged in. Off, a run writes only "
             "adapter/, and export writes the adapter in place of the model."},

    {"prompt", VALUE_TEXT, FIELD(prompt), COMMAND_GENERATE, .placeholder = "TEXT",
     .section = "Generation",
     .help = "The text to continue, or with --chat the message to answer."},
    {"chat", VALUE_FLAG, FIELD(chat), COMMAND_GENERATE, .initial = "off",
     .help = "Apply the chat template. Without --prompt, hold a conversation, with a message on "
             "each line of standard input."},
    {"system", VALUE_TEXT, FIELD(system), COMMAND_GENERATE, .placeholder = "TEXT",
     .help = "The system message of --chat.",
     .automatic = "the template's own, if it has one"},
    {"max-new-tokens", VALUE_INTEGER, FIELD(max_new_tokens), COMMAND_GENERATE, RANGE(1, 1 << 24),
     .help = "Stop after this many tokens, if no end token comes first.",
     .automatic = "generation_config.json's, else 64, or 1024 with --chat"},
    {"temperature", VALUE_REAL, FIELD(temperature), COMMAND_GENERATE, RANGE(0, FLT_MAX),
     .help = "Sample from the softmax of the logits divided by this; 0 takes the likeliest token.",
     .automatic = "0, unless generation_config.json samples or --top-p or --top-k is given; then "
                  "that file's, or 1"},
    {"top-p", VALUE_REAL, FIELD(top_p), COMMAND_GENERATE, RANGE(0, 1),
     .help = "Sample among the fewest likeliest tokens whose probabilities add up to this; 1 is "
             "off.",
     .automatic = "generation_config.json's, else 1"},
    {"top-k", VALUE_INTEGER, FIELD(top_k), COMMAND_GENERATE, RANGE(0, INT32_MAX),
     .help = "Sample among this many of the likeliest tokens; 0 is off.",
     .automatic = "generation_config.json's; else 50 if that samples, or 0"},
    {"repetition-penalty", VALUE_REAL, FIELD(repetition_penalty), COMMAND_GENERATE,
     RANGE(FLT_MIN, FLT_MAX),
     .help = "Above 1, make the tokens that the text already has less likely; 1 is off.",
     .automatic = "generation_config.json's, else 1"},

    {"device", VALUE_CHOICE, FIELD(device), RUNNING | LIBRARY, .choices = devices,
     .section = "Processes and sharding",
     .help = "Where to compute.",
     .automatic = "cuda if there is a GPU, else cpu"},
    {"gpu", VALUE_CHOICE, FIELD(gpu), COMMAND_PLAN | LIBRARY, .choices = gpus,
     .placeholder = "NAME", .command_line_only = true,
     .help = "Plan for this card's memory and rates, whatever this machine has.",
     .automatic = "this machine's GPU; with --device cuda and no GPU, a100"},
    {"ranks", VALUE_INTEGER, FIELD(ranks), RUNNING | LIBRARY, RANGE(1, 1 << 24),
     .help = "Processes to start on this host. For plan, the ranks on all hosts.",
     .automatic = "one a GPU, 1 on CPU, or those of mpirun or srun"},
    {"threads", VALUE_INTEGER, FIELD(threads), RUNNING | LIBRARY, RANGE(1, 1024),
     .help = "Threads in each rank.",
     .automatic = "OMP_NUM_THREADS, or the cores divided by the host's ranks"},
    {"timeout", VALUE_REAL, FIELD(timeout), RUNNING, .placeholder = "SECONDS", .initial = "600",
     RANGE(1, 1e9),
     .help = "End the job if a rank is silent, or no rank gets anything done, for this long."},
    {"sharding", VALUE_CHOICE, FIELD(sharding), RUNNING | LIBRARY, .initial = "full",
     .choices = shardings,
     .help = "What is divided among ranks: nothing, optimizer state, gradients too, or weights "
             "too. 3, zero3 and full_shard also turn --reshard-after-forward on."},
    {"shard-group", VALUE_INTEGER, FIELD(shard_group), RUNNING | LIBRARY, RANGE(1, 1 << 24),
     .help = "Shard within groups of this many ranks, and replicate across groups.",
     .automatic = "all ranks"},
    {"wrap", VALUE_TEXT, FIELD(wrap), RUNNING | LIBRARY, .placeholder = "POLICY",
     .initial = "block",
     .help = "What is gathered as one unit: block, root, size:N for at least N parameters, or a "
             "glob of module names."},
    {"reshard-after-forward", VALUE_CHOICE, FIELD(reshard_after_forward), RUNNING | LIBRARY,
     .choices = switches,
     .help = "Release a unit's weights after its forward pass, and gather them again for its "
             "backward pass.",
     .automatic = "the planner's choice"},
    {"forward-prefetch", VALUE_INTEGER, FIELD(forward_prefetch), RUNNING | LIBRARY,
     RANGE(0, 1 << 16),
     .help = "Units to gather ahead in the forward pass.",
     .automatic = "the planner's choice"},
    {"backward-prefetch", VALUE_CHOICE, FIELD(backward_prefetch), TRAINING | LIBRARY,
     .choices = prefetches,
     .help = "Gather the next unit before or after this one's backward pass, or only when it is "
             "needed.",
     .automatic = "the planner's choice"},

    {"memory-limit", VALUE_BYTES, FIELD(memory_limit), RUNNING | LIBRARY, RANGE(1, INFINITY),
     .section = "Memory",
     .help = "A rank's memory. The planner picks the fastest plan that fits.",
     .automatic = "the GPU's, machine's or cgroup's total less a margin, divided by its ranks; " "on a GPU, at most what is free"},
    {"micro-batch", VALUE_INTEGER, FIELD(micro_batch), ALL | LIBRARY, RANGE(1, 1 << 30),
     .help = "Rows that a rank computes at once. Gradient accumulation follows from it.",
     .automatic = "the planner's choice"},
    {"recompute", VALUE_CHOICE, FIELD(recompute), TRAINING | LIBRARY, .choices = recomputes,
     .help = "How a region's activations are made again for the backward pass: reentrant replays "
             "all of it, non-reentrant only what that pass reads, and selective keeps matmuls and "
             "attention.",
     .automatic = "the planner's choice"},
    {"recompute-modules", VALUE_TEXT, FIELD(recompute_modules), TRAINING | LIBRARY,
     .placeholder = "GLOB|N",
     .help = "The regions: a glob of module names, or N for the first N blocks.",
     .automatic = "every block if --recompute is set, else the planner's choice"},
    {"recompute-group", VALUE_INTEGER, FIELD(recompute_group), TRAINING | LIBRARY, .initial = "0",
     RANGE(0, INT32_MAX),
     .help = "Also nest every N blocks in an outer region; 0 is off."},
    {"offload", VALUE_SET, FIELD(offload), RUNNING | LIBRARY, .choices = offloads,
     .help = "What to keep in files, or in a GPU's host memory, between uses; several may be "
             "given, with commas or spaces between.",
     .automatic = "the planner's choice on a GPU or under --memory-limit, else none"},
    {"offload-dir", VALUE_TEXT, FIELD(offload_dir), RUNNING | LIBRARY, .placeholder = "FOLDER",
     .help = "Offload to files in this folder. On tmpfs they count as memory.",
     .automatic = "host memory from a GPU; else a folder in --out, or in the cache folder"},

    {"precision", VALUE_CHOICE, FIELD(precision), RUNNING | LIBRARY, .choices = precisions,
     .section = "Precision",
     .help = "The type of gathered weights and activations.",
     .automatic = "bf16 on a GPU or with --state-precision bf16, otherwise fp32"},
    {"state-precision", VALUE_CHOICE, FIELD(state_precision), TRAINING | LIBRARY, .initial = "fp32",
     .choices = wide_precisions,
     .help = "The type of master weights, gradient shards and moments. bf16 is rounded stochastically."},
    {"quantize", VALUE_CHOICE, FIELD(quantize), RUNNING | LIBRARY, .initial = "none",
     .choices = quantizations,
     .help = "Hold the frozen linear weights of the blocks in 4 bits, as QLoRA does."},
    {"reduce-precision", VALUE_CHOICE, FIELD(reduce_precision), TRAINING | LIBRARY,
     .initial = "fp32", .choices = wide_precisions,
     .help = "The reduce dtype, in which gradients are summed over ranks."},
    {"loss-scale", VALUE_REAL, FIELD(loss_scale), TRAINING | LIBRARY, RANGE(0, 0x1p100),
     .help = "The first scale of dynamic loss scaling; 0 is off.",
     .automatic = "65536 in fp16, otherwise off"},
    {"deterministic", VALUE_SWITCH, FIELD(deterministic), TRAINING | LIBRARY, .initial = "on",
     .help = "Repeat results to the bit. On a GPU, off allows a faster backward pass of attention, "
             "which takes far less memory for long rows, and whose last bits vary."},

    {"runs", VALUE_LIST, FIELD(runs), COMMAND_REPORT, .placeholder = "RUN...", .section = "Runs",
     .command_line_only = true,
     .help = "The folders of the runs to compare. The option's name may be left out."},

    {"out", VALUE_TEXT, FIELD(out), TRAINING | WRITING,
     .placeholder = "PATH", .section = "Output",
     .help = "The run's folder, for model/, checkpoints/ and metrics.jsonl. For export, the "
             "model's folder. For tokenize, a .npy file, or for examples a .jsonl file. For "
             "report, the page."},
    {"show", VALUE_INTEGER, FIELD(show), COMMAND_TOKENIZE, RANGE(0, INFINITY),
     .command_line_only = true,
     .help = "Print the first N rows, with the trained tokens marked."},
    {"overwrite", VALUE_FLAG, FIELD(overwrite), TRAINING | WRITING | LIBRARY, .initial = "off",
     .help = "Replace the run, model or file that is in the output's place, once the new one is "
             "whole. Files that were added to a folder are kept."},
    {"export-precision", VALUE_CHOICE, FIELD(export_precision), TRAINING | COMMAND_EXPORT | LIBRARY,
     .choices = precisions,
     .help = "The type of the exported weights.",
     .automatic = "the source file's; for export, the run's choice"},
    {"max-file-size", VALUE_BYTES, FIELD(max_file_size), COMMAND_EXPORT, .initial = "5GB",
     RANGE(1, INFINITY), .command_line_only = true,
     .help = "Split larger weights into files of this size, with an index. A tensor is never "
             "split."},
    {"eval-every", VALUE_INTEGER, FIELD(eval_every), TRAINING, RANGE(0, INT32_MAX),
     .word = {"epoch", EVERY_EPOCH}, .placeholder = "N|epoch",
     .help = "Also evaluate every N steps or every epoch, not only before training and at the end; "
             "0 is off.",
     .automatic = "off; with --keep-best or --patience, every tenth of the run or every epoch, "
                  "whichever is shorter"},
    {"keep-best", VALUE_FLAG, FIELD(keep_best), TRAINING, .initial = "off",
     .help = "Export the weights with the lowest eval loss, not the last. Their checkpoint stays, "
             "whatever --keep and --save-every are."},
    {"patience", VALUE_INTEGER, FIELD(patience), TRAINING, .initial = "0", RANGE(0, INT32_MAX),
     .help = "End the run after N evaluations in a row without a lower eval loss; 0 is off."},
    {"eval-rows", VALUE_INTEGER, FIELD(eval_rows), ALL, RANGE(1, INFINITY),
     .help = "Evaluate only the first N rows.",
     .automatic = "all"},
    {"log-every", VALUE_INTEGER, FIELD(log_every), TRAINING, RANGE(1, INT32_MAX),
     .help = "Print a line of the log every N steps, with their means. The metrics keep every step.",
     .automatic = "every 5 seconds, or every step in a run of up to 200"},
    {"json", VALUE_FLAG, FIELD(json),
     COMMAND_PLAN | COMMAND_EVAL | COMMAND_GENERATE | COMMAND_TOKENIZE,
     .initial = "off", .command_line_only = true,
     .help = "Print one JSON object, and nothing else."},
    {"explain", VALUE_FLAG, FIELD(explain), COMMAND_PLAN, .initial = "off",
     .command_line_only = true,
     .help = "Also list the units and every instruction."},
    {"html", VALUE_TEXT, FIELD(html), COMMAND_PLAN, .command_line_only = true,
     .placeholder = "FILE",
     .help = "Also draw a step's memory and streams, as one self-contained page."},

    {"save-every", VALUE_INTEGER, FIELD(save_every), TRAINING, RANGE(0, INT32_MAX),
     .word = {"epoch", EVERY_EPOCH}, .placeholder = "N|epoch", .section = "Checkpoints",
     .help = "Save a checkpoint every N steps or every epoch, and at the end; 0 saves only on a "
             "stop or a failure.",
     .automatic = "every 15 minutes and at the end"},
    {"keep", VALUE_INTEGER, FIELD(keep), TRAINING, .initial = "2", RANGE(1, INT32_MAX),
     .word = {"all", KEEP_ALL}, .placeholder = "N|all",
     .help = "How many of the newest checkpoints stay."},
    {"resume", VALUE_TEXT, FIELD(resume), TRAINING, .placeholder = "FOLDER|auto",
     .help = "Continue from a checkpoint; options that are left out keep their saved values. auto "
             "takes the newest valid one in --out, and starts afresh if there never was one."},
    {"new-phase", VALUE_FLAG, FIELD(new_phase), TRAINING, .initial = "off",
     .help = "With --resume, keep the weights, the optimizer's state, the step and the metrics, but "
             "allow other data, another --seq-len or another --batch-size."},
    {"stop-after", VALUE_INTEGER, FIELD(stop_after), TRAINING, RANGE(0, INT32_MAX),
     .help = "Save and exit when step N is done. The schedule is unchanged.",
     .automatic = "the last step"},

    {"config", VALUE_TEXT, FIELD(config), NAMING, .placeholder = "FILE", .command_line_only = true,
     .section = "Other",
     .help = "A JSON or YAML file of options, such as those in plan --json. Flags override it."},
    {"paranoid", VALUE_FLAG, FIELD(paranoid), RUNNING | LIBRARY, .initial = "off",
     .help = "Check the plan while it runs: fill released memory with NaN, and delay streams at "
             "random."},
    {"trace", VALUE_TEXT, FIELD(trace), RUNNING, .placeholder = "FILE",
     .help = "Write a Chrome trace of every instruction on every rank."},
};
// clang-format on

_Static_assert(COUNT_OF(option_table) <= MAX_OPTIONS, "raise MAX_OPTIONS");
const int32_t option_count = COUNT_OF(option_table);

const char *const length_options[] = {"steps", "epochs", "tokens", NULL};

const char *const planned_options[] = {
    "micro-batch",      "recompute",         "recompute-modules", "reshard-after-forward",
    "forward-prefetch", "backward-prefetch", "offload",           NULL};
