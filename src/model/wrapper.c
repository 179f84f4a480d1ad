// Moves a config's fields between a wrapper and its text model.
#include "model/wrapper.h"

#include "base/size.h"
#include "base/text.h"
#include "model/score_head.h"

#include <stdio.h>

#define TEXT "text_config"
#define TIED "tie_word_embeddings"
#define OUTER "_wrapper"

const char *const processor_file_names[] = {"preprocessor_config.json", "processor_config.json",
                                            "video_preprocessor_config.json", NULL};

static const Renaming older_names[] = {{WRAPPED_ROOT ".", "language_model.model."},
                                       {"lm_head.", "language_model.lm_head."},
                                       {NULL, NULL}};

static const Wrapper wrappers[] = {
    {"gemma3",
     {"gemma3_text"},
     {"Gemma3ForConditionalGeneration", "Gemma3ForSequenceClassification", false},
     older_names,
     {"vision_tower.", "multi_modal_projector."}},
    {"gemma4",
     {"gemma4_text"},
     {"Gemma4ForConditionalGeneration", "Gemma4ForSequenceClassification", true},
     NULL,
     {"vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."}},
    {"mistral3",
     {"mistral", "ministral", "ministral3"},
     {"Mistral3ForConditionalGeneration", "Mistral3ForSequenceClassification", true},
     older_names,
     {"vision_tower.", "multi_modal_projector."}},
    {"qwen3_5",
     {"qwen3_5_text"},
     {"Qwen3_5ForConditionalGeneration", "Qwen3_5ForSequenceClassification", false},
     NULL,
     {"visual."}},
    {"qwen3_5_moe",
     {"qwen3_5_moe_text"},
     {"Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForSequenceClassification", true},
     NULL,
     {"visual."}},
};

// These describe the whole model, so a file has them only outside its text_config.
static const char *const outer_fields[] = {"architectures",
                                           "auto_map",
                                           "quantization_config",
                                           "transformers_weights",
                                           "_name_or_path",
                                           "id2label",
                                           "label2id",
                                           "num_labels",
                                           "_num_labels",
                                           "problem_type",
                                           FIRST_PADDING_FIELD,
                                           "dtype",
                                           "torch_dtype",
                                           NULL};

// These may be in both places, where the wrapper's count.
static const char *const shared_fields[] = {"bos_token_id", "eos_token_id", NULL};

static const Wrapper *find(const json_t *outer) {
    const char *type = json_text(outer, "model_type");
    for (int32_t i = 0; type && i < COUNT_OF(wrappers); i++)
        if (strcmp(type, wrappers[i].model_type) == 0)
            return &wrappers[i];
    return NULL;
}

const Wrapper *wrapper_of(const json_t *config) {
    return find(json_object_get(config, OUTER));
}

bool wrapper_carries(const char *module) {
    const char *within = strchr(module, '.');
    for (const Wrapper *wrapper = wrappers; within && wrapper < wrappers + COUNT_OF(wrappers);
         wrapper++)
        for (const char *const *other = wrapper->other_modules; *other; other++)
            if (text_starts_with(within + 1, *other))
                return true;
    return false;
}

static const char *const roots[] = {WRAPPED_ROOT ".", "model."};

const char *name_below_root(const char *name) {
    for (int32_t i = 0; i < COUNT_OF(roots); i++)
        if (text_starts_with(name, roots[i]))
            return name + strlen(roots[i]);
    return NULL;
}

const StoredTensor *find_under_roots(const TensorFiles *files, const char *prefix,
                                     const char *name) {
    char whole[512];
    snprintf(whole, sizeof whole, "%s%s", prefix, name);
    const StoredTensor *tensor = tensors_find(files, whole);
    const char *below = name_below_root(name);
    for (int32_t i = 0; below && !tensor && i < COUNT_OF(roots); i++) {
        snprintf(whole, sizeof whole, "%s%s%s", prefix, roots[i], below);
        tensor = tensors_find(files, whole);
    }
    return tensor;
}

// Returns false if memory runs out.
static bool copy_field(const json_t *from, json_t *to, const char *name) {
    json_t *value = json_object_get(from, name);
    return !value || json_object_set(to, name, value) == 0;
}

static bool move_fields(json_t *from, json_t *to, const char *const *names) {
    bool copied = true;
    for (; *names; names++) {
        copied &= copy_field(from, to, *names);
        json_object_del(from, *names);
    }
    return copied;
}

static Status check_text_model(const Wrapper *wrapper, const json_t *outer, const char *file,
                               Error *error) {
    Fields top = {outer, file, .error = error};
    if (!json_is_object(field_find(&top, TEXT)))
        field_refuse(&top, TEXT, "must be an object that describes the language model");
    Fields text = {field_find(&top, TEXT), file, TEXT, top.status, error};
    if (!text_is_among(field_text(&text, "model_type", wrapper->text_types[0]),
                       wrapper->text_types))
        field_refuse(&text, "model_type", "that is not supported in a %s model" OTHER_MODELS,
                     wrapper->model_type);
    return text.status;
}

// transformers ties the head unless the wrapper says not to, or the files have a head of its own.
// Where the files do not tell, the text model's field does.
static Status settle_tying(const Source *source, const json_t *outer, json_t *text, Error *error) {
    const json_t *given = json_object_get(outer, TIED);
    if (given && !json_is_true(given))
        return copy_field(outer, text, TIED) ? STATUS_OK : FAIL_NO_MEMORY(error);
    if (json_is_true(json_object_get(text, TIED)) || !source->folder)
        return STATUS_OK;
    TensorFiles files = {0};
    Status status = tensors_open_folder(&files, source->folder, error);
    bool lacks_head = status == STATUS_OK;
    for (int32_t i = 0; lacks_head && i < files.tensors.count; i++)
        lacks_head = !text_ends_with(files.tensors.items[i].name, "lm_head.weight");
    tensors_close(&files);
    if (status == STATUS_NO_MEMORY)
        return status;
    return lacks_head ? json_put(text, TIED, json_true(), error) : STATUS_OK;
}

Status wrapper_unwrap(Source *source, Error *error) {
    json_t *outer = source->config, *text = json_object_get(outer, TEXT);
    const Wrapper *wrapper = find(outer);
    json_object_del(outer, OUTER);
    if (!wrapper)
        return STATUS_OK;
    TRY(check_text_model(wrapper, outer, source->config_name, error));
    TRY(settle_tying(source, outer, text, error));
    bool copied = move_fields(outer, text, outer_fields);
    for (const char *const *name = shared_fields; *name; name++)
        if (!json_is_null(json_object_get(outer, *name)))
            copied &= copy_field(outer, text, *name);
    if (!json_text(text, "model_type"))
        copied &= json_object_set_new(text, "model_type", json_string(wrapper->text_types[0])) == 0;
    source->config = json_incref(text);
    json_object_del(outer, TEXT);
    return json_object_set_new(text, OUTER, outer) == 0 && copied ? STATUS_OK
                                                                  : FAIL_NO_MEMORY(error);
}

// transformers asks the wrapper whether the head is tied, and either config for a score head's
// padding token.
Status wrapper_wrap(json_t **config, Error *error) {
    json_t *text = *config, *outer = wrapper_of(text) ? json_object_get(text, OUTER) : NULL;
    json_incref(outer);
    json_object_del(text, OUTER);
    if (!outer)
        return STATUS_OK;
    bool copied = copy_field(text, outer, TIED);
    if (score_head_is_stored(text) || json_object_get(outer, "pad_token_id"))
        copied &= copy_field(text, outer, "pad_token_id");
    for (const char *const *name = shared_fields; *name; name++)
        if (json_object_get(outer, *name))
            copied &= copy_field(text, outer, *name);
    copied &= move_fields(text, outer, outer_fields);
    *config = outer;
    return json_object_set_new(outer, TEXT, text) == 0 && copied ? STATUS_OK
                                                                 : FAIL_NO_MEMORY(error);
}

// The field is left as null, since the run's config is later laid over the file's.
Status wrapper_drop(json_t *config, Error *error) {
    return wrapper_of(config) ? json_put(config, OUTER, json_null(), error) : STATUS_OK;
}
