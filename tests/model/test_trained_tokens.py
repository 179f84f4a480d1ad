"""--train-tokens, and the markers that LoRA trains unasked because the model never learnt them."""

import functools
import json
import shutil

import peft
import pytest
import shardline
import torch
import transformers
from harness import adapters, compare, programs, runs
from harness.adapters import END, LOOP, TOKENS, TURN_END
from harness.examples import write_rows
from harness.files import contents, read_json
from harness.models import load_model, read_weights
from safetensors.torch import save_file

NAMED = ["<|tool|>", "a", "<think>", "<|turn_end|>"]
IDS = [64, TURN_END, TOKENS, TOKENS + 1]
LORA = {"lora_rank": 4, "train_tokens": NAMED}


@pytest.fixture
def data(shared):
    return shared(adapters.make_data, *IDS)


def tables(folder):
    return {
        name: tensor
        for name, tensor in read_weights(folder).items()
        if name.endswith(("embed_tokens.weight", "wte.weight", "lm_head.weight"))
    }


def changed_rows(before, after):
    differs = (before.view(torch.uint8) != after[: len(before)].view(torch.uint8)).any(dim=1)
    return differs.nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("family", "fields", "layout"),
    [
        ("gpt2", {}, {"ranks": 2, "recompute": "reentrant", "micro_batch": 1}),
        ("llama", {"pad_token_id": TURN_END}, {"ranks": 2, "offload": "all", "paranoid": True}),
        ("qwen3", {"vocab_size": 264, "tie_word_embeddings": True, "head_dim": 8}, {}),
    ],
)
def test_rows_train_as_in_peft_and_both_exports_load(shared, train, data, family, fields, layout):
    base = shared(adapters.make_base, family, **fields)
    job = LOOP | LORA | {"model": base, "data": data}
    first = train(**job | {"steps": 1, "lr": 0})
    run = train(**job, **layout)
    vocabulary = fields.get("vocab_size", TOKENS + 2)
    for name, old in tables(base).items():
        new = tables(first.model)[name]
        assert (len(new), changed_rows(old, new)) == (vocabulary, [])
        torch.testing.assert_close(new[len(old) :], old.mean(0).expand(vocabulary - len(old), -1))

    model = adapters.load(base, first.folder / "adapter", vocabulary)
    start = adapters.assert_trains_like(run, model, data)
    ours = read_weights(run.folder / "adapter")
    compare.assert_moved_alike(ours, adapters.trained_tensors(model), start)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")
    adapters.assert_same_logits(loaded, load_model(run.model), data)

    expected = transformers.AutoTokenizer.from_pretrained(base)
    expected.add_tokens(transformers.AddedToken(NAMED[0], normalized=False, special=True))
    expected.add_tokens(transformers.AddedToken(NAMED[2], normalized=False))
    for folder in (run.model, run.folder / "adapter"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.get_vocab() == expected.get_vocab()
        ids = tokenizer.encode("a<think><|tool|>")
        assert ids == [64, TOKENS + 1, TOKENS]
        assert tokenizer.decode(ids, skip_special_tokens=True) == "a<think>"


def test_weight_decay_reaches_the_chosen_rows_alone(shared, train, data):
    base = shared(adapters.make_base)
    adamw = {"lr": 0.01, "weight_decay": 0.5}
    job = LOOP | LORA | {"model": base, "data": data, "optimizer": "adamw"}
    first, run = train(**job | {"steps": 1, "lr": 0}), train(**job | adamw)
    model = adapters.load(base, first.folder / "adapter", TOKENS + 2)
    adapters.assert_trains_like(run, model, data, functools.partial(torch.optim.AdamW, **adamw))
    for name, old in tables(base).items():
        assert changed_rows(old, tables(run.model)[name]) == IDS[:2]


def test_only_the_chosen_rows_have_gradients_and_moments(shared):
    job = {"model": shared(adapters.make_base), "lora_rank": 4}
    plain, named = programs.plan(**job)["memory"], programs.plan(**job | LORA)["memory"]
    rows = 2 * len(IDS) * 32 * 4
    assert named["gradients"] == plain["gradients"] + rows
    assert named["optimizer"] == plain["optimizer"] + 2 * rows


def test_full_tuning_adds_tokens_that_text_then_uses(shared, train, check_parity, data, tmp_path):
    base = shared(adapters.make_base, "gpt2")
    text = tmp_path / "text.txt"
    text.write_text("a<think><|tool|>" * 5)
    job = LOOP | {"model": base, "train_tokens": NAMED}
    first = train(**job | {"data": text, "steps": 1, "lr": 0})
    programs.shardline(
        "tokenize", model=base, train_tokens=NAMED, data=text, out=tmp_path / "a.npy"
    )
    assert adapters.rows_of(tmp_path / "a.npy")[0].tolist() == [64, TOKENS + 1, TOKENS] * 5 + [END]
    assert read_json(first.model / "config.json")["vocab_size"] == TOKENS + 2

    maths = {name: value for name, value in LOOP.items() if name != "shuffle"}
    grown = check_parity(maths | {"model": first.model, "data": data})
    stopped = train(**job, data=data, stop_after=1)
    programs.train(stopped.folder, **job, data=data, resume="auto")
    compare.assert_same_weights(stopped.model, grown.model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bf16_run_resumes_and_exports_to_the_bit(shared, train, data, tmp_path, dtype):
    base = shared(adapters.make_base, dtype=dtype)
    job = LOOP | LORA | {"model": base, "data": data, "ranks": 2, "save_every": 3}
    exact, whole = train(**job), train(**job, precision="bf16")
    assert whole.column("loss") == pytest.approx(exact.column("loss"), rel=2**-8)
    parts = train(**job, precision="bf16", stop_after=1)
    refusal = programs.shardline(
        "train", out=parts.folder, resume="auto", train_tokens="a", ranks=1, status=2
    )
    assert "another --train-tokens, which cannot change" in refusal.stderr
    programs.train(parts.folder, **job, resume="auto")
    assert runs.outcome(parts.folder) == runs.outcome(whole.folder)
    for merge, folder in (("on", whole.model), ("off", whole.folder / "adapter")):
        out = tmp_path / merge
        programs.shardline(
            "export", checkpoint=runs.checkpoint(parts.folder, 3), out=out, merge=merge
        )
        assert contents(out) == contents(folder)
    for name, old in tables(base).items():
        assert changed_rows(old, tables(whole.model)[name]) == IDS[:2]


@pytest.mark.usefixtures("built_library")
def test_the_library_trains_the_same_rows(shared, train, data, tmp_path):
    base = shared(adapters.make_base)
    run = train(**LOOP | LORA, model=base, data=data, save_every=1, keep=3, threads=1)
    options = {"seq_len": 16, "batch_size": 4, "optimizer": "sgd", "clip": 0, "threads": 1}
    rows = torch.stack(adapters.rows_of(data))
    with shardline.Trainer(base, **options, **LORA) as trainer:
        trainer.resume(runs.checkpoint(run.folder, 2))
        trainer.step(rows[8:], lr=LOOP["lr"])
        trainer.export(tmp_path / "model")
    torch.testing.assert_close(read_weights(tmp_path / "model"), read_weights(run.model))
    with (
        shardline.Trainer(base, **options, lora_rank=4) as trainer,
        pytest.raises(Exception, match=r"another .*train.tokens"),
    ):
        trainer.resume(runs.checkpoint(run.folder, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "bytes"}, "--train-tokens needs a tokenizer.json"),
        ({"freeze": "lm_head.*"}, "--freeze names lm_head.weight, but --train-tokens"),
        ({"freeze": "*embed*", "lora_rank": 0}, "--freeze names model.embed_tokens.weight"),
        ({"train_tokens": "\udcff"}, "is not UTF-8"),
    ],
)
def test_tokens_that_could_not_be_trained_are_refused(shared, options, message):
    job = LORA | {"model": shared(adapters.make_base)} | options
    assert message in programs.shardline("plan", status=2, **job).stderr


def make_untaught(folder, kind):
    """A base model whose markers after the first were never trained."""
    adapters.make_base(folder, tie_word_embeddings=kind == "tied")
    weights = read_weights(folder)
    noise = 1e-3 * torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    if kind == "zero":
        weights["model.embed_tokens.weight"][TURN_END] = 0
    else:
        table = weights["model.embed_tokens.weight" if kind == "tied" else "lm_head.weight"]
        table[TURN_END:] = table[-1] + (noise if kind == "near" else 0)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def turns(base, folder):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "Q:", "completion": "ok"}] * 8)
    return {"model": base, "data": rows, "end_token": "<|turn_end|>", "lora_rank": 4, "lr": 0.02}


def trained_ids(run):
    return read_json(run.folder / "adapter/adapter_config.json").get("trainable_token_indices")


@pytest.mark.parametrize("kind", ["tied", "near"])
def test_lora_teaches_a_base_model_to_stop(shared, train, tmp_path, kind):
    job = turns(shared(make_untaught, kind), tmp_path) | {"lora_targets": "all-linear", "steps": 60}
    done = programs.shardline("train", **job, out=tmp_path / "run", ranks=2)
    assert done.stdout.count("Also training the rows of <|turn_end|>, which") == 1
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(job["model"]).encode("Q:ok")])

    def chance_to_stop(run):
        return load_model(run.model)(ids).logits[0, -1].softmax(0)[TURN_END]

    frozen = train(**job, freeze=["*embed*", "lm_head.*"][: 1 if kind == "tied" else 2])
    assert trained_ids(frozen) is None
    assert chance_to_stop(frozen) < 0.35  # three rows are alike
    run = programs.Run(tmp_path / "run")
    assert chance_to_stop(run) > 0.9
    reply = programs.shardline("generate", adapter=run.folder / "adapter", prompt="Q:", json=True)
    assert json.loads(reply.stdout)["text"] == "ok"


def test_the_choice_is_that_of_naming_and_outlasts_the_model(shared, train, tmp_path):
    base = shutil.copytree(shared(make_untaught, "zero"), tmp_path / "base")
    job = turns(base, tmp_path) | {"steps": 2}
    named, parts = train(**job, train_tokens="<|turn_end|>"), train(**job, stop_after=1)
    shutil.rmtree(base)
    programs.train(parts.folder, **job, resume="auto")
    assert trained_ids(parts) == {"embed_tokens": [TURN_END], "lm_head": [TURN_END]}
    compare.assert_same_weights(parts.model, named.model)
    programs.shardline("export", checkpoint=runs.checkpoint(parts.folder, 2), out=tmp_path / "out")
    compare.assert_same_weights(tmp_path / "out", named.model)


def test_only_untrained_markers_that_the_data_holds_are_chosen(shared, train, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Some words.<|reserved_1|>" * 4)
    job = {"data": text, "lora_rank": 2, "steps": 1, "seq_len": 8}
    untaught = shared(make_untaught, "tied")
    assert trained_ids(train(**job, model=untaught)) == [TOKENS - 1]
    both = train(**job, model=untaught, end_token="<|turn_end|>")
    assert trained_ids(both) == [TURN_END, TOKENS - 1]
    assert trained_ids(train(**job, model=shared(adapters.make_base))) is None


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_a_marker_in_a_rejected_side_is_chosen(shared, tmp_path, objective):
    pair = {"prompt": "Q:", "chosen": "ok", "rejected": "<|turn_end|>no"}
    job = {"model": shared(make_untaught, "zero"), "steps": 1}
    job |= {"data": write_rows(tmp_path / "pairs.jsonl", [pair]), "objective": objective}
    done = programs.shardline("train", **job, lora_rank=2, out=tmp_path / "run")
    assert "Also training the rows of <|turn_end|>" in done.stdout
