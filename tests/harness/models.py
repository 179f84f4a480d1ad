"""Makes small Hugging Face model folders and token files, and reads weights back."""

import copy
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}

# Sizes that divide neither by the rank counts nor by a vector's length.
GPT2_SHAPE = {
    "vocab_size": 211,
    "n_embd": 48,
    "n_head": 3,
    "n_layer": 2,
    "n_positions": 64,
    "embd_pdrop": 0.0,
    "attn_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
LLAMA_SHAPE = {
    "vocab_size": 301,
    "hidden_size": 32,
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
}
VISION_SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
# Gemma 4's vision tower has scalars that are infinite.
VISION_FIELDS = {
    "gemma3": {"image_size": 16},
    "mistral3": {"image_size": 16},
    "gemma4": {"num_key_value_heads": 2, "position_embedding_size": 8, "use_clipped_linears": True},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
}
# The standard deviation about each mean. Gates forget slowly, so that the state matters.
DELTA_NET_VALUES = {"A_log": (-1.5, 0.7), "dt_bias": (0, 0.5), "conv1d.weight": (0, 0.5)}
PART = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


def make_config(family, **fields):
    """The fields of a wrapper are those of its text side, whose type may be given as `text`."""
    fields = NO_SPECIAL_TOKENS | (GPT2_SHAPE if family == "gpt2" else LLAMA_SHAPE) | fields
    fields = copy.deepcopy(fields)  # transformers fills in the dicts that it is given
    if family not in VISION_FIELDS:
        return transformers.AutoConfig.for_model(family, **fields)
    if "text" in fields:
        fields["model_type"] = fields.pop("text")
    return transformers.AutoConfig.for_model(
        family,
        text_config=fields,
        vision_config=VISION_SHAPE | VISION_FIELDS[family],
        tie_word_embeddings=fields.get("tie_word_embeddings", True),
    )


def loader_of(config):
    is_wrapper = config.model_type in VISION_FIELDS
    return (
        transformers.AutoModelForImageTextToText
        if is_wrapper
        else transformers.AutoModelForCausalLM
    )


def is_of_text(name):
    return not any(word in name for word in ("vision", "visual", "multi_modal"))


def make_model(folder, family="gpt2", *, seed=0, dtype=torch.float32, shard_size="1GB", **fields):
    """Saves a random model of `family` (a model_type); `fields` change its config.

    Fresh models have zero biases, unit norm weights and nearly uniform attention, which would hide
    many faults. Here every parameter matters. Vectors stay near where they start, or training would
    be so unsteady that PyTorch's own roundings grew beyond any tolerance.
    """
    config = make_config(family, **fields)
    model = loader_of(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    width = config.get_text_config().hidden_size
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            own = [values for end, values in DELTA_NET_VALUES.items() if name.endswith(end)]
            if own:
                parameter.normal_(*own[0], generator=generator)
                continue
            if parameter.ndim > 1:
                parameter.normal_(0, 0.7 * width**-0.5, generator=generator)
                continue
            parameter.normal_(parameter[0].round().item(), 0.2, generator=generator)
            if family.startswith("gemma4") and ("q_norm" in name or ".post_" in name):
                parameter *= 0.4  # its scores have no scale, and it has three branches
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def load_model(folder, **keywords):
    """Loads a folder in fp32, and insists that its keys are exactly the model's.

    Only its text side is trainable. Only eager attention has soft caps.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type == "gemma2":
        keywords["attn_implementation"] = "eager"
    model, report = loader_of(config).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **keywords
    )
    assert not any(report.values()), report
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_of_text(name))
    return model


def read_weights(folder):
    """Every tensor in a folder's safetensors files, by name, as stored."""
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"{folder} has no weights"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_parameters(folder):
    """Those of read_weights that are trained, by the names of their modules."""
    renamed = {"language_model.model.": "model.language_model."}
    renamed |= {"language_model.lm_head.": "lm_head.", "embed_out.": "lm_head."}
    parameters = {}
    for name, tensor in read_weights(folder).items():
        stored = next((start for start in renamed if name.startswith(start)), "")
        if is_of_text(name) and not name.endswith("layer_scalar"):
            parameters[renamed.get(stored, "") + name.removeprefix(stored)] = tensor
    return stack_experts(parameters)


def stack_experts(tensors):
    """Joins each expert's matrices as transformers does on loading."""
    places = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
    whole, parts = {}, {}
    for stored, tensor in tensors.items():
        name = stored.replace(".block_sparse_moe.", ".mlp.")
        if match := PART.fullmatch(name):
            module, expert, part = match.groups()
            stack = f"{module}.{'gate_up_proj' if part in places else 'down_proj'}"
            parts.setdefault(stack, {})[int(expert), places.get(part, 0)] = tensor
        else:
            whole[name] = tensor
    for name, own in parts.items():
        rows = torch.cat([own[key] for key in sorted(own)])
        whole[name] = rows.view(max(own)[0] + 1, -1, rows.shape[1])
    return whole


def make_tokens(folder, count, vocabulary, *, seed=0, dtype=np.int32):
    """Saves `count` ids below `vocabulary` as a 1-D .npy file.

    They follow Zipf's law, so that rows repeat tokens and there is something to learn.
    """
    odds = 1 / np.arange(1, vocabulary + 1)
    generator = np.random.default_rng(seed)
    ids = generator.permutation(vocabulary)
    path = Path(folder, "tokens.npy")
    np.save(path, generator.choice(ids, count, p=odds / odds.sum()).astype(dtype))
    return path
