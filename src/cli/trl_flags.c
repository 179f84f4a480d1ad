// What each of TRL's flags means: its data set, its rows, its loss and its LoRA.
#include "cli/trl_flags.h"

#include "base/file.h"
#include "base/path.h"
#include "base/size.h"
#include "base/text.h"
#include "data/find/names.h"
#include "data/find/walk.h"
#include "hub/address.h"
#include "hub/hub.h"

#include <strings.h>

bool trl_flags_given(const Arguments *arguments) {
    for (int kind = ALIAS_DATASET; kind < ALIAS_COUNT; kind++)
        if (mention_of_alias(arguments, (AliasKind)kind))
            return true;
    return false;
}

// One split of --dataset_name, and the option that is to name its files.
typedef struct {
    const Mention *dataset;
    const char *root;   // the data set's folder or address, with any subset
    const char *shards; // the folder in which a split with a name of its own lies
    const char *name, *option;
} Part;

// Fills `paths` with the files that the datasets library puts in the split.
static Status find_local_files(Pool *pool, const Part *part, Split split, Names *paths,
                               Error *error) {
    Walk walk = {.pool = pool};
    TRY(walk_path(&walk, part->root, error));
    const char *stray = NULL;
    Names families = {0};
    bool has_splits = false, has_shards = false;
    for (const FoundFile *file = walk.files.items; file < walk.files.items + walk.files.count;
         file++) {
        if (!name_is_structured_data(file->path, &(FileChoice){0}) &&
            (name_is_side_file(file->path) || !data_path_has_extension(file->path, "txt")))
            continue;
        const char *name = file->path + strlen(part->root);
        name += strspn(name, "/");
        Split own = name_find_split(name);
        has_splits |= own != SPLIT_NONE;
        stray = own == SPLIT_NONE ? file->path : stray;
        if (own != split)
            continue;
        ARRAY_PUSH(pool, paths, file->path);
        name_add_family(pool, &families, name);
        has_shards |= name_is_shard(name);
    }
    if (has_shards && families.count > 1) { // subsets, or files that the shards have replaced
        char choices[640] = "";
        names_append_paths(choices, sizeof choices, part->root, families);
        return REFUSE_FLAG(part->dataset, error,
                           "it has several %s splits; give --%s one or more of %s", part->name,
                           part->option, choices);
    }
    if (has_splits && stray)
        return REFUSE_FLAG(part->dataset, error,
                           "%s is in no split; give the files as --data and --eval-data", stray);
    if (!has_splits && split == SPLIT_TRAIN)
        ARRAY_PUSH(pool, paths, part->root);
    return POOL_STATUS(pool, error);
}

static Status find_part(Pool *pool, const Part *part, Names *paths, Error *error) {
    Split split = SPLIT_NONE;
    for (int known = SPLIT_TRAIN; known <= SPLIT_TEST; known++)
        split = strcmp(part->name, split_name((Split)known)) == 0 ? (Split)known : split;
    bool on_hub = hub_is_address(part->root);
    const char *path = NULL;
    if (!on_hub && folder_has(part->root, "dataset_dict.json"))
        path = pool_format(pool, "%s/%s", part->root, part->name);
    else if (!on_hub && split != SPLIT_NONE && path_is_folder(part->root))
        return find_local_files(pool, part, split, paths, error);
    else if (split == SPLIT_TRAIN)
        path = part->root;
    else if (!on_hub && !path_is_folder(part->root))
        return STATUS_OK; // a file is a train split
    else if (split != SPLIT_NONE)
        path = pool_format(pool, "%s#%s", part->root, part->name);
    else if (part->shards)
        path = pool_format(pool, "%s/%s-*", part->shards, part->name);
    else
        path = pool_format(pool, "%s/**/%s[.-]*", part->root, part->name);
    ARRAY_PUSH(pool, paths, path);
    return POOL_STATUS(pool, error);
}

static Status set_part(Arguments *arguments, const Part *part, Error *error) {
    if (mention_overrides(mention_of_option(arguments, part->option), part->dataset))
        return STATUS_OK;
    Names paths = {0};
    TRY(find_part(&arguments->options.pool, part, &paths, error));
    if (paths.count == 0)
        return REFUSE_FLAG(part->dataset, error, "it has no %s split; give --%s%s", part->name,
                           part->option, strcmp(part->option, "data") ? " or --eval-split" : "");
    TRY(mention_set(arguments, part->dataset, part->option, paths.items[0], error));
    for (int32_t index = 1; index < paths.count; index++)
        TRY(options_set(&arguments->options, part->option, paths.items[index], error));
    return STATUS_OK;
}

static const char *value_or(const Arguments *arguments, AliasKind kind, const char *otherwise) {
    const Mention *flag = mention_of_alias(arguments, kind);
    return flag ? flag->value : otherwise;
}

static Status check_dataset_flags(const Arguments *arguments, const Mention *dataset,
                                  Error *error) {
    for (int kind = ALIAS_DATASET_CONFIG; kind <= ALIAS_TEST_SPLIT; kind++) {
        const Mention *flag = mention_of_alias(arguments, (AliasKind)kind);
        const char *usual = kind == ALIAS_TRAIN_SPLIT ? "train" : "test";
        if (flag && !dataset && strcmp(flag->value, usual) != 0)
            return REFUSE_FLAG(flag, error, "that needs --dataset_name");
        if (flag && strpbrk(flag->value, "[+*"))
            return REFUSE_FLAG(flag, error,
                               "slices and sums are not read; give files as --data, and shorten a "
                               "run with --max_steps or an evaluation with --eval-rows");
    }
    return STATUS_OK;
}

// What may be a mistyped file's name is no reason to ask the Hub.
static bool names_hub_dataset(const char *name) {
    return !path_exists(name) && hub_is_name(name) &&
           !name_is_structured_data(name, &(FileChoice){0}) &&
           !data_path_has_extension(name, "txt");
}

static Status set_data(Arguments *arguments, Error *error) {
    Options *options = &arguments->options;
    Pool *pool = &options->pool;
    const Mention *dataset = mention_of_alias(arguments, ALIAS_DATASET);
    TRY(check_dataset_flags(arguments, dataset, error));
    if (!dataset)
        return STATUS_OK;
    const char *subset = value_or(arguments, ALIAS_DATASET_CONFIG, "default");
    bool has_subset = strcmp(subset, "default") != 0;
    Part part = {dataset, .name = value_or(arguments, ALIAS_TRAIN_SPLIT, "train"),
                 .option = "data"};
    part.root =
        pool_format(pool, "%s%s%s%s", names_hub_dataset(dataset->value) ? HUB_DATA_PREFIX : "",
                    dataset->value, has_subset ? "/" : "", has_subset ? subset : "");
    TRY(POOL_STATUS(pool, error));
    // With the train split, a data set of several subsets is refused. Any other must not join them.
    if (strcmp(part.name, "train") != 0)
        part.shards = has_subset ? part.root : pool_format(pool, "%s/data", part.root);
    TRY(POOL_STATUS(pool, error));
    TRY(set_part(arguments, &part, error));
    bool evaluates = options->eval_every == AUTO ? options->keep_best : options->eval_every != 0;
    if (!evaluates || options_evaluates(options))
        return STATUS_OK;
    part.name = value_or(arguments, ALIAS_TEST_SPLIT, "test");
    part.option = "eval-data";
    return set_part(arguments, &part, error);
}

// Rows of other forms ignore TRL's default field, where --text-field would refuse them.
static Status set_text_field(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_TEXT_FIELD);
    return flag && strcmp(flag->value, "text") != 0
               ? mention_rename(arguments, ALIAS_TEXT_FIELD, error)
               : STATUS_OK;
}

static Status set_template(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_TEMPLATE);
    if (flag && !text_ends_with(flag->value, ".jinja") && !text_ends_with(flag->value, ".j2"))
        return REFUSE_FLAG(flag, error,
                           "another model's template is not copied; give its chat_template.jinja, "
                           "and its special tokens as --train-tokens");
    return mention_rename(arguments, ALIAS_TEMPLATE, error);
}

// TRL keeps the first N ids of an example. Nothing predicts the first, so they take N - 1
// positions, unless the last is scored. Its reward trainer drops a pair that is longer.
static Status set_length(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_MAX_LENGTH);
    Objective objective = (Objective)arguments->options.objective;
    int64_t tokens = 0;
    if (!flag)
        return STATUS_OK;
    if (!mention_is_whole(flag, &tokens) || tokens < 2)
        return REFUSE_FLAG(flag, error, "give a whole number of tokens, at least 2");
    TRY(mention_set_number(arguments, flag, "seq-len", tokens - !objective_scores(objective),
                           error));
    return mention_of_option(arguments, "overlong") || arguments->options.stream
               ? STATUS_OK
               : mention_set(arguments, flag, "overlong",
                             objective == OBJECTIVE_REWARD ? "drop" : "truncate", error);
}

// The name is Shardline's too, where packing changes no result.
static Status check_packing(const Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_option(arguments, "packing");
    if (!flag || !flag->value || !arguments->options.packing ||
        strcasecmp(flag->value, "on") == 0 || !trl_flags_given(arguments))
        return STATUS_OK;
    return REFUSE_FLAG(flag, error,
                       "in TRL a batch then counts packed rows, but here it counts examples, which "
                       "are packed anyway; leave it out, and raise the batch size to match");
}

static const Mention *mention_with_value(const Arguments *arguments, const char *name) {
    const Mention *flag = mention_named(arguments, name);
    return flag && flag->value && *flag->value ? flag : NULL;
}

// These flags set nothing, but some of their values are true of one objective only.
static Status check_objective(const Arguments *arguments, Error *error) {
    Objective objective = (Objective)arguments->options.objective;
    bool scores = objective_scores(objective);
    if (arguments->options.resume && !mention_of_option(arguments, "objective"))
        return STATUS_OK; // the checkpoint has it
    const Mention *flag = mention_with_value(arguments, "loss_type");
    bool sigmoid = flag && strcasecmp(flag->value, "sigmoid") == 0;
    if (flag && objective != (sigmoid ? OBJECTIVE_DPO : OBJECTIVE_NEXT_TOKEN))
        return REFUSE_FLAG(flag, error, "that is the loss of --objective %s",
                           sigmoid ? "dpo" : "next-token");
    flag = mention_of_alias(arguments, ALIAS_DPO_BETA);
    if (flag && objective != OBJECTIVE_DPO)
        return REFUSE_FLAG(flag, error, "that needs --objective dpo");
    flag = mention_with_value(arguments, "lora_task_type");
    if (!flag || strcasecmp(flag->value, "seq_cls") != 0)
        flag = mention_with_value(arguments, "lora_modules_to_save");
    flag = flag ? flag : mention_with_value(arguments, "modules_to_save");
    if (flag && !scores)
        return REFUSE_FLAG(flag, error, "that needs --objective reward or classify");
    flag = mention_with_value(arguments, "pad_token");
    if (flag && scores)
        return REFUSE_FLAG(flag, error,
                           "that decides which token is scored; name it as pad_token in the "
                           "tokenizer's tokenizer_config.json");
    return STATUS_OK;
}

// TRL then takes the dropout out of LoRA too, whatever --lora_dropout says. False is refused.
static Status disable_dropout(Arguments *arguments, Error *error) {
    const Mention *flag = mention_with_value(arguments, "disable_dropout");
    if (!flag)
        return STATUS_OK;
    if (!mention_overrides(mention_of_option(arguments, "lora-dropout"), flag))
        TRY(option_reset(option_named("lora-dropout"), &arguments->options, error));
    bool is_off = objective_sides((Objective)arguments->options.objective) == 2 &&
                  arguments->options.dropout == AUTO;
    return is_off ? STATUS_OK : mention_set(arguments, flag, "dropout", "0", error);
}

static Status set_lora_default(Arguments *arguments, const Mention *flag, const char *name,
                               const char *value, Error *error) {
    return mention_of_option(arguments, name) ? STATUS_OK
                                              : mention_set(arguments, flag, name, value, error);
}

// TRL then ignores its other LoRA flags.
static Status turn_lora_off(Arguments *arguments, const Mention *flag, Error *error) {
    TRY(mention_set(arguments, flag, "lora-rank", "0", error));
    static const char *const names[] = {"lora-alpha", "lora-dropout", "lora-targets"};
    for (int32_t index = 0; index < COUNT_OF(names) && arguments->options.lora_rank == 0; index++)
        TRY(option_reset(option_named(names[index]), &arguments->options, error));
    return STATUS_OK;
}

static Status set_lora(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_PEFT);
    const Mention *rank = mention_of_alias(arguments, ALIAS_LORA_RANK);
    bool wanted = false;
    TRY(mention_read_truth(flag, &wanted, error));
    TRY(mention_rename(arguments, ALIAS_LORA_TARGETS, error));
    if (flag && !wanted)
        return turn_lora_off(arguments, flag, error);
    if (rank && !flag && !mention_of_option(arguments, "lora-rank"))
        return REFUSE_FLAG(rank, error,
                           "without --use_peft, TRL ignores that and trains every weight; add "
                           "--use_peft, or give --lora-rank");
    int64_t count = 0;
    TRY(mention_read_count(rank, &count, error));
    TRY(mention_rename(arguments, ALIAS_LORA_RANK, error));
    if (!flag || arguments->options.adapter) // which has settings of its own
        return STATUS_OK;
    if (arguments->options.lora_rank == 0)
        TRY(mention_set(arguments, flag, "lora-rank", "16", error));
    if (arguments->options.lora_rank == 0) // a later source has turned it off
        return STATUS_OK;
    TRY(set_lora_default(arguments, flag, "lora-alpha", "32", error));
    if (objective_sides((Objective)arguments->options.objective) == 2)
        return STATUS_OK;
    return set_lora_default(arguments, flag, "lora-dropout", "0.05", error);
}

static Status set_quantization(Arguments *arguments, Error *error) {
    const Mention *flag = mention_of_alias(arguments, ALIAS_FOUR_BITS);
    const Mention *type = mention_of_alias(arguments, ALIAS_FOUR_BIT_TYPE);
    bool wanted = false;
    TRY(mention_read_truth(flag, &wanted, error));
    if (wanted && type && strcmp(type->value, "nf4") != 0)
        return REFUSE_FLAG(type, error, "only nf4 is offered; give that, or leave it out");
    return flag ? mention_set(arguments, flag, "quantize", wanted ? "nf4" : "none", error)
                : STATUS_OK;
}

Status trl_flags_apply(Arguments *arguments, Error *error) {
    TRY(check_objective(arguments, error));
    TRY(mention_rename(arguments, ALIAS_DPO_BETA, error));
    TRY(set_data(arguments, error));
    TRY(set_text_field(arguments, error));
    TRY(set_template(arguments, error));
    TRY(set_length(arguments, error));
    TRY(check_packing(arguments, error));
    TRY(set_lora(arguments, error));
    TRY(set_quantization(arguments, error));
    return disable_dropout(arguments, error);
}
