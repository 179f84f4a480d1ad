// The file is decoded as data is, so a byte-order mark or UTF-16 makes no difference.
#include "engine/feeding/chat_template.h"

#include "base/size.h"
#include "base/text.h"
#include "data/read/cursor.h"

static const int64_t TEMPLATE_LIMIT = MIB;

static Status read_text(Cursor *cursor, const char *path, Pool *pool, Bytes *text, Error *error) {
    TRY(cursor_open(cursor, path, error));
    while (cursor_refill(cursor) && text->count <= TEMPLATE_LIMIT)
        bytes_append(pool, text, cursor->block.items, cursor->block.count);
    TRY(cursor_status(cursor, STATUS_OK, error));
    if (text->count > TEMPLATE_LIMIT)
        return FAIL(error, STATUS_BAD_INPUT, "%s is larger than the limit of %s", path,
                    text_bytes(TEMPLATE_LIMIT).text);
    ARRAY_PUSH(pool, text, '\0');
    return POOL_STATUS(pool, error);
}

Status chat_template_read(ModelFiles *model, Error *error) {
    const char *path = model->options->chat_template;
    if (!path || options_template_is_on(model->options) || model->stand_in.has_template)
        return STATUS_OK;
    if (!path_exists(path) || path_is_folder(path) || text_ends_with(path, ".json"))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--chat-template %s is not auto, on or a Jinja file; for another model's "
                    "template, name that model in --tokenizer",
                    path);
    Cursor cursor = {0};
    Bytes text = {0};
    Status status = read_text(&cursor, path, &model->pool, &text, error);
    cursor_close(&cursor);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "--chat-template");
    model->chat_template = text.items;
    return status;
}
