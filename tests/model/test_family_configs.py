"""Each family's config means what it means to transformers: its defaults, and older spellings."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import compare, models, programs, reference
from harness.families import (
    GEMMA,
    GEMMA4,
    LINEAR,
    MINISTRAL3,
    MIXED,
    ORIGINAL,
    TYPES,
    YARN,
    longrope,
)
from harness.files import read_json, write_json

TEXT_TYPES = [kind for kind in TYPES if kind not in models.VISION_FIELDS]

SMALL_EXPERTS = {kind: {"moe_intermediate_size": 8} for kind in TEXT_TYPES if "_moe" in kind}


def count_of(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return model.num_parameters() + sum("layer_scalar" in name for name, _ in model.named_buffers())


@pytest.mark.parametrize("kind", TEXT_TYPES)
def test_an_empty_config_has_transformers_shape(tmp_path, kind):
    fields = {"head_dim": 128} if kind == "ministral" else {}  # which transformers cannot work out
    model = write_json(tmp_path / "config.json", {"model_type": kind} | fields)
    plan = programs.plan(model=model, seq_len=8, memory_limit="4000GiB")
    assert plan["parameters"] == count_of(transformers.AutoConfig.for_model(kind, **fields))


@pytest.mark.parametrize("kind", TEXT_TYPES)
def test_absent_fields_have_transformers_defaults(token_file, train, tmp_path, kind):
    """Only sizes are given, and the export states every other value that was used."""
    fields = {name: models.LLAMA_SHAPE[name] for name in models.LLAMA_SHAPE if "max" not in name}
    fields |= {"num_hidden_layers": 6, "head_dim": 8, "pad_token_id": None}
    fields |= {"vocab_size_per_layer_input": 301} if kind == "gemma4_text" else {}
    fields |= SMALL_EXPERTS.get(kind, {})
    shape = write_json(
        tmp_path / "shape.json", {"model_type": kind, "initializer_range": 0.1} | fields
    )
    data = token_file(100, 211)
    run = train(model=shape, data=data, eval_data=data, seq_len=33, steps=1)
    exported = transformers.AutoConfig.from_pretrained(run.model).to_dict()
    wanted = transformers.AutoConfig.for_model(**read_json(shape)).to_dict()
    differing = {name for name in wanted if exported[name] != wanted[name]}
    assert differing <= {"architectures", "dtype", "_name_or_path", "bos_token_id", "eos_token_id"}
    loss, _ = reference.evaluate(run.model, np.load(data), 33)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, abs=compare.LOSS_TOLERANCE)


def test_norms_that_add_one_start_at_zero(token_file, train, tmp_path):
    fields = {"model_type": "gemma3_text", "head_dim": 8} | models.LLAMA_SHAPE
    run = train(
        model=write_json(tmp_path / "shape.json", fields),
        data=token_file(100, 211),
        seq_len=8,
        steps=0,
    )
    norms = [tensor for name, tensor in models.read_weights(run.model).items() if "norm" in name]
    assert len(norms) == 13
    assert not torch.cat(norms).any()


def older_longrope(name):
    lists = longrope(4)["rope_parameters"]
    scaling = {"type": name} | {each: lists[each] for each in ("short_factor", "long_factor")}
    return {"rope_scaling": scaling, ORIGINAL: 12, "rope_theta": 50.0}


# As published configs have them: a family's fields, those that go, and those that come.
OLDER = {
    "gemma": (
        {"head_dim": 8},
        [],
        {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"},
    ),
    "gemma2": (
        GEMMA,
        ["layer_types"],
        {"hidden_act": "gelu", "sliding_window_size": 9, "rope_theta": 50.0},
    ),
    "gemma3_text": (
        GEMMA,
        ["layer_types"],
        {
            "rope_theta": 90.0,
            "rope_local_base_freq": 20.0,
            "rope_scaling": LINEAR,
            "sliding_window_pattern": 2,
        },
    ),
    "gemma4_text": (
        TYPES["gemma4"][1],
        ["per_layer_config"],
        {
            "global_head_dim": 12,
            "num_global_key_value_heads": 1,
            "use_bidirectional_attention": "vision",
        },
    ),
    "phi3": ({}, [], older_longrope("longrope") | {"attention_bias": False}),
    "olmo3": (MIXED, [], {"rope_theta": 70.0, "rope_scaling": YARN | {"attention_factor": 1.2}}),
    "gpt_neox": ({}, [], {"rotary_pct": 0.5, "rotary_emb_base": 50, "rope_theta": 7}),
    "glm4": ({"head_dim": 8}, [], {"partial_rotary_factor": 0.75, "rope_theta": 50.0}),
    "glm4, whole": ({"head_dim": 8}, [], {"partial_rotary_factor": None}),
    "gemma4_text, no table": (
        GEMMA4 | {"hidden_size_per_layer_input": 0},
        [],
        {"vocab_size_per_layer_input": 0},
    ),
    "ministral3": (MINISTRAL3, [], {"rope_theta": 7.0}),
    "qwen2": ({}, [], {"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_theta": 50.0}),
    "cohere2": (
        MIXED,
        ["layer_types"],
        {"sliding_window_pattern": 2, "rotary_pct": 1.0, "layer_switch": 4},
    ),
}


@pytest.mark.parametrize("kind", OLDER)
def test_published_spellings_hold_through_an_export(check_parity, sgd_case, tmp_path, kind):
    fields, going, coming = OLDER[kind]
    maths = sgd_case(kind.split(",")[0], **fields)
    model = maths["model"] = shutil.copytree(maths["model"], tmp_path / "model")
    config = read_json(model / "config.json")
    for name in ["rope_parameters", *going]:
        del config[name]
    write_json(model / "config.json", config | coming)
    run = check_parity(maths, eval_data=maths["data"], eval_rows=6)
    loss, _ = reference.evaluate(run.model, np.load(maths["data"])[: 6 * 19 + 1], 19)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, abs=compare.LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("gemma3_text", {"rope_theta": 90, "rope_local_base_freq": 20, "rope_scaling": LINEAR}),
        ("gpt_neox", {"rotary_emb_base": 50, "rotary_pct": 0.5}),
        ("glm4", {"rope_theta": 50, "partial_rotary_factor": 0.5}),
    ],
)
def test_an_export_has_the_spelling_that_transformers_4_reads(sgd_case, train, kind, older):
    run = train(**sgd_case(kind, **TYPES[kind][1]) | {"steps": 0})
    assert older.items() <= read_json(run.model / "config.json").items()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma3n"}, "model_type"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional"),
        ({"model_type": "gemma4", "text_config": {"enable_moe_block": True}}, "enable_moe_block"),
        ({"model_type": "gemma4_text", "per_layer_config": {"5": {"skip": ["mlp"]}}}, "per_layer"),
        ({"model_type": "gemma4_text", "per_layer_config": {"05": {"head_dim": 8}}}, "per_layer"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {"bits": 4}}, "quant"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        (
            {"model_type": "mistral3", "text_config": {"model_type": "gpt2"}},
            "text_config.model_type",
        ),
        ({"model_type": "granite", "rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
        ({"model_type": "qwen3_5_text", "hidden_act": "gelu"}, "hidden_act"),
        ({"model_type": "qwen3_5_text", "layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"}}, "quant"),
        ({"model_type": "mixtral", "quantization_config": {"quant_method": "mxfp4"}}, "quant"),
        ({"model_type": "phi3", "rope_scaling": LINEAR}, "linear"),
        ({"model_type": "olmo2", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gpt_neox", "hidden_act": "relu2"}, "relu2"),
        ({"model_type": "cohere2", "layer_types": ["chunked_attention"] * 40}, "layer_types"),
    ],
)
def test_what_is_not_built_is_refused_by_name_and_sent_to_pytorch(tmp_path, fields, named):
    model = write_json(tmp_path / "config.json", fields)
    said = programs.shardline("plan", model=model, status=2).stderr
    assert named in said
    assert "shardline.torch" in said
