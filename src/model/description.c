// Writes all of a Hugging Face folder but its weights: the config, the generation settings and the
// tokenizer's files.
#include "model/description.h"

#include "base/size.h"
#include "model/carried.h"
#include "model/export_tokenizer.h"
#include "model/file_layout.h"
#include "model/score_head.h"
#include "model/side_files.h"
#include "model/wrapper.h"

// What transformers takes from config.json only so long as there is no generation_config.json.
// clang-format off
static const char *const generation_fields[] = {
    "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id",
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings",
    "do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p",
    "epsilon_cutoff", "eta_cutoff", "guidance_scale", "penalty_alpha", "dola_layers",
    "num_beams", "num_beam_groups", "diversity_penalty", "early_stopping", "length_penalty",
    "num_return_sequences", "exponential_decay_length_penalty",
    "repetition_penalty", "encoder_repetition_penalty",
    "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
    "bad_words_ids", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id",
    "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "token_healing",
    "renormalize_logits", "remove_invalid_values", "watermarking_config",
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size",
    "prompt_lookup_num_tokens", "max_matching_ngram_size", "low_memory",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits",
    "return_dict_in_generate",
};
// clang-format on

typedef struct {
    const DescriptionRequest *request;
    Pool pool;
    TokenList adapter_ends;
    ModelFacts facts;
    json_t *config;
    json_t *generation;
    TokenizerFiles tokenizer; // closed if there is none that can be read
} Description;

static Status take_generation_fields(Description *description, Error *error) {
    json_t *settings = json_object();
    for (int32_t i = 0; i < COUNT_OF(generation_fields); i++) {
        json_t *value = json_object_get(description->config, generation_fields[i]);
        if (value && !json_is_null(value))
            settings = json_with_member(settings, generation_fields[i], json_incref(value));
    }
    description->generation = settings;
    return settings ? STATUS_OK : FAIL_NO_MEMORY(error);
}

static Status write_generation_settings(Description *description, Error *error) {
    const DescriptionRequest *request = description->request;
    const char *source = request->source->folder;
    const EndToken *end = &request->end_token;
    bool adopts = end->tokenizer_wins && description->tokenizer.tree;
    TokenList *adapter_ends = &description->adapter_ends;
    TRY(end_tokens_read_folder(request->adapter, &description->pool, adapter_ends, error));
    if (!end->known && !end->ends_turns && !adopts && adapter_ends->count == 0)
        return source ? side_file_copy(source, request->folder, GENERATION_FILE, error) : STATUS_OK;

    if (source)
        TRY(json_read_if_present(source, GENERATION_FILE, TOKENIZER_FILE_LIMIT,
                                 &description->generation, error));
    if (!description->generation)
        TRY(take_generation_fields(description, error));
    json_t *settings = description->generation;
    for (int32_t i = adapter_ends->count - 1; i >= 0; i--)
        TRY(end_token_put_first(settings, adapter_ends->items[i], true, error));
    if (adopts)
        TRY(token_ids_adopt(settings, &description->tokenizer, description->facts.vocabulary,
                            error));
    if (adopts && description->facts.eos_token != NONE) // the tokenizer's, before --end-token
        TRY(end_token_put_first(settings, description->facts.eos_token, true, error));
    if (end->ends_turns && end->call_end >= 0)
        TRY(end_token_put_first(settings, end->call_end, true, error));
    if (end->known)
        TRY(end_token_put_first(settings, end->id, true, error));
    if (end->ends_turns)
        TRY(end_token_put_first(settings, end->turn_end, true, error));
    json_object_del(settings, "_from_model_config"); // lets transformers 4 prefer the config
    return json_write_into(request->folder, GENERATION_FILE, settings, error);
}

// transformers 5 reads "dtype", and most of version 4 reads "torch_dtype".
static Status write_config(Description *description, Error *error) {
    const DescriptionRequest *request = description->request;
    json_t *config = description->config;
    const Family *family = NULL;
    Classes classes;
    TRY(family_find(request->source, &family, error));
    TRY(family_find_classes(request->source, &classes, error));
    DataType type = request->type;
    const char *dtype = type == TYPE_FP32 ? "float32" : type == TYPE_BF16 ? "bfloat16" : "float16";
    json_t *changes = json_pack("{s[s]ssss}", "architectures",
                                request->scores ? classes.scorer : classes.architecture, "dtype",
                                dtype, "torch_dtype", dtype);
    if (json_object_update_new(config, changes) != 0)
        return FAIL_NO_MEMORY(error);
    json_object_del(config, "_name_or_path");
    json_object_del(config, "transformers_weights"); // names the source's file of weights
    if (family->reads_mxfp4)                         // exports are never quantised
        json_object_del(config, "quantization_config");
    TRY(rope_respell(config, &family->rope, error));
    if (request->end_token.known)
        TRY(end_token_put_first(config, request->end_token.id, false, error));
    TRY(side_files_copy_code(request->source->folder, request->folder, config, error));
    TRY(wrapper_wrap(&description->config, error));
    return json_write_into(request->folder, CONFIG_FILE, description->config, error);
}

static Status carry_over(const DescriptionRequest *request, Error *error) {
    const char *from = request->source->folder;
    for (const char *const *name = processor_file_names;
         wrapper_of(request->source->config) && *name; name++)
        TRY(side_file_copy(from, request->folder, *name, error));
    TRY(layout_write(request->graph, from, request->folder, error));
    return carried_write(request->graph, from, request->folder, error);
}

// The source's fields for its labels may be left over from another head.
static Status describe_score_head(const DescriptionRequest *request, json_t *config, Error *error) {
    json_object_del(config, "num_labels");
    json_object_del(config, "_num_labels");
    if (!score_head_is_stored(config))
        json_object_del(config, "problem_type");
    return score_head_set_padding(config, request->padding_token, error);
}

static Status write_all(Description *description, Error *error) {
    const DescriptionRequest *request = description->request;
    TRY(model_settle_config(request->source, DROPOUT_FROM_CONFIG, &description->config,
                            &description->facts, error));
    const char *tokenizer = request->tokenizer ? request->tokenizer : request->source->folder;
    if (tokenizer && *tokenizer)
        TRY(tokenizer_export(&description->tokenizer, tokenizer, request->new_tokens,
                             request->folder, description->config, &request->end_token,
                             request->scores ? request->padding_token : NONE, error));
    if (request->chat_template)
        TRY(tokenizer_export_template(request->folder, request->chat_template, error));
    TRY(request->scores ? describe_score_head(request, description->config, error)
                        : write_generation_settings(description, error));
    if (request->graph)
        TRY(carry_over(request, error));
    return write_config(description, error);
}

Status description_write(const DescriptionRequest *request, Error *error) {
    Description description = {.request = request};
    Status status = write_all(&description, error);
    tokenizer_files_close(&description.tokenizer);
    json_decref(description.generation);
    json_decref(description.config);
    pool_free(&description.pool);
    return status;
}
