// Reads and checks the kinds of field that several families have.
#include "model/config.h"

#include <float.h>

int32_t config_count(Config *config, const char *name, int32_t fallback, int32_t most) {
    return (int32_t)field_integer(&config->fields, name, fallback, 1, most);
}

float config_dropout(Config *config, const char *name, double fallback) {
    float rate = (float)field_real(&config->fields, name, fallback, 0, 1);
    if (rate >= 1)
        field_refuse(&config->fields, name, "a dropout rate must be less than 1");
    return config->dropout < 0 ? rate : config->dropout;
}

float config_epsilon(Config *config, const char *name, double fallback) {
    return (float)field_real(&config->fields, name, fallback, FLT_MIN, 1);
}

float config_deviation(Config *config) {
    return (float)field_real(&config->fields, "initializer_range", 0.02, 0, 100);
}

bool config_is_null(const Config *config, const char *name) {
    return json_is_null(json_object_get(config->fields.object, name));
}

// transformers takes null for false, whatever the default.
bool config_flag(Config *config, const char *name, bool fallback) {
    return field_flag(&config->fields, name, fallback && !config_is_null(config, name));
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
    return id >= 0 && id < config->facts->vocabulary ? (int32_t)id : NONE;
}

void config_tokens(Config *config, int32_t bos_fallback, int32_t eos_fallback) {
    config->facts->bos_token = config_token(config, "bos_token_id", bos_fallback);
    config->facts->eos_token = config_token(config, "eos_token_id", eos_fallback);
}

static bool is_unset(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_object(value) && json_object_size(value) == 0);
}

void config_forbid(Config *config, const char *name, const char *feature) {
    if (!is_unset(field_find(&config->fields, name)))
        field_refuse(&config->fields, name, "%s not supported", feature);
}

// The field that holds RoPE's settings. The older wins, as in transformers.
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
    const json_t *object = field_find(top, holder);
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
    if (field_find(&settings, "full_attention") || field_find(&settings, "sliding_attention"))
        field_refuse(top, holder, "RoPE that differs between layers is not supported");
    const char *length = "original_max_position_embeddings";
    if (rope.factor > 0 && field_find(top, length) &&
        !json_equal(field_find(top, length), field_find(&settings, length)))
        field_refuse(top, length, "\"%s\" gives another value", holder);
    return rope;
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
