// The table of families.
#include "model/family.h"

#include "base/size.h"
#include "base/text.h"
#include "model/families/decoder_config.h"
#include "model/wrapper.h"

#define CLASSES(stem) stem "ForCausalLM", stem "ForSequenceClassification"
#define Q_AND_V "q_proj,v_proj"

// clang-format off
static const char MINISTRAL3_ROPE[] =
    "{\"rope_type\": \"yarn\", \"rope_theta\": 1000000.0, \"factor\": 16.0, \"mscale\": 1.0, "
    "\"mscale_all_dim\": 1.0, \"original_max_position_embeddings\": 16384, "
    "\"llama_4_scaling_beta\": 0.1}";
static const char GEMMA4_ROPE[] =
    "{\"" SLIDING_ATTENTION "\": {\"rope_type\": \"default\", \"rope_theta\": 10000.0}, "
    "\"" FULL_ATTENTION "\": {\"rope_type\": \"proportional\", \"rope_theta\": 1000000.0, "
    "\"partial_rotary_factor\": 0.25}}";

static const char GPT_OSS_ROPE[] =
    "{\"rope_type\": \"yarn\", \"factor\": 32.0, \"beta_fast\": 32.0, \"beta_slow\": 1.0, "
    "\"truncate\": false, \"original_max_position_embeddings\": 4096}";
// The older spelling would lose the settings for images, which do not affect text.
#define QWEN3_5_ROPE {1e4, .fraction = 0.25, .usual = "{\"rope_type\": \"default\"}"}
#define QWEN3_5_TARGETS Q_AND_V ",in_proj_qkv"

static const Family families[] = {
    {"cohere2", {CLASSES("Cohere2"), true}, cohere2_read, Q_AND_V, .rope = {1e4, .interleaved = true}},
    {"gemma", {CLASSES("Gemma"), false}, gemma_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"gemma2", {CLASSES("Gemma2"), false}, gemma2_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"gemma3_text", {"Gemma3ForCausalLM", "Gemma3TextForSequenceClassification", false},
     gemma3_read, Q_AND_V,
     .rope = {1e6, .sliding_theta = 1e4, .sliding_theta_field = "rope_local_base_freq"}},
    {"gemma4_text", {CLASSES("Gemma4"), true}, gemma4_read, Q_AND_V,
     .rope = {1e6, .sliding_theta = 1e4, .usual = GEMMA4_ROPE}, .has_per_layer_config = true},
    {"glm4", {CLASSES("Glm4"), false}, glm4_read, Q_AND_V,
     .rope = {1e4, .fraction = 0.5, .interleaved = true}},
    {"gpt2", {"GPT2LMHeadModel", "GPT2ForSequenceClassification", false}, .lora_targets = "c_attn"},
    {"gpt_neox", {CLASSES("GPTNeoX"), false}, gpt_neox_read, "query_key_value",
     .rope = {1e4, .fraction = 0.25, .theta_field = "rotary_emb_base",
              .fraction_field = "rotary_pct"}},
    {"gpt_oss", {CLASSES("GptOss"), false}, gpt_oss_read, Q_AND_V,
     .rope = {1.5e5, .usual = GPT_OSS_ROPE}, .reads_mxfp4 = true},
    {"granite", {CLASSES("Granite"), true}, granite_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"llama", {CLASSES("Llama"), false}, llama_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"ministral", {CLASSES("Ministral"), false}, mistral_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"ministral3", {CLASSES("Ministral3"), false}, ministral3_read, Q_AND_V,
     .rope = {1e4, .usual = MINISTRAL3_ROPE, .grows_queries = true}},
    {"mistral", {CLASSES("Mistral"), false}, mistral_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"mixtral", {CLASSES("Mixtral"), false}, mixtral_read, Q_AND_V, .rope = {.theta = 1e6}},
    {"olmo2", {CLASSES("Olmo2"), false}, olmo2_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"olmo3", {CLASSES("Olmo3"), false}, olmo3_read, Q_AND_V, .rope = {5e5, .sliding_theta = 5e5}},
    {"olmoe", {CLASSES("Olmoe"), true}, olmoe_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"phi3", {CLASSES("Phi3"), false}, phi3_read, "qkv_proj",
     .rope = {1e4, .fraction = 1, .longrope_length = 4096}},
    {"qwen2", {CLASSES("Qwen2"), false}, qwen2_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"qwen2_moe", {CLASSES("Qwen2Moe"), false}, qwen2_moe_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"qwen3", {CLASSES("Qwen3"), false}, qwen3_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"qwen3_5_moe_text", {CLASSES("Qwen3_5Moe"), true}, qwen3_5_moe_read, QWEN3_5_TARGETS,
     .rope = QWEN3_5_ROPE},
    {"qwen3_5_text", {"Qwen3_5ForCausalLM", "Qwen3_5TextForSequenceClassification", false},
     qwen3_5_read, QWEN3_5_TARGETS, .rope = QWEN3_5_ROPE},
    {"qwen3_moe", {CLASSES("Qwen3Moe"), false}, qwen3_moe_read, Q_AND_V, .rope = {.theta = 1e4}},
    {"smollm3", {CLASSES("SmolLM3"), false}, smollm3_read, Q_AND_V, .rope = {.theta = 2e6}},
};
// clang-format on

Status family_find(const Source *source, const Family **family, Error *error) {
    Fields fields = {.object = source->config, .file = source->config_name, .error = error};
    const char *type = field_text(&fields, "model_type", "");
    char known[400] = "";
    for (int32_t i = 0; i < COUNT_OF(families); i++) {
        *family = &families[i];
        if (strcmp(type, families[i].model_type) == 0)
            return STATUS_OK;
        text_append(known, sizeof known, "%s%s", i ? ", " : "", families[i].model_type);
    }
    field_refuse(&fields, "model_type",
                 "the supported types are %s, and the text side of " WRAPPER_TYPES OTHER_MODELS,
                 known);
    return STATUS_BAD_INPUT;
}

Status family_find_classes(const Source *source, Classes *classes, Error *error) {
    const Family *family = NULL;
    TRY(family_find(source, &family, error));
    const Wrapper *wrapper = wrapper_of(source->config);
    *classes = wrapper ? wrapper->classes : family->classes;
    return STATUS_OK;
}

void family_build(const Family *family, Builder *builder, Config *config) {
    if (family->read)
        decoder_build(builder, config, family);
    else
        gpt2_build(builder, config);
}
