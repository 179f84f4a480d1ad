// Lists the flags of Trainer (transformers 4 and 5), its language-modelling script and TRL that
// have no counterpart, and the names that other tools have for Shardline's options.
#include "options/foreign_flags.h"

#include "base/size.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#define ANY "*"
#define YES "true|t|yes|y|on|1"
#define NO "false|f|no|n|off|0"
#define NOT_BUILT "not offered"
#define OWN_LOSS "not offered; write such a loss in Python, with shardline.Trainer"
#define WHOLE_PROMPT "only answers are trained; to train prompts too, give each row as one text"

enum {
    TRAINING = COMMAND_TRAIN | COMMAND_PLAN,
    READING = TRAINING | COMMAND_EVAL | COMMAND_TOKENIZE
};
enum { RUNNING = TRAINING | COMMAND_EVAL | COMMAND_GENERATE };

// The first row that matches decides.
// clang-format off
static const ForeignFlag flags[] = {
    // These have no effect on the result, or one that Shardline always has.
    {"logging_dir", NULL, "the logs are in --out, as metrics.jsonl and tensorboard/", 0},
    {"report_to", "none|tensorboard",
     "give none or tensorboard; metrics.jsonl and tensorboard/ have every step", 0},
    {"logging_*|log_level*|log_on_each_node|disable_tqdm|run_name|project|local_rank|"
     "include_num_input_tokens_seen|include_tokens_per_second|skip_memory_metrics|eval_on_start|"
     "per_device_eval_batch_size|prediction_loss_only|eval_accumulation_steps|eval_packing|"
     "eval_do_concat_batches|eval_use_gather_object|?(no_)remove_unused_columns", ANY, NULL, 0},
    {"torch_compile*|torch_empty_cache_steps|use_liger_kernel|liger_kernel_config|use_cache|tf32|"
     "attn_implementation|padding_free|pad_to_multiple_of|pad_token|"
     "precompute_ref_log_probs|precompute_ref_batch_size|"
     "trust_remote_code|low_cpu_mem_usage|enable_jit_checkpoint|ignore_bias_buffers|"
     "preprocessing_num_workers|dataset_num_proc|overwrite_cache|ddp_*|"
     "?(no_)dataloader_!(drop_last)", ANY, NULL, 0},
    {"do_train", YES, "shardline eval evaluates without training", 0},
    {"save_safetensors|average_tokens_across_devices", YES, NOT_BUILT, 0},
    {"assistant_only_loss|completion_only_loss", YES, WHOLE_PROMPT, 0},
    {"train_on_inputs|train_on_prompt", NO, WHOLE_PROMPT, 0},
    {"gradient_checkpointing_kwargs", "{?(\")use_reentrant?(\"):*( )@(" NO ")}",
     "give --recompute reentrant", 0},
    {"metric_for_best_model", "loss|eval_loss", "--keep-best goes by eval loss", 0},
    {"greater_is_better", NO, "--keep-best goes by eval loss", 0},
    {"loss_type", "nll|chunked_nll|sigmoid", OWN_LOSS, 0},
    {"loss_weights", "1?(.0)", OWN_LOSS, 0},
    {"f_divergence_type", "reverse_kl", OWN_LOSS, 0},
    {"ld_alpha", "1?(.0)", OWN_LOSS, 0},
    {"label_smoothing|use_weighting|rpo_alpha|reference_free|center_rewards_coefficient",
     NO "|0.0", OWN_LOSS, 0},
    {"sync_ref_model", NO, "the reference is the model that the run starts from", 0},
    {"disable_dropout", YES, "give --dropout the probability to train with", 0},
    {"truncation_mode", "keep_start", "give --overlong truncate or drop", 0},
    {"packing_strategy", "bfd", "give --overlong, and see --packing", 0},
    {"lora_task_type", "causal_lm|seq_cls", NOT_BUILT, 0},
    {"model_revision", "main", "give --model owner/name@revision", 0},
    {"torch_dtype|dtype", "float32|auto",
     "give --precision bf16 or fp16, and for master weights --state-precision", 0},

    // These ask for something that has another form here.
    {"datasets|dataset|dataset_dir|dataset_path|data_@(path|dir|file?(s))|train?(ing)_data?(set)|"
     "input?(_file)", NULL, "give files, a folder or hf://datasets/owner/name as --data", READING},
    {"@(val|valid|validation|test)_data?(set)|eval_@(file|dataset)|test_@(file|datasets)", NULL,
     "give --eval-data", 0},
    {"validation_split?(_percentage)|test_@(split_size|size)|val_?(set_)size", NULL,
     "give --eval-split a fraction", 0},
    {"?(dataset_)streaming", NO,
     "leave it out; data is read once, into a cache on disk, in bounded memory. To join the texts "
     "of rows for pre-training, give --stream on", 0},
    {"shuffle_dataset", NO, "leave it out; each epoch is shuffled", 0},
    {"config_overrides", NULL, "give --set, with spaces between the fields", 0},
    {"interleave_probs", NULL, "give --data-weights", 0},
    {"data_seed", NULL, "give --seed", 0},
    {"max_?(train_)samples", NULL, "give --steps, or a fraction as --epochs", 0},
    {"block_size|model_max_length|max_seq_len|max_len|seq_length|sequence_len?(gth)|"
     "context_length|cutoff_len", NULL, "give --seq-len", READING},
    {"max_@(prompt|completion)_length", NULL, "give --max_length for both together", 0},
    {"ref_model?(_name_or_path|_init_kwargs)|ref_adapter_name", NULL,
     "leave it out; the reference is the model that the run starts from", 0},
    {"num_labels", NULL, "leave it out; the classes are those of --data", 0},
    {"label_column_name", NULL, "give --label-field", 0},
    {"template", NULL, "the model's own is used; --chat-template takes another's file", READING},
    {"group_by_length|sample_packing", NO, "leave it out; see --packing", 0},
    {"label_names", NULL, "leave it out", 0},
    {"base_model|model_@(name|path|id|dir)", NULL, "give --model", READING | RUNNING},
    {"config_name|model_type", NULL, "give --model with --from-scratch", 0},
    {"model_init_kwargs", NULL, "change the model's config.json", 0},
    {"cache_dir", NULL, "set HF_HOME", 0},
    {"?(hf_|hub_)token", NULL, "set HF_TOKEN", READING | RUNNING},
    {"env", NULL, "set these variables in the shell", 0},
    {"output?(_path|_file)|out_dir|save_@(dir|path)", NULL, "give --out",
     TRAINING | COMMAND_TOKENIZE | COMMAND_EXPORT},
    {"@(n|num|max)_epochs", NULL, "give --epochs", 0},
    {"max_iters|iters|num_steps|train_steps", NULL, "give --steps", 0},
    {"micro_batch_size", NULL, "give --per_device_train_batch_size", 0},
    {"bs|?(global_|train_)batch_size", NULL, "give --batch-size", 0},
    {"auto_find_batch_size", NO, "give --batch-size, and the planner fits it", 0},
    {"?(lr_)scheduler", NULL, "give --schedule", 0},
    {"lr_scheduler_kwargs|min_lr", NULL, "give --min-lr-ratio for a floor", 0},
    {"grad_clip|gradient_clipping", NULL, "give --clip", 0},
    {"eval_interval|evals_per_epoch", NULL, "give --eval-every", 0},
    {"save_interval|saves_per_epoch", NULL, "give --save-every", 0},
    {"early_stopping?(_patience)", NULL, "give --patience", 0},
    {"save_only_model", NO, "give --save-every 0 for the model alone", 0},
    {"?(use_)lora|peft", NULL, "give --lora-rank, such as 16", 0},
    {"lora_target?(_linear)|target_modules", NULL, "give --lora-targets names, or all-linear", 0},
    {"?(lora_)modules_to_save", "score", "--train-tokens trains rows of the embedding and the head",
     0},
    {"adapter_name_or_path|lora_model_dir|adapter_path", NULL, "give --adapter", RUNNING},
    {"stage|finetuning_type", NULL, "leave it out; --lora-rank chooses LoRA", 0},
    {"load_in_8bit|quantization_bit", NO, "give --quantize nf4, which has 4 bits", 0},
    {"use_bnb_nested_quant|bnb_4bit_use_double_quant", NO, "leave it out; --quantize nf4 keeps its scales in fp32", 0},
    {"rank", NULL, "give --lora-rank for LoRA's, or --ranks for the number of processes", 0},
    {"cpu|cuda", NULL, "give --device cpu or --device cuda", RUNNING},
    {"fp32|mixed_precision|amp", NULL, "give --precision", RUNNING},
    {"no_shuffle", NULL, "give --shuffle off", 0},
    {"no_packing", NULL, "give --packing off", 0},
    {"no_merge", NULL, "give --merge off", TRAINING | COMMAND_EXPORT},
    {"checkpoint", NULL, "give it as --resume", 0},
    {"checkpoint", NULL, "write it as a model with shardline export, and give that as --model",
     COMMAND_EVAL | COMMAND_GENERATE},
    {"model", NULL, "give --checkpoint; a finished run has its model in model/", COMMAND_EXPORT},
    {"gpu?(s)|num_gpus|devices|num_processes|nproc?(_per_node)", NULL,
     "give --ranks; CUDA_VISIBLE_DEVICES chooses among GPUs", RUNNING},
    {"activation_offloading", NO, "give --offload activations", 0},
    {"fsdp_*", NULL, "give --wrap, --sharding and the like", 0},
    {"deepspeed|sharded_ddp", NULL, "give --sharding and --offload", 0},
    {"push_to_hub*", NO, "upload the run's model/ with hf upload", 0},
    {"wandb_*|trackio_*", NULL, "metrics.jsonl and tensorboard/ have every step", 0},
    {"bnb_4bit_@(quant_storage|compute_dtype)", ANY, NULL, 0}, // --precision decides both
    // These are idle without a flag above that is refused.
    {"hub_*|length_column_name|f_alpha_divergence_coef|discopop_tau|"
     "ref_model_@(mixup_alpha|sync_steps)", ANY, NULL, 0},

    {"max_tokens|max_length|n_predict", NULL, "give --max-new-tokens", COMMAND_GENERATE},
    {"do_sample", NULL, "give --temperature: 0 takes the likeliest token, and 1 samples",
     COMMAND_GENERATE},
    {"min_p", NULL, "set it in the model's generation_config.json", COMMAND_GENERATE},
    {"num_beams|no_repeat_ngram_size|typical_p", NULL, NOT_BUILT, COMMAND_GENERATE},
    {"system_prompt", NULL, "give --system, with --chat", COMMAND_GENERATE},
    {"interactive|conversation", NULL, "give --chat, without --prompt", COMMAND_GENERATE},

    {"router_aux_loss_coef", NO "|0.0", "give --set output_router_logits=true router_aux_loss_coef=X", 0},
    {"lora_target_parameters", NO "|0.0", "name the experts' parameters in --lora-targets", 0},
    {"do_predict|bf16_full_eval|fp16_*|label_smoothing_factor|neftune_noise_alpha|optim_*|"
     "eval_delay|batch_eval_metrics|include_*|save_on_each_node|ignore_data_skip|debug|"
     "restore_callback_states_*|dataloader_drop_last|accelerator_config|parallelism_config|"
     "dataset_kwargs|use_rslora|use_dora",
     NO "|0.0", NOT_BUILT, 0},
};
// clang-format on

static bool matches_any(const char *globs, const char *text, int settings) {
    char any_of[1024];
    snprintf(any_of, sizeof any_of, "@(%s)", globs);
    return fnmatch(any_of, text, FNM_EXTMATCH | settings) == 0;
}

const ForeignFlag *foreign_flag_find(const char *name, Command command) {
    char plain[128];
    snprintf(plain, sizeof plain, "%s", name);
    for (char *dash = strchr(plain, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    for (const ForeignFlag *flag = flags; flag < flags + COUNT_OF(flags); flag++)
        if (((flag->commands ? flag->commands : TRAINING) & (int)command) &&
            matches_any(flag->names, plain, 0))
            return flag;
    return NULL;
}

bool foreign_flag_takes(const ForeignFlag *flag, const char *value) {
    char start[256]; // matching takes more than linear time
    snprintf(start, sizeof start, "%s", value);
    bool is_empty = !*value || strcmp(value, "{}") == 0;
    return is_empty || (flag->taken && matches_any(flag->taken, start, FNM_CASEFOLD));
}
