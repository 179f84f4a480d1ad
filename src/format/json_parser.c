// Parses JSON (RFC 8259) into Jansson's values. Jansson's own parser is not used: when an
// allocation fails it drops characters and goes on, and it has no limit on a tree's size.
#include "format/json.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { END = -1, LONGEST_NUMBER = 1024 };

typedef struct {
    const char *text, *name;
    int64_t size, at;
    size_t flags;
    // A stack of decoded strings, as long as the text: the keys of the open objects, then a value.
    char *strings;
    Error *error;
} Parser;

// The place after the string that opens at `at`.
static int64_t skip_string(const char *text, int64_t size, int64_t at) {
    for (at++; at < size && text[at] != '"'; at++)
        at += text[at] == '\\';
    return at < size ? at + 1 : size;
}

// Comes before anything is built, as a value takes up to a hundred times the bytes that spell it.
static Status check_limits(const char *text, int64_t size, const char *name, Error *error) {
    int64_t depth = 0;
    int64_t values = 0;
    for (int64_t at = 0; at < size; at = text[at] == '"' ? skip_string(text, size, at) : at + 1) {
        bool opens = text[at] == '[' || text[at] == '{';
        depth += opens - (text[at] == ']' || text[at] == '}');
        values += opens || text[at] == ',';
        if (depth > JSON_MAX_NESTING)
            return FAIL(error, STATUS_BAD_INPUT, "%s nests more than %d levels deep", name,
                        JSON_MAX_NESTING);
        if (values > JSON_MAX_VALUES)
            return FAIL(error, STATUS_BAD_INPUT, "%s holds more than the limit of %d values", name,
                        JSON_MAX_VALUES);
    }
    return STATUS_OK;
}

static int peek(const Parser *parser) {
    return parser->at < parser->size ? (uint8_t)parser->text[parser->at] : END;
}

static Status refuse(const Parser *parser, const char *cause) {
    int64_t line = 1;
    int64_t column = 1;
    for (int64_t at = 0; at < parser->at; at++) {
        line += parser->text[at] == '\n';
        column = parser->text[at] == '\n' ? 1 : column + ((parser->text[at] & 0xc0) != 0x80);
    }
    return FAIL(parser->error, STATUS_BAD_INPUT,
                "%s is not valid JSON: line %" PRId64 ", column %" PRId64 ": %s%s", parser->name,
                line, column, cause, peek(parser) == END ? ", at the end of the text" : "");
}

static bool take(Parser *parser, const char *word) {
    int64_t at = parser->at;
    for (; *word; word++, at++)
        if (at == parser->size || parser->text[at] != *word)
            return false;
    parser->at = at;
    return true;
}

static void skip_spaces(Parser *parser) {
    for (int next; (next = peek(parser)) == ' ' || next == '\n' || next == '\t' || next == '\r';)
        parser->at++;
}

static bool take_mark(Parser *parser, const char *mark) {
    skip_spaces(parser);
    return take(parser, mark);
}

static bool take_digits(Parser *parser) {
    int64_t begin = parser->at;
    while (isdigit(peek(parser)))
        parser->at++;
    return parser->at > begin;
}

// The four digits of a \u escape, or -1.
static int32_t take_hex(Parser *parser) {
    int32_t unit = 0;
    for (int count = 0; count < 4; count++, parser->at++) {
        int digit = peek(parser);
        if (!isxdigit(digit))
            return -1;
        unit = 16 * unit + (isdigit(digit) ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    return unit;
}

// The character that follows a backslash, or -1.
static int32_t take_escape(Parser *parser) {
    static const char letters[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = peek(parser) > 0 ? strchr(letters, peek(parser)) : NULL;
    if (letter) {
        parser->at++;
        return meanings[letter - letters];
    }
    int32_t high = take(parser, "u") ? take_hex(parser) : -1;
    if (high < 0xd800 || high > 0xdfff)
        return high;
    int32_t low = high < 0xdc00 && take(parser, "\\u") ? take_hex(parser) : -1;
    return low < 0xdc00 || low > 0xdfff ? -1 : 0x10000 + (high - 0xd800) * 0x400 + low - 0xdc00;
}

// From after the opening quote, to the top of the stack of strings.
static Status parse_string(Parser *parser, bool allow_nul, size_t *length) {
    uint8_t *out = (uint8_t *)parser->strings;
    for (*length = 0; !take(parser, "\"");) {
        int32_t point = peek(parser);
        if (point < ' ')
            return refuse(parser, "a string is not closed, or holds a control character");
        if (take(parser, "\\")) {
            point = take_escape(parser);
            if (point < 0 || (point == 0 && !allow_nul))
                return refuse(parser, point ? "invalid escape" : "\\u0000 is not allowed here");
        } else {
            int64_t size = utf8proc_iterate((const uint8_t *)parser->text + parser->at,
                                            parser->size - parser->at, &point);
            if (size < 0)
                return refuse(parser, "invalid UTF-8");
            parser->at += size;
        }
        *length += (size_t)utf8proc_encode_char(point, out + *length);
    }
    return STATUS_OK;
}

static Status parse_number(Parser *parser, json_t **value) {
    int64_t begin = parser->at;
    take(parser, "-");
    if (!take(parser, "0") && !take_digits(parser))
        return refuse(parser, "expected a value");
    int64_t whole_end = parser->at;
    if (take(parser, ".") && !take_digits(parser))
        return refuse(parser, "expected a digit");
    if (take(parser, "e") || take(parser, "E")) {
        parser->at += peek(parser) == '+' || peek(parser) == '-';
        if (!take_digits(parser))
            return refuse(parser, "expected a digit");
    }
    if (parser->at - begin > LONGEST_NUMBER)
        return refuse(parser, "a number has too many digits");
    char number[LONGEST_NUMBER + 1];
    *(char *)mempcpy(number, parser->text + begin, (size_t)(parser->at - begin)) = '\0';
    errno = 0;
    json_int_t whole = strtoll(number, NULL, 10);
    if (parser->at == whole_end && errno == 0) {
        *value = json_integer(whole);
        return STATUS_OK;
    }
    locale_t plain = newlocale(LC_ALL_MASK, "C", NULL); // a program's own may write 0,5
    if (!plain)
        return FAIL_NO_MEMORY(parser->error);
    double real = strtod_l(number, NULL, plain);
    freelocale(plain);
    if (!isfinite(real))
        return refuse(parser, "a number is too large");
    *value = json_real(real);
    return STATUS_OK;
}

static Status parse_value(Parser *parser, json_t **value);

static Status parse_items(Parser *parser, json_t *array) {
    if (take_mark(parser, "]"))
        return STATUS_OK;
    do {
        json_t *item = NULL;
        TRY(parse_value(parser, &item));
        if (json_array_append_new(array, item) != 0)
            return FAIL_NO_MEMORY(parser->error);
    } while (take_mark(parser, ","));
    return take_mark(parser, "]") ? STATUS_OK : refuse(parser, "expected ',' or ']'");
}

static Status parse_members(Parser *parser, json_t *object) {
    if (take_mark(parser, "}"))
        return STATUS_OK;
    do {
        char *key = parser->strings;
        size_t length = 0;
        if (!take_mark(parser, "\""))
            return refuse(parser, "expected a name in double quotes");
        TRY(parse_string(parser, false, &length));
        key[length] = '\0';
        if (parser->flags & JSON_REJECT_DUPLICATES && json_object_get(object, key)) {
            char cause[128];
            snprintf(cause, sizeof cause, "duplicate key \"%.80s\"", key);
            return refuse(parser, cause);
        }
        if (!take_mark(parser, ":"))
            return refuse(parser, "expected ':'");
        json_t *member = NULL;
        parser->strings += length + 1;
        TRY(parse_value(parser, &member));
        parser->strings = key;
        if (json_object_set_new_nocheck(object, key, member) != 0)
            return FAIL_NO_MEMORY(parser->error);
    } while (take_mark(parser, ","));
    return take_mark(parser, "}") ? STATUS_OK : refuse(parser, "expected ',' or '}'");
}

// Gives a value only on success.
static Status parse_value(Parser *parser, json_t **value) {
    Status status = STATUS_OK;
    if (take_mark(parser, "{")) {
        if ((*value = json_object()))
            status = parse_members(parser, *value);
    } else if (take(parser, "[")) {
        if ((*value = json_array()))
            status = parse_items(parser, *value);
    } else if (take(parser, "\"")) {
        size_t length = 0;
        TRY(parse_string(parser, parser->flags & JSON_ALLOW_NUL, &length));
        *value = json_stringn_nocheck(parser->strings, length);
    } else if (take(parser, "true")) {
        *value = json_true();
    } else if (take(parser, "false")) {
        *value = json_false();
    } else if (take(parser, "null")) {
        *value = json_null();
    } else {
        TRY(parse_number(parser, value));
    }
    if (status == STATUS_OK)
        return *value ? STATUS_OK : FAIL_NO_MEMORY(parser->error);
    json_decref(*value);
    *value = NULL;
    return status;
}

Status json_parse(const char *text, int64_t size, const char *name, size_t flags, json_t **value,
                  Error *error) {
    *value = NULL;
    Parser parser = {text, name, size, .flags = flags, .error = error};
    if (take(&parser, "\xff\xfe") || take(&parser, "\xfe\xff") ||
        (size >= 2 && !text[0] != !text[1]))
        return FAIL(error, STATUS_BAD_INPUT, "%s is in UTF-16 or UTF-32; save it as UTF-8", name);
    take(&parser, "\xef\xbb\xbf");
    TRY(check_limits(text, size, name, error));
    char *strings = parser.strings = malloc((size_t)size + 1);
    if (!strings)
        return FAIL_NO_MEMORY(error);
    Status status = parse_value(&parser, value);
    free(strings);
    TRY(status);
    skip_spaces(&parser);
    if (peek(&parser) == END)
        return STATUS_OK;
    json_decref(*value);
    *value = NULL;
    return refuse(&parser, "more text follows the value");
}
