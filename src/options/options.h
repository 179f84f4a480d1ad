// Everything that a user can ask for, set by name. table.c lists the names and defaults.
#pragma once

#include "base/pool.h"
#include "model/tuning.h"
#include "plan/options.h"

#include <jansson.h>

typedef enum {
    COMMAND_TRAIN = 1,
    COMMAND_PLAN = 2,
    COMMAND_EVAL = 4,
    COMMAND_GENERATE = 8,
    COMMAND_TOKENIZE = 16,
    COMMAND_EXPORT = 32,
    COMMAND_REPORT = 64,
    COMMAND_LIBRARY = 128, // not a command that can be typed: a trainer whose caller has the loop
} Command;
typedef enum { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE, SCHEDULE_WSD } ScheduleKind;
typedef enum { QUANTIZE_NONE, QUANTIZE_NF4 } Quantization;
typedef enum { DEVICE_CPU, DEVICE_CUDA } DeviceKind;
typedef enum {
    CARD_H100,
    CARD_H200,
    CARD_A100,
    CARD_A100_40GB,
    CARD_L40S,
    CARD_RTX4090,
    CARD_RTX3090,
    CARD_COUNT
} CardKind;

enum { EVERY_EPOCH = -2, KEEP_ALL = INT32_MAX }; // what the words epoch and all stand for
enum { MAX_SEQ_LEN = 1 << 24, MAX_OPTIONS = 128 };

// A number that is left to be worked out holds AUTO, and a text that was not given is NULL.
// The front doors fill this in, and what lies below them only reads it.
typedef struct {
    Pool pool;
    Command command;
    bool given[MAX_OPTIONS]; // by its row in the table: the value is no mere default

    const char *model, *tokenizer, *end_token;
    Names set; // FIELD=VALUE
    bool from_scratch;

    Names data, eval_data, data_weights;
    int64_t objective;   // an Objective
    int64_t data_format; // a DataFormat
    int64_t token_type;  // a TokenType
    int64_t bos;         // AUTO, or 0 for off
    int64_t seq_len, batch_size, seed;
    bool shuffle, packing, stream;
    const char *text_field, *prompt_field, *completion_field, *label_field;
    Names ignore_fields;
    const char *chat_template; // "on", or a file
    int64_t overlong;          // an Overlong
    int64_t bad_rows;          // a BadRows
    double eval_split;

    int64_t steps, tokens;
    double warmup_steps, decay_steps; // below 1, a ratio of the steps
    int64_t optimizer;                // an Optimizer
    int64_t schedule;                 // a ScheduleKind
    double epochs, lr, beta1, beta2, adam_eps, weight_decay, min_lr_ratio, clip, dropout, z_loss;
    double dpo_beta;

    Names freeze;
    int64_t lora_rank; // 0 for no LoRA
    double lora_alpha, lora_dropout;
    int64_t quantize, state_precision;
    const char *lora_targets, *adapter;
    Names train_tokens;
    // These two are no options. They come from --adapter, or from the record of a saved run.
    TokenRows token_rows;
    uint64_t adapter_fingerprint; // 0 without an adapter
    bool merge;

    int64_t device; // a DeviceKind
    int64_t gpu;    // a CardKind
    int64_t ranks, threads;
    double timeout;

    // PlanOptions explains the members of this group.
    int64_t sharding, shard_group, reshard_after_forward, forward_prefetch, backward_prefetch;
    int64_t micro_batch, recompute, recompute_group, precision, reduce_precision, offload;
    bool sharding_reshards; // --sharding was given by a name that means --reshard-after-forward
    const char *wrap, *recompute_modules, *offload_dir;
    int64_t memory_limit;
    double loss_scale; // 0 for none
    bool deterministic;

    const char *out, *trace;
    int64_t export_precision; // a DataType
    int64_t eval_every, eval_rows, log_every;
    bool keep_best;
    int64_t patience; // 0 for no early stopping
    bool overwrite, paranoid;

    int64_t save_every; // AUTO goes by the clock
    int64_t keep, stop_after;
    const char *resume;
    bool new_phase;

    const char *prompt, *system;
    bool chat;
    int64_t max_new_tokens, top_k;
    double temperature, top_p, repetition_penalty;

    // For the command line alone.
    const char *config, *checkpoint;
    Names runs;
    int64_t max_file_size, show;
    bool json, explain;
    const char *html;
} Options;

// Sets every default. Call options_free afterwards, even on failure.
Status options_init(Options *options, Command command, Error *error);
void options_free(Options *options);

// Makes a copy with texts of its own. Call options_free on it, even on failure.
Status options_copy(Options *copy, const Options *options, Error *error);

// `name` is without dashes in front. A list gains the value; any other option is replaced.
Status options_set(Options *options, const char *name, const char *value, Error *error);

// A front door's last step: sets what --sharding implies, and without --resume what --adapter does.
Status options_complete(Options *options, Error *error);

// Reads the folder of any --adapter, and refuses the options that contradict it.
Status options_take_adapter(Options *options, Error *error);

bool options_given(const Options *options, const char *name); // as the table spells it

// Refuses what is missing or contradictory, without touching a file.
Status options_check(const Options *options, Error *error);

void options_read_weights(const Options *options, double *weights); // of checked options

// Gives the options that evaluate a run's exported `model` on the run's own rows and ranks, with
// the plan left open. They refer to the texts of the run's `chosen` ones.
Status options_for_export(Options *options, const Options *chosen, const char *model, Error *error);

Tuning options_tuning(const Options *options); // refers to the options' texts

bool options_evaluates(const Options *options);      // during training: --eval-data or --eval-split
bool options_template_is_on(const Options *options); // and is not a file
bool options_resume_is_auto(const Options *options);
bool options_start_at_random(const Options *options); // --from-scratch, or a lone config as --model
double options_learning_rate(const Options *options); // --lr, or its default
double options_loss_scale(const Options *options, DataType precision); // or its default

// Every value, in the form of a config file. NULL when memory runs out.
json_t *options_to_json(const Options *options);

// Reads what a run stored, and passes over any option that only a later release knows. Call
// options_free afterwards, even on failure.
Status options_from_json(Options *options, json_t *object, Error *error);

// These read --wrap and --recompute-modules, whose values may be a number or a pattern.
Status options_read_wrap(const char *wrap, PlanOptions *plan, Error *error);
bool options_read_count(const char *text, int64_t *count); // digits only
