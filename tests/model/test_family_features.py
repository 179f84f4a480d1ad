"""Each family has all that Llama has: packing, LoRA, objectives, checkpoints, 16 bits and a GPU."""

import re
import shutil

import peft
import pytest
import torch
import transformers
from harness import adapters, compare, models, nf4, preferences, programs, reference, runs
from harness.examples import write_rows
from harness.families import TYPES
from harness.files import contents
from torch.nn.functional import cross_entropy, logsigmoid

SGD = {"optimizer": "sgd", "clip": 0, "schedule": "constant", "shuffle": "off"}
WITHOUT_SCORER = {"cohere2", "gemma4", "gemma4_text", "granite", "mistral3", "olmoe"}
WITHOUT_SCORER |= {"qwen3_5_moe", "qwen3_5_moe_text"}

each_type = pytest.mark.parametrize("kind", TYPES)


@pytest.fixture
def base(shared, kind):
    family, fields = TYPES[kind]
    return shared(adapters.make_base, family, **fields)


@pytest.fixture
def case(sgd_case, kind):
    return sgd_case(TYPES[kind][0], **TYPES[kind][1])


def summed_loss(model, ids, first=1):
    """Of one example by itself, from its token `first` on."""
    ids = torch.tensor(ids)
    logits = model(ids[None, :-1], use_cache=False).logits[0]
    return cross_entropy(logits[first - 1 :], ids[first:], reduction="sum")


def assert_steps_like(run, model, loss_of, lr):
    """Every step of the run has the same rows, whose loss `loss_of` gives."""
    trained = reference.trained_parameters(model).values()
    start = reference.copy_weights(model)
    for record in run.metrics:
        loss = loss_of()
        gradients = torch.autograd.grad(loss, list(trained))
        assert record["loss"] == pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)
        norm = torch.nn.utils.get_total_norm(gradients).item()
        assert record["grad_norm"] == pytest.approx(norm, rel=compare.GRADIENT_TOLERANCE)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.data -= lr * gradient
    return start


@each_type
def test_packed_rows_equal_the_examples_run_one_by_one(case, train, tmp_path):
    """Phi-3's longrope changes after 12 positions, so a row has both of its kinds."""
    generator = torch.Generator().manual_seed(0)
    lengths = (2, 30, 13, 14, 5, 9, 21, 3)
    examples = [torch.randint(211, (length,), generator=generator).tolist() for length in lengths]
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids} for ids in examples])
    options = {"seq_len": 64, "batch_size": 8, "steps": 3, "lr": 0.2, "paranoid": True}
    assert programs.plan(model=case["model"], data=data, **options)["options"]["packing"]
    run = train(model=case["model"], data=data, **SGD, **options)
    model, targets = models.load_model(case["model"]), sum(lengths) - len(lengths)
    start = assert_steps_like(
        run, model, lambda: sum(summed_loss(model, ids) for ids in examples) / targets, 0.2
    )
    weights = reference.copy_weights(model)
    compare.assert_moved_alike(models.read_parameters(run.model), weights, start)


@each_type
def test_lora_and_trained_tokens_are_pefts(base, shared, train, tmp_path):
    data = shared(adapters.make_data, adapters.TURN_END)
    options = adapters.LOOP | {"model": base, "data": data, "lora_rank": 3, "lr": 0.5}
    options |= {"lora_targets": "all-linear", "train_tokens": "<|turn_end|>"}
    model = adapters.load(base, train(**options | {"steps": 0}).folder / "adapter")
    linears = [
        name
        for name, module in models.load_model(base).named_modules()
        if isinstance(module, torch.nn.Linear) and models.is_of_text(name) and name != "lm_head"
    ]
    assert sorted(model.targeted_module_names) == sorted(linears)
    stacks = [
        name for name in models.read_parameters(base) if re.search(r"experts\.\w+_proj$", name)
    ]
    assert sorted(model.targeted_parameter_names) == sorted(stacks)
    run = train(**options, ranks=2, recompute="selective")
    adapters.assert_trains_like(run, model, data)
    adapter = run.folder / "adapter"
    adapters.assert_same_logits(adapters.load(base, adapter), model, data)
    adapters.assert_same_logits(models.load_model(run.model), model, data)
    model.save_pretrained(tmp_path / "peft")
    ours, theirs = (
        programs.evaluate(model=base, adapter=folder, data=data, seq_len=15)["loss"]
        for folder in (adapter, tmp_path / "peft")
    )
    assert ours == pytest.approx(theirs, abs=compare.LOSS_TOLERANCE)


@each_type
def test_qlora_is_pefts_on_the_dequantised_weights(base, shared, train):
    data = shared(adapters.make_data, adapters.TURN_END)
    options = adapters.LOOP | {"model": base, "data": data, "lora_rank": 3, "merge": False}
    model = adapters.load(base, train(**options | {"steps": 0}).folder / "adapter")
    adapters.assert_trains_like(train(**options, quantize="nf4"), nf4.round_blocks(model), data)


@each_type
def test_the_default_lora_targets_are_pefts_where_it_has_some(case, train, kind):
    run = train(**case | {"steps": 0}, lora_rank=2, merge=False)
    names = {name.split(".")[-3] for name in models.read_weights(run.folder / "adapter")}
    usual = ["qkv_proj"] if kind == "phi3" else ["q_proj", "v_proj"]
    usual += ["in_proj_qkv"] * kind.startswith("qwen3_5")
    wanted = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(kind, usual)
    if isinstance(wanted, str):  # a pattern, which ends in a choice of names
        wanted = wanted.rpartition("(")[2].rstrip(")").split("|")
    assert names == set(wanted)


def sides_of(row):
    """Each side's ids, and how many of them are the prompt's."""
    prompt = list(row["prompt"].encode())
    return [
        ([*prompt, *row[side].encode(), adapters.END], len(prompt))
        for side in ("chosen", "rejected")
    ]


@each_type
def test_dpo_follows_its_formula(base, train, tmp_path):
    rows = preferences.pairs(count=4)
    options = {"objective": "dpo", "batch_size": 4, "steps": 2, "lr": 0.2, "tokenizer": "bytes"}
    run = train(model=base, data=write_rows(tmp_path / "pairs.jsonl", rows), **SGD, **options)
    model = models.load_model(base)

    def margins():
        losses = [[summed_loss(model, *side) for side in sides_of(row)] for row in rows]
        return torch.stack([rejected - chosen for chosen, rejected in losses])

    first = margins().detach()
    assert_steps_like(run, model, lambda: -logsigmoid(0.1 * (margins() - first)).mean(), 0.2)


@each_type
def test_a_reward_model_scores_the_last_hidden_state(base, kind, tmp_path):
    rows = preferences.pairs(count=4)
    options = {"objective": "reward", "data": write_rows(tmp_path / "pairs.jsonl", rows)}
    out = tmp_path / "run"
    said = programs.shardline("train", model=base, **options, steps=2, lr=1e-2, out=out)
    assert ("transformers has no" in said.stdout + said.stderr) == (kind in WITHOUT_SCORER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    if kind in WITHOUT_SCORER:
        weights = models.read_parameters(out / "model")
        head, model = weights.pop("score.weight"), models.load_model(base)
        assert not model.load_state_dict(weights, strict=False).unexpected_keys

        def score(ids):
            return model.model(input_ids=ids[:, :-1]).last_hidden_state[0, -1] @ head[0]
    else:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            out / "model", output_loading_info=True, attn_implementation="eager"
        )
        assert not any(report.values()), report
        assert model.config.architectures == [type(model).__name__]

        def score(ids):
            return model(ids).logits[0, 0]

    chosen, rejected = (
        torch.stack(
            [
                score(torch.tensor([tokenizer.encode(row["prompt"] + row[side] + "<|end|>")]))
                for row in rows
            ]
        )
        for side in ("chosen", "rejected")
    )
    wanted = -logsigmoid(chosen - rejected).mean().item()
    for folder in (out / "model", runs.checkpoint(out, 2)):
        found = programs.evaluate(model=folder, **options)["loss"]
        assert found == pytest.approx(wanted, abs=compare.LOSS_TOLERANCE)


@each_type
def test_a_run_resumes_and_exports_without_its_model(case, train, tmp_path):
    """The layouts differ only in what changes no bit."""
    options = case | {"optimizer": "muon", "lr": 1e-2, "steps": 3, "ranks": 2, "threads": 1}
    options |= {"micro_batch": 2, "dropout": 0.1}
    whole = train(**options, recompute="none")
    copy = shutil.copytree(case["model"], tmp_path / "copy")
    run = train(**options | {"model": copy}, stop_after=1, recompute="non-reentrant", offload="all")
    shutil.rmtree(copy)
    programs.shardline("train", out=run.folder, resume="auto")
    compare.assert_identical(run, whole)
    programs.shardline("export", checkpoint=runs.checkpoint(run.folder, 3), out=tmp_path / "again")
    assert contents(tmp_path / "again") == contents(run.model)


@each_type
def test_bf16_is_as_close_as_autocast(case, train):
    maths = case | {"lr": 0.03}
    run = train(shuffle="off", **maths, precision="bf16")
    exact, autocast = reference.train(**maths), reference.train(**maths, precision="bf16")
    compare.assert_as_close_as_autocast(run, exact, autocast)


@pytest.mark.skipif(not programs.CUDA_STAND_IN.exists(), reason="the CUDA harness is not built")
@each_type
def test_the_gpu_code_trains_as_transformers_does(case, tmp_path):
    maths = case | {"steps": 2, "batch_size": 2, "lr": 0.3}
    gpus = {"SHARDLINE_CUDA_MODULE": programs.CUDA_STAND_IN, "CUDA_VISIBLE_DEVICES": "0"}
    layout = {"device": "cuda", "precision": "fp32", "ranks": 1, "env": gpus}
    run = programs.train(tmp_path / "run", **maths, **layout, shuffle="off", recompute="reentrant")
    compare.assert_matches(run, reference.train(**maths))
