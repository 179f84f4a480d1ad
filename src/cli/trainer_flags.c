// What each of Trainer's flags means, and what happens when it meets the option it stands for.
#include "cli/trainer_flags.h"

#include "base/size.h"
#include "base/spelling.h"
#include "cli/trl_flags.h"
#include "cli/words.h"
#include "job/run_folder.h"

#include <math.h>
#include <stdio.h>
#include <strings.h>

// Trainer's defaults, and TRL's.
enum { TRAINER_DEVICE_BATCH = 8, TRAINER_INTERVAL = 500, TRL_LOGGING_INTERVAL = 10 };

static bool is_refused(const Arguments *arguments, const Mention *mention) {
    const ForeignFlag *foreign = mention->meaning.foreign;
    return foreign && mention->value && !foreign_flag_takes(foreign, mention->value) &&
           mention_named(arguments, mention->name) == mention;
}

Status trainer_flags_refuse_others(const Arguments *arguments, Error *error) {
    char list[sizeof error->message - 128] = "";
    int32_t unlisted = 0;
    for (int32_t index = 0; index < arguments->mentions.count && unlisted == 0; index++) {
        const Mention *mention = &arguments->mentions.items[index];
        if (!is_refused(arguments, mention))
            continue;
        const ForeignFlag *foreign = mention->meaning.foreign;
        char entry[sizeof list] = "";
        text_append(entry, sizeof entry, "%s%s", mention->file ? "" : "--", mention->name);
        if (foreign->taken)
            text_append(entry, sizeof entry, " %.40s", mention->value);
        if (mention->file)
            text_append(entry, sizeof entry, " in %s", mention->file);
        if (mention->line > 0)
            text_append(entry, sizeof entry, ", line %d", mention->line);
        text_append(entry, sizeof entry, " (%s)", foreign->advice);
        if (*list && strlen(list) + strlen(entry) + 2 >= sizeof list)
            unlisted++;
        else
            text_append(list, sizeof list, "%s%s", *list ? ", " : "", entry);
    }
    if (!*list)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT, "not taken: %s%s", list, unlisted > 0 ? ", and more" : "");
}

// As between --steps and --epochs, a later source's length replaces an earlier one's.
static Status set_length(Arguments *arguments, Error *error) {
    const Mention *steps = mention_of_alias(arguments, ALIAS_MAX_STEPS);
    const Mention *epochs = mention_of_alias(arguments, ALIAS_EPOCHS);
    const Mention *own_steps = mention_of_option(arguments, "steps");
    const Mention *own_epochs = mention_of_option(arguments, "epochs");
    int64_t count = -1;
    if (steps && (!mention_is_whole(steps, &count) || count == 0))
        return REFUSE_FLAG(steps, error, "give a positive number of steps, or -1 to go by epochs");
    const Mention *tokens = mention_of_option(arguments, "tokens");
    if (mention_overrides(tokens, mention_later(steps, epochs)))
        return STATUS_OK;
    if (mention_overrides(mention_later(steps, epochs), tokens))
        arguments->options.tokens = AUTO;
    if (mention_overrides(steps, own_steps) || mention_overrides(epochs, own_steps))
        arguments->options.steps = AUTO;
    if (count > 0 && !mention_overrides(mention_later(epochs, own_epochs), steps)) {
        Arguments overridden = *arguments; // a number takes nothing from the pool
        TRY(mention_rename(&overridden, ALIAS_EPOCHS, error));
        if (mention_overrides(steps, own_epochs))
            arguments->options.epochs = AUTO;
        return mention_set_number(arguments, steps, "steps", count, error);
    }
    return mention_overrides(own_steps, epochs) ? STATUS_OK
                                                : mention_rename(arguments, ALIAS_EPOCHS, error);
}

static Status set_batch(Arguments *arguments, Error *error) {
    const Mention *device = mention_of_alias(arguments, ALIAS_DEVICE_BATCH);
    const Mention *accumulation = mention_of_alias(arguments, ALIAS_ACCUMULATION);
    const Mention *flag = mention_later(device, accumulation);
    if (!flag)
        return STATUS_OK;
    int64_t rows = arguments->options.micro_batch == AUTO ? TRAINER_DEVICE_BATCH
                                                          : arguments->options.micro_batch;
    int64_t micro_batches = 1;
    TRY(mention_read_count(device, &rows, error));
    TRY(mention_read_count(accumulation, &micro_batches, error));
    if (rows * micro_batches > INT32_MAX / arguments->options.ranks)
        return REFUSE_FLAG(flag, error, "that makes too large a batch");
    TRY(mention_set_number(arguments, flag, "batch-size",
                           rows * micro_batches * arguments->options.ranks, error));
    return mention_set_number(arguments, device ? device : flag, "micro-batch", rows, error);
}

static Status set_schedule(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_SCHEDULER);
    if (!flag || mention_overrides(mention_of_option(arguments, "schedule"), flag))
        return STATUS_OK;
    const char *name = flag->value;
    if (spelling_matches(name, "constant", true)) {
        // Trainer would ignore the warm-up, and Shardline ignores nothing.
        if (arguments->options.warmup_steps > 0 &&
            !mention_overrides(flag,
                               mention_later(mention_of_option(arguments, "warmup-steps"),
                                             mention_of_alias(arguments, ALIAS_WARMUP_RATIO))))
            return REFUSE_FLAG(
                flag, error,
                "that has no warm-up; give constant_with_warmup, or leave the warm-up out");
        TRY(options_set(&arguments->options, "warmup-steps", "0", error));
    } else if (spelling_matches(name, "constant_with_warmup", true)) {
        name = "constant";
    } else if (!spelling_matches(name, "linear", true) && !spelling_matches(name, "cosine", true)) {
        return REFUSE_FLAG(
            flag, error,
            "not offered; choose from linear, cosine, constant and constant_with_warmup. "
            "--min-lr-ratio gives the first two a floor, and --schedule wsd holds and then falls");
    }
    return mention_set(arguments, flag, "schedule", name, error);
}

static Status deny_precision(Arguments *arguments, const Mention *flag, DataType type,
                             Error *error) {
    return arguments->options.precision == AUTO || arguments->options.precision == type
               ? mention_set(arguments, flag, "precision", "fp32", error)
               : STATUS_OK;
}

static Status set_precision(Arguments *arguments, Error *error) {
    const Mention *bf16 = mention_of_alias(arguments, ALIAS_BF16);
    const Mention *fp16 = mention_of_alias(arguments, ALIAS_FP16);
    bool wants_bf16 = false;
    bool wants_fp16 = false;
    TRY(mention_read_truth(bf16, &wants_bf16, error));
    TRY(mention_read_truth(fp16, &wants_fp16, error));
    if (wants_bf16 && wants_fp16 && mention_is_beside(bf16, fp16))
        return REFUSE_FLAG(fp16, error, "--bf16 is True too; give only one of them");
    if (wants_bf16 || wants_fp16) {
        const Mention *flag = mention_later(wants_bf16 ? bf16 : NULL, wants_fp16 ? fp16 : NULL);
        return mention_set(arguments, flag, "precision", flag->meaning.alias->name, error);
    }
    if (bf16)
        TRY(deny_precision(arguments, bf16, TYPE_BF16, error));
    return fp16 ? deny_precision(arguments, fp16, TYPE_FP16, error) : STATUS_OK;
}

static Status set_recompute(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_CHECKPOINTING);
    bool wanted = false;
    TRY(mention_read_truth(flag, &wanted, error));
    if (!flag || (wanted && arguments->options.recompute != AUTO &&
                  arguments->options.recompute != RECOMPUTE_NONE))
        return STATUS_OK;
    return mention_set(arguments, flag, "recompute", wanted ? "non-reentrant" : "none", error);
}

typedef struct {
    const char *word, *sharding;
    bool by_host;
} Strategy;

static const Strategy strategies[] = {
    {"full_shard", "full_shard", false},
    {"shard_grad_op", "gradients", false},
    {"no_shard", "none", false},
    {"hybrid_shard", "full_shard", true},
    {"hybrid_shard_zero2", "gradients", true},
};

typedef struct {
    const Strategy *strategy; // NULL if none is named
    bool offload, auto_wrap;
} Fsdp;

static Status read_fsdp_word(const Mention *flag, const char *word, Fsdp *fsdp, Error *error) {
    bool offload = spelling_matches(word, "offload", true);
    bool auto_wrap = spelling_matches(word, "auto_wrap", true);
    fsdp->offload |= offload;
    fsdp->auto_wrap |= auto_wrap;
    if (offload || auto_wrap)
        return STATUS_OK;
    for (const Strategy *known = strategies; known < strategies + COUNT_OF(strategies); known++) {
        if (!spelling_matches(word, known->word, true))
            continue;
        if (fsdp->strategy && fsdp->strategy != known)
            return REFUSE_FLAG(flag, error, "give %s or %s, not both", fsdp->strategy->word, word);
        fsdp->strategy = known;
        return STATUS_OK;
    }
    return REFUSE_FLAG(
        flag, error,
        "'%s' is unknown; choose from full_shard, shard_grad_op, no_shard, hybrid_shard, "
        "hybrid_shard_zero2, offload and auto_wrap",
        word);
}

static Status read_fsdp(const Mention *flag, Fsdp *fsdp, Error *error) {
    const char *rest = flag->value + strspn(flag->value, " ");
    bool wanted = false;
    if (!*rest || words_read_truth(rest, &wanted))
        return read_fsdp_word(flag, wanted ? "full_shard" : "no_shard", fsdp, error);
    for (; *rest; rest += strspn(rest, " ")) {
        char word[64];
        int length = (int)strcspn(rest, " ");
        snprintf(word, sizeof word, "%.*s", length, rest);
        TRY(read_fsdp_word(flag, word, fsdp, error));
        rest += length;
    }
    return STATUS_OK;
}

// `host_ranks` is 0 if the hosts cannot be the groups.
static Status shard_by_host(Arguments *arguments, const Mention *flag, int64_t host_ranks,
                            Error *error) {
    if (arguments->options.shard_group != AUTO)
        return STATUS_OK;
    if (arguments->options.command == COMMAND_PLAN && arguments->options.ranks > 1)
        return REFUSE_FLAG(flag, error,
                           "plan cannot know a host's ranks; give them as --shard-group");
    if (host_ranks == 0)
        return REFUSE_FLAG(
            flag, error,
            "every host needs as many ranks, numbered in a row; or give --shard-group");
    return mention_set_number(arguments, flag, "shard-group", host_ranks, error);
}

static Status set_sharding(Arguments *arguments, int64_t host_ranks, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_FSDP);
    if (!flag)
        return STATUS_OK;
    Fsdp fsdp = {0};
    TRY(read_fsdp(flag, &fsdp, error));
    const Strategy *strategy = fsdp.strategy ? fsdp.strategy : strategies;
    TRY(mention_set(arguments, flag, "sharding", strategy->sharding, error));
    if (fsdp.auto_wrap && strcasecmp(arguments->options.wrap, "root") == 0)
        TRY(mention_set(arguments, flag, "wrap", "block", error));
    if (fsdp.offload && arguments->options.offload != OFFLOAD_ALL)
        TRY(mention_set(arguments, flag, "offload", "params,optimizer", error));
    return strategy->by_host ? shard_by_host(arguments, flag, host_ranks, error) : STATUS_OK;
}

static Status set_warmup(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_WARMUP_RATIO);
    if (!flag)
        return STATUS_OK;
    double ratio = 0;
    if (!(option_read_number(flag->value, &ratio) && ratio >= 0 && ratio < 1))
        return REFUSE_FLAG(flag, error, "give a ratio from 0 to below 1");
    // Side by side, whichever of the two is 0 is only a default that was written out.
    const Mention *own = mention_of_option(arguments, "warmup-steps");
    if (mention_is_beside(own, flag) && arguments->options.warmup_steps == 0)
        return options_set(&arguments->options, "warmup-steps", flag->value, error);
    return ratio == 0 && mention_is_beside(own, flag)
               ? STATUS_OK
               : mention_rename(arguments, ALIAS_WARMUP_RATIO, error);
}

static Status set_optimizer(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_OPTIMIZER);
    if (!flag)
        return STATUS_OK;
    if (spelling_matches(flag->value, "adamw_torch", true) ||
        spelling_matches(flag->value, "adamw_torch_fused", true))
        return mention_set(arguments, flag, "optimizer", "adamw", error);
    if (spelling_matches(flag->value, "sgd", true))
        return mention_set(arguments, flag, "optimizer", "sgd", error);
    return REFUSE_FLAG(flag, error,
                       "not offered; choose from adamw_torch, adamw_torch_fused and sgd. To save "
                       "memory, give --offload optimizer or --lora-rank");
}

static Status set_shuffle(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_SAMPLING);
    bool random = flag && spelling_matches(flag->value, "random", true);
    if (flag && !random && !spelling_matches(flag->value, "sequential", true))
        return REFUSE_FLAG(flag, error,
                           "not offered; choose from random and sequential. Examples are packed, "
                           "so none is padded");
    return flag ? mention_set(arguments, flag, "shuffle", random ? "on" : "off", error) : STATUS_OK;
}

// For a flag whose False asks for nothing.
static Status set_if_true(Arguments *arguments, AliasKind kind, const char *value, Error *error) {
    const Mention *flag = mention_of_alias(arguments, kind);
    bool wanted = false;
    TRY(mention_read_truth(flag, &wanted, error));
    return wanted ? mention_set(arguments, flag, alias_table[kind].option, value, error)
                  : STATUS_OK;
}

static Status set_steps_between(Arguments *arguments, const Mention *flag, const char *option,
                                Error *error) {
    double number = 0;
    int64_t steps = 0;
    if (!option_read_number(flag->value, &number) || number <= 0 || number >= 1)
        TRY(mention_read_count(flag, &steps, error));
    else if (arguments->options.steps == AUTO)
        return REFUSE_FLAG(flag, error,
                           "a fraction of the run needs --max_steps; or give --%s a number of "
                           "steps, or epoch",
                           option);
    else
        steps = (int64_t)ceil((double)arguments->options.steps * number);
    return mention_set_number(arguments, flag, option, steps, error);
}

// The log changes no result, so 0, or a fraction of a length that is not yet known, is let pass.
static Status set_logging(Arguments *arguments, Error *error) {
    const Mention *flag = mention_named(arguments, "logging_steps");
    double number = 0;
    if (!flag || !flag->value)
        return STATUS_OK;
    if (option_read_number(flag->value, &number) &&
        (number <= 0 || (number < 1 && arguments->options.steps == AUTO)))
        return STATUS_OK;
    return set_steps_between(arguments, flag, "log-every", error);
}

// How often to evaluate or to save, from a strategy and a number of steps.
typedef struct {
    AliasKind strategy, steps;
    const Mention *fallback; // gives the steps if the flag for them is missing; may be NULL
    int64_t usual_steps;     // if both are
} Interval;

static Status set_interval(Arguments *arguments, Interval interval, Error *error) {
    const Mention *strategy = mention_of_alias(arguments, interval.strategy);
    const Mention *steps = mention_of_alias(arguments, interval.steps);
    const char *option = alias_table[interval.steps].option;
    const char *name = strategy ? strategy->value : "steps";
    bool truth = true;
    bool never = words_read_truth(name, &truth) && !truth; // YAML's `no` is often written as false
    bool by_epoch = spelling_matches(name, "epoch", true);
    if (strategy && !never && !by_epoch && !spelling_matches(name, "steps", true))
        return REFUSE_FLAG(strategy, error,
                           "choose from no, steps and epoch; --keep-best keeps the best weights");
    if ((never || by_epoch) && !mention_overrides(steps, strategy))
        return mention_set(arguments, strategy, option, never ? "0" : "epoch", error);
    if (steps)
        return set_steps_between(arguments, steps, option, error);
    if (!strategy || mention_of_option(arguments, option))
        return STATUS_OK;
    return interval.fallback && interval.fallback->value
               ? set_steps_between(arguments, interval.fallback, option, error)
               : mention_set_number(arguments, strategy, option, interval.usual_steps, error);
}

static Status set_evaluation(Arguments *arguments, Error *error) {
    Interval interval = {ALIAS_EVAL_STRATEGY, ALIAS_EVAL_STEPS,
                         mention_named(arguments, "logging_steps"),
                         trl_flags_given(arguments) ? TRL_LOGGING_INTERVAL : TRAINER_INTERVAL};
    TRY(set_interval(arguments, interval, error));
    return set_if_true(arguments, ALIAS_BEST, "on", error);
}

static Status check_evaluated(const Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_DO_EVAL);
    bool wanted = false;
    TRY(mention_read_truth(flag, &wanted, error));
    return !wanted || options_evaluates(&arguments->options) || arguments->options.resume
               ? STATUS_OK
               : REFUSE_FLAG(flag, error, "that needs --eval-data or --eval-split");
}

static Status set_saving(Arguments *arguments, Error *error) {
    Interval interval = {ALIAS_SAVE_STRATEGY, ALIAS_SAVE_STEPS, NULL, TRAINER_INTERVAL};
    TRY(set_interval(arguments, interval, error));
    const Mention *flag = mention_of_alias(arguments, ALIAS_SAVE_LIMIT);
    int64_t limit = 0;
    return flag && mention_is_whole(flag, &limit) && limit <= 0
               ? mention_set(arguments, flag, "keep", "all", error)
               : mention_rename(arguments, ALIAS_SAVE_LIMIT, error);
}

static Status require_checkpoint(const char *out, const Mention *flag, Error *error) {
    RunFolder folder;
    int64_t newest = NONE;
    TRY(run_folder_name(&folder, out, error));
    TRY(run_folder_newest(&folder, INT64_MAX, &newest, error));
    if (newest == NONE)
        return REFUSE_FLAG(flag, error,
                           "%s has no checkpoint of Shardline's; --resume auto would start afresh",
                           out);
    return STATUS_OK;
}

static Status set_resume(Arguments *arguments, const World *world, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_RESUME);
    if (!flag || mention_overrides(mention_of_option(arguments, "resume"), flag))
        return STATUS_OK;
    bool wanted = false;
    if (words_read_truth(flag->value, &wanted)) {
        TRY(mention_set(arguments, flag, "resume", wanted ? "auto" : NULL, error));
        bool looks = arguments->options.command == COMMAND_TRAIN && arguments->options.out &&
                     world->rank == 0;
        return wanted && looks ? require_checkpoint(arguments->options.out, flag, error)
                               : STATUS_OK;
    }
    if (folder_has(flag->value, "trainer_state.json"))
        return REFUSE_FLAG(
            flag, error,
            "Trainer wrote this checkpoint, and its optimizer state cannot be read; give "
            "it as --model to train on from its weights");
    return mention_set(arguments, flag, "resume", flag->value, error);
}

static Status translate(Arguments *arguments, const World *world, int64_t host_ranks,
                        Error *error) {
    for (int kind = 0; kind < ALIAS_COUNT; kind++)
        if (!alias_table[kind].help)
            TRY(mention_rename(arguments, (AliasKind)kind, error));
    TRY(set_if_true(arguments, ALIAS_OVERWRITE, "on", error));
    TRY(set_length(arguments, error));
    TRY(set_batch(arguments, error));
    TRY(set_shuffle(arguments, error));
    TRY(set_optimizer(arguments, error));
    TRY(set_warmup(arguments, error));
    TRY(set_schedule(arguments, error));
    TRY(set_precision(arguments, error));
    TRY(set_if_true(arguments, ALIAS_DETERMINISM, "on", error));
    TRY(set_recompute(arguments, error));
    TRY(set_sharding(arguments, host_ranks, error));
    TRY(set_logging(arguments, error));
    TRY(set_evaluation(arguments, error));
    TRY(set_saving(arguments, error));
    TRY(trl_flags_apply(arguments, error));
    TRY(set_resume(arguments, world, error));
    return check_evaluated(arguments, error);
}

Status trainer_flags_choose_device(Arguments *arguments, Error *error) {
    return set_if_true(arguments, ALIAS_CPU, "cpu", error);
}

Status trainer_flags_apply(Arguments *arguments, const World *world, Error *error) {
    int64_t least[] = {world->local_size, -world->local_size,
                       world->local_rank == world->rank % world->local_size};
    TRY(world_combine(world, COMBINE_MIN, least, COUNT_OF(least), error));
    bool regular = least[0] == -least[1] && least[2];
    return world_agree(world, translate(arguments, world, regular ? least[0] : 0, error), error);
}
