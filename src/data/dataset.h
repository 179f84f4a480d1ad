// The user's data as numbered rows. Preparing it may take long, and opening it is then cheap.
#pragma once

#include "base/progress.h"
#include "data/classes.h"
#include "data/crew.h"
#include "data/read/file_choice.h"
#include "data/read/records.h"
#include "data/read/token_file.h"
#include "graph/objective.h"
#include "graph/step.h"
#include "tokenizer/tokenizer.h"

// What becomes of an example that needs more positions than a row has.
typedef enum {
    OVERLONG_TRUNCATE,
    OVERLONG_DROP,
    OVERLONG_ERROR,
    OVERLONG_SPLIT, // a text into several rows; any other example is an error
} Overlong;

typedef enum { BAD_ROWS_ERROR, BAD_ROWS_SKIP } BadRows;

typedef struct {
    bool for_pairs;       // prompts with completions go through the template too
    const char *template; // the text of one that replaces the tokenizer's, or NULL
    int32_t date;         // that a template gets for today's, as YYYYMMDD
} ChatOptions;

// --eval-split divides the rows in two parts.
typedef struct {
    double fraction; // that is held out; 0 for no split
    uint64_t seed;
    bool held_out;      // which part is wanted
    int32_t row_length; // at which a stream is divided, if that is not its rows' own; else 0
} EvalSplit;

typedef struct {
    const char *const *arguments; // files, folders and globs; or "random" alone
    int32_t argument_count;
    FileChoice choice;
    const char *option;          // "--data" or "--eval-data", for messages
    const char *excluded_folder; // --out, which folders and globs skip; may be NULL
    const char *cache_folder;    // created when needed; "random" needs none
    TokenizerOptions tokenizer;  // read only if there is text; the path may be NULL otherwise
    int32_t vocabulary;          // the model's; every id must be less
    TokenType token_type;        // of raw files
    bool without_bos;            // a stream's documents get no start token
    int32_t row_length;          // --seq-len
    Objective objective;         // decides which fields make a row
    int32_t padding_token;       // the model's, at which no score is read; or -1
    bool stream;                 // the text of each row is a document of a stream
    bool suggests_stream;        // with a note, for a large corpus that is read as examples
    RecordFields fields;         // for rows only, as are the next two
    Names ignored_fields;
    BadRows bad_rows;
    Overlong overlong; // for examples only, as is the next
    ChatOptions chat;
    Helper *helper; // for preparing chats and columnar files
    EvalSplit split;
    uint64_t seed;    // of random tokens
    int32_t threads;  // that tokenise, where one process does it all; at least 1
    const Crew *crew; // that prepares the data; NULL for a process on its own
    int32_t siblings; // further data sets that are open beside this one and one other
    bool old_rules;   // give the rows that release 0.1.0 did, to resume a run that began on them
} DatasetOptions;

// Finds whether the files hold examples rather than a stream, and refuses a mixture.
Status dataset_holds_examples(const DatasetOptions *options, bool *examples, Error *error);

typedef enum {
    TOKENIZER_UNUSED,
    TOKENIZER_WANTED, // for ids that say which tokenizer made them, or a file that may have text
    TOKENIZER_NEEDED, // for text or chats
} TokenizerNeed;

// Like dataset_holds_examples, it ignores options->tokenizer, and starts no Python.
Status dataset_needs_tokenizer(const DatasetOptions *options, TokenizerNeed *need, Error *error);

RecordRules dataset_record_rules(const DatasetOptions *options);

// Tokenises text into the cache folder and checks every id, unless that was done before for the
// same tokenizer and files. If that folder cannot take them and `excluded_folder` is a folder, they
// go there. Several processes may do so at once. Progress comes on this thread.
//
// All members of a crew call it, and get the same status. They divide the text of a stream among
// them; anything else is done by member 0, and then by the others that keep a cache.
Status dataset_prepare(const DatasetOptions *options, const Progress *progress, Error *error);

// A Dataset serves one thread at a time.
typedef struct Dataset Dataset;

// Opening is cheap. The options must be those that the data was prepared with, except for `threads`
// and a stream's `row_length`. They need not outlive the call.
Status dataset_open(Dataset **dataset, const DatasetOptions *options, Error *error);
void dataset_close(Dataset *dataset); // NULL is allowed

// What the rows were made from.
typedef struct {
    int64_t skipped;      // bad rows
    bool tokenized;       // some were texts
    bool chats;           // some were chats; the rest is for them alone
    bool names_end_token; // the template writes the tokenizer's eos_token
    int32_t turn_end;     // the token that ends the assistant's turn
    int32_t call_end;     // the one that ends a turn of tool calls, or -1
    int32_t date;         // that the template wrote, or 0
} ExampleOrigins;

typedef struct {
    bool endless;          // random tokens: no run reaches the end, so it needs a step or row limit
    int64_t rows, targets; // in an epoch; both at least 1
    int32_t longest_row;   // at most row_length; of pairs, the longest side
    Objective objective;   // as in the options
    uint64_t fingerprint;  // of the rows' contents; not of the files' names, times or formats
    uint64_t contents;     // likewise, but before any split, and for a stream at any row length
    bool old_rules;        // as in the options
    ExampleOrigins origins;

    bool examples;                 // rather than a stream; the rest is for them alone
    int64_t cut, dropped, divided; // for being overlong
    int64_t idle;                  // rows without a target
    int64_t unanswered;            // rows with a prompt and an empty completion
    int64_t left_out;              // pairs with equal sides, or a side that has no target
    Names classes;                 // once they are set
} DatasetFacts;

DatasetFacts dataset_facts(const Dataset *dataset);

// For OBJECTIVE_CLASSIFY. These are the labels of both parts of a split, with this part's counts.
const Labels *dataset_labels(const Dataset *dataset);

// Call it once, before such a dataset's rows are read. It refuses a label that is none of the
// classes, and makes them part of the fingerprint.
Status dataset_set_classes(Dataset *dataset, Names classes, Error *error);

// A pair's is the sum of its sides'. All positions of a side that is scored count as targets.
typedef struct {
    int32_t length; // in positions, up to the last that has a target; may be 0
    int32_t targets;
} RowShape;

Status dataset_row_shape(const Dataset *dataset, int64_t row, RowShape *shape, Error *error);

// Which of the data's files a row ends in. Rows keep the order of their files.
Status dataset_row_file(const Dataset *dataset, int64_t row, int32_t *file, Error *error);

// The ids and labels last until the next read.
typedef struct {
    RowShape shape;
    int32_t count;
    const int32_t *ids;
    const int32_t *labels; // from the second on: what is predicted in an id's place, or NO_TARGET
} RowTokens;

// `side` is below objective_sides. A side that is scored has shape.length + 1 labels, of which only
// the last is not NO_TARGET: that is its class, or 0 for a reward.
Status dataset_read_tokens(Dataset *dataset, int64_t row, int32_t side, RowTokens *tokens,
                           Error *error);

// For examples. Sets the flag, one for each id of the vocabulary, of every id that some row holds.
Status dataset_find_used_ids(Dataset *dataset, bool *used, Error *error);
