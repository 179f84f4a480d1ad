// Parses JSON with Jansson, after a scan that enforces limits and respells huge integers as reals.
//
// Jansson's lexer ignores a failure to grow its token buffer: it drops characters, and runs past
// the buffer's end if one of them is a closing quote. So it parses ["   ", TEXT], whose first
// string is longer than any token of TEXT. The buffer then grows only in that padding, and `feed`
// stops the parse there if it could not.
#include "format/json.h"

#include "base/pool.h"
#include "base/size.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

typedef struct {
    Pool pool;
    Bytes text;      // what follows the padding
    int64_t padding; // its size, with the [" that opens it
    int64_t fed;     // how much of the two Jansson has been given
    int32_t roots;   // values that are not inside another
} Input;

static bool is_in_word(char byte) {
    return isalnum((uint8_t)byte) || byte == '-' || byte == '+' || byte == '.';
}

// Measures the string, the number, the keyword or the single byte that `text` starts with.
static int64_t token_size(const char *text, int64_t size) {
    int64_t end = 1;
    if (*text == '"') {
        for (; end < size && text[end] != '"'; end++)
            end += text[end] == '\\';
        return size_min(end + 1, size);
    }
    while (end < size && is_in_word(*text) && is_in_word(text[end]))
        end++;
    return end;
}

static bool is_huge_integer(const char *token, int64_t size) {
    const char *most = *token == '-' ? "-9223372036854775808" : "9223372036854775807";
    for (int64_t at = *token == '-'; at < size; at++)
        if (!isdigit((uint8_t)token[at]))
            return false;
    return size == (int64_t)strlen(most) ? memcmp(token, most, (size_t)size) > 0
                                         : size > (int64_t)strlen(most);
}

// The limits come before anything is built, since a value takes up to a hundred times its spelling.
static Status scan(Input *input, const char *text, int64_t size, const char *name, Error *error) {
    int64_t depth = 0, values = 0, copied = 0, at = 0;
    bytes_append(&input->pool, &input->text, "\",\n", 3);
    for (int64_t length = 0; at < size; at += length) {
        length = token_size(text + at, size - at);
        bool opens = text[at] == '[' || text[at] == '{';
        if (depth == 0 && !strchr(" \t\r\n", text[at]) && ++input->roots > 1)
            break;
        depth += opens - (text[at] == ']' || text[at] == '}');
        values += opens || text[at] == ',';
        if (depth > JSON_MAX_NESTING)
            return FAIL(error, STATUS_BAD_INPUT, "%s nests more than %d levels deep", name,
                        JSON_MAX_NESTING);
        if (values > JSON_MAX_VALUES)
            return FAIL(error, STATUS_BAD_INPUT, "%s holds more than the limit of %d values", name,
                        JSON_MAX_VALUES);
        // An odd size keeps the padding's closing quote off the powers of two, where buffers grow.
        input->padding = size_max(input->padding, (length + 4) | 1);
        if (is_huge_integer(text + at, length)) {
            bytes_append(&input->pool, &input->text, text + copied, at + length - copied);
            bytes_append(&input->pool, &input->text, "e0", 2);
            copied = at + length;
        }
    }
    if (input->roots == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s is not valid JSON: it is empty", name);
    bytes_append(&input->pool, &input->text, text + copied, at - copied);
    if (depth == 0) // a second root is replaced by a token that Jansson refuses in its place
        bytes_append(&input->pool, &input->text, input->roots > 1 ? "?" : "]", 1);
    return POOL_STATUS(&input->pool, error);
}

static size_t feed(void *buffer, size_t room, void *context) {
    Input *input = context;
    int64_t at = input->fed - input->padding; // in the text
    if (at == 0 && errno == ENOMEM)
        return (size_t)-1;
    size_t size = (size_t)size_min((int64_t)room, at < 0 ? -at : input->text.count - at);
    if (at < 0)
        memset(buffer, ' ', size);
    else
        memcpy(buffer, input->text.items + at, size);
    if (input->fed == 0)
        memcpy(buffer, (const char[]){'[', '"'}, 2);
    input->fed += (int64_t)size;
    return size;
}

static Status load(Input *input, const char *name, size_t flags, json_t **value, Error *error) {
    json_error_t fault;
    errno = 0;
    json_t *pair = json_load_callback(feed, input, flags, &fault);
    *value = json_incref(json_array_get(pair, 1));
    json_decref(pair);
    if (*value)
        return STATUS_OK;
    if (errno == ENOMEM)
        return FAIL_NO_MEMORY(error);
    bool trailing = input->roots > 1 && fault.position == input->padding + input->text.count;
    return FAIL(error, STATUS_BAD_INPUT, "%s is not valid JSON: line %d, column %d: %s", name,
                fault.line - 1, fault.column,
                trailing ? "more text follows the value" : fault.text);
}

Status json_parse(const char *text, int64_t size, const char *name, size_t flags, json_t **value,
                  Error *error) {
    *value = NULL;
    if (size > 0 && memchr(text, '\0', (size_t)size))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is not valid JSON: it has NUL bytes; if it is in UTF-16 or UTF-32, save it "
                    "as UTF-8",
                    name);
    int64_t mark = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    Input input = {0};
    Status status = scan(&input, text + mark, size - mark, name, error);
    if (status == STATUS_OK)
        status = load(&input, name, flags, value, error);
    pool_free(&input.pool);
    return status;
}
