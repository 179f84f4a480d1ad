// Reads and writes architectures, id2label and label2id.
#include "model/score_head.h"

#include "base/text.h"
#include "model/config.h"

#include <stdio.h>

bool score_head_is_stored(const json_t *config) {
    const char *name =
        json_string_value(json_array_get(json_object_get(config, "architectures"), 0));
    return name && text_ends_with(name, "ForSequenceClassification");
}

typedef struct {
    char text[16];
} ClassKey;

static ClassKey class_key(int32_t id) {
    ClassKey key;
    snprintf(key.text, sizeof key.text, "%d", id);
    return key;
}

Status score_head_read_classes(const json_t *config, const char *file, Pool *pool, Names *classes,
                               Error *error) {
    Fields fields = {.object = config, .file = file, .error = error};
    const json_t *names = field_find(&fields, "id2label");
    int64_t count = names ? (int64_t)json_object_size(names)
                          : field_integer(&fields, "num_labels", 2, 1, MAX_HEADS);
    *classes = (Names){0};
    for (int32_t id = 0; id < count || id == 0; id++) {
        const char *name = json_text(names, class_key(id).text);
        if (names && !name)
            field_refuse(&fields, "id2label", "must give a name to each class from \"0\" on");
        ARRAY_PUSH(pool, classes,
                   name ? pool_copy_text(pool, name) : pool_format(pool, "LABEL_%d", id));
    }
    TRY(fields.status);
    return POOL_STATUS(pool, error);
}

Status score_head_write_classes(json_t *config, Names classes, Error *error) {
    json_t *names = json_object(), *ids = json_object();
    for (int32_t id = 0; id < classes.count; id++) {
        names = json_with_member(names, class_key(id).text, json_string(classes.items[id]));
        ids = json_with_member(ids, classes.items[id], json_integer(id));
    }
    json_t *both = json_with_member(json_object(), "id2label", names);
    both = json_with_member(both, "label2id", ids);
    return json_object_update_new(config, both) == 0 ? STATUS_OK : FAIL_NO_MEMORY(error);
}
