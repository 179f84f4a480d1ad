// What each of Trainer's flags means, and what happens when it meets the option it stands for.
#include "options/trainer_flags.h"

#include "base/size.h"
#include "base/spelling.h"
#include "job/run_folder.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

typedef struct Mention {
    Meaning meaning;
    const char *name, *value, *file;
} Mention;

enum { TRAINER_DEVICE_BATCH = 8 }; // its default

Status aliases_note(Options *options, const char *name, Meaning meaning, const char *value,
                    const char *file, Error *error) {
    Pool *pool = &options->pool;
    Mention mention = {meaning, pool_copy_text(pool, name),
                       value ? pool_copy_text(pool, value) : NULL, file};
    TRY(POOL_STATUS(pool, error));
    return ARRAY_PUSH(pool, &options->mentions, mention) ? STATUS_OK : FAIL_NO_MEMORY(error);
}

// As it would be typed; NULL for what cannot be. Trainer also takes fsdp as a list of words.
static const char *json_to_text(Pool *pool, const json_t *value) {
    if (json_is_boolean(value))
        return json_is_true(value) ? "True" : "False";
    if (json_is_number(value))
        return pool_format(pool, "%.17g", json_number_value(value));
    const char *words = json_is_array(value) ? "" : json_string_value(value);
    for (size_t index = 0; words && index < json_array_size(value); index++) {
        const char *word = json_string_value(json_array_get(value, index));
        bool fits = word && strlen(words) < 256;
        words = fits ? pool_format(pool, "%s%s%s", words, index ? " " : "", word) : NULL;
    }
    return words;
}

Status aliases_note_json(Options *options, const char *name, Meaning meaning, const json_t *value,
                         const char *file, Error *error) {
    if (json_is_null(value) && !meaning.alias)
        return STATUS_OK;
    const char *text = NULL;
    if (meaning.alias && !json_is_null(value)) {
        bool is_list = json_is_array(value) && meaning.alias != &alias_table[ALIAS_FSDP];
        bool is_truth = json_is_boolean(value) && !meaning.alias->help;
        text = is_list || is_truth ? NULL : json_to_text(&options->pool, value);
        TRY(POOL_STATUS(&options->pool, error));
        if (!text)
            return FAIL(error, STATUS_BAD_INPUT, "--%s takes a string or a number", name);
    }
    return aliases_note(options, name, meaning, text, file, error);
}

Status aliases_refuse_others(const Options *options, Error *error) {
    char list[sizeof error->message - 128] = "";
    int32_t unlisted = 0;
    for (int32_t index = 0; index < options->mentions.count; index++) {
        const Mention *mention = &options->mentions.items[index];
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
static const Mention *given(const Options *options, AliasKind kind) {
    for (int32_t index = options->mentions.count - 1; index >= 0; index--) {
        const Mention *mention = &options->mentions.items[index];
        if (mention->meaning.alias == &alias_table[kind])
            return mention->value ? mention : NULL;
    }
    return NULL;
}

static const Mention *option_given(const Options *options, const char *name) {
    for (int32_t index = options->mentions.count - 1; index >= 0; index--) {
        const Mention *mention = &options->mentions.items[index];
        if (mention->meaning.option && strcmp(mention->meaning.option->name, name) == 0)
            return mention;
    }
    return NULL;
}

// Either may be NULL.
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

static bool same_value(const Option *option, const Options *a, const Options *b) {
    if (option->kind != VALUE_TEXT)
        return strcmp(option_format(option, a).text, option_format(option, b).text) == 0;
    const char *one = *(const char *const *)option_field(option, a);
    const char *other = *(const char *const *)option_field(option, b);
    return one && other ? strcmp(one, other) == 0 : one == other;
}

// Sets an option on a flag's behalf, unless a later source has named the option itself. A NULL
// value is the default.
static Status set(Options *options, const Mention *flag, const char *name, const char *value,
                  Error *error) {
    const Mention *own = option_given(options, name);
    if (overrides(own, flag))
        return STATUS_OK;
    const Option *option = NULL;
    TRY(option_find(name, options->command, &option, error));
    Options before = *options;
    Status status =
        value ? option_parse(option, options, value, error) : option_reset(option, options, error);
    TRY(blame(flag, status, error));
    if (!beside(own, flag) || same_value(option, &before, options))
        return STATUS_OK;
    OptionText held = option_format(option, &before);
    if (option->kind != VALUE_TEXT && strcmp(held.text, "auto") == 0)
        return STATUS_OK;
    if (option->kind == VALUE_REAL)
        snprintf(held.text, sizeof held.text, "%.12g",
                 *(const double *)option_field(option, &before));
    return REFUSE(flag, error, "that means %s--%s%s%s, but --%s is %s; give only one of them",
                  value ? "" : "no ", name, value ? " " : "", value ? value : "", name, held.text);
}

static Status set_number(Options *options, const Mention *flag, const char *name, int64_t value,
                         Error *error) {
    char text[32];
    snprintf(text, sizeof text, "%" PRId64, value);
    return set(options, flag, name, text, error);
}

static Status rename_flag(Options *options, AliasKind kind, Error *error) {
    const Mention *flag = given(options, kind);
    return flag ? set(options, flag, alias_table[kind].option, flag->value, error) : STATUS_OK;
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
static Status set_length(Options *options, Error *error) {
    const Mention *steps = given(options, ALIAS_MAX_STEPS);
    const Mention *epochs = given(options, ALIAS_EPOCHS);
    const Mention *own_steps = option_given(options, "steps");
    const Mention *own_epochs = option_given(options, "epochs");
    int64_t count = -1;
    if (steps && (!read_whole(steps->value, &count) || count == 0))
        return REFUSE(steps, error, "give a positive number of steps, or -1 to go by epochs");
    if (overrides(steps, own_steps) || overrides(epochs, own_steps))
        options->steps = AUTO;
    if (count > 0 && !overrides(later(epochs, own_epochs), steps)) {
        Options overridden = *options; // a number takes nothing from the pool
        TRY(rename_flag(&overridden, ALIAS_EPOCHS, error));
        if (overrides(steps, own_epochs))
            options->epochs = AUTO;
        return set_number(options, steps, "steps", count, error);
    }
    return overrides(own_steps, epochs) ? STATUS_OK : rename_flag(options, ALIAS_EPOCHS, error);
}

static Status set_batch(Options *options, Error *error) {
    const Mention *device = given(options, ALIAS_DEVICE_BATCH);
    const Mention *accumulation = given(options, ALIAS_ACCUMULATION);
    const Mention *flag = later(device, accumulation);
    if (!flag)
        return STATUS_OK;
    int64_t rows = options->micro_batch == AUTO ? TRAINER_DEVICE_BATCH : options->micro_batch;
    int64_t micro_batches = 1;
    TRY(parse_count(device, &rows, error));
    TRY(parse_count(accumulation, &micro_batches, error));
    if (rows * micro_batches > INT32_MAX / options->ranks)
        return REFUSE(flag, error, "that makes too large a batch");
    TRY(set_number(options, flag, "batch-size", rows * micro_batches * options->ranks, error));
    return set_number(options, device ? device : flag, "micro-batch", rows, error);
}

static Status set_schedule(Options *options, Error *error) {
    const Mention *flag = given(options, ALIAS_SCHEDULER);
    if (!flag || overrides(option_given(options, "schedule"), flag))
        return STATUS_OK;
    const char *name = flag->value;
    if (spelling_matches(name, "constant", true)) {
        // Trainer would ignore the warm-up, and Shardline ignores nothing.
        if (options->warmup_steps > 0 && !overrides(flag, option_given(options, "warmup-steps")))
            return REFUSE(flag, error,
                          "that has no warm-up; give constant_with_warmup, or no --warmup-steps");
        TRY(options_set(options, "warmup-steps", "0", error));
    } else if (spelling_matches(name, "constant_with_warmup", true)) {
        name = "constant";
    } else if (!spelling_matches(name, "linear", true) && !spelling_matches(name, "cosine", true)) {
        return REFUSE(flag, error,
                      "not offered; choose from linear, cosine, constant and constant_with_warmup. "
                      "--min-lr-ratio gives the first two a floor");
    }
    return set(options, flag, "schedule", name, error);
}

static Status deny_precision(Options *options, const Mention *flag, DataType type, Error *error) {
    return options->precision == AUTO || options->precision == type
               ? set(options, flag, "precision", "fp32", error)
               : STATUS_OK;
}

static Status set_precision(Options *options, Error *error) {
    const Mention *bf16 = given(options, ALIAS_BF16);
    const Mention *fp16 = given(options, ALIAS_FP16);
    bool wants_bf16 = false;
    bool wants_fp16 = false;
    TRY(parse_truth(bf16, &wants_bf16, error));
    TRY(parse_truth(fp16, &wants_fp16, error));
    if (wants_bf16 && wants_fp16 && beside(bf16, fp16))
        return REFUSE(fp16, error, "--bf16 is True too; give only one of them");
    if (wants_bf16 || wants_fp16) {
        const Mention *flag = later(wants_bf16 ? bf16 : NULL, wants_fp16 ? fp16 : NULL);
        return set(options, flag, "precision", flag->meaning.alias->name, error);
    }
    if (bf16)
        TRY(deny_precision(options, bf16, TYPE_BF16, error));
    return fp16 ? deny_precision(options, fp16, TYPE_FP16, error) : STATUS_OK;
}

static Status set_recompute(Options *options, Error *error) {
    const Mention *flag = given(options, ALIAS_CHECKPOINTING);
    bool wanted = false;
    TRY(parse_truth(flag, &wanted, error));
    if (!flag || (wanted && options->recompute != AUTO && options->recompute != RECOMPUTE_NONE))
        return STATUS_OK;
    return set(options, flag, "recompute", wanted ? "non-reentrant" : "none", error);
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
static Status shard_by_host(Options *options, const Mention *flag, int64_t host_ranks,
                            Error *error) {
    if (options->shard_group != AUTO)
        return STATUS_OK;
    if (options->command == COMMAND_PLAN && options->ranks > 1)
        return REFUSE(flag, error, "plan cannot know a host's ranks; give them as --shard-group");
    if (host_ranks == 0)
        return REFUSE(flag, error,
                      "every host needs as many ranks, numbered in a row; or give --shard-group");
    return set_number(options, flag, "shard-group", host_ranks, error);
}

static Status set_sharding(Options *options, int64_t host_ranks, Error *error) {
    const Mention *flag = given(options, ALIAS_FSDP);
    if (!flag)
        return STATUS_OK;
    Fsdp fsdp = {0};
    TRY(read_fsdp(flag, &fsdp, error));
    const Strategy *strategy = fsdp.strategy ? fsdp.strategy : strategies;
    TRY(set(options, flag, "sharding", strategy->sharding, error));
    if (fsdp.auto_wrap && strcasecmp(options->wrap, "root") == 0)
        TRY(set(options, flag, "wrap", "block", error));
    if (fsdp.offload && options->offload != OFFLOAD_ALL)
        TRY(set(options, flag, "offload", "params,optimizer", error));
    return strategy->by_host ? shard_by_host(options, flag, host_ranks, error) : STATUS_OK;
}

static Status set_saving(Options *options, Error *error) {
    const Mention *flag = given(options, ALIAS_SAVE_STEPS);
    int64_t steps = 0;
    TRY(parse_count(flag, &steps, error));
    return flag ? set_number(options, flag, "save-every", steps, error) : STATUS_OK;
}

static Status require_checkpoint(Options *options, const Mention *flag, Error *error) {
    RunFolder folder;
    StepList steps = {0};
    TRY(run_folder_name(&folder, options->out, error));
    TRY(run_folder_list(&folder, &options->pool, &steps, error));
    return steps.count > 0 ? STATUS_OK
                           : REFUSE(flag, error,
                                    "%s has no checkpoint of Shardline's; --resume auto would "
                                    "start afresh",
                                    options->out);
}

static Status set_resume(Options *options, const World *world, Error *error) {
    const Mention *flag = given(options, ALIAS_RESUME);
    if (!flag || overrides(option_given(options, "resume"), flag))
        return STATUS_OK;
    bool wanted = false;
    if (read_truth(flag->value, &wanted)) {
        TRY(set(options, flag, "resume", wanted ? "auto" : NULL, error));
        bool looks = options->command == COMMAND_TRAIN && options->out && world->rank == 0;
        return wanted && looks ? require_checkpoint(options, flag, error) : STATUS_OK;
    }
    char state[PATH_MAX];
    TRY(path_join(state, flag->value, "trainer_state.json", error));
    if (path_exists(state))
        return REFUSE(flag, error,
                      "Trainer wrote this checkpoint, and its optimizer state cannot be read; give "
                      "it as --model to train on from its weights");
    return set(options, flag, "resume", flag->value, error);
}

static Status translate(Options *options, const World *world, int64_t host_ranks, Error *error) {
    TRY(rename_flag(options, ALIAS_MODEL, error));
    TRY(rename_flag(options, ALIAS_OUTPUT, error));
    TRY(rename_flag(options, ALIAS_LEARNING_RATE, error));
    TRY(rename_flag(options, ALIAS_MAX_NORM, error));
    TRY(set_length(options, error));
    TRY(set_batch(options, error));
    TRY(set_schedule(options, error));
    TRY(set_precision(options, error));
    TRY(set_recompute(options, error));
    TRY(set_sharding(options, host_ranks, error));
    if (options->sharding_reshards && options->reshard_after_forward == AUTO)
        TRY(option_parse(option_named("reshard-after-forward"), options, "on", error));
    TRY(set_saving(options, error));
    return set_resume(options, world, error);
}

Status aliases_apply(Options *options, const World *world, Error *error) {
    int64_t least[] = {world->local_size, -world->local_size,
                       world->local_rank == world->rank % world->local_size};
    TRY(world_combine(world, COMBINE_MIN, least, COUNT_OF(least), error));
    bool regular = least[0] == -least[1] && least[2];
    return world_agree(world, translate(options, world, regular ? least[0] : 0, error), error);
}
