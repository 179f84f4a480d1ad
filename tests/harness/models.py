"""Makes small Hugging Face model folders and token files, and reads weights back."""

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


def make_model(folder, family="gpt2", *, seed=0, dtype=torch.float32, shard_size="1GB", **fields):
    """Saves a random model of `family` (a model_type); `fields` change its config.

    Fresh models have zero biases, unit norm weights and nearly uniform attention, which would hide
    many faults. Here every parameter matters.
    """
    shape = GPT2_SHAPE if family == "gpt2" else LLAMA_SHAPE
    config = transformers.AutoConfig.for_model(family, **(NO_SPECIAL_TOKENS | shape | fields))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm = parameter.ndim == 1 and name.endswith("weight")
            std = 0.2 if parameter.ndim == 1 else 0.7 * config.hidden_size**-0.5
            parameter.normal_(1.0 if is_norm else 0.0, std, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return Path(folder)


def load_model(folder, **keywords):
    """Loads a folder in fp32, and insists that its keys are exactly the model's."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **keywords
    )
    assert not any(report.values()), report
    return model


def read_weights(folder):
    """Every tensor in a folder's safetensors files, by name, as stored."""
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"{folder} has no weights"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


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
