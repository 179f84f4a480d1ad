// Reads TemplateProcessing's template for a single text, and the
// tokens that BERT's and RoBERTa's processors put first and last.
#include "tokenizer/post_processor.h"

#include <string.h>

static Status add_ids(Pool *pool, Ids *prefix, const json_t *ids, Fields *fields) {
    if (!json_is_array(ids))
        field_refuse(fields, "type", "its template names a token that \"special_tokens\" lacks");
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int32_t id = json_id(json_array_get(ids, i));
        if (id < 0)
            field_refuse(fields, "type", "its ids must be whole numbers from 0 to %d",
                         INT32_MAX - 1);
        else if (!ARRAY_PUSH(pool, prefix, id))
            return FAIL_NO_MEMORY(fields->error);
    }
    return fields->status;
}

static Status read_template(Pool *pool, Ids *prefix, Ids *suffix, Fields *fields) {
    if (prefix->count > 0)
        field_refuse(fields, "type", "only one template is supported");
    const json_t *pieces = field_find(fields, "single");
    Ids *side = prefix;
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *special = json_object_get(json_array_get(pieces, i), "SpecialToken");
        const char *name = json_text(special, "id");
        const json_t *token =
            name ? json_object_get(field_find(fields, "special_tokens"), name) : NULL;
        if (!name)
            side = suffix;
        else if (token || side == prefix)
            TRY(add_ids(pool, side, json_object_get(token, "ids"), fields));
    }
    return fields->status;
}

static Status read_step(Pool *pool, Ids *prefix, Ids *suffix, const json_t *step,
                        const Fields *root) {
    Fields fields = {step, root->file, "post_processor", .error = root->error};
    const char *type = field_text(&fields, "type", "");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = field_find(&fields, "processors");
        for (size_t i = 0; i < json_array_size(steps); i++)
            TRY(read_step(pool, prefix, suffix, json_array_get(steps, i), root));
    } else if (strcmp(type, "TemplateProcessing") == 0) {
        TRY(read_template(pool, prefix, suffix, &fields));
    } else if (strcmp(type, "BertProcessing") == 0 || strcmp(type, "RobertaProcessing") == 0) {
        int32_t id = json_id(json_array_get(field_find(&fields, "cls"), 1));
        int32_t last = json_id(json_array_get(field_find(&fields, "sep"), 1));
        if (id < 0 || prefix->count > 0)
            field_refuse(&fields, "cls", "it must be a token and its id, and the only prefix");
        else if (!ARRAY_PUSH(pool, prefix, id) || (last >= 0 && !ARRAY_PUSH(pool, suffix, last)))
            return FAIL_NO_MEMORY(fields.error);
    } else if (strcmp(type, "ByteLevel") != 0) { // which alters only offsets
        field_refuse(&fields, "type",
                     "only ByteLevel, TemplateProcessing, BertProcessing, RobertaProcessing and "
                     "Sequence are supported");
    }
    return fields.status;
}

Status post_processor_load(Pool *pool, Ids *prefix, Ids *suffix, Fields *root) {
    const json_t *step = field_find(root, "post_processor");
    return step ? read_step(pool, prefix, suffix, step, root) : STATUS_OK;
}
