"""bitsandbytes as the reference for --quantize nf4."""

import re

import torch
from bitsandbytes import functional
from transformers.pytorch_utils import Conv1D

from harness.models import is_of_text


def quantize(values):
    return functional.quantize_4bit(
        values, blocksize=64, quant_type="nf4", compress_statistics=False
    )


def rounded(weight):
    codes, state = quantize(weight.contiguous())
    return functional.dequantize_4bit(codes, state).reshape(weight.shape)


@torch.no_grad()
def round_blocks(model, chosen=lambda name: True):
    """Gives the blocks' linear layers their dequantised weights, and returns the model.

    transformers transposes GPT-2's for bitsandbytes. A stack of experts is one tensor.
    """
    for name, module in model.named_modules():
        in_block = re.search(r"\.(h|layers)\.\d+\.", name) and is_of_text(name)
        if not in_block or "lora_" in name or not chosen(name):
            continue
        if type(module).__name__.endswith("Experts"):
            for stack in (module.gate_up_proj, module.down_proj):
                stack.copy_(rounded(stack))
        elif isinstance(module, Conv1D):
            module.weight.copy_(rounded(module.weight.T).T)
        elif isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight))
    return model
