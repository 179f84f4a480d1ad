// Reads and applies the NFC, Prepend and Replace normalizers, in the forms whose effect on a cut in
// the text is known.
#include "tokenizer/normalizer.h"

#include <string.h>

Mark field_mark(Fields *fields, const char *name) {
    const char *text = field_text(fields, name, "");
    Character character = character_at(text);
    Mark mark = {0};
    if (!*text || text[character.size] || is_white_space(character.point)) {
        field_refuse(fields, name, "only one visible character is supported");
        return mark;
    }
    mark = (Mark){character.point, .size = character.size};
    memcpy(mark.bytes, text, (size_t)mark.size);
    return mark;
}

bool mark_spaces(Pool *pool, Mark first, Mark space, const char *text, int64_t size, Bytes *out) {
    out->count = 0;
    if (!ARRAY_RESERVE(pool, out, (size + 1) * (int64_t)sizeof space.bytes))
        return false;
    char *at = mempcpy(out->items, first.bytes, (size_t)first.size);
    for (int64_t i = 0; i < size; i++) {
        if (text[i] == ' ' && space.size > 0) {
            memcpy(at, space.bytes, sizeof space.bytes);
            at += space.size;
        } else {
            *at++ = text[i];
        }
    }
    out->count = (int32_t)(at - out->items);
    return true;
}

static Status read_step(Normalizer *normalizer, const json_t *step, const Fields *root,
                        bool byte_level) {
    Fields fields = {step, root->file, "normalizer", .error = root->error};
    const char *type = field_text(&fields, "type", "");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = field_find(&fields, "normalizers");
        for (size_t i = 0; i < json_array_size(steps); i++)
            TRY(read_step(normalizer, json_array_get(steps, i), root, byte_level));
    } else if (byte_level && strcmp(type, "NFC") == 0) {
        normalizer->nfc = true;
    } else if (!byte_level && strcmp(type, "Prepend") == 0 && normalizer->first.size == 0) {
        normalizer->first = field_mark(&fields, "prepend");
    } else if (!byte_level && strcmp(type, "Replace") == 0 && normalizer->space.size == 0) {
        const char *pattern = json_text(field_find(&fields, "pattern"), "String");
        if (!pattern || strcmp(pattern, " ") != 0)
            field_refuse(&fields, "type", "its pattern must be the String \" \"");
        normalizer->space = field_mark(&fields, "content");
    } else {
        field_refuse(&fields, "type",
                     "only NFC with a ByteLevel pre-tokenizer, or one Prepend and one Replace "
                     "without, are supported");
    }
    return fields.status;
}

Status normalizer_load(Normalizer *normalizer, Fields *root, bool byte_level) {
    const json_t *step = field_find(root, "normalizer");
    return step ? read_step(normalizer, step, root, byte_level) : STATUS_OK;
}

bool normalize(const Normalizer *normalizer, Pool *pool, Normalized *scratch, bool continues,
               const char **text, int64_t *size) {
    if (*size == 0 || !(normalizer->nfc || normalizer->first.size || normalizer->space.size))
        return true;
    Mark first = continues ? (Mark){0} : normalizer->first;
    if (normalizer->nfc
            ? !normalize_nfc(pool, *text, (int32_t)*size, scratch)
            : !mark_spaces(pool, first, normalizer->space, *text, *size, &scratch->text))
        return false;
    *text = scratch->text.items;
    *size = scratch->text.count;
    return true;
}
