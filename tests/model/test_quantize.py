"""--quantize nf4 against bitsandbytes, and QLoRA against PEFT on the dequantised weights."""

import json
import shutil

import numpy as np
import peft
import pytest
import shardline
import torch
import transformers
from harness import adapters, compare, nf4, preferences, programs, reference, runs
from harness.adapters import LOOP
from harness.files import write_json

QLORA = {"lora_rank": 3, "lora_targets": "all-linear", "quantize": "nf4"}
# No matrix of this Llama is a whole number of blocks.
ODD = {
    "hidden_size": 20,
    "intermediate_size": 50,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
ODD |= {"attention_bias": True, "mlp_bias": True}


@pytest.fixture
def base(shared):
    return shared(adapters.make_base)


@pytest.fixture
def data(shared):
    return shared(adapters.make_data)


def near_ties():
    """Each midpoint between levels and its neighbours, in blocks of awkward scales."""
    levels = nf4.quantize(torch.ones(64))[1].code
    middles = (levels[1:] + levels[:-1]) / 2
    values = torch.cat([middles.nextafter(middles + step) for step in (-1, 0, 1)] + [levels])
    return (torch.cat([values, torch.zeros(3)]) * torch.linspace(0.01, 7, 50)[:, None]).flatten()


@pytest.mark.parametrize("kind", ["normal", "bf16", "short", "ties", "extremes"])
def test_codes_and_scales_are_bitsandbytes(kind, tmp_path):
    normal = torch.randn(64 * 3000, generator=torch.Generator().manual_seed(0)) * 0.02
    values = {
        "normal": normal,
        "bf16": normal.bfloat16().float(),
        "short": normal[:101],
        "ties": near_ties(),
        "extremes": torch.cat([normal[:64] * scale for scale in (0, 1e-39, 1e-30, 1e36)]),
    }[kind]
    values.numpy().tofile(tmp_path / "values")
    programs.tool("nf4_probe", tmp_path / "values", tmp_path / "blocks")
    blocks = np.fromfile(tmp_path / "blocks", [("codes", "u1", 32), ("scale", "<f4")])
    codes, state = nf4.quantize(values)
    assert np.array_equal(blocks["codes"].ravel()[: len(codes)], codes.numpy().ravel())
    assert np.array_equal(blocks["scale"], state.absmax.numpy())


@pytest.mark.parametrize(
    ("family", "fields", "layout"),
    [
        ("llama", {}, {}),
        ("llama", ODD, {"ranks": 3, "wrap": "size:1", "offload": "all", "paranoid": True}),
        ("llama", ODD, {"ranks": 2, "sharding": "none", "micro_batch": 1}),
        ("gpt2", {}, {"ranks": 2, "recompute": "reentrant"}),
        ("gpt2", {"n_embd": 12, "n_inner": 35}, {"ranks": 3}),
    ],
)
def test_training_is_pefts_and_the_export_has_the_originals(
    family, fields, layout, shared, data, models, train
):
    base = shared(adapters.make_base, family, **fields)
    options = LOOP | QLORA | {"model": base, "data": data, "lora_alpha": 12}
    model = adapters.load(base, train(**options | {"steps": 0}).folder / "adapter")
    run = train(**options, **layout)
    start = adapters.assert_trains_like(run, nf4.round_blocks(model), data)
    trained = models.read_weights(run.folder / "adapter")
    compare.assert_moved_alike(trained, adapters.trained_tensors(model), start)
    unrounded = adapters.load(base, run.folder / "adapter")
    adapters.assert_same_logits(models.load_model(run.model), unrounded, data)


def test_a_transposed_matrix_of_several_chunks_is_loaded_whole(model_folder, models, token_file):
    base = model_folder("gpt2", n_layer=1, n_embd=360, n_inner=3100)
    data = token_file(65, 211)
    model = nf4.round_blocks(models.load_model(base))
    with torch.no_grad():
        expected = reference.mean_loss(model, reference.cut_rows(np.load(data), 16))[0].item()
    found = programs.evaluate(model=base, data=data, seq_len=16, quantize="nf4", ranks=2)
    assert found["loss"] == pytest.approx(expected, abs=compare.LOSS_TOLERANCE)


def test_the_adapter_loads_beside_transformers_own_4_bit_model(shared, data, train):
    base = shared(adapters.make_base, hidden_size=64, intermediate_size=128)
    run = train(**LOOP, **QLORA, model=base, data=data, eval_data=data, merge=False)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config)
    # In evaluation mode, bitsandbytes may repack its weights for a kernel in bf16.
    model = peft.PeftModel.from_pretrained(model, run.folder / "adapter").train()
    with torch.no_grad():
        loss, _ = reference.mean_loss(model, adapters.rows_of(data))
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)
    assert "merged_eval_loss" not in run.metrics[-1]


def test_only_frozen_layers_are_quantised(base, data, models, train):
    run = train(**LOOP, model=base, data=data, freeze="*.mlp.*", quantize="nf4", ranks=2)
    model = nf4.round_blocks(reference.load_for_training(base, None), lambda name: "mlp" in name)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "mlp" not in name
    adapters.assert_trains_like(run, model, data)
    exported, original = models.read_weights(run.model), models.read_weights(base)
    assert all(torch.equal(exported[name], original[name]) for name in original if "mlp" in name)
    rows = {"data": data, "seq_len": 15, "quantize": "nf4"}
    saved = runs.checkpoint(run.folder, LOOP["steps"])
    assert programs.evaluate(model=saved, **rows) == programs.evaluate(model=run.model, **rows)


def test_a_run_on_random_tokens_evaluates_its_merged_model_too(base, data, train):
    run = train(**LOOP, **QLORA, model=base, data="random", eval_data=data)
    merged = programs.evaluate(model=run.model, data=data, seq_len=15)["loss"]
    assert run.metrics[-1]["merged_eval_loss"] == pytest.approx(merged, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_run_reports_the_merged_models_eval_loss(base, data, out, ranks):
    options = LOOP | QLORA | {"model": base, "data": data, "eval_data": data, "ranks": ranks}
    options |= {"eval_rows": 7}
    printed = programs.shardline("train", out=out, **options).stdout
    last = programs.Run(out).metrics[-1]
    rows = {"data": data, "seq_len": LOOP["seq_len"], "eval_rows": 7}
    merged = programs.evaluate(model=out / "model", **rows)["loss"]
    assert last["merged_eval_loss"] == pytest.approx(merged, abs=compare.LOSS_TOLERANCE)
    assert abs(last["eval_loss"] - merged) > 100 * compare.LOSS_TOLERANCE
    assert f"with the original weights: {merged:.4f}" in printed

    # A checkpoint is read as it was trained, unless the command says otherwise.
    saved = runs.checkpoint(out, LOOP["steps"])
    for keywords, expected in (
        ({"model": saved}, last["eval_loss"]),
        ({"model": saved, "quantize": "none"}, merged),
        ({"model": base, "adapter": out / "adapter", "quantize": "nf4"}, last["eval_loss"]),
    ):
        found = programs.evaluate(**keywords, **rows)["loss"]
        assert found == pytest.approx(expected, abs=compare.LOSS_TOLERANCE)

    programs.train(out, resume="auto", export_precision="bf16")
    line = (out / "metrics.jsonl").read_text().splitlines()[-1]
    assert line.count("merged_eval_loss") == 1
    again = programs.evaluate(model=out / "model", **rows)["loss"]
    assert json.loads(line)["merged_eval_loss"] == pytest.approx(again, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("objective", ["dpo", "reward", "classify"])
def test_other_objectives_train_as_on_the_dequantised_model(
    objective, shared, models, train, tmp_path
):
    base = shared(preferences.make_model)
    rounded = shutil.copytree(base, tmp_path / "rounded")
    nf4.round_blocks(models.load_model(base)).save_pretrained(rounded)
    rows = preferences.labelled() if objective == "classify" else preferences.pairs()
    data = preferences.write_rows(tmp_path / "rows.jsonl", rows)
    options = {"objective": objective, "data": data, "eval_data": data, "steps": 3, "lr": 0.1}
    options |= {"optimizer": "sgd", "lora_rank": 2}
    run = train(**options, model=base, quantize="nf4", ranks=2)
    expected = train(**options, model=rounded)
    assert run.column("loss") == pytest.approx(expected.column("loss"), abs=compare.LOSS_TOLERANCE)
    if objective == "dpo":  # its references are the quantised model's
        assert "merged_eval_loss" not in run.metrics[-1]
        return
    merged = programs.evaluate(model=run.model, data=data, objective=objective)["loss"]
    assert run.metrics[-1]["merged_eval_loss"] == pytest.approx(merged, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize("start", ["files", "random"])
def test_a_run_resumes_to_the_bit_without_its_model(start, base, data, train, out, tmp_path):
    model = shutil.copytree(base, tmp_path / "base")
    options = LOOP | QLORA | {"model": model, "data": data, "optimizer": "adamw", "lr": 0.01}
    options |= {"precision": "bf16", "ranks": 2, "lora_dropout": 0.1, "train_tokens": "<new>"}
    options |= {"from_scratch": True} if start == "random" else {}
    unbroken = train(**options)
    programs.train(out, **options, stop_after=1)
    shutil.rmtree(model)
    programs.train(out, resume="auto", wrap="root", offload="all")
    assert runs.outcome(out) == runs.outcome(unbroken.folder)


def test_the_library_generates_from_4_bits_and_reads_the_originals(built_library, base, models):
    model = models.load_model(base)
    name, prompt = "model.layers.1.self_attn.k_proj.weight", [5, 9, 200, 31]
    with shardline.Trainer(base, seq_len=16, lora_rank=2, quantize="nf4") as trainer:
        assert torch.equal(torch.as_tensor(trainer.parameter(name)), model.get_parameter(name))
        (reply,) = trainer.generate([prompt], max_new_tokens=8, temperature=0)
    with torch.no_grad():
        logits = nf4.round_blocks(model)(torch.tensor([prompt + reply.tokens])).logits[0, 3:-1]
    best = logits.log_softmax(-1).max(-1)
    assert reply.tokens == best.indices.tolist()
    assert list(reply.logprobs) == pytest.approx(best.values.tolist(), abs=compare.LOSS_TOLERANCE)


def test_weights_are_sharded_gathered_and_offloaded_in_4_bits(tmp_path):
    config = runs.WIDE_CONFIG | {"num_hidden_layers": 8, "hidden_size": 1024, "vocab_size": 8}
    options = {"model": write_json(tmp_path / "config.json", config), "lora_rank": 1, "ranks": 2}
    options |= {"precision": "bf16", "seq_len": 8, "batch_size": 2, "offload": "params"}
    plain, quantised = programs.plan(**options), programs.plan(**options, quantize="nf4")
    for field in ("gathered_bytes", "offload_bytes"):
        assert quantised[field] / plain[field] == pytest.approx(4.5 / 16, rel=0.02)


def test_trls_flag_asks_for_it(base):
    flags = {"model": base, "use_peft": "True", "load_in_4bit": "True"}
    assert "NF4" in programs.shardline("plan", **flags, bnb_4bit_quant_type="nf4").stdout
    assert "NF4" not in programs.shardline("plan", **flags | {"load_in_4bit": "False"}).stdout
    refusal = programs.shardline("plan", **flags, bnb_4bit_quant_type="fp4", status=2)
    assert "only nf4 is offered" in refusal.stderr


def test_what_it_cannot_do_is_refused(base, data, out):
    options = LOOP | {"model": base, "data": data, "out": out}
    for keywords, message in (
        ({"quantize": "nf4"}, "--quantize nf4 needs --lora-rank"),
        ({"quantize": "nf4", "freeze": "*norm*"}, "--freeze matches none"),
    ):
        assert message in programs.shardline("train", **options, **keywords, status=2).stderr
    programs.shardline("train", **options, **QLORA, stop_after=1)
    refusal = programs.shardline("train", out=out, resume="auto", quantize="none", status=2)
    assert "was trained with --quantize nf4 (not none), which cannot change" in refusal.stderr
