"""Plain `shard(model)` gives the gradients of transformers' models, whatever their type.

SHARDLINE_EVERY_MODEL=1 takes every causal type, and not a sample.
"""

import copy
import os
import traceback
import warnings
from functools import cache

import pytest
import torch
import torch.distributed as distributed
import transformers
from harness.tiny_models import VOCABULARY, tiny
from harness.torch_ranks import assert_close, on_ranks
from shardline.torch import shard
from shardline.torch._blocks import find_blocks
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

EVERY = os.environ.get("SHARDLINE_EVERY_MODEL") == "1"
SAMPLE = ["gpt2", "gemma3_text", "ernie4_5", "mixtral", "mamba", "bert", "xlm"]
OTHERS = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "vit": transformers.AutoModelForImageClassification,
}
OPTIONS = {"reentrant": {}, "recompute": {"recompute": True}, "bf16": {"precision": "bf16"}}
UNTRAINABLE = "does not train unsharded"


def backward(model, step):
    torch.manual_seed(10 * step + distributed.get_rank())  # for dropout too
    if model.main_input_name == "pixel_values":
        images = torch.randn(2, 3, 8, 8).bfloat16().float()
        inputs = {"pixel_values": images, "labels": torch.tensor([0, 1])}
    else:
        rows = torch.randint(3, VOCABULARY, (2, 8))
        inputs = {"input_ids": rows, "labels": rows.clone()}
    model.zero_grad()
    model(**inputs).loss.backward()


def own_rows(tensor):
    rows = -(-len(tensor) // distributed.get_world_size()) if tensor.ndim else None
    return tensor[rows * distributed.get_rank() :][:rows] if rows else tensor


def averaged(model):
    """Over the ranks, each of which has run its own rows on the unsharded model."""
    each = [None] * distributed.get_world_size()
    own = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    distributed.all_gather_object(each, {name: g.float().numpy() for name, g in own.items()})
    terms = {
        name: [torch.from_numpy(one[name]) for one in each if name in one]
        for name, _ in model.named_parameters()
    }
    return {name: sum(found) / len(each) if found else None for name, found in terms.items()}


def with_own_shards(model, expected):
    """Each rank checks its own rows, which saves a gather for each parameter."""
    found = {}
    for name, parameter in model.named_parameters():
        found[name] = None
        if parameter.grad is not None:
            found[name] = expected[name].clone()
            own_rows(found[name]).copy_(parameter.grad.to_local())
    return found


def copied(model, reentrant=True):
    model = copy.deepcopy(model).train()
    if reentrant and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def reference(original, precision):
    """Two steps' gradients. In bf16 all weights are bf16, and buffers stay as they are."""
    model, steps = copied(original), []
    for parameter in model.parameters() if precision else ():
        parameter.data = parameter.data.bfloat16()
    for step in range(2):
        backward(model, step)
        steps.append(averaged(model))
        assert all(each.isfinite().all() for each in steps[-1].values() if each is not None)
    return steps


def check_blocks(model):
    blocks = find_blocks(model)
    inside = {module for block in blocks for module in block.modules()}
    assert len(blocks) > 1, "no blocks"
    assert not any(isinstance(block, nn.LayerNorm) for block in blocks), "a norm is a block"
    for name, module in model.named_modules():
        if isinstance(module, GradientCheckpointingLayer):
            assert inside & set(module.modules()), f"{name} is in no block"


def compare(original, expected, keywords):
    """The second step follows the order that the first has taught."""
    model = shard(copied(original, reentrant="recompute" not in keywords), **keywords)
    found = []
    for step, wanted in enumerate(expected):
        backward(model, step)
        found.append(with_own_shards(model, wanted))
    for each, wanted in zip(found, expected, strict=True):
        # A weight that is read twice has its terms summed in fp32 here, and in bf16 there.
        assert_close(each, wanted, 2**-7 if "precision" in keywords else 2e-6)
    check_blocks(original)


def outcomes(kind):
    """By option: "equal", or what is wrong."""
    warnings.simplefilter("ignore")
    build = cache(lambda: tiny(kind, OTHERS.get(kind, transformers.AutoModelForCausalLM)))
    expected, results = cache(lambda precision: reference(build(), precision)), {}
    for option, keywords in OPTIONS.items():
        try:
            steps = expected(keywords.get("precision"))
        except Exception as error:
            results[option] = f"{UNTRAINABLE}: {error!r}"
            continue
        try:
            compare(build(), steps, keywords)
            results[option] = "equal"
        except Exception:
            results[option] = traceback.format_exc(limit=-3)
    return results


def outcomes_of(kinds):
    return {(kind, option): each for kind in kinds for option, each in outcomes(kind).items()}


def test_a_sample_of_types_gives_the_unsharded_gradients():
    for results in on_ranks(2, outcomes_of, [*SAMPLE, *OTHERS]):
        assert results == dict.fromkeys(results, "equal")


if EVERY:

    @pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    def test_a_causal_type_gives_the_unsharded_gradients(kind):
        for results in on_ranks(2, outcomes, kind):
            if results["reentrant"].startswith(UNTRAINABLE):
                pytest.skip(results["reentrant"])
            tried = {key: each for key, each in results.items() if not each.startswith(UNTRAINABLE)}
            assert tried == dict.fromkeys(tried, "equal")
