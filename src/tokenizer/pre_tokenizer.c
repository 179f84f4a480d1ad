// Reads the ByteLevel, Digits, Split and Metaspace pre-tokenizers. Patterns are written for
// Oniguruma, so they are translated for PCRE2, and refused where the two would read them
// differently.
#include "tokenizer/pre_tokenizer.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

#define BYTE_LEVEL_PATTERN                                                                         \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define LLAMA3_PATTERN(digits)                                                                     \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits                           \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define MISTRAL_NEMO_PATTERN                                                                       \
    "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER            \
    "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

// None of these looks behind, and in each a word ends at a word break, whatever comes after it.
static const char *const word_patterns[] = {BYTE_LEVEL_PATTERN, LLAMA3_PATTERN("\\p{N}{1,3}"),
                                            LLAMA3_PATTERN("\\p{N}"), MISTRAL_NEMO_PATTERN};
#define BREAK_AT_SPACE "(?<=\\S) "
#define BREAK_AT_SPACE_OR_PUNCTUATION BREAK_AT_SPACE "|(?<=[\\p{L}\\p{N}])[\\s\\p{P}]"

// PCRE2's own \s also matches U+180E.
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

enum { LONGEST_TRANSLATION = 32 }; // of one character of a pattern

// Copies \p{...} or \P{...}, with "sc:" before a name that takes it: that of a script. From PCRE2
// 10.40 on, the bare name also matches the punctuation that the script shares with others.
// Returns the end of the copy, or NULL if memory ran out.
static char *translate_property(const char *property, size_t size, char *out) {
    size_t opening = property[3] == '^' ? 4 : 3;
    char *end = stpcpy(mempcpy(out, property, opening), "sc:");
    end = mempcpy(end, property + opening, size - opening);
    int code = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *script =
        pcre2_compile((PCRE2_SPTR)out, (PCRE2_SIZE)(end - out), PCRE2_UTF, &code, &offset, NULL);
    if (!script)
        return code == PCRE2_ERROR_HEAP_FAILED ? NULL : mempcpy(out, property, size);
    pcre2_code_free(script);
    return end;
}

static bool has_no_translation(const char *at, bool in_class) {
    if (*at == '\\')
        return !at[1] || (isalnum((uint8_t)at[1]) && !strchr("sSdDpPxrntf", at[1]));
    if (in_class)
        return *at == '[' || text_starts_with(at, "&&");
    return text_starts_with(at, "}+") || text_starts_with(at, "{,") || text_starts_with(at, "(?m");
}

// To Oniguruma, \pL is two letters, \xe9 is a byte, x{2}? is an optional pair, and a(?i)b|c is
// a(?i:b|c).
static bool means_otherwise(const char *at, bool in_class, bool opens_pattern) {
    if (*at == '\\')
        return strchr("pPx", at[1]) && at[2] != '{' &&
               !(at[1] == 'x' && at[2] >= '0' && at[2] < '8');
    if (*at == '{')
        return !in_class && text_starts_with(at + 1 + strspn(at + 1, "0123456789"), "}?");
    return !in_class && !opens_pattern &&
           (text_starts_with(at, "(?i)") || text_starts_with(at, "(?-i)"));
}

static Status translate(const char *source, bool literally, char *out, const Fields *fields) {
    bool in_class = false;
    for (const char *at = source; *at;) {
        if (has_no_translation(at, in_class) ||
            (!literally && means_otherwise(at, in_class, at == source)))
            return FAIL(fields->error, STATUS_BAD_INPUT,
                        "%s: a Split pattern is not supported from \"%.12s\" on", fields->file, at);
        char escaped = *at == '\\' ? at[1] : '\0';
        size_t size = !escaped ? 1 : strchr("pPx", escaped) && at[2] == '{' ? strcspn(at, "}") : 2;
        size += size > 2 && at[size] == '}';
        if (escaped == 's')
            out = stpcpy(out, in_class ? WHITE_SPACE : "[" WHITE_SPACE "]");
        else if (escaped == 'S')
            out = stpcpy(out, in_class ? "\\S\\x{180e}" : "[^" WHITE_SPACE "]");
        else if (!literally && (escaped == 'p' || escaped == 'P'))
            out = translate_property(at, size, out);
        else
            out = mempcpy(out, at, size);
        if (!out)
            return FAIL_NO_MEMORY(fields->error);
        if (*at == '[' || *at == ']')
            in_class = *at == '[';
        at += size;
    }
    *out = '\0';
    return STATUS_OK;
}

static Status compile(Pattern *pattern, const char *source, uint32_t flags, const Fields *fields) {
    int code = 0;
    PCRE2_SIZE offset = 0;
    pattern->code = pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_UTF | flags,
                                  &code, &offset, NULL);
    if (code == PCRE2_ERROR_HEAP_FAILED)
        return FAIL_NO_MEMORY(fields->error);
    PCRE2_UCHAR cause[256] = "it can match empty text";
    uint32_t matches_empty = 0;
    if (pattern->code)
        pcre2_pattern_info(pattern->code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    else
        pcre2_get_error_message(code, cause, sizeof cause);
    if (!pattern->code || matches_empty)
        return FAIL(fields->error, STATUS_BAD_INPUT, "%s: a Split pattern is not supported: %s",
                    fields->file, (const char *)cause);
    pattern->jit = pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE) == 0;
    return STATUS_OK;
}

static Status compile_regex(Pattern *pattern, const char *source, bool literally,
                            const Fields *fields) {
    Pool pool = {0};
    char *translated = pool_allocate(&pool, (int64_t)strlen(source) + 1, LONGEST_TRANSLATION);
    if (!translated)
        return FAIL_NO_MEMORY(fields->error);
    Status status = translate(source, literally, translated, fields);
    if (status == STATUS_OK)
        status = compile(pattern, translated, PCRE2_UCP | PCRE2_MULTILINE, fields);
    pool_free(&pool);
    return status;
}

typedef struct {
    PreTokenizer *pre;
    bool literally;
    bool has_word_pattern, has_other_pattern;
} Reading;

static Status add_regex(Reading *reading, const char *source, const Fields *fields) {
    bool known = false;
    for (int32_t i = 0; i < COUNT_OF(word_patterns); i++)
        known |= strcmp(source, word_patterns[i]) == 0;
    *(known ? &reading->has_word_pattern : &reading->has_other_pattern) = true;
    return compile_regex(&reading->pre->splits[reading->pre->split_count++], source,
                         reading->literally, fields);
}

static Status read_split(Reading *reading, Fields *fields) {
    if (strcmp(field_text(fields, "behavior", ""), "Isolated") != 0)
        field_refuse(fields, "behavior", "only the Split behavior \"Isolated\" is supported");
    TRY(fields->status);
    // "invert" swaps matches and gaps, which makes no difference when both are kept.
    const json_t *pattern = field_find(fields, "pattern");
    const char *regex = json_text(pattern, "Regex");
    const char *literal = json_text(pattern, "String");
    if (regex)
        return add_regex(reading, regex, fields);
    reading->has_other_pattern = true;
    return compile(&reading->pre->splits[reading->pre->split_count++], literal ? literal : "",
                   PCRE2_LITERAL, fields);
}

static void read_metaspace(Metaspace *metaspace, Fields *fields) {
    static const char *const schemes[] = {"never", "first", "always"};
    bool prefixes = field_flag(fields, "add_prefix_space", true); // older files have only this
    const char *name = field_text(fields, "prepend_scheme", prefixes ? "always" : "never");
    int32_t scheme = 0;
    while (scheme < COUNT_OF(schemes) && strcmp(name, schemes[scheme]) != 0)
        scheme++;
    if (scheme == COUNT_OF(schemes))
        field_refuse(fields, "prepend_scheme", "it must be always, first or never");
    metaspace->scheme = (MarkScheme)scheme;
    metaspace->mark = field_mark(fields, "replacement");
    metaspace->splits = field_flag(fields, "split", true);
}

static Status read_step(Reading *reading, const json_t *step, const Fields *root) {
    PreTokenizer *pre = reading->pre;
    Fields fields = {step, root->file, "pre_tokenizer", .error = root->error};
    const char *type = field_text(&fields, "type", "");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = field_find(&fields, "pretokenizers");
        for (size_t i = 0; i < json_array_size(steps); i++)
            TRY(read_step(reading, json_array_get(steps, i), root));
    } else if (pre->byte_level || pre->split_count == MOST_SPLITS) {
        field_refuse(&fields, "type", "ByteLevel must be the last of at most %d steps",
                     MOST_SPLITS);
    } else if (pre->metaspace.mark.size > 0) {
        field_refuse(&fields, "type", "no step is supported after Metaspace");
    } else if (strcmp(type, "Metaspace") == 0) {
        read_metaspace(&pre->metaspace, &fields);
    } else if (strcmp(type, "ByteLevel") == 0) {
        pre->byte_level = true;
        if (field_flag(&fields, "add_prefix_space", true))
            pre->prefix_before = pre->split_count;
        if (field_flag(&fields, "use_regex", true))
            TRY(add_regex(reading, BYTE_LEVEL_PATTERN, &fields));
    } else if (strcmp(type, "Digits") == 0) {
        bool individual = field_flag(&fields, "individual_digits", false);
        TRY(compile_regex(&pre->splits[pre->split_count++], individual ? "\\p{N}" : "\\p{N}+",
                          false, &fields));
    } else if (strcmp(type, "Split") == 0) {
        TRY(read_split(reading, &fields));
    } else {
        field_refuse(&fields, "type",
                     "only ByteLevel, Digits, Split, Metaspace and Sequence are supported");
    }
    return fields.status;
}

Status pre_tokenizer_load(PreTokenizer *pre, Fields *root, bool literally) {
    pre->prefix_before = -1;
    Reading reading = {.pre = pre, .literally = literally};
    const json_t *step = field_find(root, "pre_tokenizer");
    if (step)
        TRY(read_step(&reading, step, root));
    if (!pre->byte_level && pre->split_count > 0)
        return FAIL(root->error, STATUS_BAD_INPUT,
                    "%s: the Split and Digits pre-tokenizers are supported only before ByteLevel",
                    root->file);
    if (!reading.has_word_pattern || reading.has_other_pattern)
        return STATUS_OK;
    // A half that began with punctuation would be given a prefix space of its own.
    return compile_regex(&pre->word_break,
                         pre->prefix_before >= 0 ? BREAK_AT_SPACE : BREAK_AT_SPACE_OR_PUNCTUATION,
                         false, root);
}

void pre_tokenizer_free(PreTokenizer *pre) {
    for (int32_t i = 0; i < pre->split_count; i++)
        pcre2_code_free(pre->splits[i].code);
    pcre2_code_free(pre->word_break.code);
}

Status pattern_find(const Pattern *pattern, pcre2_match_data *scratch, const char *text,
                    int64_t size, int64_t from, Range *match, Error *error) {
    int result = (pattern->jit ? pcre2_jit_match : pcre2_match)(pattern->code, (PCRE2_SPTR)text,
                                                                (PCRE2_SIZE)size, (PCRE2_SIZE)from,
                                                                PCRE2_NO_UTF_CHECK, scratch, NULL);
    *match = (Range){size, size};
    if (result >= 0) {
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(scratch);
        *match = (Range){(int64_t)bounds[0], (int64_t)bounds[1]};
    } else if (result != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR cause[256];
        pcre2_get_error_message(result, cause, sizeof cause);
        return FAIL(error, STATUS_BAD_INPUT, "the tokenizer's pattern fails on this text: %s",
                    (const char *)cause);
    }
    return STATUS_OK;
}
