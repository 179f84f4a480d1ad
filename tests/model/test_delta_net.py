"""What only models with a delta net have: a state that is carried from chunk to chunk."""

import shutil

import numpy as np
import pytest
import shardline
import torch
from harness import compare, models, programs, reference, runs
from harness.families import DELTA_NET, LINEAR_ATTENTION, QWEN3_5
from harness.files import read_json, write_json
from safetensors.torch import load_file, save_file

LONG = QWEN3_5 | {"max_position_embeddings": 512}


def test_rows_of_several_chunks_train_as_in_transformers(check_parity, sgd_case):
    maths = sgd_case("qwen3_5_text", **LONG) | {"seq_len": 150, "batch_size": 2, "steps": 3}
    check_parity(maths, ranks=2, recompute="selective")


def test_no_state_leaks_from_the_example_before(model_folder, built_library):
    """Rows of a micro-batch lie end to end, as packed examples do."""
    with shardline.Trainer(
        model_folder("qwen3_5_text", **LONG), seq_len=100, micro_batch=2
    ) as trainer:
        own = list(range(100))
        first, second = (trainer.logprobs([[token] * 100, own])[1] for token in (5, 6))
    assert np.array_equal(first, second)


def test_a_prompt_of_several_chunks_goes_on_as_in_transformers(model_folder, built_library):
    folder = model_folder("qwen3_5_text", **LONG)
    ids = torch.randint(211, (1, 300), generator=torch.Generator().manual_seed(0))
    with shardline.Trainer(folder, seq_len=16, paranoid=True) as trainer:
        replies = trainer.generate([ids[0].tolist(), ids[0, :70].tolist()], 12)
    model = models.load_model(folder)
    for reply, prompt in zip(replies, (ids, ids[:, :70]), strict=True):
        wanted = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12)
        assert reply.tokens == wanted[0, -12:].tolist()


def test_the_memory_of_delta_layers_is_linear_in_the_length(tmp_path):
    config = {"model_type": "qwen3_5_text", "vocab_size": 256, "hidden_size": 1024}
    config |= {"num_hidden_layers": 2, "layer_types": [LINEAR_ATTENTION] * 2}
    options = {"model": write_json(tmp_path / "config.json", config), "batch_size": 1}
    sizes = [
        programs.plan(**options, seq_len=length, recompute="none")["memory_bytes"]
        for length in (4096, 8192, 12288)
    ]
    assert sizes[2] - sizes[1] == pytest.approx(sizes[1] - sizes[0], rel=0.02)


def test_new_gates_start_as_in_transformers_and_default_targets_fit_any_layers(
    token_file, train, tmp_path
):
    config = {"model_type": "qwen3_5_text"} | models.LLAMA_SHAPE | DELTA_NET
    model = write_json(tmp_path / "shape.json", config | {"linear_num_value_heads": 64})
    run = train(model=model, data=token_file(100, 211), seq_len=8, steps=0)
    weights = models.read_weights(run.model)
    rates = weights["model.layers.0.linear_attn.A_log"].exp()
    assert 0.01 <= rates.min() < 2 < 14 < rates.max() <= 16
    for ones in ("dt_bias", "norm.weight"):
        assert (weights[f"model.layers.0.linear_attn.{ones}"] == 1).all()
    plan = programs.plan(model=run.model, lora_rank=2)
    assert plan["trainable_parameters"] == 2 * 2 * (32 + 40 + 64 * 6)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text"])
def test_published_fields_and_the_layer_for_more_tokens_are_kept(sgd_case, train, tmp_path, family):
    published = {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
    published |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    options = sgd_case(family, **QWEN3_5 | published | {"full_attention_interval": 4})
    model = tmp_path / "model"
    model.mkdir()
    write_json(model / "config.json", read_json(options["model"] / "config.json"))
    extra = {
        "mtp.fc.weight": torch.randn(32, 64),
        "mtp.layers.0.mlp.up_proj.weight": torch.randn(3),
    }
    save_file(models.read_weights(options["model"]) | extra, model / "model.safetensors")
    run = train(**options | {"model": model, "steps": 0})
    compare.assert_same_weights(run.model, model)
    exported = read_json(run.model / "config.json")
    assert exported.get("text_config", exported)["rope_parameters"]["mrope_section"] == [1, 1, 0]
    found = programs.evaluate(model=run.model, data=options["data"], seq_len=19)["loss"]
    wanted, _ = reference.evaluate(run.model, np.load(options["data"]), 19)
    assert found == pytest.approx(wanted, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize(
    "more", [{"precision": "bf16"}, {"quantize": "nf4"}, {"ranks": 2}], ids=str
)
def test_gates_in_fp32_among_bf16_weights_stay_as_they_came(sgd_case, train, tmp_path, more):
    """Published files have them so."""
    options = sgd_case("qwen3_5", **QWEN3_5, dtype=torch.bfloat16) | {"steps": 2}
    model = shutil.copytree(options["model"], tmp_path / "model")
    weights = models.read_weights(model)
    precise = [name for name in weights if name.endswith(("A_log", "linear_attn.norm.weight"))]
    weights |= {name: weights[name].float() * 1.001 for name in precise}
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    run = train(**options | {"model": model}, **more, lora_rank=2, stop_after=1)
    shutil.rmtree(model)
    programs.shardline("train", out=run.folder, resume="auto")
    exported = models.read_weights(run.model)
    assert {name: each.dtype for name, each in exported.items()} == {
        name: each.dtype for name, each in weights.items()
    }
    assert precise
    assert all(torch.equal(exported[name], weights[name]) for name in precise)
    first, last = (runs.checkpoint(run.folder, n) / "shard-frozen.safetensors" for n in (1, 2))
    assert first.samefile(last)
    assert load_file(last)["weights/model.language_model.norm.weight"].dtype == torch.bfloat16
    programs.shardline("export", checkpoint=last.parent, out=tmp_path / "again")
    compare.assert_same_weights(tmp_path / "again", run.model)
