// The graphs that configs give, the configs that are refused, and initial weights.
#include "model/model.h"
#include "model/weights.h"
#include "support/check.h"

#include <stdio.h>

#define GPT2 "'model_type':'gpt2','n_layer':2,"
#define LLAMA "'model_type':'llama','num_hidden_layers':2,"
#define QWEN "'model_type':'qwen2','num_hidden_layers':2,"

// Fields are written with ' for ", to be legible.
static Status build_tuned(const char *fields, float dropout, Tuning tuning, Graph *graph,
                          Error *error) {
    char text[512];
    int length = snprintf(text, sizeof text, "{%s}", fields);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    Source source = {.config_name = "config.json"};
    TRY(json_parse(text, length, source.config_name, 0, &source.config, error));
    ModelFacts facts;
    Status status = model_build(&source, dropout, tuning, graph, &facts, error);
    source_close(&source);
    return status;
}

static Status build(const char *fields, float dropout, Graph *graph, Error *error) {
    return build_tuned(fields, dropout, (Tuning){0}, graph, error);
}

static const Op *find_op(const Graph *graph, const char *module, OpKind kind) {
    for (const Op *op = graph->ops.items; op < graph->ops.items + graph->ops.count; op++)
        if (op->kind == kind && strcmp(graph->modules.items[op->module].name, module) == 0)
            return op;
    fail_msg("%s has no %s", module, op_describe(kind)->name);
    return graph->ops.items;
}

static void built_in_shapes_have_the_published_sizes(void **state) {
    (void)state;
    static const struct {
        const char *name;
        int64_t parameters;
        int32_t heads;
    } models[] = {{"distilgpt2", 81912576, 12},
                  {"gpt2", 124439808, 12},
                  {"gpt2-medium", 354823168, 16},
                  {"openai-community/gpt2-large", 774030080, 20},
                  {"gpt2-xl", 1557611200, 25}};
    Error error;
    for (int32_t i = 0; i < COUNT_OF(models); i++) {
        Source source;
        Graph graph;
        ModelFacts facts;
        SourceRequest request = {.name = models[i].name, .cache_only = true};
        assert_ok(source_open(&source, &request, &error));
        assert_ok(model_build(&source, DROPOUT_FROM_CONFIG, (Tuning){0}, &graph, &facts, &error));
        assert_int_equal(graph_parameter_count(&graph, false), models[i].parameters);
        assert_int_equal(find_op(&graph, "transformer.h.0.attn", OP_ATTENTION)->attributes.heads,
                         models[i].heads);
        assert_int_equal(facts.eos_token, 50256);
        graph_free(&graph);
        source_close(&source);
    }
}

// Checkpoints store an id that is made from the hash. These values are those of format version 1.
static void the_hashes_of_graphs_never_change(void **state) {
    (void)state;
    static const struct {
        const char *fields;
        uint64_t plain, with_lora;
    } models[] = {
        {GPT2 "'n_embd':768", 0xbb5a8549a813518d, 0x84dd1c31cb4f10bc},
        {LLAMA "'hidden_size':4096", 0xacd38d99c8ee767b, 0x4d6e76f3bd0e8235},
        {"'model_type':'qwen3','num_hidden_layers':2", 0x4b40fcc38868f77d, 0xdbbcc9ef650fb43f}};
    Error error;
    for (int32_t i = 0; i < 2 * COUNT_OF(models); i++) {
        Graph graph;
        Tuning tuning = {.rank = i % 2 ? 4 : 0, .alpha = 8, .dropout = 0.1};
        assert_ok(build_tuned(models[i / 2].fields, DROPOUT_FROM_CONFIG, tuning, &graph, &error));
        assert_int_equal(graph_hash(&graph), i % 2 ? models[i / 2].with_lora : models[i / 2].plain);
        graph_free(&graph);
    }
}

// Each is of the family's defaults, with six layers.
static void the_hashes_of_later_families_never_change(void **state) {
    (void)state;
    static const struct {
        const char *type;
        uint64_t hash;
    } models[] = {{"cohere2", 0x7c0f508c70242e},
                  {"gemma", 0xe2c28cc5e56e6d5d},
                  {"gemma2", 0x45f7880b207e4d18},
                  {"gemma3_text", 0xb81593a40713d11b},
                  {"gemma4_text", 0xa5f4af0ae8d939cb},
                  {"glm4", 0x1f3374d1ccca5270},
                  {"gpt_neox", 0xad8d3e0775b526bf},
                  {"granite", 0x44d3e4f557e1e857},
                  {"ministral", 0x32210765fe18ba9f},
                  {"ministral3", 0x19c02afcb6d929c4},
                  {"olmo2", 0xf67fe6c4913331bb},
                  {"olmo3", 0x3c46a5fc1a224630},
                  {"phi3", 0x72140ac1a7ec0a63},
                  {"smollm3", 0x4926e7a75714213f},
                  {"gpt_oss", 0x673c1a441109cc24},
                  {"mixtral", 0xd7fde9da66b5a466},
                  {"olmoe", 0xa78f765419dad7c4},
                  {"qwen2_moe", 0x70490590127904eb},
                  {"qwen3_moe", 0xfffb0e3abace1c33},
                  {"qwen3_5_text", 0xa3d4ec24a6a856fc},
                  {"qwen3_5_moe_text", 0x7d688549ad21becb}};
    Error error;
    for (int32_t i = 0; i < COUNT_OF(models); i++) {
        Graph graph;
        char fields[128];
        snprintf(fields, sizeof fields, "'model_type':'%s','num_hidden_layers':6", models[i].type);
        assert_ok(build(fields, DROPOUT_FROM_CONFIG, &graph, &error));
        assert_int_equal(graph_hash(&graph), models[i].hash);
        graph_free(&graph);
    }
}

static void each_dropout_rate_sits_at_its_own_sites(void **state) {
    (void)state;
    static const struct {
        const char *module;
        OpKind kind;
        float rate;
    } sites[] = {
        {"transformer.h.0.ln_1", OP_NORM, 0.1F},      {"transformer.h.0.attn", OP_ATTENTION, 0.2F},
        {"transformer.h.0.ln_2", OP_NORM, 0.3F},      {"transformer.h.1.ln_1", OP_NORM, 0.3F},
        {"transformer.h.1.attn", OP_ATTENTION, 0.2F}, {"transformer.h.1.ln_2", OP_NORM, 0.3F},
        {"transformer.ln_f", OP_NORM, 0.3F}};
    const char *fields = GPT2 "'embd_pdrop':0.1,'attn_pdrop':0.2,'resid_pdrop':0.3";
    Error error;
    Graph graph;
    Graph overridden;
    assert_ok(build(fields, DROPOUT_FROM_CONFIG, &graph, &error));
    assert_ok(build(fields, 0, &overridden, &error));
    for (int32_t site = 0; site < COUNT_OF(sites); site++) {
        const Op *op = find_op(&graph, sites[site].module, sites[site].kind);
        assert_int_equal(op->attributes.dropout_site, site);
        assert_true(op->attributes.dropout == sites[site].rate);
        assert_true(overridden.ops.items[op->origin].attributes.dropout == 0);
    }
    assert_int_equal(find_op(&graph, "transformer.h.0.ln_1", OP_NORM)->inputs[1], NONE);
    assert_int_equal(find_op(&graph, "lm_head", OP_HEAD_LOSS)->inputs[1],
                     find_op(&graph, "transformer.wte", OP_EMBED)->inputs[0]);
    graph_free(&graph);
    graph_free(&overridden);
}

static void windows_follow_each_familys_rule(void **state) {
    (void)state;
    static const struct {
        const char *fields;
        int32_t first, second;
    } cases[] = {
        {LLAMA "'sliding_window':5", 0, 0},
        {"'model_type':'mistral'", 4096, 4096},
        {"'model_type':'mistral','sliding_window':null", 0, 0},
        {QWEN "'sliding_window':5,'max_window_layers':0", 0, 0},
        {QWEN "'sliding_window':5,'max_window_layers':1,'use_sliding_window':true", 0, 5},
        {QWEN "'use_sliding_window':true,'layer_types':['sliding_attention','full_attention']",
         4096, 0},
    };
    Error error;
    for (int32_t i = 0; i < COUNT_OF(cases); i++) {
        Graph graph;
        assert_ok(build(cases[i].fields, 0, &graph, &error));
        const Op *first = find_op(&graph, "model.layers.0.self_attn", OP_ATTENTION);
        const Op *second = find_op(&graph, "model.layers.1.self_attn", OP_ATTENTION);
        assert_int_equal(first->attributes.window, cases[i].first);
        assert_int_equal(second->attributes.window, cases[i].second);
        graph_free(&graph);
    }
}

static void a_bad_or_unsupported_field_is_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"'n_layer':2", "config.json: \"model_type\" is absent"},
        {"'model_type':'bert'", "\"bert\", but the supported types are cohere2, gemma"},
        {GPT2 "'n_head':0", "\"n_head\" is 0"},
        {GPT2 "'n_head':65536,'n_embd':65536", "\"n_head\" is 65536"},
        {GPT2 "'n_head':7", "multiple of n_head"},
        {GPT2 "'num_hidden_layers':16385", "\"num_hidden_layers\" is 16385"},
        {GPT2 "'n_embd':'768'", "\"n_embd\" is \"768\""},
        {GPT2 "'vocab_size':99999999999999999999999", "\"vocab_size\""},
        {GPT2 "'attn_pdrop':0.9999999999", "less than 1"},
        {GPT2 "'resid_pdrop':-0.1", "\"resid_pdrop\""},
        {GPT2 "'layer_norm_epsilon':0", "\"layer_norm_epsilon\""},
        {GPT2 "'activation_function':'quick_gelu'", "quick_gelu"},
        {GPT2 "'add_cross_attention':true", "\"add_cross_attention\""},
        {GPT2 "'pruned_heads':{'0':[1]}", "\"pruned_heads\""},
        {GPT2 "'is_causal':false", "\"is_causal\""},
        {GPT2 "'eos_token_id':'</s>'", "\"eos_token_id\""},
        {LLAMA "'quantization_config':{'bits':4}", "quantised"},
        {LLAMA "'hidden_act':'relu2'", "\"hidden_act\""},
        {LLAMA "'num_key_value_heads':5", "must divide"},
        {LLAMA "'head_dim':7", "\"head_dim\" is 7"},
        {LLAMA "'hidden_size':96", "even size"},
        {LLAMA "'partial_rotary_factor':0.5", "\"partial_rotary_factor\""},
        {LLAMA "'rope_scaling':{'type':'linear'}", "\"rope_scaling.factor\" is absent"},
        {LLAMA "'rope_parameters':{'rope_type':'dynamic'}", "\"rope_parameters.rope_type\" is"},
        {LLAMA "'rope_scaling':{'type':'longrope','short_factor':[1]}", "must list 64 positive"},
        {"'model_type':'gpt_neox','rotary_pct':0.01", "\"rotary_pct\" is 0.01"},
        {"'model_type':'gemma3_text','rope_parameters':{'rope_theta':5}", "must have an object"},
        {"'model_type':'olmo3','rope_scaling':{'type':'linear'}", "write \"rope_type\""},
        {"'model_type':'gemma4_text','num_kv_shared_layers':26", "layer 5 then has no earlier"},
        {"'model_type':'gemma4_text','vocab_size':262145", "\"vocab_size_per_layer_input\""},
        {"'model_type':'gemma2','final_logit_softcapping':0", "\"final_logit_softcapping\" is 0"},
        {"'model_type':'granite','logits_scaling':-1", "\"logits_scaling\" is -1"},
        {"'model_type':'smollm3','no_rope_layers':[1]", "must list 0 or 1 for 36 layers"},
        {LLAMA "'rope_parameters':{'rope_type':'llama3'}", "\"rope_parameters.factor\" is absent"},
        {LLAMA "'rope_scaling':2", "must be an object"},
        {LLAMA "'head_dim':1048576", "config.json: model.layers.0.self_attn.q_proj.weight is too"},
        {QWEN "'layer_types':['full_attention']", "must list 2 layers"},
        {QWEN "'layer_types':['full_attention','linear_attention']", "linear_attention"},
        {QWEN "'layer_types':['full_attention','sliding_attention']", "no sliding_window"},
    };
    Error error;
    Graph graph;
    for (int32_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(build(cases[i][0], 0, &graph, &error), STATUS_BAD_INPUT, cases[i][1]);
}

static void initial_values_do_not_depend_on_the_range_read(void **state) {
    (void)state;
    enum { COUNT = 100000 };
    static float whole[COUNT];
    static float part[COUNT];
    Error error;
    Graph graph;
    WeightReader *reader = NULL;
    Dice dice = {.seed = 3};
    assert_ok(build("'model_type':'gpt2'", 0, &graph, &error));
    assert_ok(weights_random(&graph, 7, &reader, &error));
    assert_ok(weights_read(reader, 0, (Range){0, COUNT}, whole, &error));
    for (int32_t draw = 0; draw < 200; draw++) {
        int64_t begin = dice_between(&dice, 0, COUNT - 20);
        int64_t size = dice_between(&dice, 0, 20);
        part[size] = 99;
        assert_ok(weights_read(reader, 0, (Range){begin, begin + size}, part, &error));
        assert_memory_equal(part, whole + begin, (size_t)size * sizeof(float));
        assert_true(part[size] == 99);
    }
    assert_ok(weights_read(reader, 1, (Range){0, 8}, part, &error));
    assert_memory_not_equal(part, whole, 8 * sizeof(float));
    weights_close(reader);
    graph_free(&graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(built_in_shapes_have_the_published_sizes),
        cmocka_unit_test(the_hashes_of_graphs_never_change),
        cmocka_unit_test(the_hashes_of_later_families_never_change),
        cmocka_unit_test(each_dropout_rate_sits_at_its_own_sites),
        cmocka_unit_test(windows_follow_each_familys_rule),
        cmocka_unit_test(a_bad_or_unsupported_field_is_refused_by_name),
        cmocka_unit_test(initial_values_do_not_depend_on_the_range_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
