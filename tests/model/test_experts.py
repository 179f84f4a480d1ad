"""What only models with routed experts have: idle experts, loads, an auxiliary loss and stacks."""

import re

import numpy as np
import pytest
import shardline
import torch
from harness import compare, models, programs, reference
from harness.examples import write_rows
from harness.families import EXPERTS, QWEN_EXPERTS, SPARSE, TYPES
from harness.files import write_json
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence

MIB = 2**20
each_type = pytest.mark.parametrize("kind", SPARSE)


def with_many_experts(kind):
    family, fields = SPARSE[kind]
    return family, fields | {next(name for name in fields if name.endswith("_experts")): 48}


def chosen_experts(model, ids):
    """[layers, tokens, choices]"""
    logits = model(ids, use_cache=False, output_router_logits=True).router_logits
    return torch.stack(logits).topk(model.config.get_text_config().num_experts_per_tok).indices


@each_type
def test_experts_may_be_idle_on_one_rank_or_on_all(sgd_case, train, kind):
    """A rank's 12 choices leave most of 48 experts idle, and others in each step."""
    family, fields = with_many_experts(kind)
    maths = sgd_case(family, **fields) | {"batch_size": 2, "seq_len": 6, "lr": 0.05}
    run = train(**maths, shuffle="off", ranks=2, recompute="non-reentrant", paranoid=True)
    expected = reference.train(**maths)
    compare.assert_matches(run, expected)

    rows = torch.stack(reference.cut_rows(np.load(maths["data"]), 6)[:2])[:, :-1]
    chosen = chosen_experts(models.load_model(maths["model"]), rows)
    first, second = (set(rank.flatten().tolist()) for rank in chosen[0].chunk(2))
    assert first - second and second - first
    loads = torch.stack([layer.flatten().bincount(minlength=48) for layer in chosen])
    record = run.metrics[0]
    assert record["idle_experts"] == (loads == 0).sum() > 48
    assert record["expert_load_max"] == pytest.approx(loads.max().item() / 0.5)
    assert record["expert_load_min"] == 0
    assert "aux_loss" not in record

    name = next(name for name in expected.start if name.endswith("experts.down_proj"))
    unmoved = (expected.weights[name] == expected.start[name]).flatten(1).all(1)
    assert unmoved.any()
    assert torch.equal(
        models.read_parameters(run.model)[name][unmoved], expected.start[name][unmoved]
    )


def test_an_idle_experts_gradient_is_zero_and_not_the_last_steps(model_folder, built_library):
    family, fields = with_many_experts("mixtral")
    folder, name = model_folder(family, **fields), "model.layers.0.mlp.experts.down_proj"
    with shardline.Trainer(folder, seq_len=33, batch_size=1) as trainer:
        trainer.step([list(range(33))], lr=0)
        before = trainer.gradient(name).any((1, 2))
        trainer.step([[200, 201]], lr=0)
        after = trainer.gradient(name).any((1, 2))
        assert trainer.parameter(name).shape == (48, 32, 28)
    assert before.sum() > 20
    assert after.sum() == 2


def test_equal_logits_go_to_the_first_experts_in_the_planned_memory(tmp_path):
    """With a router of zeros every token takes the same 4 of 32. A capacity would drop 7 of 8."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
    shape |= {"num_local_experts": 32, "num_experts_per_tok": 4, "max_position_embeddings": 4096}
    even = models.make_model(tmp_path / "even", "mixtral", **shape)
    weights = models.read_weights(even)
    skewed = tmp_path / "skewed"
    skewed.mkdir()
    (skewed / "config.json").write_bytes((even / "config.json").read_bytes())
    zeros = {name: 0 * weights[name] for name in weights if name.endswith(".gate.weight")}
    save_file(weights | zeros, skewed / "model.safetensors")

    options = {"data": "random", "seq_len": 2048, "batch_size": 4, "steps": 1, "threads": 2}
    options |= {"micro_batch": 4, "recompute": "none", "save_every": 0}
    planned = programs.plan(model=skewed, **options)["memory_bytes"]
    peaks, records = [], []
    for model in (even, skewed):
        run = programs.Run(tmp_path / f"{model.name}-run")
        flags = programs.flags(options | {"model": model, "out": run.folder})
        peaks.append(programs.peak_bytes([programs.SHARDLINE, "train", *flags]))
        records += run.metrics
    assert (records[1]["expert_load_max"], records[1]["idle_experts"]) == (8, 2 * 28)
    assert records[0]["expert_load_max"] < 4
    assert planned > 800 * MIB
    assert peaks[1] <= planned
    assert peaks[1] == pytest.approx(peaks[0], abs=20 * MIB)


BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}


def transformers_losses(model, examples):
    """Its own loss for some examples together, with the auxiliary term, and that term."""
    rows = [torch.tensor(ids) for ids in examples]
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    targets = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=-100)
    result = model(
        inputs,
        attention_mask=targets != -100,
        labels=targets,
        shift_labels=targets,
        use_cache=False,
        output_router_logits=True,
    )
    return torch.stack([result.loss, result.aux_loss])


@pytest.mark.parametrize(
    ("kind", "layout", "together"),
    [
        *((kind, {"packing": False, "recompute": "reentrant"}, 4) for kind in SPARSE),
        ("qwen3_moe", {"packing": True}, 4),
        ("qwen3_moe", {"packing": False, "ranks": 2, "micro_batch": 1, "offload": "all"}, 1),
    ],
    ids=str,
)
def test_the_auxiliary_loss_is_transformers_for_each_micro_batch(
    model_folder, train, tmp_path, kind, layout, together
):
    family, fields = SPARSE[kind]
    folder = model_folder(family, **fields | BALANCED)
    generator = torch.Generator().manual_seed(0)
    examples = [torch.randint(211, (n,), generator=generator).tolist() for n in (9, 2, 17, 12)]
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids} for ids in examples])
    options = {"optimizer": "sgd", "clip": 0, "schedule": "constant", "lr": 0.2, "steps": 3}
    options |= {"seq_len": 64, "batch_size": 4, "micro_batch": 4, "paranoid": True}
    run = train(model=folder, data=data, eval_data=data, **options | layout)

    model = models.load_model(folder)
    start, trained = reference.copy_weights(model), reference.trained_parameters(model).values()
    batches = [examples[first : first + together] for first in range(0, 4, together)]
    for record in run.metrics:
        loss, aux_loss = sum(
            transformers_losses(model, batch) * sum(len(ids) - 1 for ids in batch) / 36
            for batch in batches
        )
        assert record["loss"] == pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)
        assert record["aux_loss"] == pytest.approx(aux_loss.item(), abs=compare.LOSS_TOLERANCE)
        for parameter, gradient in zip(
            trained, torch.autograd.grad(loss, list(trained)), strict=True
        ):
            parameter.data -= 0.2 * gradient
    weights = reference.copy_weights(model)
    compare.assert_moved_alike(models.read_parameters(run.model), weights, start)
    loss, aux_loss = transformers_losses(model, examples).tolist()
    assert record["eval_loss"] == pytest.approx(loss - 0.7 * aux_loss, abs=compare.LOSS_TOLERANCE)


def test_a_callers_own_loss_gets_no_auxiliary_term(model_folder, built_library):
    ids, results = [list(range(9))], []
    for more in ({}, BALANCED):
        with shardline.Trainer(model_folder("mixtral", **EXPERTS | more), seq_len=9) as trainer:
            own = trainer.step(ids, weights=np.ones((1, 9)), lr=0)
            results.append((own.loss, own.grad_norm, trainer.step(ids, lr=0).loss))
    assert results[0][:2] == results[1][:2]
    assert results[1][2] > results[0][2] + 1


def test_the_report_plots_the_load(sgd_case, train):
    run = train(**sgd_case("mixtral", **EXPERTS))
    assert "Expert load by step" in (run.folder / "report.html").read_text()


def test_muon_takes_each_experts_matrix_by_itself(sgd_case, train):
    """It leaves a convolution and the experts' biases to AdamW, whose first step is a sign."""
    for kind in ("qwen3_5_moe_text", "gpt_oss"):
        maths = sgd_case(SPARSE[kind][0], **SPARSE[kind][1]) | {"steps": 1, "lr": 0.01}
        gradients = reference.train(**maths | {"lr": 1.0})
        run = train(**maths | {"optimizer": "muon"}, shuffle="off", ranks=2)
        for name, found in models.read_parameters(run.model).items():
            start = gradients.start[name]
            gradient, step = start - gradients.weights[name], (start - found) / 0.01
            if re.search(r"experts\.\w+_proj$", name):
                scale = 0.2 * max(start.shape[1:]) ** 0.5
                coefficients = (3.4445, -4.775, 2.0315)
                wanted = [
                    reference.newton_schulz_in_fp64(each, coefficients, 5, 1e-7)
                    for each in gradient
                ]
                assert (step - scale * torch.stack(wanted)).norm() < 0.01 * step.norm(), name
            elif name.endswith(("conv1d.weight", "proj_bias")):
                clear = gradient.abs() > 1e-4
                torch.testing.assert_close(step[clear], gradient.sign()[clear], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("fields", "options", "said"),
    [
        ({"num_experts_per_tok": 6}, {}, "is more than the 5 experts"),
        ({"num_local_experts": 7}, {}, "is the same field"),
        ({"num_experts": 4097}, {}, "4096"),
        ({"num_expert": 9}, {}, 'write "num_experts"'),
        ({"mlp_only_layers": ["0"]}, {}, "must list the numbers of layers"),
        ({}, {"set": "router_aux_loss_coef=0.1"}, "has no effect"),
        ({}, {"lora_rank": 2, "lora_targets": "q_proj,gate"}, "'gate' is a router"),
        ({}, {"lora_rank": 2, "lora_targets": "up_proj"}, "name both or neither"),
        ({}, {"lora_rank": 2, "lora_targets": "all-linear", "lora_dropout": 0.1}, "--lora-dropout"),
    ],
)
def test_what_experts_cannot_do_is_refused_by_name(tmp_path, fields, options, said):
    config = {"model_type": "qwen3_moe"} | models.LLAMA_SHAPE | QWEN_EXPERTS | fields
    model = write_json(tmp_path / "config.json", config)
    assert said in programs.shardline("plan", model=model, status=2, **options).stderr


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_5_moe"])
def test_the_auxiliary_loss_stays_on_in_a_resume_but_not_in_the_export(sgd_case, train, kind):
    """transformers cannot generate a batch with it."""
    options = sgd_case(kind, **TYPES[kind][1]) | {"steps": 2}
    run = train(**options, set="output_router_logits=true", stop_after=1)
    programs.shardline("train", out=run.folder, resume="auto")
    assert min(run.column("aux_loss")) > 1
    model, ids = models.load_model(run.model), torch.tensor([[5, 6, 7], [8, 9, 10]])
    assert not model.config.get_text_config().output_router_logits
    made = model.generate(ids, attention_mask=ids > 0, max_new_tokens=2, min_new_tokens=2)
    assert made.shape == (2, 5)
