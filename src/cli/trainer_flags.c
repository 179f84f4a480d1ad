// What each of Trainer's flags means, and what happens when it meets the option it stands for.
#include "cli/trainer_flags.h"

#include "base/size.h"
#include "base/spelling.h"
#include "job/run_folder.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { TRAINER_DEVICE_BATCH = 8 }; // its default

Status trainer_flags_note(Arguments *arguments, Mention mention, Error *error) {
    Pool *pool = &arguments->options.pool;
    mention.name = pool_copy_text(pool, mention.name);
    mention.value = mention.value ? pool_copy_text(pool, mention.value) : NULL;
    ARRAY_PUSH(pool, &arguments->mentions, mention);
    return POOL_STATUS(pool, error);
}

Status trainer_flags_refuse_others(const Arguments *arguments, Error *error) {
    char list[sizeof error->message - 128] = "";
    int32_t unlisted = 0;
    for (int32_t index = 0; index < arguments->mentions.count; index++) {
        const Mention *mention = &arguments->mentions.items[index];
        if (!mention->meaning.advice)
            continue;
        size_t used = strlen(list);
        int size = snprintf(list + used, sizeof list - used, "%s%s%s%s%s (%s)", used ? ", " : "",
                            mention->file ? "" : "--", mention->name, mention->file ? " in " : "",
                            mention->file ? mention->file : "", mention->meaning.advice);
        if (used > 0 && (size_t)size >= sizeof list - used) {
            list[used] = '\0';
            unlisted++;
        }
    }
    if (!*list)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT, "these flags of Trainer's are not taken: %s%s", list,
                unlisted > 0 ? ", and more" : "");
}

// The latest mention, or NULL if there is none or it was withdrawn.
static const Mention *given(const Arguments *arguments, AliasKind kind) {
    for (int32_t index = arguments->mentions.count - 1; index >= 0; index--) {
        const Mention *mention = &arguments->mentions.items[index];
        if (mention->meaning.alias == &alias_table[kind])
            return mention->value ? mention : NULL;
    }
    return NULL;
}

static const Mention *option_given(const Arguments *arguments, const char *name) {
    for (int32_t index = arguments->mentions.count - 1; index >= 0; index--) {
        const Mention *mention = &arguments->mentions.items[index];
        if (mention->meaning.option && strcmp(mention->meaning.option->name, name) == 0)
            return mention;
    }
    return NULL;
}

// Whether both were mentioned, and in the same source.
static bool beside(const Mention *a, const Mention *b) {
    return a && b && a->file == b->file;
}

static bool overrides(const Mention *a, const Mention *b) {
    return a && b && !beside(a, b) && a > b;
}

static const Mention *later(const Mention *a, const Mention *b) {
    return !a || (b && b > a) ? b : a;
}

// Says which flag a failure came from.
static Status blame(const Mention *flag, Status status, Error *error) {
    if (status != STATUS_OK)
        error_prefix(error, "--%s %s", flag->meaning.alias->name, flag->value);
    if (status != STATUS_OK && flag->file)
        error_prefix(error, "%s", flag->file);
    return status;
}

#define REFUSE(flag, error, ...)                                                                   \
    (blame(flag, FAIL(error, STATUS_BAD_INPUT, __VA_ARGS__), error), STATUS_BAD_INPUT)

// Sets an option on a flag's behalf, unless a later source has named the option itself. A NULL
// value is the default.
static Status set(Arguments *arguments, const Mention *flag, const char *name, const char *value,
                  Error *error) {
    const Mention *own = option_given(arguments, name);
    if (overrides(own, flag))
        return STATUS_OK;
    const Option *option = option_named(name);
    Options before = arguments->options;
    Status status = value ? option_parse(option, &arguments->options, value, error)
                          : option_reset(option, &arguments->options, error);
    TRY(blame(flag, status, error));
    if (!beside(own, flag) || option_is_same(option, &before, &arguments->options))
        return STATUS_OK;
    OptionText held = option_format_briefly(option, &before);
    if (option->kind != VALUE_TEXT && strcmp(held.text, "auto") == 0)
        return STATUS_OK;
    return REFUSE(flag, error, "that means %s--%s%s%s, but --%s is %s; give only one of them",
                  value ? "" : "no ", name, value ? " " : "", value ? value : "", name, held.text);
}

static Status set_number(Arguments *arguments, const Mention *flag, const char *name, int64_t value,
                         Error *error) {
    char text[32];
    snprintf(text, sizeof text, "%" PRId64, value);
    return set(arguments, flag, name, text, error);
}

static Status rename_flag(Arguments *arguments, AliasKind kind, Error *error) {
    const Mention *flag = given(arguments, kind);
    return flag ? set(arguments, flag, alias_table[kind].option, flag->value, error) : STATUS_OK;
}

// The spellings that Trainer's parser takes, and Shardline's own.
static bool read_truth(const char *text, bool *truth) {
    static const char *const words[] = {"false", "true", "no", "yes", "f",   "t",
                                        "n",     "y",    "0",  "1",   "off", "on"};
    for (int32_t index = 0; index < COUNT_OF(words); index++)
        if (strcasecmp(text, words[index]) == 0) {
            *truth = index % 2 == 1;
            return true;
        }
    return false;
}

static Status parse_truth(const Mention *flag, bool *truth, Error *error) {
    return !flag || read_truth(flag->value, truth) ? STATUS_OK
                                                   : REFUSE(flag, error, "give True or False");
}

static bool read_whole(const char *text, int64_t *whole) {
    char *end = NULL;
    double number = strtod(text, &end);
    if (end == text || *end || !(fabs(number) <= INT32_MAX) || number != floor(number))
        return false;
    *whole = (int64_t)number;
    return true;
}

static Status parse_count(const Mention *flag, int64_t *count, Error *error) {
    return !flag || (read_whole(flag->value, count) && *count > 0)
               ? STATUS_OK
               : REFUSE(flag, error, "give a whole number from 1 to %d", INT32_MAX);
}

// As between --steps and --epochs, a later source's length replaces an earlier one's.
static Status set_length(Arguments *arguments, Error *error) {
    const Mention *steps = given(arguments, ALIAS_MAX_STEPS);
    const Mention *epochs = given(arguments, ALIAS_EPOCHS);
    const Mention *own_steps = option_given(arguments, "steps");
    const Mention *own_epochs = option_given(arguments, "epochs");
    int64_t count = -1;
    if (steps && (!read_whole(steps->value, &count) || count == 0))
        return REFUSE(steps, error, "give a positive number of steps, or -1 to go by epochs");
    if (overrides(steps, own_steps) || overrides(epochs, own_steps))
        arguments->options.steps = AUTO;
    if (count > 0 && !overrides(later(epochs, own_epochs), steps)) {
        Arguments overridden = *arguments; // a number takes nothing from the pool
        TRY(rename_flag(&overridden, ALIAS_EPOCHS, error));
        if (overrides(steps, own_epochs))
            arguments->options.epochs = AUTO;
        return set_number(arguments, steps, "steps", count, error);
    }
    return overrides(own_steps, epochs) ? STATUS_OK : rename_flag(arguments, ALIAS_EPOCHS, error);
}

static Status set_batch(Arguments *arguments, Error *error) {
    const Mention *device = given(arguments, ALIAS_DEVICE_BATCH);
    const Mention *accumulation = given(arguments, ALIAS_ACCUMULATION);
    const Mention *flag = later(device, accumulation);
    if (!flag)
        return STATUS_OK;
    int64_t rows = arguments->options.micro_batch == AUTO ? TRAINER_DEVICE_BATCH
                                                          : arguments->options.micro_batch;
    int64_t micro_batches = 1;
    TRY(parse_count(device, &rows, error));
    TRY(parse_count(accumulation, &micro_batches, error));
    if (rows * micro_batches > INT32_MAX / arguments->options.ranks)
        return REFUSE(flag, error, "that makes too large a batch");
    TRY(set_number(arguments, flag, "batch-size", rows * micro_batches * arguments->options.ranks,
                   error));
    return set_number(arguments, device ? device : flag, "micro-batch", rows, error);
}

static Status set_schedule(Arguments *arguments, Error *error) {
    const Mention *flag = given(arguments, ALIAS_SCHEDULER);
    if (!flag || overrides(option_given(arguments, "schedule"), flag))
        return STATUS_OK;
    const char *name = flag->value;
    if (spelling_matches(name, "constant", true)) {
        // Trainer would ignore the warm-up, and Shardline ignores nothing.
        if (arguments->options.warmup_steps > 0 &&
            !overrides(flag, option_given(arguments, "warmup-steps")))
            return REFUSE(flag, error,
                          "that has no warm-up; give constant_with_warmup, or no --warmup-steps");
        TRY(options_set(&arguments->options, "warmup-steps", "0", error));
    } else if (spelling_matches(name, "constant_with_warmup", true)) {
        name = "constant";
    } else if (!spelling_matches(name, "linear", true) && !spelling_matches(name, "cosine", true)) {
        return REFUSE(flag, error,
                      "not offered; choose from linear, cosine, constant and constant_with_warmup. "
                      "--min-lr-ratio gives the first two a floor");
    }
    return set(arguments, flag, "schedule", name, error);
}

static Status deny_precision(Arguments *arguments, const Mention *flag, DataType type,
                             Error *error) {
    return arguments->options.precision == AUTO || arguments->options.precision == type
               ? set(arguments, flag, "precision", "fp32", error)
               : STATUS_OK;
}

static Status set_precision(Arguments *arguments, Error *error) {
    const Mention *bf16 = given(arguments, ALIAS_BF16);
    const Mention *fp16 = given(arguments, ALIAS_FP16);
    bool wants_bf16 = false;
    bool wants_fp16 = false;
    TRY(parse_truth(bf16, &wants_bf16, error));
    TRY(parse_truth(fp16, &wants_fp16, error));
    if (wants_bf16 && wants_fp16 && beside(bf16, fp16))
        return REFUSE(fp16, error, "--bf16 is True too; give only one of them");
    if (wants_bf16 || wants_fp16) {
        const Mention *flag = later(wants_bf16 ? bf16 : NULL, wants_fp16 ? fp16 : NULL);
        return set(arguments, flag, "precision", flag->meaning.alias->name, error);
    }
    if (bf16)
        TRY(deny_precision(arguments, bf16, TYPE_BF16, error));
    return fp16 ? deny_precision(arguments, fp16, TYPE_FP16, error) : STATUS_OK;
}

static Status set_recompute(Arguments *arguments, Error *error) {
    const Mention *flag = given(arguments, ALIAS_CHECKPOINTING);
    bool wanted = false;
    TRY(parse_truth(flag, &wanted, error));
    if (!flag || (wanted && arguments->options.recompute != AUTO &&
                  arguments->options.recompute != RECOMPUTE_NONE))
        return STATUS_OK;
    return set(arguments, flag, "recompute", wanted ? "non-reentrant" : "none", error);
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
            return REFUSE(flag, error, "give %s or %s, not both", fsdp->strategy->word, word);
        fsdp->strategy = known;
        return STATUS_OK;
    }
    return REFUSE(flag, error,
                  "'%s' is unknown; choose from full_shard, shard_grad_op, no_shard, hybrid_shard, "
                  "hybrid_shard_zero2, offload and auto_wrap",
                  word);
}

static Status read_fsdp(const Mention *flag, Fsdp *fsdp, Error *error) {
    const char *rest = flag->value + strspn(flag->value, " ");
    bool wanted = false;
    if (!*rest || read_truth(rest, &wanted))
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
        return REFUSE(flag, error, "plan cannot know a host's ranks; give them as --shard-group");
    if (host_ranks == 0)
        return REFUSE(flag, error,
                      "every host needs as many ranks, numbered in a row; or give --shard-group");
    return set_number(arguments, flag, "shard-group", host_ranks, error);
}

static Status set_sharding(Arguments *arguments, int64_t host_ranks, Error *error) {
    const Mention *flag = given(arguments, ALIAS_FSDP);
    if (!flag)
        return STATUS_OK;
    Fsdp fsdp = {0};
    TRY(read_fsdp(flag, &fsdp, error));
    const Strategy *strategy = fsdp.strategy ? fsdp.strategy : strategies;
    TRY(set(arguments, flag, "sharding", strategy->sharding, error));
    if (fsdp.auto_wrap && strcasecmp(arguments->options.wrap, "root") == 0)
        TRY(set(arguments, flag, "wrap", "block", error));
    if (fsdp.offload && arguments->options.offload != OFFLOAD_ALL)
        TRY(set(arguments, flag, "offload", "params,optimizer", error));
    return strategy->by_host ? shard_by_host(arguments, flag, host_ranks, error) : STATUS_OK;
}

static Status set_saving(Arguments *arguments, Error *error) {
    const Mention *flag = given(arguments, ALIAS_SAVE_STEPS);
    int64_t steps = 0;
    TRY(parse_count(flag, &steps, error));
    return flag ? set_number(arguments, flag, "save-every", steps, error) : STATUS_OK;
}

static Status require_checkpoint(const char *out, const Mention *flag, Error *error) {
    RunFolder folder;
    int64_t newest = NONE;
    TRY(run_folder_name(&folder, out, error));
    TRY(run_folder_newest(&folder, INT64_MAX, &newest, error));
    if (newest == NONE)
        return REFUSE(flag, error,
                      "%s has no checkpoint of Shardline's; --resume auto would start afresh", out);
    return STATUS_OK;
}

static Status set_resume(Arguments *arguments, const World *world, Error *error) {
    const Mention *flag = given(arguments, ALIAS_RESUME);
    if (!flag || overrides(option_given(arguments, "resume"), flag))
        return STATUS_OK;
    bool wanted = false;
    if (read_truth(flag->value, &wanted)) {
        TRY(set(arguments, flag, "resume", wanted ? "auto" : NULL, error));
        bool looks = arguments->options.command == COMMAND_TRAIN && arguments->options.out &&
                     world->rank == 0;
        return wanted && looks ? require_checkpoint(arguments->options.out, flag, error)
                               : STATUS_OK;
    }
    if (folder_has(flag->value, "trainer_state.json"))
        return REFUSE(flag, error,
                      "Trainer wrote this checkpoint, and its optimizer state cannot be read; give "
                      "it as --model to train on from its weights");
    return set(arguments, flag, "resume", flag->value, error);
}

static Status translate(Arguments *arguments, const World *world, int64_t host_ranks,
                        Error *error) {
    TRY(rename_flag(arguments, ALIAS_MODEL, error));
    TRY(rename_flag(arguments, ALIAS_OUTPUT, error));
    TRY(rename_flag(arguments, ALIAS_LEARNING_RATE, error));
    TRY(rename_flag(arguments, ALIAS_MAX_NORM, error));
    TRY(set_length(arguments, error));
    TRY(set_batch(arguments, error));
    TRY(set_schedule(arguments, error));
    TRY(set_precision(arguments, error));
    TRY(set_recompute(arguments, error));
    TRY(set_sharding(arguments, host_ranks, error));
    TRY(set_saving(arguments, error));
    return set_resume(arguments, world, error);
}

Status trainer_flags_apply(Arguments *arguments, const World *world, Error *error) {
    int64_t least[] = {world->local_size, -world->local_size,
                       world->local_rank == world->rank % world->local_size};
    TRY(world_combine(world, COMBINE_MIN, least, COUNT_OF(least), error));
    bool regular = least[0] == -least[1] && least[2];
    return world_agree(world, translate(arguments, world, regular ? least[0] : 0, error), error);
}
