// Decides which of the files that an argument names are data, and of what format.
#include "data/read/data_files.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/pulse.h"
#include "base/size.h"
#include "base/text.h"
#include "data/find/contents.h"
#include "data/find/names.h"
#include "data/find/walk.h"
#include "hub/address.h"
#include "hub/hub.h"

#include <stdlib.h>

typedef enum { NAMES_FILE, NAMES_FOLDER, NAMES_MANY } Naming;

typedef struct {
    Pool *pool, scratch;
    const DatasetOptions *options;
    const char *excluded[2]; // real paths of the output and cache folders
    DataFiles *files;
    FoundFiles eval_files;                      // sorted by compare_files
    bool shares;                                // files that are named for both options stay
    Names splits, side_files, held_out, shared; // for the note
} Search;

static int compare_files(const void *left, const void *right) {
    const struct stat *a = &((const FoundFile *)left)->facts;
    const struct stat *b = &((const FoundFile *)right)->facts;
    return a->st_dev != b->st_dev ? (a->st_dev > b->st_dev) - (a->st_dev < b->st_dev)
                                  : (a->st_ino > b->st_ino) - (a->st_ino < b->st_ino);
}

// In the Hub's cache, files with the same bytes are one file, so their paths tell them apart.
static bool is_eval_file(const Search *search, const FoundFile *file, bool by_path) {
    const FoundFiles *eval = &search->eval_files;
    bool found = eval->count > 0 &&
                 bsearch(file, eval->items, (size_t)eval->count, sizeof *file, compare_files);
    for (int32_t i = 0; found && by_path && i < eval->count; i++)
        if (strcmp(eval->items[i].path, file->path) == 0)
            return true;
    return found && !by_path;
}

static Status walk_fetched(const Search *search, const char *argument, Walk *walk, Naming *naming,
                           Error *error) {
    const FetchedList *list = &search->options->choice.fetched;
    for (int32_t i = 0; i < list->count; i++) {
        const FetchedFiles *fetched = &list->items[i];
        if (fetched->for_eval != walk->for_eval || strcmp(fetched->argument, argument) != 0)
            continue;
        *naming = fetched->names_file ? NAMES_FILE : NAMES_MANY;
        for (int32_t at = 0; at < fetched->paths.count; at++)
            TRY(walk_path(walk, fetched->paths.items[at], error));
        return STATUS_OK;
    }
    return FAIL(error, STATUS_BAD_INPUT, "%s has not been downloaded", argument);
}

// Megatron's X.bin may be named by its index, X.idx, or as Megatron takes it, by X alone.
static bool names_indexed_tokens(const char *argument, char tokens[PATH_MAX]) {
    bool is_index = text_ends_with(argument, ".idx");
    int size = (int)(strlen(argument) - (is_index ? strlen(".idx") : 0));
    return is_index == path_exists(argument) &&
           path_format(tokens, IGNORED_ERROR, "%.*s.idx", size, argument) == STATUS_OK &&
           path_exists(tokens) &&
           path_format(tokens, IGNORED_ERROR, "%.*s.bin", size, argument) == STATUS_OK &&
           path_exists(tokens);
}

static Status walk_local(const char *argument, Walk *walk, Naming *naming, Error *error) {
    char tokens[PATH_MAX];
    if (names_indexed_tokens(argument, tokens))
        return walk_path(walk, tokens, error);
    bool exists = path_exists(argument);
    if (!exists && strstr(argument, "://"))
        return FAIL(error, STATUS_BAD_INPUT,
                    "the only addresses that are read are " HUB_DATA_PREFIX
                    "OWNER/NAME[/PATH]; download any other to a file");
    if (!exists && strpbrk(argument, "*?[")) {
        *naming = NAMES_MANY;
        return walk_glob(walk, argument, error);
    }
    *naming = path_is_folder(argument) ? NAMES_FOLDER : NAMES_FILE;
    Status status = walk_path(walk, argument, error);
    char owner[PATH_MAX];
    if (status == STATUS_BAD_INPUT && !exists && hub_is_name(argument) && strchr(argument, '/') &&
        !name_is_structured_data(argument, &(FileChoice){0})) {
        path_parent(owner, argument);
        if (!path_exists(owner))
            text_append(error->message, sizeof error->message,
                        "; for a data set on the Hub, write " HUB_DATA_PREFIX "%s", argument);
    }
    return status;
}

static Status walk_argument(Search *search, const char *argument, bool for_eval, Walk *walk,
                            Naming *naming, Error *error) {
    *walk = (Walk){.pool = &search->scratch,
                   .excluded = {search->excluded[0], search->excluded[1]},
                   .for_eval = for_eval,
                   .old_rules = search->options->old_rules};
    if (strcmp(argument, "random") == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "random tokens do not mix with files; write ./random for a file of that name");
    TRY(hub_is_address(argument) ? walk_fetched(search, argument, walk, naming, error)
                                 : walk_local(argument, walk, naming, error));
    if (walk->files.count == 0)
        return FAIL(error, STATUS_BAD_INPUT, "found no files in %s%s", argument,
                    walk->passed_excluded
                        ? " outside the folder that the run writes to; choose another --out"
                        : "; check the name (hidden files are skipped)");
    return STATUS_OK;
}

// Whoever gives both options the same argument means to evaluate on the training data.
static bool is_eval_argument(const Search *search, const char *argument) {
    Names others = search->options->choice.eval_arguments;
    for (int32_t i = 0; i < others.count; i++)
        if (strcmp(argument, others.items[i]) == 0 ||
            (path_lies_within(argument, others.items[i]) &&
             path_lies_within(others.items[i], argument)))
            return true;
    return false;
}

// Dolma lists the documents of tokens.npy in tokens.csv.gz.
static bool is_index_of_tokens(const char *path) {
    char tokens[PATH_MAX];
    return text_ends_with(path, ".csv.gz") &&
           path_format(tokens, IGNORED_ERROR, "%.*s.npy", (int)(strlen(path) - strlen(".csv.gz")),
                       path) == STATUS_OK &&
           path_exists(tokens);
}

static void leave_out(Search *search, const char *argument, Naming naming, FoundFiles *files) {
    bool structured = false;
    for (int32_t i = 0; i < files->count && naming != NAMES_FILE && !structured; i++)
        structured = name_is_structured_data(files->items[i].path, &search->options->choice);
    bool on_purpose =
        search->shares && (naming == NAMES_FILE || is_eval_argument(search, argument));
    int32_t kept = 0;
    for (const FoundFile *file = files->items; file < files->items + files->count; file++) {
        Names *list = NULL;
        if (structured && !file->is_saved &&
            (name_is_side_file(file->path) || is_index_of_tokens(file->path)))
            list = &search->side_files;
        else if (is_eval_file(search, file, hub_is_address(argument)))
            list = on_purpose ? &search->shared : &search->held_out;
        if (list)
            ARRAY_PUSH(&search->scratch, list, file->path);
        if (!list || list == &search->shared)
            files->items[kept++] = *file;
    }
    files->count = kept;
}

// A folder that has a train split and another is seldom meant whole. Source code may be named
// train.py and test.py, so text counts only where no file is of another kind.
static Status check_splits(Search *search, const char *folder, const Walk *walk, Error *error) {
    FoundFiles files = walk->files;
    const FileChoice *choice = &search->options->choice;
    bool structured = false;
    for (int32_t i = 0; i < files.count && !structured; i++)
        structured = name_is_structured_data(files.items[i].path, choice);
    Names train = {0}, others = {0};
    const char *unwanted = NULL;
    size_t skipped = strlen(folder);
    while (skipped > 0 && folder[skipped - 1] == '/')
        skipped--;
    for (const FoundFile *file = files.items; file < files.items + files.count; file++) {
        if (structured ? !name_is_structured_data(file->path, choice)
                       : name_is_side_file(file->path))
            continue;
        const char *name = file->path + skipped + strspn(file->path + skipped, "/");
        Split split = name_find_split(name);
        if (split == SPLIT_NONE || !(structured || data_path_has_extension(name, "txt raw tokens")))
            return STATUS_OK;
        name_add_family(&search->scratch, split == SPLIT_TRAIN ? &train : &others, name);
        if (!unwanted && (split == SPLIT_TRAIN) == walk->for_eval)
            unwanted = file->path;
    }
    TRY(POOL_STATUS(&search->scratch, error));
    if (train.count == 0 || others.count == 0)
        return STATUS_OK;
    char wanted[400] = "", all[200] = "";
    names_append_paths(wanted, sizeof wanted, folder, walk->for_eval ? others : train);
    names_append_paths(all, sizeof all, folder, (Names){(const char *[]){"*"}, .count = 1});
    return FAIL(error, STATUS_BAD_INPUT,
                "%s holds several splits, and %s would be %s on; name %s for %s, or %s for all",
                folder, unwanted, walk->for_eval ? "evaluated" : "trained", wanted,
                walk->for_eval ? "evaluation" : "the train split alone", all);
}

static Status find_eval_files(Search *search, Error *error) {
    Names arguments = search->options->choice.eval_arguments;
    FoundFiles *files = &search->eval_files;
    for (int32_t i = 0; i < arguments.count && !search->options->old_rules; i++) {
        Walk walk = {0};
        Naming naming = NAMES_FILE;
        if (strcmp(arguments.items[i], "random") != 0)
            TRY(walk_argument(search, arguments.items[i], true, &walk, &naming, error));
        if (naming == NAMES_FOLDER)
            TRY(check_splits(search, arguments.items[i], &walk, error));
        for (int32_t at = 0; at < walk.files.count; at++)
            ARRAY_PUSH(&search->scratch, files, walk.files.items[at]);
    }
    if (files->count > 0)
        qsort(files->items, (size_t)files->count, sizeof *files->items, compare_files);
    return POOL_STATUS(&search->scratch, error);
}

static Status add_file(Search *search, const FoundFile *found, Error *error) {
    const DatasetOptions *options = search->options;
    const struct stat *facts = &found->facts;
    DataFile file = {.format = DATA_ARROW, .size = facts->st_size};
    if (!found->is_saved)
        TRY(file_choice_format(&options->choice, found->path, &file.format, error));
    if (!S_ISREG(facts->st_mode))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is not a regular file; data is read more than once, so save it to one",
                    found->path);
    if (options->old_rules && file.format == DATA_PARQUET && !contents_are_parquet(found->path))
        file.format = DATA_TEXT; // as .pq was then
    char real[PATH_MAX];
    if (!realpath(found->path, real))
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot open %s", found->path);

    DataFiles *files = search->files;
    // Copies and archives set the modification time as they please, but never the change time.
    int64_t stamp[] = {file.format,           file.size,
                       facts->st_mtim.tv_sec, facts->st_mtim.tv_nsec,
                       facts->st_ctim.tv_sec, facts->st_ctim.tv_nsec};
    files->fingerprint = hash_text(real, files->fingerprint);
    files->fingerprint = XXH3_64bits_withSeed(stamp, sizeof stamp, files->fingerprint);
    files->has_rows |= data_format_holds_examples(file.format);
    files->has_text |= file.format == DATA_TEXT || (options->stream && files->has_rows);
    file.path = pool_copy_text(search->pool, found->path);
    ARRAY_PUSH(search->pool, &files->list, file);
    pulse_beat();
    return POOL_STATUS(search->pool, error);
}

static Status add_argument(Search *search, const char *argument, Error *error) {
    const DatasetOptions *options = search->options;
    char tokens[PATH_MAX];
    bool is_index = names_indexed_tokens(argument, tokens);
    for (int32_t i = 0; is_index && i < options->argument_count; i++)
        if (strcmp(options->arguments[i], tokens) == 0)
            return STATUS_OK; // the shell has expanded a glob to both
    Walk walk;
    Naming naming = NAMES_FILE;
    TRY(walk_argument(search, argument, options->choice.for_eval, &walk, &naming, error));
    if (!options->old_rules)
        leave_out(search, argument, naming, &walk.files);
    if (!options->old_rules && naming == NAMES_FOLDER)
        TRY(check_splits(search, argument, &walk, error));
    for (int32_t i = 0; i < walk.splits.count; i++)
        ARRAY_PUSH(&search->scratch, &search->splits, walk.splits.items[i]);
    for (int32_t i = 0; i < walk.files.count; i++)
        TRY(add_file(search, &walk.files.items[i], error));
    return POOL_STATUS(&search->scratch, error);
}

static void append_clause(char *note, size_t capacity, const char *before, Names paths,
                          const char *after) {
    enum { MOST_NAMED = 3 };
    if (paths.count == 0)
        return;
    text_append(note, capacity, "%s%s", *note ? "; " : "", before);
    for (int32_t i = 0; i < size_min(paths.count, MOST_NAMED); i++)
        text_append(note, capacity, "%s %s", i > 0 ? "," : "", paths.items[i]);
    if (paths.count > MOST_NAMED)
        text_append(note, capacity, " and %d more", paths.count - MOST_NAMED);
    text_append(note, capacity, "%s", after);
}

static Status write_note(Search *search, Error *error) {
    char note[1024] = "";
    append_clause(note, sizeof note, "taking the split", search->splits, "");
    append_clause(note, sizeof note, "leaving out", search->held_out, " (in --eval-data)");
    append_clause(note, sizeof note, "leaving out", search->side_files, " (not data)");
    append_clause(note, sizeof note, "training on", search->shared,
                  ", which --eval-data names too");
    if (*note)
        search->files->note = pool_format(search->pool, "%s: %s", search->options->option, note);
    return POOL_STATUS(search->pool, error);
}

static Status check_contents(const DataFile *file, const DatasetOptions *options, Error *error) {
    pulse_beat();
    return options->old_rules
               ? STATUS_OK
               : contents_check(file->path, file->format, options->choice.has_format, error);
}

static Status add_each(Search *search, bool shares, Error *error) {
    search->shares = shares;
    search->splits.count = search->side_files.count = search->held_out.count = 0;
    for (int32_t i = 0; i < search->options->argument_count; i++)
        TRY(add_argument(search, search->options->arguments[i], error));
    return STATUS_OK;
}

static Status add_arguments(Search *search, Error *error) {
    const DatasetOptions *options = search->options;
    if (options->argument_count < 1)
        return FAIL(error, STATUS_BAD_INPUT, "name a file, a folder or a glob");
    // A shell expands a glob to names, so a name alone does not show that an eval file is meant.
    DataFiles *files = search->files;
    TRY(add_each(search, false, error));
    if (files->list.count == 0)
        TRY(add_each(search, true, error));
    if (files->list.count == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "every file of %s is in --eval-data, so none is left to train on; give "
                    "--eval-data other files, or hold out rows with --eval-split",
                    options->arguments[0]);
    const DataFile *first = files->list.items;
    files->examples = !options->stream && data_format_holds_examples(first->format);
    for (const DataFile *file = first; file < first + files->list.count; file++) {
        bool differs =
            !options->stream && data_format_holds_examples(file->format) != files->examples;
        bool is_tokens = data_format_holds_tokens(file->format);
        if (file == first || differs || (is_tokens && file->size < MIB)) // as failed downloads are
            TRY(check_contents(file, options, error));
        if (options->objective != OBJECTIVE_NEXT_TOKEN && !data_format_holds_examples(file->format))
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s is a stream of text or tokens, but this --objective needs rows of %s; "
                        "name a JSON, CSV, TSV, Parquet or Arrow file, or give --data-format",
                        file->path,
                        objective_sides(options->objective) == 2 ? "\"chosen\" and \"rejected\""
                                                                 : "\"text\" and \"label\"");
        if (differs)
            return FAIL(
                error, STATUS_BAD_INPUT,
                "%s holds examples and %s is a stream of text or tokens, and the two do not "
                "mix; name files of one kind, or give --data-format to read all alike, or "
                "--stream on to join the rows' texts to the stream",
                (files->examples ? first : file)->path, (files->examples ? file : first)->path);
    }
    return write_note(search, error);
}

static Status name_option(Status status, const char *option, Error *error) {
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "%s", option);
    return status;
}

Status data_files_find(Pool *pool, DataFiles *files, const DatasetOptions *options, Error *error) {
    // A cache also records that the contents were checked, which --data-format relaxes.
    *files = (DataFiles){.fingerprint = options->choice.has_format};
    Search search = {.pool = pool, .options = options, .files = files};
    const char *folders[] = {options->excluded_folder, options->cache_folder};
    char real[COUNT_OF(folders)][PATH_MAX];
    for (int32_t i = 0; i < COUNT_OF(folders); i++)
        search.excluded[i] = folders[i] ? realpath(folders[i], real[i]) : NULL;

    Status status = name_option(find_eval_files(&search, error), "--eval-data", error);
    if (status == STATUS_OK)
        status = name_option(add_arguments(&search, error), options->option, error);
    pool_free(&search.scratch);
    return status;
}

void data_files_locate(const DataFiles *files, int32_t file, int64_t line, Error *error) {
    const DataFile *found = &files->list.items[size_max(0, size_min(file, files->list.count - 1))];
    record_locate(found->path, found->format, line, error);
}

Status data_files_check(const DataFiles *files, const DatasetOptions *options, Error *error) {
    for (int32_t i = 1; i < files->list.count; i++)
        TRY(name_option(check_contents(&files->list.items[i], options, error), options->option,
                        error));
    return STATUS_OK;
}
