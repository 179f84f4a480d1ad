// Reads a pre-tokenizer's steps, and works out where they let a text be cut.
#include "tokenizer/pre_tokenizer.h"

#include <string.h>

#define BYTE_LEVEL_PATTERN                                                                         \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LLAMA3_PATTERN(letter, marks, digits)                                                      \
    CONTRACTION "|[^\\r\\n\\p{L}\\p{N}]?" letter "+|" digits "| ?[^\\s\\p{L}" marks                \
                "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_PATTERN(ending, digits)                                                              \
    "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+" ending "|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER  \
    "*" ending "|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

// None of these looks behind, and in each a word ends at a word break, whatever comes after it.
static const char *const word_patterns[] = {
    BYTE_LEVEL_PATTERN,
    LLAMA3_PATTERN("\\p{L}", "", "\\p{N}{1,3}"),
    LLAMA3_PATTERN("\\p{L}", "", "\\p{N}"),
    LLAMA3_PATTERN("[\\p{L}\\p{M}]", "\\p{M}", "\\p{N}"), // Qwen3.5
    CASED_PATTERN("", "\\p{N}"),                          // Mistral's Tekken
    CASED_PATTERN(CONTRACTION "?", "\\p{N}{1,3}"),        // o200k
};
#define BREAK_AT_SPACE "(?<=\\S) "
// An apostrophe may continue a word of o200k, and an underscore changes a number's DIGIT_GROUPS.
#define BREAK_AT_SPACE_OR_PUNCTUATION BREAK_AT_SPACE "|(?<=[\\p{L}\\p{N}])(?!['\\p{Pc}])[\\s\\p{P}]"
#define BREAK_AT_WHITE_SPACE "(?<=\\S)\\s"

#define COMMON_WORD                                                                                \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}"                    \
    "\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{1f189}"

// Cohere's groups of three digits, counted from the right. PCRE2's \b knows other word characters
// than Oniguruma's, and its stack would overflow if it could backtrack through a long number.
#define DIGIT_GROUPS "\\d{1,3}(?=(?:\\d{3})*\\b)"
#define DIGIT_GROUPS_FOR_PCRE2                                                                     \
    "\\d{1,3}(?=(?:\\d\\d\\d)*+(?![" COMMON_WORD "\\x{b2}\\x{b3}\\x{b9}\\x{bc}-\\x{be}]))"

// The classes that the tokenizers library takes from Rust. See is_word_character for the first.
#define WORD COMMON_WORD "\\x{200c}\\x{200d}"
#define PUNCTUATION "[\\p{P}$+<=>^`|~\\x{166d}\\x{111c9}]" // two were so until lately

enum { STEPS_OF_BYTE_LEVEL = 3 };

// The first step that always ends a word at some kind of place settles the word break, provided
// that the steps before it are local. Those after it see the same pieces, cut or not.
typedef struct {
    PreTokenizer *pre;
    const Normalizer *normalizer;
    bool literally;
    const char *word_break;
} Reading;

// For a step that is not local. `word_break` is NULL if none is known for it.
static void note_reach(Reading *reading, const char *word_break) {
    if (reading->pre->local)
        reading->word_break = word_break;
    reading->pre->local = false;
}

static Pattern *add_step(PreTokenizer *pre, StepKind kind, SplitBehavior behavior, bool inverted) {
    if (pre->metaspace.mark.size > 0)
        pre->local = false;
    pre->steps[pre->count] = (Step){kind, .behavior = behavior, .inverted = inverted};
    return &pre->steps[pre->count++].pattern;
}

// For a pattern that takes a space as it takes the end of the text, which is local.
static Status add_class(Reading *reading, const char *source, SplitBehavior behavior,
                        const Fields *fields) {
    Pattern *pattern = add_step(reading->pre, STEP_SPLIT, behavior, false);
    return pattern_compile_regex(pattern, source, false, fields);
}

// Keeps the matches, which are words without white space, and drops the rest.
static Status add_words(Reading *reading, const char *source, const Fields *fields) {
    Pattern *pattern = add_step(reading->pre, STEP_SPLIT, SPLIT_REMOVED, true);
    note_reach(reading, BREAK_AT_WHITE_SPACE);
    reading->pre->drops_spaces = true;
    return pattern_compile_regex(pattern, source, false, fields);
}

// For a pattern that matches spaces and nothing visible.
static void note_spaces(Reading *reading, SplitBehavior behavior, bool inverted) {
    bool breaks = behavior == SPLIT_ISOLATED || (!inverted && behavior != SPLIT_WITH_PREVIOUS);
    note_reach(reading, breaks && reading->normalizer->space.size == 0 ? BREAK_AT_SPACE : NULL);
    reading->pre->drops_spaces |= behavior == SPLIT_REMOVED && !inverted;
}

static Status add_regex(Reading *reading, const char *source, SplitBehavior behavior, bool inverted,
                        const Fields *fields) {
    Pattern *pattern = add_step(reading->pre, STEP_SPLIT, behavior, inverted);
    bool known = false;
    for (int32_t i = 0; i < COUNT_OF(word_patterns); i++)
        known |= strcmp(source, word_patterns[i]) == 0;
    // The known patterns match all of any text.
    bool isolates = behavior == SPLIT_ISOLATED || (behavior == SPLIT_REMOVED && inverted);
    if (strcmp(source, "\\s") == 0 || strcmp(source, "\\s+") == 0 || strcmp(source, " +") == 0)
        note_spaces(reading, behavior, inverted);
    else
        note_reach(reading, known && isolates ? BREAK_AT_SPACE_OR_PUNCTUATION : NULL);
    return pattern_compile_regex(pattern, source, reading->literally, fields);
}

static Status add_literal(Reading *reading, const char *text, SplitBehavior behavior, bool inverted,
                          const Fields *fields) {
    bool is_space = strcmp(text, " ") == 0;
    // Gemma splits at spaces once its normalizer has replaced them all.
    if (is_space && reading->normalizer->space.size > 0 && !inverted)
        return STATUS_OK;
    Pattern *pattern = add_step(reading->pre, STEP_SPLIT, behavior, inverted);
    if (is_space)
        note_spaces(reading, behavior, inverted);
    else
        note_reach(reading, NULL);
    return pattern_compile_literal(pattern, text, fields);
}

static SplitBehavior read_behavior(Fields *fields) {
    static const char *const names[] = {"Isolated", "Removed", "MergedWithPrevious",
                                        "MergedWithNext", "Contiguous"};
    const char *name = field_text(fields, "behavior", names[SPLIT_ISOLATED]);
    for (int32_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            return (SplitBehavior)i;
    field_refuse(fields, "behavior",
                 "it must be Isolated, Removed, MergedWithPrevious, MergedWithNext or Contiguous");
    return SPLIT_ISOLATED;
}

static Status read_split(Reading *reading, Fields *fields) {
    SplitBehavior behavior = read_behavior(fields);
    bool inverted = field_flag(fields, "invert", false);
    TRY(fields->status);
    const json_t *pattern = field_find(fields, "pattern");
    const char *regex = json_text(pattern, "Regex");
    const char *literal = json_text(pattern, "String");
    if (regex && strcmp(regex, DIGIT_GROUPS) == 0 && behavior == SPLIT_ISOLATED)
        return add_class(reading, DIGIT_GROUPS_FOR_PCRE2, behavior, fields);
    return regex ? add_regex(reading, regex, behavior, inverted, fields)
                 : add_literal(reading, literal ? literal : "", behavior, inverted, fields);
}

static void read_metaspace(Reading *reading, Fields *fields) {
    static const char *const schemes[] = {"never", "first", "always"};
    bool prefixes = field_flag(fields, "add_prefix_space", true); // older files have only this
    const char *name = field_text(fields, "prepend_scheme", prefixes ? "always" : "never");
    int32_t scheme = 0;
    while (scheme < COUNT_OF(schemes) && strcmp(name, schemes[scheme]) != 0)
        scheme++;
    if (scheme == COUNT_OF(schemes))
        field_refuse(fields, "prepend_scheme", "it must be always, first or never");
    PreTokenizer *pre = reading->pre;
    add_step(pre, STEP_METASPACE, SPLIT_ISOLATED, false);
    pre->metaspace = (Metaspace){field_mark(fields, "replacement"), (MarkScheme)scheme,
                                 field_flag(fields, "split", true)};
    if (pre->local && pre->metaspace.splits)
        reading->word_break = BREAK_AT_SPACE;
}

static Status read_byte_level(Reading *reading, Fields *fields) {
    PreTokenizer *pre = reading->pre;
    pre->byte_level = true;
    pre->prefix_space = field_flag(fields, "add_prefix_space", true);
    if (pre->prefix_space)
        add_step(pre, STEP_PREFIX_SPACE, SPLIT_ISOLATED, false);
    if (field_flag(fields, "use_regex", true))
        TRY(add_regex(reading, BYTE_LEVEL_PATTERN, SPLIT_ISOLATED, false, fields));
    add_step(pre, STEP_BYTES, SPLIT_ISOLATED, false);
    note_reach(reading, NULL);
    return STATUS_OK;
}

static Status read_step(Reading *reading, const json_t *step, const Fields *root) {
    const PreTokenizer *pre = reading->pre;
    Fields fields = {step, root->file, "pre_tokenizer", .error = root->error};
    const char *type = field_text(&fields, "type", "");
    bool respells = strcmp(type, "Metaspace") == 0 || strcmp(type, "ByteLevel") == 0;
    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = field_find(&fields, "pretokenizers");
        for (size_t i = 0; i < json_array_size(steps); i++)
            TRY(read_step(reading, json_array_get(steps, i), root));
    } else if (pre->count + STEPS_OF_BYTE_LEVEL > MOST_STEPS) {
        field_refuse(&fields, "type", "the pre-tokenizer has too many steps");
    } else if (respells && (pre->byte_level || pre->metaspace.mark.size > 0)) {
        field_refuse(&fields, "type", "only one ByteLevel or Metaspace is supported");
    } else if (strcmp(type, "Metaspace") == 0) {
        read_metaspace(reading, &fields);
    } else if (strcmp(type, "ByteLevel") == 0) {
        TRY(read_byte_level(reading, &fields));
    } else if (strcmp(type, "Digits") == 0) {
        bool individual = field_flag(&fields, "individual_digits", false);
        TRY(add_class(reading, individual ? "\\p{N}" : "\\p{N}+", SPLIT_ISOLATED, &fields));
    } else if (strcmp(type, "Punctuation") == 0) {
        TRY(add_class(reading, PUNCTUATION, read_behavior(&fields), &fields));
    } else if (strcmp(type, "Whitespace") == 0) {
        TRY(add_words(reading, "[" WORD "]+|[^" WORD "\\s]+", &fields));
    } else if (strcmp(type, "WhitespaceSplit") == 0) {
        TRY(add_words(reading, "\\S+", &fields));
    } else if (strcmp(type, "BertPreTokenizer") == 0) {
        TRY(add_words(reading, "\\S+", &fields));
        TRY(add_class(reading, PUNCTUATION, SPLIT_ISOLATED, &fields));
    } else if (strcmp(type, "CharDelimiterSplit") == 0) {
        const char *delimiter = field_text(&fields, "delimiter", "");
        TRY(add_literal(reading, delimiter, SPLIT_REMOVED, false, &fields));
    } else if (strcmp(type, "Split") == 0) {
        TRY(read_split(reading, &fields));
    } else {
        field_refuse(&fields, "type",
                     "only ByteLevel, Metaspace, Split, Digits, Punctuation, Whitespace, "
                     "WhitespaceSplit, BertPreTokenizer, CharDelimiterSplit and Sequence are "
                     "supported");
    }
    return fields.status;
}

bool pre_tokenizer_marks_start(const PreTokenizer *pre) {
    return pre->prefix_space || pre->metaspace.scheme != MARK_NEVER;
}

Status pre_tokenizer_load(PreTokenizer *pre, Fields *root, const Normalizer *normalizer,
                          bool literally) {
    pre->local = true;
    Reading reading = {pre, normalizer, .literally = literally};
    const json_t *step = field_find(root, "pre_tokenizer");
    if (step)
        TRY(read_step(&reading, step, root));
    // Local steps allow more cuts than word breaks. Those are found before spaces are replaced.
    if (!reading.word_break || pre->local || normalizer->space.size > 0)
        return STATUS_OK;
    // A half that began with punctuation would lack the space that such a word is given.
    if (pre_tokenizer_marks_start(pre) && strcmp(reading.word_break, BREAK_AT_WHITE_SPACE) != 0)
        reading.word_break = BREAK_AT_SPACE;
    return pattern_compile_regex(&pre->word_break, reading.word_break, false, root);
}

void pre_tokenizer_free(PreTokenizer *pre) {
    for (int32_t i = 0; i < pre->count; i++)
        pcre2_code_free(pre->steps[i].pattern.code);
    pcre2_code_free(pre->word_break.code);
}
