"""Every model variant trains as in transformers, and its export is the same model again."""

import json
import shutil

import numpy as np
import pytest
import torch
from harness import compare, programs, reference
from safetensors.torch import save_file

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}

VARIANTS = {
    "llama 2": ("llama", {"num_key_value_heads": 4}),
    "grouped queries, in several files": ("llama", {"shard_size": "30KB"}),
    "tied, one key head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "head size, epsilon": ("llama", {"head_dim": 12, "rms_norm_eps": 1e-2}),
    "attention dropout": ("llama", {"attention_dropout": 0.2}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_dropout": 0.1}),
    "gpt2, exact gelu": ("gpt2", {"activation_function": "gelu", "n_inner": 50}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "layer_norm_epsilon": 1e-2}),
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False}),
}


def assert_export_has_the_trainers_loss(run, data, length):
    loss, _ = reference.evaluate(run.model, np.load(data), length)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_and_export_match_transformers(check_parity, sgd_case, token_file, variant):
    family, fields = VARIANTS[variant]
    maths = sgd_case(family, **fields) | {"weight_decay": 0.01}
    eval_data = token_file(100, 211, seed=1)
    run = check_parity(maths, eval_data=eval_data, ranks=3, recompute="non-reentrant")
    assert_export_has_the_trainers_loss(run, eval_data, 19)


def with_config(model, folder, **fields):
    """A copy of the model whose config has these fields, and no others about RoPE."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3_SCALING},
        {"rope_parameters": LLAMA3_SCALING | {"rope_theta": 500000.0}},
    ],
    ids=["version 4", "version 5"],
)
def test_rope_settings_hold_in_either_spelling(check_parity, sgd_case, tmp_path, fields):
    maths = sgd_case("llama", head_dim=32) | {"seq_len": 64}
    maths["model"] = with_config(maths["model"], tmp_path / "model", **fields)
    run = check_parity(maths, eval_data=maths["data"])
    assert_export_has_the_trainers_loss(run, maths["data"], 64)
    # Version 4 of transformers would silently ignore the new spelling.
    exported = json.loads((run.model / "config.json").read_text())
    assert exported["rope_theta"] == 500000
    assert exported["rope_scaling"]["factor"] == 8


def test_an_unknown_rope_type_is_refused_by_name(sgd_case, tmp_path):
    options = sgd_case("llama")
    yarn = {"rope_type": "yarn", "factor": 4.0}
    options["model"] = with_config(options["model"], tmp_path / "model", rope_scaling=yarn)
    assert "yarn" in programs.shardline("train", status=2, out=tmp_path / "run", **options).stderr


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt2", {}),
        ("llama", {"dtype": torch.bfloat16}),
        ("llama", {"dtype": torch.float16, "tie_word_embeddings": True}),
    ],
)
def test_an_export_after_no_steps_equals_the_input(train, sgd_case, models, family, fields):
    options = sgd_case(family, **fields) | {"steps": 0}
    run = train(**options, ranks=3)
    compare.assert_same_weights(run.model, options["model"])
    models.load_model(run.model)


def test_weights_without_metadata_load_and_are_exported_with_it(train, sgd_case, tmp_path):
    options = sgd_case() | {"steps": 0}
    model = shutil.copytree(options["model"], tmp_path / "model")
    save_file(compare.read_weights(options["model"]), model / "model.safetensors")
    run = train(**options | {"model": model})
    compare.assert_same_weights(run.model, model)
    contents = (run.model / "model.safetensors").read_bytes()
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    assert header["__metadata__"]["format"] == "pt"
