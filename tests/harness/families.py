"""Small models of every family, as a model_type and the fields that make_model is given."""

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL = "original_max_position_embeddings"

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {ORIGINAL: 32}
LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16, "rope_theta": 30.0}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 40.0}


def rope(**settings):
    return {"rope_parameters": {"rope_type": "default"} | settings}


def rope_by_type(full, sliding):
    both = {FULL: full, SLIDING: sliding}
    return {"rope_parameters": {name: {"rope_type": "default"} | both[name] for name in both}}


def longrope(pairs, **settings):
    short, long = ([1 + slope * pair for pair in range(1, pairs + 1)] for slope in (0.2, 3.0))
    return rope(rope_type="longrope", short_factor=short, long_factor=long, **settings)


# The tokens of make_tokens(_, 211) often include this one.
PADDED = {"pad_token_id": 148}
BIASED = {"attention_bias": True}
MIXED = {"sliding_window": 5, "layer_types": [SLIDING, FULL]}
UNTIED = {"tie_word_embeddings": False}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7} | MIXED
GEMMA3 = GEMMA | rope_by_type(LINEAR | {"rope_theta": 90.0}, {"rope_theta": 20.0})
GEMMA4 = {"head_dim": 8, "global_head_dim": 12, "sliding_window": 5}
GEMMA4 |= {"vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 22}
GEMMA4_SHARING = GEMMA4 | {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
GEMMA4_SHARING |= {"layer_types": [FULL, SLIDING, FULL]}
GEMMA4_SHARING |= {"use_double_wide_mlp": True, "final_logit_softcapping": 2.0}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.6}
GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 1.5}
MINISTRAL3 = {"head_dim": 12} | rope(**YARN | {ORIGINAL: 6}, llama_4_scaling_beta=0.5)

LINEAR_ATTENTION = "linear_attention"
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 28}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 26}
GPT_OSS = EXPERTS | {"head_dim": 12, "sliding_window": 5}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
DELTA_NET |= {"linear_key_head_dim": 10, "linear_value_head_dim": 6}
# A head's first output is near zero if its query and key are near a right angle. With a small
# epsilon its norm then magnifies rounding a thousand times, in PyTorch too.
QWEN3_5 = DELTA_NET | {"rms_norm_eps": 1e-2, "layer_types": [LINEAR_ATTENTION, FULL]}
QWEN3_5 |= rope(rope_theta=50.0, mrope_section=[1, 1, 0], mrope_interleaved=True)

SPARSE = {
    "mixtral": ("mixtral", EXPERTS),
    "qwen2_moe": ("qwen2_moe", SHARED),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "head_dim": 12}),
    "olmoe": ("olmoe", EXPERTS),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5 | SHARED),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5 | SHARED | UNTIED),
}

# One of each type, with all that sets it apart.
TYPES = {
    "gemma": ("gemma", {"head_dim": 12} | PADDED),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 0.8, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("gemma3_text", GEMMA3),
    "gemma3": ("gemma3", GEMMA3),
    "gemma4_text": ("gemma4_text", GEMMA4_SHARING | PADDED),
    "gemma4": (
        "gemma4",
        GEMMA4 | PADDED | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "phi3": ("phi3", longrope(3, partial_rotary_factor=0.75) | {ORIGINAL: 12}),
    "olmo2": ("olmo2", PADDED),
    "olmo3": ("olmo3", MIXED | rope_by_type(YARN, {"rope_theta": 70.0})),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "ministral": ("ministral", MIXED | {"head_dim": 8}),
    "ministral3": ("ministral3", MINISTRAL3),
    "mistral3": ("mistral3", MINISTRAL3 | UNTIED | {"text": "ministral3"}),
    "gpt_neox": ("gpt_neox", PADDED | rope(partial_rotary_factor=0.5, rope_theta=50.0)),
    "glm4": ("glm4", {"head_dim": 12, "rope_theta": 50.0} | rope(partial_rotary_factor=0.5)),
    "cohere2": ("cohere2", MIXED | {"logit_scale": 0.6}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5": ("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}),
} | SPARSE

VARIANTS = TYPES | {
    "llama 2": ("llama", {"num_key_value_heads": 4}),
    "grouped queries, in several files": ("llama", {"shard_size": "30KB"}),
    "tied, one key head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "biases": ("llama", BIASED | {"mlp_bias": True}),
    "head size, epsilon": ("llama", {"head_dim": 12, "rms_norm_eps": 1e-2}),
    "attention dropout": ("llama", {"attention_dropout": 0.2}),
    "linear RoPE, exact GELU": ("llama", rope(**LINEAR) | {"hidden_act": "gelu"}),
    "YaRN": ("qwen2", rope(**YARN) | {"head_dim": 16}),
    "YaRN with its own bounds": (
        "llama",
        {"head_dim": 16}
        | rope(**YARN, beta_fast=1.5, beta_slow=0.3, truncate=False, mscale=2, mscale_all_dim=0.5),
    ),
    "longrope, short": ("llama", longrope(4, factor=2.0, attention_factor=1.3, **{ORIGINAL: 48})),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_dropout": 0.1}),
    "gpt2, exact gelu": ("gpt2", {"activation_function": "gelu", "n_inner": 50}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "layer_norm_epsilon": 1e-2}),
    "gpt2, untied": ("gpt2", UNTIED),
}

# Each type again, with the fields that its first variant leaves as they are.
COMMON = {"attention_dropout": 0.1, "rms_norm_eps": 1e-2} | PADDED
OTHERWISE = {
    "gemma": {"head_dim": 8, "hidden_act": "gelu"} | UNTIED | BIASED | rope(rope_theta=50.0),
    "gemma2": {"head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 8}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    | {"hidden_activation": "silu"}
    | UNTIED
    | BIASED
    | rope(**LINEAR),
    "gemma3_text": {"head_dim": 8, "sliding_window": 4, "sliding_window_pattern": 2}
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "hidden_activation": "gelu"}
    | UNTIED
    | BIASED
    | rope_by_type(LLAMA3, YARN),
    "gemma4_text": GEMMA4
    | {"hidden_activation": "gelu", "vocab_size_per_layer_input": 310}
    | UNTIED
    | BIASED
    | rope_by_type(PROPORTIONAL | {"factor": 2.0}, LINEAR | {"rope_theta": 30.0}),
    "phi3": {"resid_pdrop": 0.2, "embd_pdrop": 0.3, "sliding_window": 5, "hidden_act": "gelu_new"}
    | {"tie_word_embeddings": True},
    "olmo2": {"tie_word_embeddings": True, "head_dim": 12} | BIASED | rope(rope_theta=50.0),
    "olmo3": {"sliding_window": 4, "hidden_act": "gelu"} | BIASED,
    "granite": {"mlp_bias": True, "tie_word_embeddings": True} | BIASED | rope(**YARN),
    "smollm3": {"no_rope_layers": [0, 1, 1], "use_sliding_window": True, "sliding_window": 4}
    | {"mlp_bias": True}
    | UNTIED
    | rope(**YARN),
    "ministral": {"head_dim": 12, "sliding_window": 4, "tie_word_embeddings": True},
    "ministral3": {"head_dim": 8, "sliding_window": 4, "tie_word_embeddings": True},
    "gpt_neox": {"use_parallel_residual": False, "hidden_dropout": 0.2, "attention_bias": False}
    | {"hidden_act": "gelu_fast", "layer_norm_eps": 1e-2, "tie_word_embeddings": True}
    | rope(**LINEAR, partial_rotary_factor=1.0),
    "glm4": {"head_dim": 16, "attention_bias": False, "tie_word_embeddings": True}
    | rope(**YARN, partial_rotary_factor=0.75),
    "cohere2": {"sliding_window": 4, "layer_norm_eps": 1e-2, "logit_scale": 1.5}
    | UNTIED
    | BIASED
    | rope(rope_theta=50.0),
    "mixtral": EXPERTS
    | {"num_experts_per_tok": 5, "sliding_window": 4, "head_dim": 12, "hidden_act": "gelu"},
    "qwen2_moe": SHARED
    | QWEN_WINDOW
    | {"norm_topk_prob": True, "qkv_bias": False, "mlp_only_layers": [0]},
    "qwen3_moe": QWEN_EXPERTS
    | QWEN_WINDOW
    | BIASED
    | {"decoder_sparse_step": 2, "num_experts_per_tok": 1, "tie_word_embeddings": True},
    "olmoe": EXPERTS | BIASED | {"norm_topk_prob": True, "num_experts_per_tok": 3},
    "gpt_oss": GPT_OSS
    | {"attention_bias": False, "layer_types": [FULL, SLIDING], "tie_word_embeddings": True}
    | rope(rope_theta=50.0),
    "qwen3_5_text": DELTA_NET
    | BIASED
    | {"num_hidden_layers": 3, "full_attention_interval": 2, "linear_conv_kernel_dim": 2}
    | {"linear_num_key_heads": 4}
    | rope(**YARN, partial_rotary_factor=0.5),
    "qwen3_5_moe_text": DELTA_NET
    | SHARED
    | {"layer_types": [FULL, LINEAR_ATTENTION], "linear_num_key_heads": 1},
}
for family, fields in OTHERWISE.items():
    common = {
        name: COMMON[name]
        for name in COMMON
        if name != "rms_norm_eps" or "layer_norm_eps" not in fields
    }
    VARIANTS[f"{family}, otherwise"] = (family, common | fields)

VARIANTS |= {
    "gemma3, whose cap is unused": ("gemma3", GEMMA | UNTIED | {"final_logit_softcapping": 1.0}),
    "gemma4_text, no layer inputs": ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 0}),
    "gemma4_text, sharing the latest keys of each type": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 6, "num_kv_shared_layers": 3}
        | {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL]},
    ),
    "gpt_neox, parallel dropout": ("gpt_neox", {"hidden_dropout": 0.2, "attention_dropout": 0.1}),
    "mistral3 around mistral": ("mistral3", {"sliding_window": 5, "tie_word_embeddings": True}),
}
