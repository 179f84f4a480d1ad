"""Every model variant trains as in transformers, and its export is the same model again."""

import json
import shutil

import numpy as np
import pytest
import torch
from harness import compare, reference
from harness.families import LLAMA3, TYPES, VARIANTS
from safetensors.torch import save_file


def assert_export_has_the_trainers_loss(run, data, length):
    loss, _ = reference.evaluate(run.model, np.load(data), length)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_and_export_match_transformers(check_parity, sgd_case, token_file, variant):
    family, fields = VARIANTS[variant]
    maths = sgd_case(family, **fields) | {"weight_decay": 0.01}
    eval_data = token_file(100, 211, seed=1)
    ranks, recompute = (2, "reentrant") if variant in TYPES else (3, "non-reentrant")
    run = check_parity(maths, eval_data=eval_data, ranks=ranks, recompute=recompute)
    assert compare.read_weights(run.model).keys() == compare.read_weights(maths["model"]).keys()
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
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500000.0}},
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
