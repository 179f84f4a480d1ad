// Parses each change, puts it in the config, and then checks that the family took it as it was
// meant.
#include "model/config_changes.h"

#include "base/size.h"
#include "base/spelling.h"
#include "base/text.h"
#include "model/family.h"

#include <stdio.h>
#include <strings.h>

typedef struct {
    char text[128];
} FieldName;

// The first part of a dotted name.
static FieldName first_name(const char *change) {
    FieldName name;
    snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(change, ".="), change);
    return name;
}

bool config_changes_name_one_field(const char *first, const char *second) {
    return strncmp(first, second, strcspn(first, "=") + 1) == 0;
}

bool config_change_is_of_length(const char *change) {
    static const char *const names[] = {"max_position_embeddings", "rope_theta", "rope_scaling",
                                        "rope_parameters", NULL};
    return text_is_among(first_name(change).text, names);
}

// Python's True, False and None are taken too.
static Status parse_value(const char *text, json_t **value, Error *error) {
    Status status = json_parse(text, (int64_t)strlen(text), "its value", 0, value, error);
    if (status != STATUS_BAD_INPUT || strchr("{[\"", *text))
        return status;
    *value = strcasecmp(text, "true") == 0    ? json_true()
             : strcasecmp(text, "false") == 0 ? json_false()
             : strcasecmp(text, "none") == 0  ? json_null()
                                              : json_path(text);
    return *value ? STATUS_OK : FAIL_NO_MEMORY(error);
}

static Status put(json_t *object, const char *change, Error *error) {
    size_t length = strcspn(change, ".=");
    FieldName name = first_name(change);
    if (length == 0 || !strchr(change, '=') || !strchr(change, '=')[1] ||
        text_valid_size(name.text, strlen(name.text)) != length)
        return FAIL(error, STATUS_BAD_INPUT, "write FIELD=VALUE, as in num_hidden_layers=8");
    if (change[length] == '=') {
        json_t *value = NULL;
        TRY(parse_value(change + length + 1, &value, error));
        return json_put(object, name.text, value, error);
    }
    const json_t *inner = json_object_get(object, name.text);
    if (inner && !json_is_null(inner) && !json_is_object(inner))
        return FAIL(error, STATUS_BAD_INPUT, "\"%s\" is no object", name.text);
    if (!json_is_object(inner))
        TRY(json_put(object, name.text, json_object(), error));
    return put(json_object_get(object, name.text), change + length + 1, error);
}

// In the newer spelling, rope_parameters would overrule these. A field that goes is left as null,
// since the run's config is later laid over the file's.
static Status prepare_rope(json_t *config, const char *name, Error *error) {
    if (strcmp(name, "rope_parameters") == 0 &&
        json_object_size(json_object_get(config, "rope_scaling")) > 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the config's \"rope_scaling\" overrules it; set that, or rope_theta");
    if (strcmp(name, "rope_theta") != 0 && strcmp(name, "rope_scaling") != 0)
        return STATUS_OK;
    TRY(config_respell_rope(config, error));
    if (!json_object_get(config, "rope_scaling"))
        TRY(json_put(config, "rope_scaling", json_null(), error));
    return json_put(config, "rope_parameters", json_null(), error);
}

// transformers lists the layers' types in a config even where all are alike.
static Status fit_layer_types(json_t *config, Error *error) {
    json_t *types = json_object_get(config, "layer_types");
    json_t *first = json_array_get(types, 0);
    int32_t layers = json_id(json_object_get(config, "num_hidden_layers"));
    bool alike = first && layers > 0 && layers <= MAX_LAYERS;
    for (size_t layer = 1; layer < json_array_size(types); layer++)
        alike &= json_equal(first, json_array_get(types, layer));
    if (!alike)
        return STATUS_OK;
    json_t *fitted = json_array();
    for (int32_t layer = 0; layer < layers; layer++)
        fitted = json_with_item(fitted, json_incref(first));
    return json_put(config, "layer_types", fitted, error);
}

static Status apply(json_t *config, const char *change, Error *error) {
    FieldName name = first_name(change);
    TRY(prepare_rope(config, name.text, error));
    TRY(put(config, change, error));
    return strcmp(name.text, "num_hidden_layers") == 0 ? fit_layer_types(config, error) : STATUS_OK;
}

static Status check_known(const Config *read, const json_t *original, const char *name,
                          Error *error) {
    Hint hint = {.typed = name};
    bool known = json_object_get(original, name) != NULL;
    for (int32_t index = 0; index < read->name_count; index++) {
        known |= strcmp(name, read->names[index]) == 0;
        hint_offer(&hint, read->names[index]);
    }
    if (known)
        return STATUS_OK;
    const char *meant = hint_near_miss(&hint);
    return FAIL(error, STATUS_BAD_INPUT, "a %s model has no such field%s%s%s",
                json_text(read->fields.object, "model_type"), meant ? "; did you mean " : "",
                meant ? meant : "", meant ? "?" : "");
}

// The reader of RoPE passes over a setting that its type does not use.
static Status check_rope(json_t *settings, Error *error) {
    static const char *const usual[] = {"rope_type", "type", "rope_theta", NULL};
    static const char *const scaled[] = {"factor", "low_freq_factor", "high_freq_factor",
                                         "original_max_position_embeddings", NULL};
    const char *type =
        json_text(settings, json_object_get(settings, "rope_type") ? "rope_type" : "type");
    bool scales = type && strcmp(type, "default") != 0;
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at)) {
        const char *key = json_object_iter_key(at);
        if (!text_is_among(key, usual) && !(scales && text_is_among(key, scaled)))
            return FAIL(error, STATUS_BAD_INPUT, "RoPE of the type \"%s\" has no \"%s\"",
                        scales ? type : "default", key);
    }
    return STATUS_OK;
}

static bool is_kept(const json_t *asked, const json_t *settled, const char *change) {
    FieldName name = first_name(change);
    const json_t *value = json_object_get(asked, name.text);
    return json_is_null(value) || json_equal(value, json_object_get(settled, name.text));
}

Status config_changes_check_tokens(const Source *source, const json_t *settled, Names changes,
                                   Error *error) {
    for (int32_t index = 0; index < changes.count; index++)
        if (text_ends_with(first_name(changes.items[index]).text, "_token_id") &&
            !is_kept(source->config, settled, changes.items[index]))
            return FAIL(error, STATUS_BAD_INPUT,
                        "--set %s: the tokenizer's own token overrules it; leave it out, or for "
                        "the end token give --end-token",
                        changes.items[index]);
    return STATUS_OK;
}

static Status check_taken(const Config *read, const json_t *original, const char *change,
                          Error *error) {
    FieldName name = first_name(change);
    TRY(check_known(read, original, name.text, error));
    if (text_starts_with(name.text, "rope_"))
        TRY(check_rope(json_object_get(read->fields.object, name.text), error));
    if (is_kept(read->fields.object, read->settled, change))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT, "another field of %s overrules it; set that one",
                read->fields.file);
}

static Status blame(const char *change, Status status, Error *error) {
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "--set %s", change);
    return status;
}

static Status apply_all(Source *source, const json_t *original, Names changes, Config *read,
                        Error *error) {
    for (int32_t index = 0; index < changes.count; index++)
        TRY(blame(changes.items[index], apply(source->config, changes.items[index], error), error));
    read->settled = json_deep_copy(source->config);
    Status status = read->settled ? model_read_config(source, read, error) : FAIL_NO_MEMORY(error);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "with --set");
    TRY(status);
    for (int32_t index = 0; index < changes.count; index++)
        TRY(blame(changes.items[index], check_taken(read, original, changes.items[index], error),
                  error));
    return STATUS_OK;
}

Status config_changes_apply(Source *source, Names changes, Error *error) {
    if (changes.count == 0)
        return STATUS_OK;
    ModelFacts facts;
    Config read = {{source->config, source->config_name, .error = error},
                   DROPOUT_FROM_CONFIG,
                   .facts = &facts};
    json_t *original = json_deep_copy(source->config);
    Status status =
        original ? apply_all(source, original, changes, &read, error) : FAIL_NO_MEMORY(error);
    json_decref(read.settled);
    json_decref(original);
    return status;
}
