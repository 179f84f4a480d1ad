"""LoRA and --freeze: the numbers are PEFT's, and what is frozen comes out as it went in."""

import copy
import json
import re
import shutil
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from harness import compare, dropout, programs, reference, runs
from harness.files import contents
from harness.models import load_model, read_weights
from safetensors.torch import load_file

LAST_DROPOUT_SITE = 0xFFFF
ADAMW = {"optimizer": "adamw", "lr": 1e-2, "clip": 1, "weight_decay": 0.1}


def adapter_of(run):
    return run.folder / "adapter"


def rows_of(case):
    return reference.cut_rows(np.load(case["data"]), case["seq_len"])


def with_adapter(case, folder, **keywords):
    """PEFT's model, which must have found exactly the tensors that its config calls for."""
    base = reference.load_for_training(case["model"], None)
    model = peft.PeftModel.from_pretrained(base, folder, **keywords)
    assert peft.get_peft_model_state_dict(model).keys() == read_weights(folder).keys()
    return model


def adapter_masks(step):
    """Draws Shardline's masks in a model that has dropout in its adapters alone."""
    sites = iter(range(LAST_DROPOUT_SITE, 0, -1))

    def drop(x, p, training, inplace=False):
        if p == 0:
            return x
        kept = dropout.kept(0, step, next(sites), p, (x.shape[0], 1, *x.shape[1:]))
        return x * torch.from_numpy(kept).view(x.shape) / (1 - p)

    return mock.patch("torch.nn.functional.dropout", drop)


def assert_trains_like(run, model, case, ours, theirs):
    """Takes the case's SGD steps on `model`, whose trained tensors `theirs` returns."""
    start = copy.deepcopy(theirs(model))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rows, size = rows_of(case), case["batch_size"]
    for step, record in enumerate(run.metrics):
        with adapter_masks(step + 1):
            loss, _ = reference.mean_loss(model, rows[step * size : (step + 1) * size])
        gradients = torch.autograd.grad(loss, trained)
        norm = torch.nn.utils.get_total_norm(gradients).item()
        assert record["loss"] == pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)
        assert record["grad_norm"] == pytest.approx(norm, rel=compare.GRADIENT_TOLERANCE)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.data -= record["lr"] * gradient
    compare.assert_moved_alike({name: ours[name] for name in start}, theirs(model), start)


def same_bytes(first, second):
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def changed_weights(case, folder):
    before, after = read_weights(case["model"]), read_weights(folder)
    assert before.keys() == after.keys()
    return {name for name in before if not same_bytes(before[name], after[name])}


@pytest.mark.parametrize(
    ("family", "lora", "targets", "layout"),
    [
        ("gpt2", {}, ["c_attn"], {"ranks": 3}),
        ("llama", {"lora_alpha": 10}, ["q_proj", "v_proj"], {"ranks": 3, "recompute": "selective"}),
        (
            "gpt2",
            {"lora_targets": "attn.c_proj,c_fc", "lora_alpha": 6.5, "lora_dropout": 0.2},
            ["transformer.h.0.attn.c_proj", "c_fc", "transformer.h.1.attn.c_proj"],
            {"ranks": 2, "sharding": "optimizer", "recompute": "reentrant"},
        ),
        (
            "qwen2",
            {"lora_targets": "all-linear", "lora_dropout": 0.1},
            [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
            {"micro_batch": 2, "recompute": "non-reentrant", "offload": "all", "paranoid": True},
        ),
        (
            "llama",
            {"lora_targets": "k_proj", "freeze": "*.layers.0.*"},
            ["model.layers.1.self_attn.k_proj"],
            {"ranks": 2, "sharding": "gradients", "recompute": "reentrant"},
        ),
    ],
)
def test_training_and_both_exports_agree_with_peft(train, sgd_case, family, lora, targets, layout):
    case = sgd_case(family) | {"shuffle": "off", "lr": 0.5, "lora_rank": 4} | lora
    first = train(**case | {"steps": 1, "lr": 0, "merge": False})
    run = train(**case, **layout, eval_data=case["data"])
    config = json.loads((adapter_of(run) / "adapter_config.json").read_text())
    assert config["target_modules"] == targets
    assert config["base_model_name_or_path"] == str(case["model"])

    model = with_adapter(case, adapter_of(first), is_trainable=True)
    adapter = read_weights(adapter_of(run))
    assert_trains_like(run, model, case, adapter, peft.get_peft_model_state_dict)

    with torch.no_grad():
        loss, _ = reference.mean_loss(with_adapter(case, adapter_of(run)).eval(), rows_of(case))
    losses = [
        run.metrics[-1]["eval_loss"],
        reference.evaluate(run.model, np.load(case["data"]), case["seq_len"])[0],
        programs.evaluate(model=run.model, data=case["data"], seq_len=case["seq_len"])["loss"],
    ]
    assert losses == pytest.approx([loss.item()] * 3, abs=compare.LOSS_TOLERANCE)
    adapted = {name.removeprefix("base_model.model.").replace(".lora_A", "") for name in adapter}
    assert changed_weights(case, run.model) == {name for name in adapted if "lora_B" not in name}


def test_adapters_start_as_pefts_do_and_change_no_other_mask(train, sgd_case):
    case = sgd_case() | {"steps": 1, "lr": 0, "dropout": 0.1}
    run, other = (train(**case, lora_rank=16, lora_dropout=0.5, seed=seed) for seed in (0, 1))
    assert run.column("loss") == train(**case).column("loss")
    others = read_weights(adapter_of(other))
    for name, tensor in read_weights(adapter_of(run)).items():
        if "lora_B" in name:
            assert not tensor.any()
            continue
        unit = tensor * tensor.shape[1] ** 0.5
        assert -1 <= unit.min() < -0.95
        assert 0.95 < unit.max() <= 1
        assert unit.std() == pytest.approx(3**-0.5, rel=0.08)  # 5 standard errors of 768 values
        assert not torch.equal(tensor, others[name])


def test_recomputing_changes_no_bit_of_the_adapters(train, sgd_case):
    case = sgd_case("llama") | ADAMW | {"lora_rank": 4, "lora_dropout": 0.1, "ranks": 2}
    plain, replayed = (train(**case, micro_batch=3, recompute=how) for how in ("none", "reentrant"))
    compare.assert_same_weights(adapter_of(plain), adapter_of(replayed))
    assert all(tensor.any() for tensor in read_weights(adapter_of(plain)).values())


@pytest.mark.parametrize(
    ("family", "globs", "is_frozen"),
    [
        ("gpt2", ["*.wte.*", "*.h.0.*"], lambda name: ".wte." in name or ".h.0." in name),
        ("qwen2", ["*.q_proj.*", "*up_proj*"], lambda name: "q_proj" in name or "up_proj" in name),
    ],
)
def test_freezing_matches_pytorch(train, sgd_case, family, globs, is_frozen):
    case = sgd_case(family) | {"shuffle": "off", "lr": 0.3}
    run = train(**case, freeze=globs, ranks=2, recompute="reentrant", paranoid=True)
    model = load_model(case["model"], attn_implementation="eager").train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not is_frozen(name)

    def trained(model):
        return {name: value.data for name, value in model.named_parameters() if value.requires_grad}

    assert_trains_like(run, model, case, read_weights(run.model), trained)
    assert changed_weights(case, run.model) == trained(model).keys()


def test_ranks_that_own_nothing_trainable_keep_in_step(train, sgd_case):
    case = sgd_case("llama") | ADAMW | {"precision": "fp16", "clip": 0.01, "micro_batch": 2}
    case |= {"freeze": ["*.layers.*", "*embed*", "lm_head.*"]}
    alone, shared = train(**case), train(**case, ranks=3)
    assert changed_weights(case, shared.model) == {"model.norm.weight"}
    assert shared.column("loss_scale") == alone.column("loss_scale")
    rounding = torch.finfo(torch.float16).eps
    for field in ("loss", "grad_norm"):
        assert shared.column(field) == pytest.approx(alone.column(field), rel=rounding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bf16_run_resumes_and_merges_into_the_unrounded_model(sgd_case, tmp_path, dtype):
    case = sgd_case("llama", dtype=dtype) | ADAMW
    base = shutil.copytree(case["model"], tmp_path / "base")
    options = case | {"model": base, "lora_rank": 4, "lora_dropout": 0.1, "precision": "bf16"}
    options |= {"ranks": 2, "save_every": 2, "keep": 1}
    whole = programs.train(tmp_path / "whole", **options)
    parts = programs.train(tmp_path / "parts", **options, stop_after=1)
    shutil.rmtree(base)
    for change in ({"lora_rank": 2}, {"lora_alpha": 1}, {"freeze": "*.0.*"}):
        refusal = programs.shardline(
            "train", out=parts.folder, resume="auto", status=2, **options | change | {"ranks": 1}
        )
        assert "cannot change on resuming" in refusal.stderr
    programs.train(parts.folder, **options, resume="auto")
    assert runs.outcome(parts.folder) == runs.outcome(whole.folder)

    for merge, folder in (("on", whole.model), ("off", adapter_of(whole))):
        out = tmp_path / f"export-{merge}"
        programs.shardline(
            "export", checkpoint=runs.checkpoint(parts.folder, 5), out=out, merge=merge
        )
        assert contents(out) == contents(folder)

    shutil.copytree(case["model"], base)  # PEFT looks at its config
    assert len(changed_weights(case, whole.model)) == 4
    merged = with_adapter(case, adapter_of(whole)).merge_and_unload().state_dict()
    for name, tensor in read_weights(whole.model).items():
        # The matmul is rounded in another order, and then the sum once to the file's type.
        torch.testing.assert_close(
            tensor.float(), merged[name], rtol=torch.finfo(dtype).eps, atol=1e-8
        )


def test_a_folder_never_mixes_two_runs_results(sgd_case, tmp_path):
    case = sgd_case() | {"steps": 1, "save_every": 0}
    run = programs.train(tmp_path, **case, lora_rank=2)
    only_adapter = case | {"lora_rank": 2, "merge": False}
    programs.train(tmp_path, **only_adapter, overwrite=True)
    assert adapter_of(run).exists()
    assert not run.model.exists()
    again = programs.shardline("train", out=tmp_path, **only_adapter, resume="auto")
    assert "finished already" in again.stdout
    programs.train(tmp_path, **case, overwrite=True)
    assert run.model.exists()
    assert not adapter_of(run).exists()


def test_an_adapter_does_not_name_a_base_that_its_merged_model_replaced(sgd_case, tmp_path):
    case = sgd_case() | {"steps": 1, "save_every": 0, "lora_rank": 2}
    run = programs.train(tmp_path, **case)
    for merge, base in (("off", str(run.model)), ("on", None)):
        programs.train(tmp_path, **case | {"model": run.model}, merge=merge, overwrite=True)
        config = json.loads((adapter_of(run) / "adapter_config.json").read_text())
        assert config.get("base_model_name_or_path") == base


def test_a_checkpoint_has_moments_for_the_adapters_alone(train, sgd_case):
    case = sgd_case("llama") | ADAMW | {"steps": 1, "ranks": 2}
    run = train(**case, lora_rank=4)

    def size(tensors):
        return sum(tensor.nbytes for tensor in tensors.values())

    shards = runs.checkpoint(run.folder, 1).glob("shard-*.safetensors")
    saved = sum(size(load_file(shard)) for shard in shards)
    assert saved == size(read_weights(run.model)) + 3 * size(read_weights(adapter_of(run)))


def test_lora_on_gpt2_plans_under_half_the_memory_and_its_own_learning_rate():
    options = {"model": "gpt2", "micro_batch": 1, "recompute": "non-reentrant", "threads": 2}
    full, lora = programs.plan(**options), programs.plan(**options, lora_rank=8)
    assert lora["memory_bytes"] < full["memory_bytes"] / 2
    assert (lora["options"]["lr"], lora["options"]["lora_alpha"]) == (2e-4, 8)


def test_frozen_weights_stay_sharded_and_have_no_state():
    options = {"model": "gpt2", "lora_rank": 8, "micro_batch": 1}
    one, four = (programs.plan(**options, ranks=ranks)["memory"] for ranks in (1, 4))
    adapters = 12 * 8 * (768 + 2304) * 4
    assert one["optimizer"] == 2 * adapters
    assert one["gradients"] == adapters
    assert four["weights"] < 0.26 * one["weights"]


def test_blocks_without_gradients_are_not_replayed():
    text = programs.shardline(
        "plan",
        model="gpt2",
        freeze=["*.wte.*", "*.wpe.*", "*.h.0.*"],
        recompute="reentrant",
        explain=True,
    ).stdout
    replayed = set(re.findall(r"replay \w+ transformer\.h\.(\d+)", text))
    assert replayed == {str(block) for block in range(1, 12)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "mlp"}, "names like 'transformer.h.0.attn.c_attn.weight'"),
        ({"freeze": "lm_head.weight"}, "tied to the token embedding"),
        ({"freeze": "*"}, "nothing to train"),
        ({"lora_rank": 2, "lora_targets": "c_attn,proj"}, "'proj' matches no linear layer"),
        ({"lora_rank": 2, "lora_targets": "wte"}, "'wte' matches no linear layer"),
        ({"lora_rank": 2, "lora_targets": ","}, "names no layer"),
        ({"lora_rank": 2, "lora_dropout": 1}, "below 1"),
        ({"lora_alpha": 16}, "needs --lora-rank"),
        ({"merge": False}, "needs --lora-rank"),
    ],
)
def test_mistakes_are_refused_with_the_cause(options, message):
    assert message in programs.shardline("plan", model="gpt2", status=2, **options).stderr
