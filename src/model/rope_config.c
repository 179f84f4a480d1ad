// Finds one layer type's RoPE settings in either spelling, and reads each type of scaling.
#include "model/rope_config.h"

#include "base/size.h"
#include "base/text.h"

#include <math.h>

#define OLDER "rope_scaling"
#define NEWER "rope_parameters"
#define THETA "rope_theta"
#define FRACTION "partial_rotary_factor"
#define ORIGINAL "original_max_position_embeddings"

typedef struct {
    Config *config;
    const RopeRules *rules;
    Fields settings;
    int32_t head_size;
    double fraction;
    Pool *pool;
    Rope rope;
} Reading;

// The older spelling wins, as in transformers.
static const char *holder_of(const json_t *config) {
    return config_is_unset(json_object_get(config, OLDER)) ? NEWER : OLDER;
}

static const char *type_field(const json_t *settings) {
    return json_object_get(settings, "rope_type") ? "rope_type" : "type";
}

static const char *type_of(const json_t *settings) {
    const char *type = json_text(settings, type_field(settings));
    return type ? type : "default";
}

static const char *theta_field(const RopeRules *rules) {
    return rules->theta_field ? rules->theta_field : THETA;
}

static const char *fraction_field(const RopeRules *rules) {
    return rules->fraction_field ? rules->fraction_field : FRACTION;
}

// A fallback of 0 is out of range, which makes the field required.
static double read_factor(Reading *reading, double fallback) {
    return field_real(&reading->settings, "factor", fallback, 1, 1e9);
}

static double read_positive(Reading *reading, const char *name, double fallback) {
    return field_real(&reading->settings, name, fallback, 1e-9, 1e9);
}

// transformers prefers the config's own field, unless it has settings for each type of layer.
static double read_original_length(Reading *reading) {
    Config *config = reading->config;
    Fields *top = &config->fields;
    int64_t length = reading->rules->longrope_length;
    if (length > 0) {
        length = config_count(config, ORIGINAL, (int32_t)length, MAX_SIZE);
        config_ignore(config, OLDER "." ORIGINAL);
        config_ignore(config, NEWER "." ORIGINAL);
    } else {
        int64_t own =
            reading->rules->sliding_theta > 0 ? 0 : json_id(config_find(config, ORIGINAL));
        length = field_integer(&reading->settings, ORIGINAL,
                               own > 0 ? own : config->facts->max_positions, 1, MAX_SIZE);
        if (own > 0 && own != length)
            field_refuse(top, ORIGINAL, "\"%s\" gives another value", reading->settings.parent);
    }
    reading->rope.original_length = (float)length;
    return (double)length;
}

static void read_linear(Reading *reading) {
    reading->rope.kind = ROPE_LINEAR;
    reading->rope.factor = (float)read_factor(reading, 0);
}

// The frequencies are those of the whole head, and only the first pairs turn.
static void read_proportional(Reading *reading) {
    reading->rope.kind = ROPE_LINEAR;
    reading->rope.factor = (float)read_factor(reading, 1);
    reading->rope.still_pairs =
        reading->head_size / 2 - (int32_t)(reading->fraction * reading->head_size / 2);
}

static void read_llama3(Reading *reading) {
    Rope *rope = &reading->rope;
    rope->factor = (float)read_factor(reading, 0);
    rope->low = (float)read_positive(reading, "low_freq_factor", 0);
    rope->high = (float)read_positive(reading, "high_freq_factor", 0);
    read_original_length(reading);
    if (rope->high <= rope->low)
        field_refuse(&reading->settings, "high_freq_factor",
                     "must be greater than low_freq_factor");
}

// Gives the pair that turns so many times within the original length. 0 turns are the default.
static double pair_that_turns(Reading *reading, const char *name, double fallback) {
    double turns = field_real(&reading->settings, name, 0, 0, 1e9);
    int32_t size = reading->head_size - reading->rope.unrotated;
    return size * log(reading->rope.original_length / ((turns > 0 ? turns : fallback) * 2 * M_PI)) /
           (2 * log((double)reading->rope.theta));
}

static void read_yarn(Reading *reading) {
    Rope *rope = &reading->rope;
    Fields *settings = &reading->settings;
    double implied = (double)reading->config->facts->max_positions / read_original_length(reading);
    double factor = read_factor(reading, json_object_get(settings->object, "factor") ? implied : 0);
    double low = pair_that_turns(reading, "beta_fast", 32);
    double high = pair_that_turns(reading, "beta_slow", 1);
    // transformers does not look for "truncate" in a layer type's settings.
    if (reading->rules->sliding_theta > 0 || field_flag(settings, "truncate", true)) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, reading->head_size - rope->unrotated - 1);
    double upper = field_real(settings, "mscale", 0, 0, 1e3);
    double lower = field_real(settings, "mscale_all_dim", 0, 0, 1e3);
    double growth = 0.1 * log(factor);
    double amplitude =
        upper > 0 && lower > 0 ? (1 + upper * growth) / (1 + lower * growth) : 1 + growth;
    rope->kind = ROPE_YARN;
    rope->factor = (float)factor;
    rope->low = (float)low;
    rope->high = (float)(low == high ? high + 0.001 : high);
    rope->amplitude = (float)read_positive(reading, "attention_factor", amplitude);
    if (rope->theta == 1)
        field_refuse(settings, THETA, "YaRN needs more than 1");
}

static void read_longrope(Reading *reading) {
    static const char *const lists[] = {"short_factor", "long_factor"};
    int32_t pairs = (reading->head_size - reading->rope.unrotated) / 2;
    float *divisors = POOL_NEW(reading->pool, float, 2 * (int64_t)pairs);
    for (int32_t i = 0; divisors && i < 2 * pairs; i++) {
        const json_t *list = field_find(&reading->settings, lists[i / pairs]);
        double divisor = json_number_value(json_array_get(list, (size_t)(i % pairs)));
        if (json_array_size(list) != (size_t)pairs || divisor < 1e-9 || divisor > 1e9)
            field_refuse(&reading->settings, lists[i / pairs], "must list %d positive numbers",
                         pairs);
        divisors[i] = (float)fmin(fmax(divisor, 1e-9), 1e9);
    }
    double original = read_original_length(reading);
    double implied = (double)reading->config->facts->max_positions / original;
    double factor = read_positive(reading, "factor", implied);
    double amplitude = factor > 1 ? sqrt(1 + log(factor) / log(original)) : 1;
    reading->rope.kind = ROPE_LONG;
    reading->rope.divisors = divisors;
    reading->rope.amplitude = (float)read_positive(reading, "attention_factor", amplitude);
}

typedef struct {
    const char *name;
    void (*read)(Reading *reading); // or NULL
    const char *settings[9];        // beside those that all types have
} RopeType;

static const RopeType types[] = {
    {"default", NULL, {NULL}},
    {"linear", read_linear, {"factor"}},
    {"proportional", read_proportional, {"factor"}},
    {"llama3", read_llama3, {"factor", "low_freq_factor", "high_freq_factor", ORIGINAL}},
    {"yarn",
     read_yarn,
     {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
      "truncate", ORIGINAL}},
    {"longrope",
     read_longrope,
     {"factor", "attention_factor", "short_factor", "long_factor", ORIGINAL}},
};

// Phi-3's first configs called longrope "su", and then "yarn".
static const RopeType *find_type(const char *name, bool only_longrope) {
    if (only_longrope && (strcmp(name, "su") == 0 || strcmp(name, "yarn") == 0))
        name = "longrope";
    for (const RopeType *type = types; type < types + COUNT_OF(types); type++)
        if (strcmp(name, type->name) == 0)
            return !only_longrope || !type->read || type->read == read_longrope ? type : NULL;
    return NULL;
}

static void read_fraction(Reading *reading, bool is_proportional) {
    const RopeRules *rules = reading->rules;
    const char *name = fraction_field(rules);
    Fields *fields = &reading->config->fields;
    config_find(reading->config, name);
    if (field_find(&reading->settings, FRACTION)) {
        fields = &reading->settings;
        name = FRACTION;
    }
    bool is_whole = rules->fraction == 0 || config_is_null(reading->config, name);
    reading->fraction = field_real(fields, name, is_whole ? 1 : rules->fraction, 0, 1);
    int32_t rotated = (int32_t)(reading->head_size * reading->fraction);
    if (is_proportional)
        return;
    if (rules->fraction == 0 && reading->fraction != 1)
        field_refuse(fields, name,
                     "rotating part of a head is not supported in this family" OTHER_MODELS);
    else if (rotated == 0 || rotated % 2 != 0)
        field_refuse(fields, name, "must leave an even number of a head's %d elements to rotate",
                     reading->head_size);
    else
        reading->rope.unrotated = reading->head_size - rotated;
}

// A "rope_theta" that is overruled is settled too, so that no other reader is misled by it.
static void read_theta(Reading *reading, bool sliding) {
    Config *config = reading->config;
    const RopeRules *rules = reading->rules;
    const char *name = sliding ? rules->sliding_theta_field : theta_field(rules);
    bool is_given = name && config_find(config, name);
    double theta = sliding ? rules->sliding_theta : rules->theta;
    theta = is_given ? field_real(&config->fields, name, theta, 1, 1e30) : theta;
    theta = field_real(&reading->settings, THETA, theta, 1, 1e30);
    reading->rope.theta = (float)theta;
    if (name && !is_given && !field_find(&reading->settings, THETA))
        config_settle(config, name, json_real(theta));
    const json_t *common = sliding ? NULL : field_find(&config->fields, THETA);
    if (common && json_number_value(common) != theta)
        config_settle(config, THETA, json_real(theta));
}

// Either set of fields may be refused first, so each is given the other's status between steps.
static void share_status(Reading *reading) {
    Fields *top = &reading->config->fields, *settings = &reading->settings;
    top->status = settings->status = top->status != STATUS_OK ? top->status : settings->status;
}

static void read_settings(Reading *reading, bool sliding) {
    const RopeRules *rules = reading->rules;
    Fields *settings = &reading->settings;
    const char *field = type_field(settings->object);
    const RopeType *type =
        find_type(field_text(settings, field, "default"), rules->longrope_length);
    if (!type)
        field_refuse(settings, field,
                     "the supported RoPE types are default, %slongrope" OTHER_MODELS,
                     rules->longrope_length ? "and " : "linear, proportional, llama3, yarn and ");
    share_status(reading);
    read_theta(reading, sliding);
    share_status(reading);
    read_fraction(reading, type && type->read == read_proportional);
    share_status(reading);
    if (type && type->read && settings->status == STATUS_OK)
        type->read(reading);
    share_status(reading);
    if (rules->grows_queries)
        reading->rope.query_growth = (float)field_real(settings, "llama_4_scaling_beta", 0, 0, 1e3);
    if (reading->rope.query_growth != 0)
        read_original_length(reading);
    share_status(reading);
}

// The older spelling's scaling is that of the full layers. Gives NULL if memory runs out.
static json_t *settings_of_type(Fields *top, const RopeRules *rules, const json_t *all,
                                bool sliding) {
    const json_t *own = json_object_get(all, sliding ? SLIDING_ATTENTION : FULL_ATTENTION);
    int listed = !!json_object_get(all, FULL_ATTENTION) + !!json_object_get(all, SLIDING_ATTENTION);
    if ((size_t)listed != json_object_size(all) ||
        (own && !json_is_object(own) && !json_is_null(own)))
        field_refuse(top, NEWER,
                     "must have an object for \"" FULL_ATTENTION
                     "\" and one for \"" SLIDING_ATTENTION "\"");
    json_t *settings = json_is_object(own) ? json_deep_copy(own) : json_object();
    json_t *older = json_object_get(top->object, OLDER);
    if (sliding || config_is_unset(older))
        return settings;
    if (rules->usual)
        field_refuse(top, OLDER, "this family reads only \"" NEWER "\"");
    if (!json_object_get(older, "rope_type") && json_object_get(older, "type"))
        field_refuse(top, OLDER,
                     "transformers ignores \"type\" in this family; write \"rope_type\"");
    if (!json_is_object(older) || json_object_update(settings, older) == 0)
        return settings;
    json_decref(settings);
    return NULL;
}

static json_t *settings_of_all(Fields *top, json_t *newer) {
    json_t *older = json_object_get(top->object, OLDER);
    json_t *settings = config_is_unset(older) ? newer : older;
    if (json_object_get(settings, FULL_ATTENTION) || json_object_get(settings, SLIDING_ATTENTION))
        field_refuse(
            top, holder_of(top->object),
            "RoPE that differs between layers is not supported in this family" OTHER_MODELS);
    return settings ? json_incref(settings) : json_object();
}

// Gives NULL if memory runs out.
static json_t *usual_settings(const RopeRules *rules) {
    const char *text = rules->usual ? rules->usual : "{}";
    json_t *settings = NULL;
    json_parse(text, (int64_t)strlen(text), NEWER, 0, &settings, IGNORED_ERROR);
    return settings;
}

Rope rope_read(Config *config, const RopeRules *rules, bool sliding, int32_t head_size,
               Pool *pool) {
    Fields *top = &config->fields;
    const json_t *older = config_find(config, OLDER), *given = config_find(config, NEWER);
    const char *holder = sliding && rules->sliding_theta > 0 ? NEWER : holder_of(top->object);
    if (!config_is_unset(older) && !json_is_object(older))
        field_refuse(top, OLDER, "must be an object or null");
    if (given && !json_is_object(given) && strcmp(holder, NEWER) == 0)
        field_refuse(top, NEWER, "must be an object or null");
    json_t *newer = given ? json_incref((json_t *)given) : usual_settings(rules);
    json_t *settings = rules->sliding_theta > 0 ? settings_of_type(top, rules, newer, sliding)
                                                : settings_of_all(top, newer);
    if ((!newer || !settings) && top->status == STATUS_OK)
        top->status = FAIL_NO_MEMORY(top->error);
    Reading reading = {
        config,    rules,        {settings, top->file, holder, top->status, top->error},
        head_size, .pool = pool, .rope.interleaved = rules->interleaved};
    read_settings(&reading, sliding && rules->sliding_theta > 0);
    json_decref(settings);
    json_decref(newer);
    return reading.rope;
}

void rope_check_spelling(Config *config) {
    static const char *const names[] = {THETA, "rope_type", "type"};
    Fields *top = &config->fields;
    const char *holder = holder_of(top->object);
    const json_t *all = field_find(top, holder);
    const json_t *objects[] = {all, json_object_get(all, FULL_ATTENTION),
                               json_object_get(all, SLIDING_ATTENTION)};
    for (int32_t i = 0; i < COUNT_OF(objects); i++) {
        Fields settings = {objects[i], top->file, holder, top->status, top->error};
        config_refuse_near_misses(config, &settings, names, COUNT_OF(names));
        top->status = settings.status;
    }
}

Status rope_check_used(const json_t *settings, Error *error) {
    static const char *const common[] = {"rope_type",
                                         "type",
                                         THETA,
                                         FRACTION,
                                         "llama_4_scaling_beta",
                                         "max_position_embeddings",
                                         "mrope_section",
                                         "mrope_interleaved",
                                         NULL};
    const char *name = type_of(settings), *key = NULL;
    // Under either of its older names, longrope has this list.
    const RopeType *type = find_type(name, json_object_get(settings, "long_factor"));
    json_t *value = NULL;
    json_object_foreach((json_t *)settings, key, value) {
        if (strcmp(key, FULL_ATTENTION) == 0 || strcmp(key, SLIDING_ATTENTION) == 0)
            TRY(rope_check_used(value, error));
        else if (!text_is_among(key, common) && !(type && text_is_among(key, type->settings)))
            return FAIL(error, STATUS_BAD_INPUT, "RoPE of the type \"%s\" has no \"%s\"", name,
                        key);
    }
    return STATUS_OK;
}

Status rope_spell_out(json_t *config, const RopeRules *rules, Error *error) {
    bool lacks = rules->usual && !json_is_object(json_object_get(config, NEWER));
    return lacks ? json_put(config, NEWER, usual_settings(rules), error) : STATUS_OK;
}

bool rope_is_older_field(const RopeRules *rules, const char *name) {
    const char *const names[] = {OLDER, theta_field(rules), fraction_field(rules),
                                 rules->sliding_theta_field, NULL};
    return text_is_among(name, names);
}

// Moves a setting out to the config's own field. Returns false if memory runs out.
static bool lift(json_t *settings, const char *name, json_t *config, const char *field) {
    json_t *value = json_object_get(settings, name);
    bool failed = json_is_number(value) && json_object_set(config, field, value) != 0;
    json_object_del(settings, name);
    return !failed;
}

// The older spelling has at most a theta for sliding layers.
static bool respell_sliding(json_t *config, const RopeRules *rules, bool *failed) {
    json_t *sliding = json_object_get(json_object_get(config, NEWER), SLIDING_ATTENTION);
    const json_t *theta = json_object_get(sliding, THETA);
    if (strcmp(type_of(sliding), "default") != 0)
        return false;
    if (!rules->sliding_theta_field)
        return !theta || json_number_value(theta) == rules->sliding_theta;
    *failed = !lift(sliding, THETA, config, rules->sliding_theta_field);
    return true;
}

Status rope_respell(json_t *config, const RopeRules *rules, Error *error) {
    bool failed = false, by_type = rules->sliding_theta > 0;
    if (rules->usual || (by_type && !respell_sliding(config, rules, &failed)))
        return STATUS_OK;
    json_t *settings = json_object_get(config, holder_of(config));
    json_t *full = json_object_get(json_object_get(config, NEWER), FULL_ATTENTION);
    if (by_type && json_is_object(full)) {
        json_t *older = json_object_get(config, OLDER);
        failed |= json_is_object(older) && json_object_update(full, older) != 0;
        failed |= json_put(full, "rope_type", json_string(type_of(full)), error) != STATUS_OK;
        settings = full;
    }
    json_incref(settings);
    json_object_del(config, NEWER);
    json_object_del(config, OLDER);
    failed |= !lift(settings, THETA, config, theta_field(rules));
    if (rules->fraction > 0)
        failed |= !lift(settings, FRACTION, config, fraction_field(rules));
    if (strcmp(type_of(settings), "default") != 0)
        failed |= json_object_set(config, OLDER, settings) != 0;
    json_decref(settings);
    return failed ? FAIL_NO_MEMORY(error) : STATUS_OK;
}
