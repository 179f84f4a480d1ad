"""Errors name options as Python's keywords, and leave the caller's own text as it is."""

import json
import re

import pytest
import shardline

pytestmark = pytest.mark.usefixtures("built_library")
CONFIG = {"model_type": "gpt2", "vocab_size": 64, "n_positions": 8, "n_embd": 24, "n_layer": 8}


def model_in(folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder / "config.json"


def refusal(model, **options):
    with pytest.raises(shardline.InputError) as caught:
        shardline.plan(model, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 99}, "seq_len=99 is longer than the 8 positions"),
        ({"seq_len": 0}, "seq_len= must be at least 1"),
        ({"lora_alpha": 4}, "lora_alpha= needs lora_rank=, such as 8"),
        ({"merge": False}, "merge=False needs lora_rank="),
        ({"ranks": 4, "shard_group": 3}, "shard_group=3 must divide"),
        ({"freeze": ["*.x"]}, "freeze='*.x' matches no parameter"),
        ({"wrap": "size:x"}, 'wrap="size:x" needs a positive number'),
        ({"memory_limit": 1000}, 'more ranks, offload="all"'),
        ({"memory_limit": 1000}, 'MiB"). What would help: a higher memory_limit='),
        ({"seqlen": 4}, "unknown option seqlen; did you mean seq_len=?"),
        ({"eval_data": "a"}, "eval_data belongs to the shardline command"),
    ],
)
def test_options_are_named_as_keywords(tmp_path, options, message):
    said = refusal(model_in(tmp_path), **options)
    assert message in said
    assert not re.search(r"--[a-z]", said)


def test_paths_and_values_that_hold_a_flag_are_quoted_as_they_are(tmp_path):
    model = model_in(tmp_path / "try --seq-len 8")
    assert f"seq_len=99 is longer than the 8 positions that {model} " in refusal(model, seq_len=99)
    assert f'model="{model}x": no such file' in refusal(f"{model}x")
    assert "sharding= cannot be 'a --clip 1'" in refusal(model, sharding="a --clip 1")
    with shardline.Trainer(model) as trainer, pytest.raises(shardline.InputError) as caught:
        trainer.resume(tmp_path / "with --lora-rank 8")
    assert "with --lora-rank 8" in str(caught.value)


def test_only_a_plan_takes_a_card(tmp_path):
    model = model_in(tmp_path)
    assert shardline.plan(model, gpu="h100")["options"]["device"] == "cuda"
    with pytest.raises(shardline.InputError, match="gpu= is for plans"):
        shardline.Trainer(model, gpu="h100")


def test_workers_that_torchrun_did_not_start_are_not_told_to_give_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(shardline.InputError, match="mpirun -n 2") as caught:
        shardline.Trainer(model_in(tmp_path))
    assert "ranks" not in str(caught.value)


def test_a_parameter_is_suggested_only_for_a_near_miss(tmp_path):
    with shardline.Trainer(model_in(tmp_path)) as trainer:
        with pytest.raises(shardline.InputError, match=r"mean transformer\.h\.1\.ln_2\.bias\?"):
            trainer.parameter("transformer.h.1.ln2.bias")
        with pytest.raises(shardline.InputError, match=r"have names like transformer\.h\."):
            trainer.parameter("encoder")
