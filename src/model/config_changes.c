// Parses each change, puts it in the config, and then checks that the family took it as it was
// meant.
#include "model/config_changes.h"

#include "base/size.h"
#include "base/spelling.h"
#include "base/text.h"
#include "model/wrapper.h"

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
    static const char *const names[] = {"max_position_embeddings",
                                        "rope_theta",
                                        "rope_scaling",
                                        "rope_parameters",
                                        "rope_local_base_freq",
                                        "rotary_emb_base",
                                        NULL};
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
static Status prepare_rope(json_t *config, const RopeRules *rules, const char *name, Error *error) {
    if (strcmp(name, "rope_parameters") == 0 &&
        json_object_size(json_object_get(config, "rope_scaling")) > 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the config's \"rope_scaling\" overrules it; set that, or rope_theta");
    if (strcmp(name, "rope_parameters") == 0)
        return rope_spell_out(config, rules, error);
    if (!rope_is_older_field(rules, name))
        return STATUS_OK;
    TRY(rope_respell(config, rules, error));
    bool is_newer = rules->usual && json_object_size(json_object_get(config, "rope_scaling")) == 0;
    if (json_is_object(json_object_get(config, "rope_parameters")) || is_newer)
        return FAIL(error, STATUS_BAD_INPUT,
                    "this model's RoPE is in \"rope_parameters\"; set that, or a part of it");
    if (!json_object_get(config, "rope_scaling"))
        TRY(json_put(config, "rope_scaling", json_null(), error));
    return json_put(config, "rope_parameters", json_null(), error);
}

static bool repeats_every(const json_t *list, size_t period) {
    bool repeats = true;
    for (size_t i = period; i < json_array_size(list); i++)
        repeats &= json_equal(json_array_get(list, i), json_array_get(list, i - period));
    return repeats;
}

// transformers lists each layer in a config even where they follow a pattern. A list is cut, or
// continued if its pattern shows at least twice.
static Status fit_list(json_t *config, const char *name, Error *error) {
    json_t *list = json_object_get(config, name);
    int32_t layers = json_id(json_object_get(config, "num_hidden_layers"));
    size_t size = json_array_size(list), period = 1;
    if (size == 0 || size > MAX_LAYERS || layers <= 0 || layers > MAX_LAYERS)
        return STATUS_OK;
    while (!repeats_every(list, period))
        period++;
    if ((size_t)layers > size && period > 1 && 2 * period > size)
        return STATUS_OK;
    json_t *fitted = json_array();
    for (size_t layer = 0; layer < (size_t)layers; layer++)
        fitted = json_with_item(fitted, json_incref(json_array_get(list, layer % period)));
    return json_put(config, name, fitted, error);
}

static Status apply(Source *source, const char *change, Error *error) {
    FieldName name = first_name(change);
    const Family *family = NULL;
    if (family_find(source, &family, IGNORED_ERROR) == STATUS_OK) // a change may yet set the type
        TRY(prepare_rope(source->config, &family->rope, name.text, error));
    if (wrapper_of(source->config) && strcmp(name.text, "text_config") == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "name the language model's fields without \"text_config.\"");
    TRY(put(source->config, change, error));
    if (strcmp(name.text, "num_hidden_layers") != 0)
        return STATUS_OK;
    TRY(fit_list(source->config, "layer_types", error));
    return fit_list(source->config, "no_rope_layers", error);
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
    FieldName whole;
    snprintf(whole.text, sizeof whole.text, "%.*s", (int)strcspn(change, "="), change);
    if (config_ignores(read, whole.text))
        return FAIL(error, STATUS_BAD_INPUT,
                    "it has no effect in this model, or another field overrules it");
    TRY(check_known(read, original, name.text, error));
    if (text_starts_with(name.text, "rope_"))
        TRY(rope_check_used(json_object_get(read->fields.object, name.text), error));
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
        TRY(blame(changes.items[index], apply(source, changes.items[index], error), error));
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
