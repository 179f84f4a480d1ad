"""`export` turns a checkpoint into the folder that its run would have written."""

import json
import os
import shutil

import pytest
import torch
from harness import programs
from harness.checkpoints import assert_same_tensors, read_state
from harness.files import contents


def saved_weights(checkpoint, dtype):
    return {
        name.removeprefix("weights/"): tensor.to(dtype)
        for name, tensor in read_state(checkpoint).items()
        if name.startswith("weights/")
    }


@pytest.fixture
def checkpoint(shared, model_folder):
    run = shared(programs.train, model=model_folder("llama"), data="random", steps=2, ranks=3)
    return run.folder / "checkpoints" / "step-2"


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("gpt2", torch.float32, {"export_precision": "fp16"}),
        ("llama", torch.bfloat16, {"ranks": 3, "wrap": "block", "precision": "bf16"}),
    ],
)
def test_it_equals_the_runs_own_export(train, model_folder, tmp_path, family, dtype, options):
    source = shutil.copytree(model_folder(family, dtype=dtype), tmp_path / "source")
    (source / "tokenizer_config.json").write_text('{"eos_token": "end"}')
    run = train(model=source, data="random", steps=2, **options)
    shutil.rmtree(source)
    programs.shardline("export", checkpoint=run.folder / "checkpoints/step-2", out=tmp_path / "out")
    exported = contents(tmp_path / "out")
    assert {"tokenizer_config.json", "generation_config.json"} < exported.keys()
    assert exported == contents(run.model)


def test_a_large_model_is_split_in_the_precision_asked_for(checkpoint, models, tmp_path):
    out = tmp_path / "out"
    options = {"export_precision": "bf16", "max_file_size": "30KB"}
    programs.shardline("export", checkpoint=checkpoint, out=out, **options)
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 2
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert_same_tensors(models.read_weights(out), saved_weights(checkpoint, torch.bfloat16))
    models.load_model(out)


def test_mistaken_folders_are_refused(checkpoint, tmp_path):
    before = contents(checkpoint)
    out = tmp_path / "out"
    for options, words in [
        ({"out": out}, "needs --checkpoint"),
        ({"checkpoint": checkpoint}, "needs --out"),
        ({"checkpoint": tmp_path / "absent", "out": out}, "there is no checkpoint"),
        ({"checkpoint": checkpoint.parents[1], "out": out}, "such as run/checkpoints/step-100"),
        ({"checkpoint": checkpoint, "out": checkpoint}, "is not a model that Shardline exported"),
    ]:
        assert words in programs.shardline("export", **options, status=2).stderr
    assert contents(checkpoint) == before
    assert not os.listdir(tmp_path)


def test_a_failed_write_is_reported_and_leaves_nothing(checkpoint, tmp_path):
    export = ["export", "--checkpoint", checkpoint, "--out", tmp_path / "out"]
    result = programs.run(["prlimit", "--fsize=10000", programs.SHARDLINE, *export], status=1)
    assert "model.safetensors: File too large" in result.stderr
    assert not os.listdir(tmp_path)
