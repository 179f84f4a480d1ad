// Reads and checks the kinds of field that several families have.
#include "model/config.h"

#include "base/size.h"
#include "base/spelling.h"
#include "base/text.h"

#include <float.h>

const json_t *config_find(Config *config, const char *name) {
    if (config->name_count < COUNT_OF(config->names))
        config->names[config->name_count++] = name;
    return field_find(&config->fields, name);
}

void config_settle(Config *config, const char *name, json_t *value) {
    if (!config->settled || config->fields.status != STATUS_OK)
        json_decref(value);
    else if (json_object_set_new(config->settled, name, value) != 0)
        config->fields.status = FAIL_NO_MEMORY(config->fields.error);
}

static bool takes_default(Config *config, const char *name) {
    return !config_find(config, name) && config->settled;
}

int32_t config_integer(Config *config, const char *name, int32_t fallback, int32_t least,
                       int32_t most) {
    if (takes_default(config, name))
        config_settle(config, name, json_integer(fallback));
    return (int32_t)field_integer(&config->fields, name, fallback, least, most);
}

int32_t config_count(Config *config, const char *name, int32_t fallback, int32_t most) {
    return config_integer(config, name, fallback, 1, most);
}

static float read_real(Config *config, const char *name, double fallback, double low, double high) {
    if (takes_default(config, name))
        config_settle(config, name, json_real(fallback));
    return (float)field_real(&config->fields, name, fallback, low, high);
}

float config_dropout(Config *config, const char *name, double fallback) {
    float rate = read_real(config, name, fallback, 0, 1);
    if (rate >= 1)
        field_refuse(&config->fields, name, "a dropout rate must be less than 1");
    if (config->dropout < 0)
        return rate;
    if (config->settled)
        config_settle(config, name, json_real(config->dropout));
    return (float)config->dropout;
}

float config_epsilon(Config *config, const char *name, double fallback) {
    return read_real(config, name, fallback, FLT_MIN, 1);
}

float config_init_std(Config *config) {
    return read_real(config, "initializer_range", 0.02, 0, 100);
}

const char *config_text(Config *config, const char *name, const char *fallback) {
    if (takes_default(config, name))
        config_settle(config, name, json_string(fallback));
    return field_text(&config->fields, name, fallback);
}

bool config_is_null(const Config *config, const char *name) {
    return json_is_null(json_object_get(config->fields.object, name));
}

// transformers takes null for false, whatever the default.
bool config_flag(Config *config, const char *name, bool fallback) {
    bool flag = field_flag(&config->fields, name, fallback && !config_is_null(config, name));
    if (takes_default(config, name))
        config_settle(config, name, json_boolean(flag));
    return flag;
}

// Small test models often keep an id from a larger vocabulary, so that is not an error.
int32_t config_token(Config *config, const char *name, int32_t fallback) {
    const json_t *value = json_object_get(config->fields.object, name);
    int64_t id = value ? NONE : fallback;
    if (json_is_array(value))
        value = json_array_get(value, 0);
    if (json_is_integer(value))
        id = json_integer_value(value);
    else if (value && !json_is_null(value))
        field_refuse(&config->fields, name, "must be a token's id, a list of them, or null");
    bool exists = id >= 0 && id < config->facts->vocabulary;
    if (takes_default(config, name) || (id >= 0 && !exists))
        config_settle(config, name, exists ? json_integer(id) : json_null());
    return exists ? (int32_t)id : NONE;
}

void config_tokens(Config *config, int32_t bos_fallback, int32_t eos_fallback) {
    config_token(config, "bos_token_id", bos_fallback);
    config->facts->eos_token = config_token(config, "eos_token_id", eos_fallback);
}

static bool is_unset(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_object(value) && json_object_size(value) == 0);
}

void config_forbid(Config *config, const char *name, const char *feature) {
    if (!is_unset(config_find(config, name)))
        field_refuse(&config->fields, name, "%s not supported", feature);
}

// Names the field that holds RoPE's settings. The older wins, as in transformers.
static const char *rope_field(const json_t *config) {
    return is_unset(json_object_get(config, "rope_scaling")) ? "rope_parameters" : "rope_scaling";
}

static const char *rope_type_field(const json_t *settings) {
    return json_object_get(settings, "rope_type") ? "rope_type" : "type";
}

static void forbid_partial_rotation(Fields *fields) {
    if (field_real(fields, "partial_rotary_factor", 1, 0, 1) != 1)
        field_refuse(fields, "partial_rotary_factor", "rotating part of a head is not supported");
}

// All four fields are required: a fallback of 0 is out of range.
static void read_llama3_scaling(Fields *settings, Rope *rope) {
    rope->factor = (float)field_real(settings, "factor", 0, 1, 1e9);
    rope->low_frequency_factor = (float)field_real(settings, "low_freq_factor", 0, 1e-9, 1e9);
    rope->high_frequency_factor = (float)field_real(settings, "high_freq_factor", 0, 1e-9, 1e9);
    rope->original_length =
        (float)field_integer(settings, "original_max_position_embeddings", 0, 1, MAX_POSITIONS);
    if (rope->high_frequency_factor <= rope->low_frequency_factor)
        field_refuse(settings, "high_freq_factor", "must be greater than low_freq_factor");
}

Rope config_rope(Config *config) {
    Fields *top = &config->fields;
    const char *holder = rope_field(top->object);
    const json_t *newer = config_find(config, "rope_parameters");
    const json_t *older = config_find(config, "rope_scaling");
    const json_t *object = is_unset(older) ? newer : older;
    if (object && !json_is_object(object))
        field_refuse(top, holder, "must be an object or null");
    forbid_partial_rotation(top);
    double theta = field_real(top, "rope_theta", 10000, 1, 1e30);

    Fields settings = {object, top->file, holder, top->status, top->error};
    Rope rope = {.theta = (float)field_real(&settings, "rope_theta", theta, 1, 1e30)};
    forbid_partial_rotation(&settings);
    const char *type = field_text(&settings, rope_type_field(object), "default");
    if (strcmp(type, "llama3") == 0)
        read_llama3_scaling(&settings, &rope);
    else if (strcmp(type, "default") != 0)
        field_refuse(&settings, rope_type_field(object),
                     "only the RoPE types \"default\" and \"llama3\" are supported");
    top->status = settings.status;
    if (takes_default(config, "rope_theta") && !field_find(&settings, "rope_theta"))
        config_settle(config, "rope_theta", json_real(theta));
    if (field_find(&settings, "full_attention") || field_find(&settings, "sliding_attention"))
        field_refuse(top, holder, "RoPE that differs between layers is not supported");
    const char *length = "original_max_position_embeddings";
    if (rope.factor > 0 && field_find(top, length) &&
        !json_equal(field_find(top, length), field_find(&settings, length)))
        field_refuse(top, length, "\"%s\" gives another value", holder);
    return rope;
}

// For example, "rms_norm_eps" abbreviates the last word of "rms_norm_epsilon".
static bool abbreviates_last_word(const char *brief, const char *whole) {
    return strchr(brief, '_') && text_starts_with(whole, brief) &&
           !strchr(whole + strlen(brief), '_');
}

// Published configs name other tokens too, such as cls_token_id beside eos_token_id.
static bool is_near_miss(const json_t *object, const Hint *hint) {
    const json_t *meant = json_object_get(object, hint->nearest);
    if (json_equal(meant, json_object_get(object, hint->typed)) ||
        text_ends_with(hint->typed, "_token_ids"))
        return false;
    if (text_ends_with(hint->typed, "_token_id"))
        return !meant && hint->distance <= 1;
    if (!meant && (abbreviates_last_word(hint->typed, hint->nearest) ||
                   abbreviates_last_word(hint->nearest, hint->typed)))
        return true;
    // A hint also comes close for a mere part of a name, such as "dropout".
    size_t typed = strlen(hint->typed), nearest = strlen(hint->nearest);
    return hint->distance <= (nearest < 12 ? 1 : 2) && typed + 2 >= nearest;
}

static void refuse_near_misses(Fields *fields, const char *const *names, int32_t count) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach((json_t *)fields->object, key, value) {
        Hint hint = {.typed = key};
        bool known = false;
        for (int32_t i = 0; i < count; i++) {
            known |= strcmp(key, names[i]) == 0;
            hint_offer(&hint, names[i]);
        }
        if (!known && hint.nearest && is_near_miss(fields->object, &hint))
            field_refuse(fields, key, "there is no such field; write \"%s\", or remove it",
                         hint.nearest);
    }
}

void config_check_spelling(Config *config) {
    static const char *const rope_names[] = {"rope_theta", "rope_type", "type"};
    Fields *top = &config->fields;
    refuse_near_misses(top, config->names, config->name_count);
    const char *holder = rope_field(top->object);
    Fields rope = {field_find(top, holder), top->file, holder, top->status, top->error};
    refuse_near_misses(&rope, rope_names, COUNT_OF(rope_names));
    top->status = rope.status;
}

Status config_respell_rope(json_t *config, Error *error) {
    json_t *settings = json_incref(json_object_get(config, rope_field(config)));
    json_t *theta = json_object_get(settings, "rope_theta");
    const char *type = json_string_value(json_object_get(settings, rope_type_field(settings)));
    json_object_del(config, "rope_parameters");
    json_object_del(config, "rope_scaling");
    bool failed = json_is_number(theta) && json_object_set(config, "rope_theta", theta) != 0;
    json_object_del(settings, "rope_theta");
    if (type && strcmp(type, "default") != 0)
        failed |= json_object_set(config, "rope_scaling", settings) != 0;
    json_decref(settings);
    return failed ? FAIL_NO_MEMORY(error) : STATUS_OK;
}
