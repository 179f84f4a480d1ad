"""Tiny models of any type that transformers has, with random weights."""

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedConfig

VOCABULARY = 101
MOST_PARAMETERS = 8_000_000

# A config's fields, by the size that they are given.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions max_seq_len",
    48: """intermediate_size n_inner ffn_dim d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        dff d_inner intermediate_size_mlp shared_intermediate_size dense_intermediate_size
        feed_forward_size prefix_dense_intermediate_size""",
    32: """hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width
        input_embedding_size output_embedding_size mamba_d_ssm d_embed""",
    16: """moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        expert_ffn_hidden_size q_lora_rank kv_lora_rank o_lora_rank""",
    8: """head_dim d_kv d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim
        linear_key_head_dim linear_value_head_dim index_head_dim global_head_dim mamba_d_state
        state_size ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input
        laurel_rank index_topk""",
    4: """num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads
        encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts zero_expert_num linear_num_key_heads linear_num_value_heads index_n_heads
        rotary_dim num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_decoder_layers num_encoder_layers num_decoder_attention_heads
        num_encoder_attention_heads""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
FIELDS = {name: size for size, names in SIZES.items() for name in names.split()}

MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mamba_kernels": False}
# What some types need beside that.
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"num_experts_per_tok": 2, "linear_head_dim": 8, "linear_num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "ministral": {"head_dim": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 1},
    "qwen4_exp_text": INDEXER,
    "reformer": {
        "axial_pos_embds_dim": (8, 24),
        "axial_pos_shape": (2, 4),
        "attention_head_size": 8,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 4,
        "hidden_dropout_prob": 0.0,  # it seeds its dropout afresh, so no two runs would agree
        "local_attention_probs_dropout_prob": 0.0,
    },
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "t5": {"decoder_start_token_id": 0},
    "vit": {"image_size": 8, "patch_size": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config):
    """The keywords that make a config of this class tiny."""
    fields = {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = type(value)(**shrunk(value))
        elif name == "attention_hidden_size":  # which follows from the others
            fields[name] = 32 * value // config.hidden_size
        elif name in FIELDS and (isinstance(value, int) or "heads" in name or "pad" in name):
            fields[name] = FIELDS[name]
        elif name == "is_decoder":
            fields[name] = True
    return fields | SPECIAL.get(config.model_type, {})


def tiny(kind, loader=AutoModelForCausalLM, seed=0, **fields):
    transformers.logging.set_verbosity_error()
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**shrunk(config_class()) | fields)
    with torch.device("meta"):
        count = loader.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(seed)
    return loader.from_config(config, dtype=torch.float32)
