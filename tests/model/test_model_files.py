"""Models go in from Hugging Face folders and out to them, with transformers as the judge."""

import json
import shutil

import pytest
import torch
import transformers
from harness import programs
from harness.checkpoints import assert_same_tensors
from safetensors.torch import load_file, save_file

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def copy_model(name, *, status=0, **options):
    words = [f"{key}={value}" for key, value in options.items()]
    return programs.tool("copy_model", name, *words, status=status)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def gpt2(model_folder, tmp_path):
    """A folder that the test may change."""
    return shutil.copytree(model_folder(), tmp_path / "gpt2")


@pytest.fixture
def weights(gpt2):
    return {name: tensor.clone() for name, tensor in load_file(gpt2 / "model.safetensors").items()}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 50, "dtype": torch.float16}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "shard_size": "30KB"}),
        ("mistral", {"head_dim": 6, "dtype": torch.bfloat16}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True}),
    ],
)
def test_a_copy_in_several_files_equals_its_source(models, model_folder, tmp_path, family, fields):
    source = model_folder(family, **fields)
    facts = json.loads(copy_model(source, out=tmp_path, limit=20000).stdout)
    assert_same_tensors(models.read_weights(tmp_path), models.read_weights(source))
    assert models.load_model(tmp_path).num_parameters() == facts["parameters"]
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    total = sum(tensor.nbytes for tensor in models.read_weights(source).values())
    assert index["metadata"]["total_size"] == total


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_absent_fields_mean_what_they_do_in_transformers(tmp_path, family):
    (tmp_path / "shape.json").write_text(json.dumps({"model_type": family}))
    facts = json.loads(copy_model(tmp_path / "shape.json").stdout)
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert facts["parameters"] == model.num_parameters()
    assert facts["positions"] == config.max_position_embeddings
    assert (facts["bos"], facts["eos"]) == (config.bos_token_id or -1, config.eos_token_id or -1)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_16_bit_exports_round_as_pytorch_does(models, gpt2, weights, tmp_path, name, dtype):
    copy_model(gpt2, out=tmp_path / "out", type=name)
    rounded = {key: tensor.to(getattr(torch, dtype)) for key, tensor in weights.items()}
    assert_same_tensors(models.read_weights(tmp_path / "out"), rounded)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == dtype


@pytest.mark.parametrize("scaling", [LLAMA3_ROPE, None])
def test_rope_is_exported_in_the_old_spelling(model_folder, tmp_path, scaling):
    rope = (scaling or {"rope_type": "default"}) | {"rope_theta": 500000.0}
    copy_model(model_folder("llama", rope_parameters=rope), out=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert "rope_parameters" not in config
    assert (config["rope_theta"], config.get("rope_scaling")) == (500000.0, scaling)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_random_weights_are_distributed_as_transformers_draws_them(
    models, model_folder, tmp_path, family
):
    source = model_folder(family, initializer_range=0.05)
    copy_model(source / "config.json", out=tmp_path / "one", seed=1)
    copy_model(source / "config.json", out=tmp_path / "two", seed=2)
    ours, other = models.read_weights(tmp_path / "one"), models.read_weights(tmp_path / "two")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source)
    for name, theirs in transformers.AutoModelForCausalLM.from_config(config).named_parameters():
        if theirs.ndim == 1:
            assert torch.equal(ours[name], theirs), name
            continue
        assert not torch.equal(ours[name], other[name]), name
        # Kolmogorov-Smirnov: equal distributions pass this bound all but once in 10^5.
        a, b = (tensor.detach().flatten().sort().values for tensor in (ours[name], theirs))
        distance = (torch.searchsorted(b, a) - torch.arange(len(a))).abs().max() / len(a)
        assert distance < 2.5 * (2 / len(a)) ** 0.5, name


def as_first_published(weights):
    masks = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4).bool(),
        "h.1.attn.masked_bias": torch.tensor(1),
    }
    return {name.removeprefix("transformer."): tensor for name, tensor in weights.items()} | masks


def with_both_tied_tensors(weights):
    return weights | {"lm_head.weight": weights["transformer.wte.weight"].clone()}


def with_the_head_alone(weights):
    return {name.replace("transformer.wte", "lm_head"): tensor for name, tensor in weights.items()}


@pytest.mark.parametrize("save", [as_first_published, with_both_tied_tensors, with_the_head_alone])
def test_other_ways_to_save_the_same_model_load(models, gpt2, weights, tmp_path, save):
    save_file(save(weights), gpt2 / "model.safetensors")
    copy_model(gpt2, out=tmp_path / "out")
    assert_same_tensors(models.read_weights(tmp_path / "out"), weights)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("transformer.h.1.attn.c_attn.bias", None, "lack tensor"),
        ("score.weight", torch.zeros(2, 48), "unknown tensor"),
        ("ln_f.weight", torch.zeros(48), "unknown tensor"),
        ("transformer.h.0.mlp.c_fc.weight", torch.zeros(192, 48), "calls for [48, 192]"),
        ("transformer.ln_f.bias", torch.zeros(48, dtype=torch.int8), "quantised"),
        ("transformer.ln_f.bias", torch.zeros(48).to(torch.float8_e4m3fn), "quantised"),
        ("transformer.ln_f.bias", torch.full([48], torch.nan), "NaN"),
        ("transformer.ln_f.bias", torch.full([48], torch.inf).half(), "infinity"),
        ("lm_head.weight", torch.zeros(211, 48), "tie_word_embeddings"),
    ],
)
def test_a_bad_tensor_is_named_and_leaves_nothing(gpt2, weights, tmp_path, name, tensor, words):
    changed = {key: value for key, value in (weights | {name: tensor}).items() if value is not None}
    save_file(changed, gpt2 / "model.safetensors")
    message = copy_model(gpt2, out=tmp_path / "out", status=2).stderr
    assert name in message and words in message
    assert names_in(tmp_path) == ["gpt2"]


def test_an_index_cannot_lead_out_of_its_folder(gpt2, tmp_path):
    (gpt2 / "model.safetensors").rename(tmp_path / "x.safetensors")
    index = {"weight_map": {"a": "../x.safetensors"}}
    (gpt2 / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "in the same folder" in copy_model(gpt2, out=tmp_path / "out", status=2).stderr


def test_a_folder_without_safetensors_is_told_what_to_do(gpt2):
    (gpt2 / "model.safetensors").unlink()
    assert "--from-scratch" in copy_model(gpt2, fetch="all", status=2).stderr
    (gpt2 / "pytorch_model.bin").touch()
    assert "save_pretrained" in copy_model(gpt2, fetch="all", status=2).stderr


def test_the_tokenizer_comes_from_the_source_or_from_elsewhere(gpt2, tmp_path):
    other, out = tmp_path / "other", tmp_path / "out"
    other.mkdir()
    for name in ["tokenizer.json", "chat_template.jinja", "notes.txt"]:
        (gpt2 / name).write_text("source")
    for name in ["tokenizer.json", "tokenizer_config.json", "mine.json"]:
        (other / name).write_text("other " + name)

    def copied(**options):
        copy_model(gpt2, out=out, **options)
        always = {"config.json", "generation_config.json", "model.safetensors"}
        assert always <= set(names_in(out))
        rest = {path.name for path in out.glob("[!.]*")} - always
        return {name: (out / name).read_text() for name in rest}

    assert copied() == {"tokenizer.json": "source", "chat_template.jinja": "source"}
    both = {name: "other " + name for name in ["tokenizer.json", "tokenizer_config.json"]}
    assert copied(tokenizer=other) == copied(tokenizer=other / "tokenizer.json") == both
    assert copied(tokenizer=other / "mine.json") == {"tokenizer.json": "other mine.json"}
    assert copied(tokenizer="") == {}


def test_a_folder_that_shardline_did_not_write_is_never_replaced(gpt2):
    before = {path: path.read_bytes() for path in gpt2.iterdir()}
    assert "not a model that" in copy_model(gpt2, out=gpt2, seed=1, status=2).stderr
    assert {path: path.read_bytes() for path in gpt2.iterdir()} == before


def test_replacing_an_export_drops_its_files_and_keeps_the_users(models, gpt2, weights, tmp_path):
    out = tmp_path / "out"
    copy_model(gpt2, out=out, limit=20000, seed=1)
    (out / "notes").mkdir()
    (out / "notes/plan.txt").write_text("mine")
    copy_model(gpt2, out=f"{out}/")
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert_same_tensors(models.read_weights(out), weights)
    assert (out / "notes/plan.txt").read_text() == "mine"
    assert names_in(tmp_path) == ["gpt2", "out"]


def test_an_edited_file_of_an_export_is_kept(gpt2, tmp_path):
    copy_model(gpt2, out=tmp_path / "out")
    (tmp_path / "out/generation_config.json").write_text("mine")
    assert "out.previous-1" in copy_model(gpt2, out=tmp_path / "out").stderr
    assert (tmp_path / "out.previous-1/generation_config.json").read_text() == "mine"


def test_an_export_that_is_the_input_is_kept(models, gpt2, weights, tmp_path):
    out = tmp_path / "out"
    copy_model(gpt2, out=out)
    assert "out.previous-1" in copy_model(out, out=out, type="bf16").stderr
    assert_same_tensors(models.read_weights(tmp_path / "out.previous-1"), weights)
    assert {tensor.dtype for tensor in models.read_weights(out).values()} == {torch.bfloat16}


def test_a_failed_export_leaves_the_earlier_one(models, gpt2, weights, tmp_path):
    copy_model(gpt2, out=tmp_path / "out")
    large = weights | {"transformer.ln_f.bias": torch.full([48], 1e5)}
    save_file(large, gpt2 / "model.safetensors")
    message = copy_model(gpt2, out=tmp_path / "out", type="fp16", status=1).stderr
    assert "transformer.ln_f.bias" in message and "too large for fp16" in message
    assert_same_tensors(models.read_weights(tmp_path / "out"), weights)
    assert names_in(tmp_path) == ["gpt2", "out"]


def test_what_a_killed_export_left_is_cleared_by_the_next(gpt2, tmp_path):
    command = [programs.BUILD / "tests/copy_model", gpt2, f"out={tmp_path / 'out'}"]
    programs.run(["sh", "-c", 'ulimit -c 0; ulimit -f 20; exec "$@"', "sh", *command], status=None)
    assert len(names_in(tmp_path)) == 2 and not (tmp_path / "out").exists()
    programs.run(command)
    assert names_in(tmp_path) == ["gpt2", "out"]
