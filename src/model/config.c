// Reads and checks the kinds of field that several families have.
#include "model/config.h"

#include "base/size.h"
#include "base/spelling.h"
#include "base/text.h"

#include <float.h>

const json_t *config_find(Config *config, const char *name) {
    bool is_new = true;
    for (int32_t i = 0; i < config->name_count; i++)
        is_new &= strcmp(name, config->names[i]) != 0;
    if (is_new && config->name_count < COUNT_OF(config->names))
        config->names[config->name_count++] = name;
    return field_find(&config->fields, name);
}

void config_ignore(Config *config, const char *name) {
    int32_t count = 0;
    while (config->ignored[count] && strcmp(config->ignored[count], name) != 0)
        count++;
    if (count + 1 < COUNT_OF(config->ignored))
        config->ignored[count] = name;
}

bool config_ignores(const Config *config, const char *name) {
    return text_is_among(name, config->ignored);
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

double config_real(Config *config, const char *name, double fallback, double low, double high) {
    if (takes_default(config, name))
        config_settle(config, name, json_real(fallback));
    return field_real(&config->fields, name, fallback, low, high);
}

float config_dropout(Config *config, const char *name, double fallback) {
    float rate = (float)config_real(config, name, fallback, 0, 1);
    if (rate >= 1)
        field_refuse(&config->fields, name, "a dropout rate must be less than 1");
    if (config->dropout < 0)
        return rate;
    if (config->settled)
        config_settle(config, name, json_real(config->dropout));
    return (float)config->dropout;
}

float config_epsilon(Config *config, const char *name, double fallback) {
    return (float)config_real(config, name, fallback, FLT_MIN, 1);
}

float config_init_std(Config *config) {
    return (float)config_real(config, "initializer_range", 0.02, 0, 100);
}

double config_factor(Config *config, const char *name, double fallback) {
    return config_real(config, name, fallback, 1e-9, 1e9);
}

float config_cap(Config *config, const char *name, double fallback) {
    bool is_none = !config_find(config, name) && (fallback == 0 || config_is_null(config, name));
    return is_none ? 0 : (float)config_factor(config, name, fallback);
}

const char *config_text(Config *config, const char *name, const char *fallback) {
    if (takes_default(config, name))
        config_settle(config, name, json_string(fallback));
    return field_text(&config->fields, name, fallback);
}

ActivationKind config_activation(Config *config, const char *name, const char *fallback) {
    static const struct {
        const char *name;
        ActivationKind kind;
    } known[] = {
        {"gelu_new", ACTIVATION_GELU_TANH},
        {"gelu_pytorch_tanh", ACTIVATION_GELU_TANH},
        {"gelu_fast", ACTIVATION_GELU_TANH},
        {"gelu", ACTIVATION_GELU_ERF},
        {"gelu_python", ACTIVATION_GELU_ERF},
        {"relu", ACTIVATION_RELU},
        {"silu", ACTIVATION_SILU},
        {"swish", ACTIVATION_SILU},
    };
    const char *text = config_text(config, name, fallback);
    for (int32_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(text, known[i].name) == 0)
            return known[i].kind;
    field_refuse(&config->fields, name,
                 "the supported activations are gelu_new, gelu, relu and silu" OTHER_MODELS);
    return ACTIVATION_SILU;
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

bool config_is_unset(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_object(value) && json_object_size(value) == 0);
}

void config_forbid(Config *config, const char *name, const char *feature) {
    if (!config_is_unset(config_find(config, name)))
        field_refuse(&config->fields, name, "%s not supported" OTHER_MODELS, feature);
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

void config_refuse_near_misses(const Config *config, Fields *fields, const char *const *names,
                               int32_t count) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach((json_t *)fields->object, key, value) {
        Hint hint = {.typed = key};
        bool known = config_ignores(config, key);
        for (int32_t i = 0; i < count; i++) {
            known |= strcmp(key, names[i]) == 0;
            hint_offer(&hint, names[i]);
        }
        if (!known && hint.nearest && is_near_miss(fields->object, &hint))
            field_refuse(fields, key, "there is no such field; write \"%s\", or remove it",
                         hint.nearest);
    }
}
