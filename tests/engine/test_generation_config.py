"""`generate` obeys generation_config.json as transformers does, unless it is told otherwise."""

import json
import shutil

import pytest
import torch
from harness import programs
from harness.files import edit_json

PROMPT = "Grüße"
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.7}


@pytest.fixture
def model(model_folder, tmp_path):
    """Its vocabulary lacks the end token of bytes, so it never stops early."""
    source = model_folder("llama", vocab_size=256, max_position_embeddings=2048)
    return shutil.copytree(source, tmp_path / "model")


def run(model, settings, status=0, **options):
    if settings is not None:
        (model / "generation_config.json").write_text(json.dumps(settings))
    options = {"model": model, "prompt": PROMPT, "tokenizer": "bytes", "json": True} | options
    return programs.shardline("generate", status=status, **options)


def ids(model, settings, **options):
    return json.loads(run(model, settings, **options).stdout)["ids"]


def test_a_penalty_and_a_limit_give_the_tokens_of_transformers(model, models):
    plain = ids(model, {"max_new_tokens": 40})
    found = ids(model, {"repetition_penalty": 1.5, "max_new_tokens": 40})
    prompt = torch.tensor([list(PROMPT.encode())])
    assert plain != found == models.load_model(model).generate(prompt)[0, -40:].tolist()
    assert ids(model, None, repetition_penalty=1, max_new_tokens=7) == plain[:7]


@pytest.mark.parametrize(
    ("settings", "options", "same"),
    [
        (SAMPLED, {}, {"temperature": 0.8, "top_k": 20, "top_p": 0.7}),
        (SAMPLED, {"temperature": 0}, {}),
        (SAMPLED, {"top_k": 0, "top_p": 1}, {"temperature": 0.8}),
        ({"do_sample": True}, {}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "min_p": 1}, {}, {}),
        (SAMPLED | {"do_sample": False}, {}, {}),
        (SAMPLED | {"do_sample": False}, {"top_p": 1}, {"temperature": 0.8, "top_k": 20}),
        ({"temperature": 0}, {"top_k": 9}, {"temperature": 1, "top_k": 9}),
        ({}, {"top_p": 0.9}, {"temperature": 1, "top_p": 0.9}),
    ],
)
def test_options_are_laid_over_the_file(model, settings, options, same):
    found = ids(model, settings, **options)
    assert found == ids(model, {}, **same)
    assert (found == ids(model, {})) == (not same)


def test_an_adapter_a_checkpoint_and_a_lone_config_have_their_settings(model, train):
    expected = ids(model, SAMPLED)
    tuned = train(model=model, data="random", seq_len=8, steps=1, lr=0, lora_rank=1).folder
    assert ids(tuned / "checkpoints/step-1", None) == expected
    assert ids(model, {}, adapter=tuned / "adapter") == expected
    (model / "generation_config.json").unlink()
    edit_json(model / "config.json", **SAMPLED)
    assert ids(model, None) == expected


def test_the_cache_grows_with_a_reply_that_only_the_file_limits(model):
    assert ids(model, {"max_new_tokens": 1100}) == ids(model, {}, max_new_tokens=1100)


def test_what_is_not_obeyed_is_named_once(model):
    idle = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "suppress_tokens": []}
    assert run(model, idle).stderr == ""
    settings = {"num_beams": 4, "forced_bos_token_id": 0, "max_length": 99}
    first, second = run(model, settings, ranks=2).stderr.splitlines()
    assert "without num_beams, forced_bos_token_id, which" in first
    assert "64 new tokens, and not the max_length" in second
    assert "max_length" not in run(model, settings, max_new_tokens=3).stderr


@pytest.mark.parametrize(
    ("field", "value"),
    [("top_p", 1.5), ("temperature", "hot"), ("do_sample", 2), ("repetition_penalty", 0)],
)
def test_a_bad_value_refuses_generating_but_not_training(model, train, field, value):
    assert f'generation_config.json: "{field}" is' in run(model, {field: value}, status=2).stderr
    train(model=model, data="random", seq_len=8, steps=1)
