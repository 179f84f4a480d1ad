"""--adapter: whatever PEFT writes is trained on as PEFT would, or is refused by name."""

import json
import shutil
import warnings

import peft
import pytest
import shardline
import torch
import transformers
from harness import adapters, compare, programs, reference, runs
from harness.adapters import LOOP, TOKENS
from harness.files import contents, edit_json, read_json
from harness.hub import REPOSITORY, MockHub
from harness.models import load_model, read_weights
from safetensors.torch import save_file

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def make_adapter(folder, base, vocabulary=None, dtype=torch.float32, **fields):
    """PEFT's own, with values that all matter. A larger `vocabulary` comes with new tokens."""
    torch.manual_seed(0)
    model = load_model(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens([f"<new{id}>" for id in range(TOKENS, vocabulary)])
        tokenizer.save_pretrained(folder)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM"} | fields)
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(0, 0.1)
        model.to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture
def base(shared):
    return shared(adapters.make_base)


@pytest.fixture
def adapter(shared, base):
    return shared(make_adapter, base)


@pytest.fixture
def data(shared):
    return shared(adapters.make_data)


TIED = {"tie_word_embeddings": True}
KINDS = {
    "gpt2": ({"family": "gpt2"}, {"target_modules": "all-linear", "trainable_token_indices": [7]}),
    "regex": ({}, {"target_modules": r".*\.1\..*(k|down)_proj", "use_rslora": True, "r": 3}),
    "some layers": (
        {},
        {"target_modules": ["q_proj", "up_proj", "absent"], "layers_to_transform": [0]}
        | {"exclude_modules": ["up_proj"], "dtype": torch.bfloat16},
    ),
    "embedding's rows": ({}, {"trainable_token_indices": [9, 7]}),
    "tables": (
        {},
        {"vocabulary": 262, "trainable_token_indices": {"embed_tokens": [261, 7], "lm_head": [9]}},
    ),
    "tied tables": (TIED, {"vocabulary": 262, "trainable_token_indices": [261, 7]}),
    "smaller tables": (TIED | {"vocab_size": 270}, {"vocabulary": 262}),
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", KINDS)
def test_training_goes_on_as_in_peft(shared, train, kind):
    shape, fields = KINDS[kind]
    base = shared(adapters.make_base, **shape)
    adapter = shared(make_adapter, base, **fields)
    vocabulary = fields.get("vocabulary")
    data = shared(adapters.make_data, 7, 9, 261 if vocabulary else 11)
    model = adapters.load(base, adapter, vocabulary)
    with torch.no_grad():
        loss, _ = reference.mean_loss(model, adapters.rows_of(data))
    evaluation = programs.evaluate(adapter=adapter, data=data, seq_len=LOOP["seq_len"])
    assert evaluation["loss"] == pytest.approx(loss.item(), abs=compare.LOSS_TOLERANCE)

    run = train(**LOOP, adapter=adapter, data=data, ranks=2 if vocabulary else 1)
    adapters.assert_trains_like(run, model, data)
    adapters.assert_same_logits(model, load_model(run.model), data)
    adapters.assert_same_logits(
        model, adapters.load(base, run.folder / "adapter", vocabulary), data
    )
    assert len(transformers.AutoTokenizer.from_pretrained(run.model)) == (vocabulary or TOKENS)


def test_generation_has_the_adapter_and_its_tokens(shared, base):
    adapter = shared(make_adapter, base, **KINDS["tables"][1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    ids = tokenizer.encode("Hi<new261>", return_tensors="pt")
    model = adapters.load(base, adapter, 262).eval()
    expected = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, 3:]
    reply = programs.shardline(
        "generate", adapter=adapter, prompt="Hi<new261>", max_new_tokens=8, json=True
    )
    assert json.loads(reply.stdout)["ids"] == expected.tolist()


def test_our_adapter_goes_on_in_its_own_folder_and_is_kept(shared, base, train, out):
    job = LOOP | {"data": shared(adapters.make_data, TOKENS, TOKENS + 1)}
    tuning = {"lora_rank": 2, "lora_alpha": 5, "train_tokens": ["<a>", "<b>"]}
    whole = train(**job | {"steps": 6}, model=base, **tuning)
    programs.train(out, **job, model=base, **tuning)
    first = contents(out / "adapter")
    merged = programs.shardline("plan", adapter=out / "adapter", model=out / "model", status=2)
    assert "merged in already" in merged.stderr
    programs.train(out, **job, adapter=out / "adapter", overwrite=True)
    assert contents(out / "adapter.previous-1") == first
    compare.assert_same_weights(out / "adapter", whole.folder / "adapter")
    compare.assert_same_weights(out / "model", whole.model)
    for name in ("adapter_config.json", "tokenizer.json"):
        assert read_json(out / "adapter" / name) == read_json(whole.folder / "adapter" / name)


def test_a_resume_needs_no_adapter(shared, base, train, data, tmp_path):
    fields = KINDS["tables"][1] | {"lora_dropout": 0.1, "use_rslora": True}
    adapter = shutil.copytree(shared(make_adapter, base, **fields), tmp_path / "adapter")
    job = LOOP | {"adapter": adapter, "data": data, "train_tokens": "<more>", "precision": "bf16"}
    job |= {"resume": "auto", "merge": False}
    whole, parts = train(**job, save_every=0), train(**job, stop_after=1)
    shutil.rmtree(adapter)
    refusal = programs.shardline("train", **job | {"adapter": base}, out=parts.folder, status=2)
    assert "another --adapter, which cannot change" in refusal.stderr
    programs.train(parts.folder, **job)
    assert contents(parts.folder / "adapter") == contents(whole.folder / "adapter")
    assert "finished already" in programs.shardline("train", **job, out=whole.folder).stdout
    out = tmp_path / "exported"
    programs.shardline("export", checkpoint=runs.checkpoint(parts.folder, 3), out=out, merge=False)
    assert contents(out) == contents(whole.folder / "adapter")


def test_runs_from_different_adapters_are_different_runs(shared, base, adapter, train, data):
    other = shared(make_adapter, base, dtype=torch.bfloat16)
    one, two = (train(**LOOP, adapter=folder, data=data) for folder in (adapter, other))
    checkpoint = runs.checkpoint(two.folder, 3)
    refusal = programs.shardline("export", checkpoint=checkpoint, out=one.model, status=2)
    assert "another run exported" in refusal.stderr


@pytest.mark.usefixtures("built_library")
def test_the_library_takes_an_adapter(base, adapter, data, tmp_path):
    rows = torch.stack(adapters.rows_of(data)[:4])
    expected = adapters.load(base, adapter)(rows, labels=rows).loss.item()
    with shardline.Trainer(adapter=adapter, seq_len=16, batch_size=4) as trainer:
        assert trainer.step(rows, lr=0).loss == pytest.approx(expected, abs=compare.LOSS_TOLERANCE)
        trainer.save(tmp_path / "saved")
    with shardline.Trainer(base, lora_rank=4, lora_alpha=8, seq_len=16, batch_size=4) as trainer:
        trainer.resume(tmp_path / "saved")
        assert trainer.step(rows, lr=0).loss == pytest.approx(expected, abs=compare.LOSS_TOLERANCE)


def test_options_that_agree_are_taken(base, adapter):
    same = {"model": base, "lora_rank": 4, "lora_alpha": 8, "lora_targets": "q_proj,v_proj"}
    plans = [programs.plan(**same), programs.plan(adapter=adapter)]
    plans.append(programs.plan(**same, adapter=adapter))
    assert len({plan["memory_bytes"] for plan in plans}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": 8}, "--lora-rank 8 contradicts --adapter"),
        ({"lora_alpha": 4}, "which calls for 8"),
        ({"lora_dropout": 0.1}, "--lora-dropout 0.1 contradicts"),
        ({"lora_targets": "q_proj"}, "v_proj.lora_A.weight, which the run would leave out"),
        ({"lora_targets": "all-linear"}, "cannot gain layers"),
        ({"freeze": "*.0.*"}, "--freeze"),
        ({"from_scratch": True}, "not random ones"),
        ({"model": "gpt2"}, "does not fit gpt2"),
        ({"adapter": "owner/name"}, "is not a folder"),
    ],
)
def test_options_that_contradict_are_refused(adapter, data, out, options, message):
    job = {"adapter": adapter, "data": data, "out": out} | options
    assert message in programs.shardline("train", **job, status=2).stderr


def refusal_of(folder):
    return programs.shardline("plan", adapter=folder, status=2).stderr


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "TOKEN_CLS"),
        ("use_dora", True),
        ("rank_pattern", {"q_proj": 2}),
        ("alpha_pattern", {"q_proj": 2}),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [1]),
        ("use_a_later_variant", True),
        ("trainable_token_indices", [1, 1]),
        ("trainable_token_indices", {"wpe": [1]}),
        ("r", 0),
    ],
)
def test_a_variant_is_refused_by_its_field(adapter, tmp_path, field, value):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **{field: value})
    assert f'adapter_config.json: "{field}" is ' in refusal_of(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{Q_PROJ}.lora_B.weight", None, "has no tensor model.layers.0.self_attn.q_proj.lora_B"),
        (f"{Q_PROJ}.lora_A.weight", None, "lora_B.weight, which the run would leave out"),
        (f"{Q_PROJ}.lora_A.weight", torch.zeros(2, 32), "does not have the shape [4, 32]"),
        (f"{Q_PROJ}.lora_A.weight", torch.zeros(4, 32, dtype=torch.int8), "is not F32"),
        (f"{Q_PROJ}.lora_magnitude_vector", torch.zeros(32), "lora_magnitude_vector, but"),
        (
            "base_model.model.lm_head.lora_A.weight",
            torch.zeros(4, 32),
            "lm_head.lora_A.weight, but",
        ),
        ("base_model.model.lm_head.weight", torch.zeros(9, 32), "lacks the tensor model.embed"),
        (
            "base_model.model.lm_head.token_adapter.trainable_tokens_delta",
            torch.zeros(1, 32),
            '"trainable_token_indices" has no ids',
        ),
    ],
)
def test_no_tensor_is_left_out_or_made_up(adapter, tmp_path, name, tensor, message):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    tensors = read_weights(folder) | {name: tensor}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "adapter_model.safetensors")
    assert message in refusal_of(folder)


def test_other_faults_of_the_folder_lead_somewhere(base, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    assert f"did you mean {folder}?" in refusal_of(tmp_path)
    assert "give a model as --model" in refusal_of(base)
    assert "give it as --adapter" in programs.shardline("plan", model=folder, status=2).stderr
    edit_json(folder / "adapter_config.json", trainable_token_indices=[5000])
    assert "trains token 5000, but the vocabulary" in refusal_of(folder)
    edit_json(folder / "adapter_config.json", trainable_token_indices=[5])
    assert "lacks the tensor model.embed_tokens.token_adapter" in refusal_of(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/moved")
    assert f"--adapter {folder} names the model /moved" in refusal_of(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
    assert "give --model" in refusal_of(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "a Python pickle" in refusal_of(folder)


def test_an_adapter_beside_a_model_is_never_passed_over(base, adapter, data, tmp_path):
    both = shutil.copytree(base, tmp_path / "both")
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    job = {"data": data, "seq_len": LOOP["seq_len"]}
    assert f"--adapter {both}" in programs.shardline("eval", **job, model=both, status=2).stderr
    expected = programs.evaluate(**job, adapter=adapter)["loss"]
    assert programs.evaluate(**job, model=both, adapter=both)["loss"] == expected

    for folder, message in ((both, "beside its weights"), (adapter, "but an adapter")):
        with MockHub({path.name: path.read_bytes() for path in folder.iterdir()}) as hub:
            env = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": tmp_path / message}
            refusal = programs.shardline("eval", **job, model=REPOSITORY, env=env, status=2)
        assert message in refusal.stderr
        assert "--adapter" in refusal.stderr


def test_a_config_that_names_other_weights_is_refused(base, data, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    refusal = programs.shardline("eval", model=folder, data=data, status=2)
    assert '"transformers_weights" is "tuned.safetensors"' in refusal.stderr
