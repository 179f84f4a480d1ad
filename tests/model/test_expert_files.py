"""Experts load in each form that files have them in, and go back in it. So do their adapters."""

import shutil

import peft
import pytest
import torch
from harness import adapters, compare, models, programs, runs
from harness.families import GPT_OSS, SPARSE
from harness.files import contents, edit_json, read_json, write_json
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def copy_with(model, folder, weights):
    shutil.copytree(model, folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("kind", SPARSE)
def test_parts_and_stacks_train_alike_and_are_exported_as_they_came(
    sgd_case, train, tmp_path, kind
):
    options = sgd_case(SPARSE[kind][0], **SPARSE[kind][1], dtype=torch.bfloat16) | {"steps": 2}
    whole = models.stack_experts(models.read_weights(options["model"]))
    stacked = copy_with(options["model"], tmp_path / "stacked", whole)
    for model in (options["model"], stacked):
        compare.assert_same_weights(train(**options | {"model": model, "steps": 0}).model, model)
    first = train(**options, ranks=2)
    run = train(**options | {"model": stacked}, ranks=2, stop_after=1)
    shutil.rmtree(stacked)
    programs.shardline("train", out=run.folder, resume="auto")
    assert run.column("loss") == first.column("loss")
    assert models.read_weights(run.model).keys() == whole.keys()
    assert contents(run.model).keys() == contents(first.model).keys()
    models.load_model(run.model)
    programs.shardline("export", checkpoint=runs.checkpoint(run.folder, 2), out=tmp_path / "again")
    assert contents(tmp_path / "again") == contents(run.model)


PART = "model.layers.1.block_sparse_moe.experts.3.w3.weight"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({PART: None}, f"lack {PART}"),
        ({PART: torch.zeros(32, 28)}, "has shape [32, 28], but config.json calls for [28, 32]"),
        ({PART: torch.zeros(28, 32, dtype=torch.int8)}, "has type I8"),
        ({PART: torch.full((28, 32), torch.nan)}, "holds NaN"),
        ({PART.replace(".3.", ".5."): torch.zeros(28, 32)}, "unknown tensor"),
        ({"model.layers.1.mlp.experts.down_proj": torch.zeros(5, 32, 28)}, "unknown tensor"),
    ],
    ids=["missing", "transposed", "quantised", "NaN", "one too many", "both forms"],
)
def test_a_fault_in_one_expert_is_refused(sgd_case, tmp_path, changes, said):
    options = sgd_case("mixtral", **SPARSE["mixtral"][1])
    weights = models.read_weights(options["model"]) | changes
    weights = {name: tensor for name, tensor in weights.items() if tensor is not None}
    options["model"] = copy_with(options["model"], tmp_path / "model", weights)
    assert said in programs.shardline("train", **options, out=tmp_path / "run", status=2).stderr


@pytest.fixture
def mxfp4(sgd_case, tmp_path):
    """Options with a model in MXFP4, and that model as transformers widens it."""
    options = sgd_case("gpt_oss", **GPT_OSS | {"intermediate_size": 96}, dtype=torch.bfloat16)
    packed, widened = models.read_weights(options["model"]), models.read_weights(options["model"])
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in packed if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 124, shape, dtype=torch.uint8, generator=generator)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales)
    model = copy_with(options["model"], tmp_path / "packed", packed)
    edit_json(model / "config.json", quantization_config={"quant_method": "mxfp4"})
    return options | {"model": model}, copy_with(options["model"], tmp_path / "widened", widened)


@pytest.mark.parametrize(
    "more",
    [{"steps": 0}, {"ranks": 3}, {"lora_rank": 2, "lora_targets": "all-linear", "quantize": "nf4"}],
    ids=str,
)
def test_mxfp4_is_read_exactly_and_exported_in_bf16(mxfp4, train, more):
    options, widened = mxfp4
    run = train(**options | more)
    compare.assert_same_weights(run.model, train(**options | more | {"model": widened}).model)
    assert "quantization_config" not in read_json(run.model / "config.json")
    assert {each.dtype for each in models.read_weights(run.model).values()} == {torch.bfloat16}
    models.load_model(run.model)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda scales: scales[:, :-1].clone(), "has shape"),
        (lambda scales: scales.float(), "must be U8"),
        (lambda scales: torch.full_like(scales, 255), "damaged"),
    ],
)
def test_damaged_mxfp4_is_refused(mxfp4, tmp_path, change, said):
    options, name = mxfp4[0], "model.layers.0.mlp.experts.down_proj_scales"
    weights = models.read_weights(options["model"])
    weights[name] = change(weights[name])
    options["model"] = copy_with(options["model"], tmp_path / "damaged", weights)
    assert said in programs.shardline("train", **options, out=tmp_path / "run", status=2).stderr


@pytest.mark.parametrize(
    ("kind", "targets", "stacks", "fields"),
    [
        ("mixtral", "w1,w3", ["gate_up_proj"], {}),
        ("gpt_oss", "experts.down_proj,o_proj", ["down_proj"], {}),
        (
            "qwen2_moe",
            "gate_proj,up_proj,down_proj",
            ["gate_up_proj", "down_proj"],
            {"num_hidden_layers": 8},
        ),
        (
            "qwen2_moe",
            "shared_expert.up_proj,shared_expert.gate_proj",
            [],
            {"num_hidden_layers": 11},
        ),
    ],
)
def test_peft_and_shardline_read_each_others_adapters(
    shared, train, tmp_path, kind, targets, stacks, fields
):
    """PEFT shortens a list of 20 or more names."""
    base = shared(adapters.make_base, SPARSE[kind][0], **SPARSE[kind][1] | fields)
    data = shared(adapters.make_data)
    options = adapters.LOOP | {"model": base, "data": data}
    run = train(**options, lora_rank=3, lora_targets=targets)
    model = adapters.load(base, run.folder / "adapter")
    assert {name.split(".")[-1] for name in model.targeted_parameter_names} == set(stacks)
    adapters.assert_same_logits(models.load_model(run.model), model, data)
    model.save_pretrained(tmp_path / "peft")
    again = train(**options, adapter=tmp_path / "peft", ranks=2)
    adapters.assert_trains_like(again, model, data)


def test_an_adapter_that_peft_made_on_experts_goes_on_unless_it_is_transposed(
    shared, train, tmp_path
):
    base, data = (
        shared(adapters.make_base, "olmoe", **SPARSE["olmoe"][1]),
        shared(adapters.make_data),
    )
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks)
    model = peft.get_peft_model(models.load_model(base), config)
    generator = torch.Generator().manual_seed(0)
    for tensor in adapters.trained_tensors(model).values():
        tensor.normal_(0, 0.1, generator=generator)
    model.save_pretrained(tmp_path / "peft")
    options = adapters.LOOP | {"model": base, "data": data, "adapter": tmp_path / "peft"}
    adapters.assert_trains_like(train(**options), model, data)
    edit_json(tmp_path / "peft/adapter_config.json", peft_version="0.18.1")
    said = programs.shardline("train", **options, out=tmp_path / "no", status=2).stderr
    assert "PEFT 0.18" in said


@pytest.mark.parametrize("module", ["block_sparse_moe.experts.0.w1", "mlp.gate"])
def test_an_adapter_on_one_expert_or_a_router_must_be_merged_first(model_folder, tmp_path, module):
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA", "r": 2})
    name = f"base_model.model.model.layers.0.{module}.lora_A.weight"
    save_file({name: torch.zeros(2, 32)}, tmp_path / "adapter_model.safetensors")
    model = model_folder("mixtral", **SPARSE["mixtral"][1])
    said = programs.shardline("plan", model=model, adapter=tmp_path, status=2).stderr
    assert "merge_and_unload" in said
