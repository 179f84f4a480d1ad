// The flags of Trainer's and TRL's that the command translates, and what any name stands for.
#include "options/trainer_flag_table.h"

#include "base/spelling.h"

// clang-format off
const Alias alias_table[ALIAS_COUNT] = {
    [ALIAS_MODEL] = {"model_name_or_path", "MODEL", "model", .help = NULL},
    [ALIAS_TOKENIZER] = {"tokenizer_name", "TOKENIZER", "tokenizer", .help = NULL},
    [ALIAS_TRAIN_FILE] = {"train_file", "PATH", "data", .help = NULL},
    [ALIAS_VALIDATION_FILE] = {"validation_file", "PATH", "eval-data", .help = NULL},
    [ALIAS_OUTPUT] = {"output_dir", "PATH", "out", .help = NULL},
    [ALIAS_OVERWRITE] = {"overwrite_output_dir", "[BOOL]", "overwrite",
        .help = "False changes nothing."},
    [ALIAS_LEARNING_RATE] = {"learning_rate", "X", "lr", .help = NULL},
    [ALIAS_MAX_STEPS] = {"max_steps", "N", "steps",
        .help = "It overrides --num_train_epochs, unless it is -1."},
    [ALIAS_EPOCHS] = {"num_train_epochs", "X", "epochs",
        .help = "It may be a fraction."},
    [ALIAS_DEVICE_BATCH] = {"per_device_train_batch_size", "N", "micro-batch",
        .help =
        "Times the ranks and --gradient_accumulation_steps, it is also --batch-size."},
    [ALIAS_ACCUMULATION] = {"gradient_accumulation_steps", "N", "batch-size",
        .help =
        "The per-device batch that it multiplies defaults to --micro-batch, or else 8."},
    [ALIAS_SAMPLING] = {"train_sampling_strategy", "NAME", "shuffle",
        .help = "One of random and sequential."},
    [ALIAS_OPTIMIZER] = {"optim", "NAME", "optimizer",
        .help = "One of adamw_torch, adamw_torch_fused and sgd."},
    [ALIAS_BETA1] = {"adam_beta1", "X", "beta1", .help = NULL},
    [ALIAS_BETA2] = {"adam_beta2", "X", "beta2", .help = NULL},
    [ALIAS_EPSILON] = {"adam_epsilon", "X", "adam-eps", .help = NULL},
    [ALIAS_MAX_NORM] = {"max_grad_norm", "X", "clip", .help = NULL},
    [ALIAS_SCHEDULER] = {"lr_scheduler_type", "NAME", "schedule",
        .help = "One of linear, cosine, constant_with_warmup, and constant, which has no warm-up."},
    [ALIAS_WARMUP_RATIO] = {"warmup_ratio", "X", "warmup-steps",
        .help = "Below 1."},
    [ALIAS_CPU] = {"use_cpu", "[BOOL]", "device", .former = "no_cuda",
        .help = "True is cpu."},
    [ALIAS_BF16] = {"bf16", "[BOOL]", "precision",
        .help = "True is bf16. False is fp32, unless another precision is given."},
    [ALIAS_FP16] = {"fp16", "[BOOL]", "precision",
        .help = "True is fp16. False is fp32, unless another precision is given."},
    [ALIAS_DETERMINISM] = {"full_determinism", "[BOOL]", "deterministic",
        .help = "True is on. False changes nothing."},
    [ALIAS_CHECKPOINTING] = {"gradient_checkpointing", "[BOOL]", "recompute",
        .help = "True is non-reentrant, unless another kind is given. False is none."},
    [ALIAS_FSDP] = {"fsdp", "[WORDS]", "sharding",
        .separator = ' ', .help =
        "One of full_shard (or True), shard_grad_op, no_shard (or False), hybrid_shard and "
        "hybrid_shard_zero2; the last two make each host a --shard-group. It may be followed "
        "by auto_wrap, and by offload for --offload params,optimizer."},
    [ALIAS_DO_EVAL] = {"do_eval", "[BOOL]", NULL,
        .help = "True needs --eval-data or --eval-split."},
    [ALIAS_EVAL_STRATEGY] = {"eval_strategy", "NAME", "eval-every", .former = "evaluation_strategy",
        .help = "One of no, epoch and steps, whose number is --eval_steps, or else --logging_steps."},
    [ALIAS_EVAL_STEPS] = {"eval_steps", "N", "eval-every",
        .help = "With --max_steps, it may be a fraction of the run."},
    [ALIAS_EVAL_SAMPLES] = {"max_eval_samples", "N", "eval-rows", .help = NULL},
    [ALIAS_BEST] = {"load_best_model_at_end", "[BOOL]", "keep-best",
        .help = "The best is chosen by eval loss."},
    [ALIAS_SAVE_STRATEGY] = {"save_strategy", "NAME", "save-every",
        .help = "One of no, epoch and steps, whose number is --save_steps, or else 500."},
    [ALIAS_SAVE_STEPS] = {"save_steps", "N", "save-every",
        .help = "With --max_steps, it may be a fraction of the run."},
    [ALIAS_SAVE_LIMIT] = {"save_total_limit", "N", "keep",
        .help = "0 is all."},
    [ALIAS_RESUME] = {"resume_from_checkpoint", "FOLDER|BOOL", "resume",
        .help = "True is auto, but is refused if there is no checkpoint."},
    [ALIAS_DATASET] = {"dataset_name", "NAME", "data",
        .help = "A path, or else a data set on the Hub. With an --eval_strategy, its test split "
                "is --eval-data, unless that or --eval-split is given."},
    [ALIAS_DATASET_CONFIG] = {"dataset_config", "NAME", "data", .former = "dataset_config_name",
        .help = "The subset of --dataset_name."},
    [ALIAS_TRAIN_SPLIT] = {"dataset_train_split", "NAME", "data",
        .help = "The split to train on, in place of train."},
    [ALIAS_TEST_SPLIT] = {"dataset_test_split", "NAME", "eval-data",
        .help = "The split to evaluate, in place of test."},
    [ALIAS_TEXT_FIELD] = {"dataset_text_field", "NAME", "text-field",
        .help = "text, which is TRL's default, changes nothing."},
    [ALIAS_TEMPLATE] = {"chat_template_path", "FILE", "chat-template",
        .help = "A .jinja or .j2 file."},
    [ALIAS_END_TOKEN] = {"eos_token", "TOKEN", "end-token", .help = NULL},
    [ALIAS_MAX_LENGTH] = {"max_length", "N", "seq-len", .former = "max_seq_length",
        .help = "N tokens take N - 1 positions, or N if they are scored. It also sets --overlong, "
                "unless that is given: to drop for rewards, and otherwise to truncate."},
    [ALIAS_DPO_BETA] = {"beta", "X", "dpo-beta",
        .help = "It needs --objective dpo."},
    [ALIAS_PEFT] = {"use_peft", "[BOOL]", "lora-rank",
        .help = "True gives TRL's defaults: rank 16, --lora-alpha 32 and, except on pairs, "
                "--lora-dropout 0.05."},
    [ALIAS_LORA_RANK] = {"lora_r", "N", "lora-rank",
        .help = "It needs --use_peft."},
    [ALIAS_LORA_TARGETS] = {"lora_target_modules", "NAME...", "lora-targets", .separator = ',',
        .help = "Names, or all-linear; not a regular expression."},
    [ALIAS_FOUR_BITS] = {"load_in_4bit", "[BOOL]", "quantize",
        .help = "True is nf4."},
    [ALIAS_FOUR_BIT_TYPE] = {"bnb_4bit_quant_type", "TYPE", "quantize",
        .help = "With --load_in_4bit it must be nf4."},
};
// clang-format on

static const Alias *find_alias(const char *name) {
    for (const Alias *alias = alias_table; alias < alias_table + ALIAS_COUNT; alias++)
        if (spelling_matches(name, alias->name, false) ||
            (alias->former && spelling_matches(name, alias->former, false)))
            return alias;
    return NULL;
}

// NULL unless the name is a near miss of another trainer's flag, and nearer to it than to any
// option.
static const char *nearest_alias(const char *typed) {
    Hint hint = {.typed = typed};
    for (int32_t index = 0; index < option_count; index++)
        hint_offer(&hint, option_table[index].name);
    const char *nearest_option = hint.nearest;
    for (int32_t index = 0; index < ALIAS_COUNT; index++)
        hint_offer(&hint, alias_table[index].name);
    hint_offer(&hint, "logging_steps");
    hint_offer(&hint, "report_to");
    return hint.nearest != nearest_option ? hint_near_miss(&hint) : NULL;
}

// Python takes the learning rate as it takes the options.
static Status refuse_alias(const char *name, const Alias *alias, Command command, Error *error) {
    bool library = command == COMMAND_LIBRARY;
    bool has_option = alias->option && ((option_named(alias->option)->commands & (int)command) ||
                                        (library && alias == &alias_table[ALIAS_LEARNING_RATE]));
    const char *takers = library ? "the shardline command takes" : "train and plan take";
    return has_option
               ? FAIL(error, STATUS_BAD_INPUT, "only %s Trainer's --%s, which stands for --%s",
                      takers, name, alias->option)
               : FAIL(error, STATUS_BAD_INPUT, "only %s Trainer's --%s; leave it out", takers,
                      name);
}

Status meaning_find(const char *name, Command command, Meaning *meaning, Error *error) {
    *meaning = (Meaning){0};
    Status status = option_find(name, command, &meaning->option, error);
    if (status == STATUS_OK)
        return STATUS_OK;
    *meaning = (Meaning){.foreign = foreign_flag_find(name, command)};
    if (meaning->foreign)
        return STATUS_OK;
    bool training = ((int)command & ALIAS_COMMANDS) != 0;
    meaning->alias = find_alias(name);
    if (meaning->alias)
        return training ? STATUS_OK : refuse_alias(name, meaning->alias, command, error);
    const char *nearest = training ? nearest_alias(name) : NULL;
    return nearest ? FAIL(error, STATUS_BAD_INPUT, "unknown option --%s; did you mean --%s?", name,
                          nearest)
                   : status;
}
