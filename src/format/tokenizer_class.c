// Follows AutoTokenizer of transformers 5 in its choice of a class, and knows what the classes of
// the supported families build.
#include "format/tokenizer_class.h"

#include "base/size.h"
#include "base/text.h"

#include <string.h>

#define END_OF_TEXT "<|endoftext|>"
#define QWEN2_PATTERN                                                                              \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}"                            \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

#define QWEN3_5_PATTERN                                                                            \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}"                    \
    "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

const char *const named_token_fields[NAMED_TOKENS] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

enum { GPT2, LLAMA, QWEN2, QWEN3_5, GEMMA, NEOX, COHERE };
static const TokenizerClass known_classes[] = {
    [GPT2] = {"GPT2Tokenizer", {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT}, false},
    [LLAMA] = {"LlamaTokenizer", {"<s>", "</s>", "<unk>"}, true},
    [QWEN2] = {"Qwen2Tokenizer", {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT}, false},
    [QWEN3_5] = {"Qwen3_5Tokenizer", {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT}, false},
    [GEMMA] = {"GemmaTokenizer", {"<bos>", "<eos>", "<unk>", NULL, "<pad>", NULL, "<mask>"}, true},
    [NEOX] = {"GPTNeoXTokenizer",
              {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, NULL, "<|padding|>"},
              false},
    [COHERE] = {"CohereTokenizer",
                {"<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>", "<UNK>", "<SEP>", "<PAD>", "<CLS>",
                 "<MASK_TOKEN>"},
                true},
};

// The class of a model's folder that names none.
static const struct {
    const char *model_type;
    int32_t class;
} usual_classes[] = {
    {"gpt2", GPT2},       {"qwen2", QWEN2},     {"qwen3", QWEN2},         {"gemma", GEMMA},
    {"gemma2", GEMMA},    {"gemma3", GEMMA},    {"gemma3_text", GEMMA},   {"gpt_neox", NEOX},
    {"cohere", COHERE},   {"cohere2", COHERE},  {"olmoe", NEOX},          {"qwen2_moe", QWEN2},
    {"qwen3_moe", QWEN2}, {"qwen3_5", QWEN3_5}, {"qwen3_5_moe", QWEN3_5}, {"qwen3_5_text", QWEN3_5},
};

// The models that get the generic class, whichever is named.
static const char *const generic_types[] = {
    "glm",       "glm4",       "granite", "granitemoe", "granitemoehybrid",
    "ministral", "ministral3", "mistral", "mistral3",   "mixtral",
    "olmo2",     "olmo3",      "phi3",
};

static bool says(const json_t *object, const char *name, const char *text) {
    const char *value = json_text(object, name);
    return value && strcmp(value, text) == 0;
}

static size_t length_without_fast(const char *name) {
    return strlen(name) - (text_ends_with(name, "Fast") ? strlen("Fast") : 0);
}

bool tokenizer_class_is(const TokenizerClass *class, const char *name) {
    size_t length = length_without_fast(name);
    return length == length_without_fast(class->name) && memcmp(class->name, name, length) == 0;
}

static bool is_known(const TokenizerClass *class, int32_t index) {
    return tokenizer_class_is(class, known_classes[index].name);
}

static const char *default_name(const json_t *config) {
    if (json_text(config, "tokenizer_class"))
        return json_text(config, "tokenizer_class");
    for (int32_t i = 0; i < COUNT_OF(usual_classes); i++)
        if (says(config, "model_type", usual_classes[i].model_type))
            return known_classes[usual_classes[i].class].name;
    return GENERIC_TOKENIZER_CLASS;
}

static bool has_generic_type(const json_t *config) {
    for (int32_t i = 0; i < COUNT_OF(generic_types); i++)
        if (says(config, "model_type", generic_types[i]))
            return true;
    return false;
}

// Some families overrule the class that is named, unless the tokenizer has code of its own.
TokenizerClass tokenizer_class_find(const json_t *settings, const json_t *model_config) {
    const json_t *code = json_object_get(settings, "auto_map");
    bool has_code = json_is_array(code) || json_object_get(code, "AutoTokenizer");
    if (!has_code && says(model_config, "model_type", "qwen2"))
        return known_classes[QWEN2];

    const char *name = json_text(settings, "tokenizer_class");
    TokenizerClass class = {.name = name ? name : default_name(model_config)};
    for (int32_t i = 0; i < COUNT_OF(known_classes); i++)
        if (is_known(&class, i))
            class = known_classes[i];
    if (tokenizer_class_is(&class, "TokenizersBackend") ||
        (!has_code && has_generic_type(model_config)))
        class.name = GENERIC_TOKENIZER_CLASS;
    return class;
}

static bool is_on(const json_t *object, const char *name, bool fallback) {
    const json_t *value = json_object_get(object, name);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

static bool has_text(const json_t *object, const char *name) {
    return json_string_length(json_object_get(object, name)) > 0;
}

// A normalizer's or a pre-tokenizer's steps, whether or not they stand in a Sequence.
typedef struct {
    size_t count;
    const json_t *first, *last;
} Steps;

static Steps steps_of(const json_t *tree, const char *part, const char *list_name) {
    const json_t *step = json_object_get(tree, part);
    const json_t *list = json_object_get(step, list_name);
    size_t count = json_array_size(list);
    if (list)
        return (Steps){count, json_array_get(list, 0), json_array_get(list, count - 1)};
    return (Steps){json_is_object(step), step, step};
}

static bool splits_by(const json_t *step, const char *pattern) {
    return says(step, "type", "Split") && says(step, "behavior", "Isolated") &&
           says(json_object_get(step, "pattern"), "Regex", pattern);
}

// Gemma's class splits at spaces, which does nothing once they are replaced.
static bool fits_gemma(const json_t *model, Steps normalizers, Steps splits) {
    bool splits_nothing =
        splits.count == 0 || (splits.count == 1 && !is_on(splits.first, "invert", false) &&
                              says(json_object_get(splits.first, "pattern"), "String", " "));
    return splits_nothing && normalizers.count == 1 &&
           says(json_object_get(normalizers.first, "pattern"), "String", " ") &&
           says(normalizers.first, "content", "\u2581") && is_on(model, "byte_fallback", false) &&
           is_on(model, "fuse_unk", false);
}

// GPT-NeoX's class drops the post-processor, and with it any start token.
static bool adds_no_tokens(const json_t *step) {
    const json_t *steps = json_object_get(step, "processors");
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (!adds_no_tokens(json_array_get(steps, i)))
            return false;
    return !json_object_get(step, "cls") && json_array_size(json_object_get(step, "single")) <= 1;
}

// Llama's class is left out: it puts a Metaspace of its own in place of Llama 2's normalizer.
bool tokenizer_class_fits(const TokenizerClass *class, const json_t *tree, const json_t *settings) {
    if (tokenizer_class_is(class, GENERIC_TOKENIZER_CLASS))
        return true;
    const json_t *model = json_object_get(tree, "model");
    Steps normalizers = steps_of(tree, "normalizer", "normalizers");
    Steps splits = steps_of(tree, "pre_tokenizer", "pretokenizers");
    if (is_on(model, "ignore_merges", false) || has_text(model, "continuing_subword_prefix") ||
        has_text(model, "end_of_word_suffix"))
        return false;
    if (is_known(class, GEMMA))
        return fits_gemma(model, normalizers, splits);
    if (json_text(model, "unk_token") || is_on(model, "byte_fallback", false) ||
        !says(splits.last, "type", "ByteLevel") ||
        is_on(splits.last, "add_prefix_space", true) != is_on(settings, "add_prefix_space", false))
        return false;
    bool is_nfc = normalizers.count == 1 && says(normalizers.first, "type", "NFC");
    if (!is_on(splits.last, "use_regex", true))
        return is_nfc && splits.count == 2 &&
               ((is_known(class, QWEN2) && splits_by(splits.first, QWEN2_PATTERN)) ||
                (is_known(class, QWEN3_5) && splits_by(splits.first, QWEN3_5_PATTERN)));
    if (is_known(class, COHERE))
        return is_nfc && splits.count == 2 && is_on(splits.first, "individual_digits", false);
    if (is_known(class, NEOX))
        return is_nfc && splits.count == 1 &&
               adds_no_tokens(json_object_get(tree, "post_processor"));
    return is_known(class, GPT2) && normalizers.count == 0 && splits.count == 1;
}

bool tokenizer_class_garbles(const TokenizerClass *class, const json_t *tree) {
    if (says(steps_of(tree, "pre_tokenizer", "pretokenizers").last, "type", "ByteLevel"))
        return is_known(class, LLAMA) || is_known(class, GEMMA);
    return is_known(class, GPT2) || is_known(class, QWEN2) || is_known(class, QWEN3_5) ||
           is_known(class, NEOX) || is_known(class, COHERE);
}
