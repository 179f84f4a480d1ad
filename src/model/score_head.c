// Reads and writes a config's architectures, labels and padding token.
#include "model/score_head.h"

#include "base/size.h"
#include "base/text.h"
#include "model/config.h"

#include <stdio.h>
#include <unistd.h>

#define PADDING_FIELD "pad_token_id"

int32_t score_head_parameter(const Graph *graph) {
    int32_t last = graph->parameters.count - 1;
    return last >= 0 && strcmp(graph->parameters.items[last].name, SCORE_WEIGHT) == 0 ? last : NONE;
}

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

Status score_head_name_classes(int64_t count, Pool *pool, Names *classes, Error *error) {
    *classes = (Names){0};
    for (int32_t id = 0; id < count; id++)
        ARRAY_PUSH(pool, classes, pool_format(pool, "LABEL_%d", id));
    return POOL_STATUS(pool, error);
}

Status score_head_read_classes(const json_t *config, const char *file, Pool *pool, Names *classes,
                               Error *error) {
    Fields fields = {.object = config, .file = file, .error = error};
    const json_t *names = field_find(&fields, "id2label");
    *classes = (Names){0};
    if (!names)
        TRY(score_head_name_classes(field_integer(&fields, "num_labels", 2, 1, MAX_HEADS), pool,
                                    classes, error));
    for (int32_t id = 0; names && (id == 0 || (size_t)id < json_object_size(names)); id++) {
        const char *name = json_text(names, class_key(id).text);
        if (name)
            ARRAY_PUSH(pool, classes, pool_copy_text(pool, name));
        else
            field_refuse(&fields, "id2label", "must give a name to each class from \"0\" on");
    }
    const char *single = "single_label_classification";
    if (classes->count > 1 && strcmp(field_text(&fields, "problem_type", single), single) != 0)
        field_refuse(&fields, "problem_type", "only %s is supported", single);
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

static json_t *id_or_null(int32_t id) {
    return id >= 0 ? json_integer(id) : json_null();
}

Status score_head_set_padding(json_t *config, int32_t token, Error *error) {
    int32_t first = json_id(json_object_get(config, PADDING_FIELD));
    TRY(json_put(config, FIRST_PADDING_FIELD, id_or_null(first), error));
    return json_put(config, PADDING_FIELD, id_or_null(token), error);
}

Status score_head_restore_padding(json_t *config, int32_t *token, Error *error) {
    const json_t *first = json_object_get(config, FIRST_PADDING_FIELD);
    *token = json_id(json_object_get(config, PADDING_FIELD));
    return first ? json_put(config, PADDING_FIELD, id_or_null(json_id(first)), error) : STATUS_OK;
}

// A wrapper's published config has no padding token that an argument could replace.
static json_t *fields_for_adapter(const json_t *config) {
    static const char *const names[] = {"id2label", "label2id"};
    json_t *fields = json_object();
    for (int32_t i = 0; i < COUNT_OF(names); i++)
        fields = json_with_member(fields, names[i], json_incref(json_object_get(config, names[i])));
    json_t *padding = json_incref(json_object_get(config, PADDING_FIELD));
    if (json_object_get(config, "text_config"))
        return json_with_member(fields, "text_config", json_pack("{so}", PADDING_FIELD, padding));
    return json_with_member(fields, PADDING_FIELD, padding);
}

Status score_head_export_config(const char *folder, bool adapter, Error *error) {
    char path[PATH_MAX];
    json_t *config = NULL;
    TRY(path_join(path, folder, CONFIG_FILE, error));
    TRY(json_read_object(path, TOKENIZER_FILE_LIMIT, &config, error));
    json_object_del(config, FIRST_PADDING_FIELD);
    json_t *kept = adapter ? fields_for_adapter(config) : json_incref(config);
    Status status = json_write_into(folder, adapter ? SCORE_CONFIG_FILE : CONFIG_FILE, kept, error);
    json_decref(kept);
    json_decref(config);
    if (status == STATUS_OK && adapter && unlink(path) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s", path);
    return status;
}
