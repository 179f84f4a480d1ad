// Reads generation settings with transformers' meanings, and lays a caller's over them.
#include "engine/generation/sampling_defaults.h"

#include "base/size.h"
#include "base/text.h"

#include <float.h>
#include <inttypes.h>

enum { TRANSFORMERS_TOP_K = 50 };

// Each would change the text, unless it is absent, empty, false or this number.
static const struct {
    const char *name;
    double idle;
} unbuilt_fields[] = {
    {"num_beams", 1},
    {"num_beam_groups", 1},
    {"num_return_sequences", 1},
    {"penalty_alpha", 0},
    {"dola_layers", 0},
    {"guidance_scale", 1},
    {"typical_p", 1},
    {"top_h", 0},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"encoder_repetition_penalty", 1},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"bad_words_ids", -1},
    {"force_words_ids", -1},
    {"constraints", -1},
    {"sequence_bias", -1},
    {"suppress_tokens", -1},
    {"begin_suppress_tokens", -1},
    {"forced_bos_token_id", -1},
    {"forced_eos_token_id", -1},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"exponential_decay_length_penalty", -1},
    {"max_time", -1},
    {"stop_strings", -1},
    {"token_healing", 0},
    {"watermarking_config", -1},
};

static bool is_idle(const json_t *value, double idle) {
    return !value || json_is_false(value) ||
           (json_is_array(value) && json_array_size(value) == 0) ||
           (json_is_number(value) && json_number_value(value) == idle);
}

static double real_or_auto(Fields *fields, const char *name, double low, double high) {
    return field_find(fields, name) ? field_real(fields, name, low, low, high) : AUTO;
}

static int64_t integer_or_auto(Fields *fields, const char *name, int64_t low) {
    return field_find(fields, name) ? field_integer(fields, name, low, low, INT32_MAX) : AUTO;
}

static Status read_fields(SamplingDefaults *defaults, const json_t *settings, Error *error) {
    Fields fields = {.object = settings, .file = defaults->file, .error = error};
    Sampling *stored = &defaults->stored;
    defaults->samples = field_flag(&fields, "do_sample", false);
    stored->repetition_penalty = real_or_auto(&fields, "repetition_penalty", FLT_MIN, FLT_MAX);
    stored->temperature = real_or_auto(&fields, "temperature", 0, FLT_MAX);
    // Files that were written for vLLM turn it off with -1.
    bool keeps_all = json_integer_value(field_find(&fields, "top_k")) == -1;
    stored->top_k = keeps_all ? 0 : integer_or_auto(&fields, "top_k", 0);
    stored->top_p = real_or_auto(&fields, "top_p", 0, 1);
    stored->min_p = real_or_auto(&fields, "min_p", 0, 1);
    stored->max_new_tokens = integer_or_auto(&fields, "max_new_tokens", 1);
    defaults->max_length = json_integer_value(field_find(&fields, "max_length"));
    for (int32_t i = 0; i < COUNT_OF(unbuilt_fields); i++)
        if (!is_idle(field_find(&fields, unbuilt_fields[i].name), unbuilt_fields[i].idle))
            text_append(defaults->unbuilt, sizeof defaults->unbuilt, "%s%s",
                        *defaults->unbuilt ? ", " : "", unbuilt_fields[i].name);
    return fields.status;
}

// Without such a file, transformers finds the same fields in config.json.
static Status read_all(SamplingDefaults *defaults, const ModelFiles *model, Error *error) {
    const Source *source = &model->source;
    const char *adapter = model->options->adapter;
    Pool *pool = &defaults->pool;
    TokenList ends = {0};
    TRY(end_tokens_read_folder(adapter, pool, &ends, error));
    TRY(end_tokens_read(source, pool, &ends, error));
    defaults->stored.end_tokens = (Ids){.items = ends.items, .count = ends.count};

    const char *folder = adapter && folder_has(adapter, GENERATION_FILE) ? adapter : source->folder;
    json_t *settings = NULL;
    if (folder)
        TRY(json_read_if_present(folder, GENERATION_FILE, TOKENIZER_FILE_LIMIT, &settings, error));
    defaults->file = settings ? pool_format(pool, "%s/" GENERATION_FILE, folder)
                              : pool_copy_text(pool, source->config_name);
    Status status = defaults->file
                        ? read_fields(defaults, settings ? settings : source->config, error)
                        : FAIL_NO_MEMORY(error);
    json_decref(settings);
    return status;
}

Status sampling_defaults_read(SamplingDefaults *defaults, const ModelFiles *model, Error *error) {
    *defaults = (SamplingDefaults){.stored = sampling_automatic()};
    defaults->fault = read_all(defaults, model, &defaults->error);
    return defaults->fault == STATUS_NO_MEMORY ? FAIL_NO_MEMORY(error) : STATUS_OK;
}

void sampling_defaults_close(SamplingDefaults *defaults) {
    pool_free(&defaults->pool);
}

static void note_unbuilt(SamplingDefaults *defaults, int64_t assumed_limit,
                         const Progress *progress) {
    if (*defaults->unbuilt)
        progress_note(progress, "Generating without %s, which %s sets and Shardline lacks",
                      defaults->unbuilt, defaults->file);
    *defaults->unbuilt = '\0';
    if (assumed_limit == AUTO || defaults->max_length == 0)
        return;
    progress_note(progress,
                  "The limit is %" PRId64 " new tokens, and not the max_length of %s; give "
                  "--max-new-tokens for another",
                  assumed_limit, defaults->file);
    defaults->max_length = 0;
}

static double first_set(double given, double stored, double fallback) {
    return given != AUTO ? given : stored != AUTO ? stored : fallback;
}

Status sampling_settle(Sampling *sampling, SamplingDefaults *defaults, int64_t new_tokens,
                       const Progress *progress, Error *error) {
    if (defaults->fault != STATUS_OK) {
        *error = defaults->error;
        return defaults->fault;
    }
    const Sampling given = *sampling, stored = defaults->stored;
    bool unlimited = given.max_new_tokens == AUTO && stored.max_new_tokens == AUTO;
    if (progress)
        note_unbuilt(defaults, unlimited ? new_tokens : AUTO, progress);
    bool filters = given.top_k != AUTO || given.top_p != AUTO || given.min_p != AUTO;
    double usual = first_set(AUTO, stored.temperature, 1);
    double temperature = filters ? (usual > 0 ? usual : 1) : defaults->samples ? usual : 0;
    *sampling = (Sampling){
        .repetition_penalty = first_set(given.repetition_penalty, stored.repetition_penalty, 1),
        .temperature = first_set(given.temperature, AUTO, temperature),
        .top_k = (int64_t)first_set((double)given.top_k, (double)stored.top_k,
                                    defaults->samples ? TRANSFORMERS_TOP_K : 0),
        .top_p = first_set(given.top_p, stored.top_p, 1),
        .min_p = first_set(given.min_p, stored.min_p, 0),
        .max_new_tokens = (int64_t)first_set((double)given.max_new_tokens,
                                             (double)stored.max_new_tokens, (double)new_tokens),
        .end_tokens = given.end_tokens.count != AUTO ? given.end_tokens : stored.end_tokens,
    };
    return STATUS_OK;
}
