"""Trainer.generate against transformers, in every layout, and beside training."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import shardline
import torch
from harness import adapters
from harness.families import VARIANTS
from harness.files import edit_json
from harness.programs import CUDA_STAND_IN
from harness.python_jobs import python

pytestmark = pytest.mark.usefixtures("built_library")

# Log-probabilities of about -5 differ by a few roundings in fp32, when sums have another order.
TOLERANCE = 2e-5
SHAPE = {"batch_size": 3, "seq_len": 12, "threads": 1, "optimizer": "sgd", "lr": 0.3}


def draw(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 211, length).tolist() for length in lengths]


PROMPTS = draw(1, 9, 30, 4, 2)


def tokens_of(replies):
    return [reply.tokens for reply in replies]


@torch.no_grad()
def logprobs_of(model, prompt, tokens):
    """Every vocabulary entry's, at each new token."""
    ids = torch.tensor([prompt + tokens[:-1]])
    logits = model(ids).logits[0, len(prompt) - 1 :]
    if "longrope" in str(getattr(model.config, "rope_parameters", "")):  # it depends on the length
        ends = range(len(prompt), ids.shape[1] + 1)
        logits = torch.stack([model(ids[:, :end]).logits[0, -1] for end in ends])
    return logits.double().log_softmax(-1)


def at_tokens(every, tokens):
    return every[range(len(tokens)), tokens]


def assert_follow(model, prompts, replies, *, greedy, tolerance=TOLERANCE):
    for prompt, reply in zip(prompts, replies, strict=True):
        every = logprobs_of(model, prompt, reply.tokens)
        own = at_tokens(every, reply.tokens)
        assert reply.logprobs == pytest.approx(own.tolist(), abs=tolerance)
        assert not greedy or reply.tokens == every.argmax(-1).tolist()


def assert_follow_in_bf16(model, prompts, replies):
    """One token's rounding is luck, so all of them together are held to PyTorch's own error.

    Over 90 tokens, the two distances from fp32 differ by about a tenth.
    """

    def own_logprobs():
        return torch.cat(
            [
                at_tokens(logprobs_of(model, prompt, reply.tokens), reply.tokens)
                for prompt, reply in zip(prompts, replies, strict=True)
            ]
        )

    exact = own_logprobs()
    with torch.autocast("cpu", torch.bfloat16):
        theirs = own_logprobs()
    ours = torch.tensor([value for reply in replies for value in reply.logprobs])
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_continues_as_in_transformers(models, model_folder, variant):
    family, fields = VARIANTS[variant]
    folder = model_folder(family, **fields)
    model = models.load_model(folder)
    with shardline.Trainer(folder, **SHAPE | {"threads": 2}, paranoid=True) as trainer:
        replies = trainer.generate(PROMPTS, 14)
        samples = trainer.generate(PROMPTS, 14, temperature=1.5, top_k=40)
        evaluated = trainer.logprobs([PROMPTS[3] + samples[3].tokens[:8]])[0, 4:]
    assert samples[3].logprobs[:8] == pytest.approx(evaluated, abs=TOLERANCE)
    assert_follow(model, PROMPTS, replies, greedy=True)
    assert_follow(model, PROMPTS, samples, greedy=False)
    assert tokens_of(samples) != tokens_of(replies)
    ids = torch.tensor(PROMPTS[1:2])
    # With its cache, transformers' Phi-3 forgets the text when it outgrows the original length.
    keywords = {"attention_mask": torch.ones_like(ids), "use_cache": variant != "phi3"}
    wanted = model.generate(ids, max_new_tokens=14, **keywords)
    assert replies[1].tokens == wanted[0, 9:].tolist()


def test_more_prompts_and_longer_ones_than_go_at_once(models, model_folder):
    folder = model_folder("mistral", sliding_window=70, max_position_embeddings=800)
    prompts = draw(700, *range(1, 70), 600)
    with shardline.Trainer(folder, **SHAPE) as trainer:
        short = trainer.generate(prompts[1:3], 3)
        replies = trainer.generate(prompts, 3)
    assert_follow(models.load_model(folder), prompts, replies, greedy=True)
    assert tokens_of(short) == tokens_of(replies[1:3])


def test_it_stops_and_samples_as_the_generation_config_says(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    with shardline.Trainer(folder, **SHAPE) as trainer:
        whole, short = trainer.generate(PROMPTS[2:0:-1], 50)
        seeded = trainer.generate(PROMPTS, 5, temperature=0.7, top_k=9, seed=3)
    assert (len(whole.tokens), whole.stop) == (64 - 30, "model_length")
    assert (len(short.tokens), short.stop) == (50, "max_new_tokens")

    end = list(dict.fromkeys(whole.tokens))[3]
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 9, "max_new_tokens": 5}
    edit_json(folder / "generation_config.json", eos_token_id=end, **settings)
    with shardline.Trainer(folder, **SHAPE) as trainer:
        shutil.rmtree(folder)
        assert trainer.generate(PROMPTS, end_tokens=[], seed=3) == seeded
        (ended,) = trainer.generate(torch.tensor(PROMPTS[2:3]), 50, temperature=0)
        (first,) = trainer.generate(
            [np.array(PROMPTS[2])], temperature=0, end_tokens=whole.tokens[0]
        )
    assert (ended.tokens, ended.stop) == (whole.tokens[: whole.tokens.index(end) + 1], "end_token")
    assert (first.tokens, first.stop) == (whole.tokens[:1], "end_token")


def test_samples_differ_but_a_script_repeats_and_resumes(model_folder, tmp_path):
    def sample(trainer):
        return tokens_of(trainer.generate([[5, 6]] * 3, 8, temperature=1))

    def script(trainer):
        early = sample(trainer) + sample(trainer)
        trainer.step(draw(12, 12))
        trainer.save(tmp_path / "saved")
        return early + sample(trainer) + sample(trainer)

    with shardline.Trainer(model_folder(), **SHAPE) as trainer:
        first = script(trainer)
        trainer.resume(tmp_path / "saved")
        assert sample(trainer) == first[6:9]
    assert len(set(map(tuple, first))) == 12
    with shardline.Trainer(model_folder(), **SHAPE) as trainer:
        trainer.generate(PROMPTS, 2)
        trainer.generate(PROMPTS, 2, temperature=1, seed=1)
        assert script(trainer) == first
    with shardline.Trainer(model_folder(), **SHAPE, seed=1) as trainer:
        assert sample(trainer) != first[:3]
    with shardline.Trainer(model_folder(), **SHAPE) as trainer:
        trainer.resume(tmp_path / "saved")
        assert sample(trainer) == first[6:9]
        trainer.save(tmp_path / "between")
    with shardline.Trainer(model_folder(), **SHAPE) as trainer:
        trainer.resume(tmp_path / "between")
        assert sample(trainer) == first[9:]


def test_fields_that_are_not_obeyed_give_a_warning(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    edit_json(folder / "generation_config.json", num_beams=4)
    with shardline.Trainer(folder, **SHAPE) as trainer, pytest.warns(match="sets num_beams"):
        trainer.generate(PROMPTS, 2, end_tokens={3: None}.keys(), temperature=3e38)


def test_a_large_cache_takes_only_the_memory_that_is_used_and_is_given_back(model_folder):
    """Its 64 texts of 40,000 tokens have 625 MiB of keys and values."""

    def sizes():
        pages = Path("/proc/self/statm").read_text().split()[:2]
        return np.array(pages, int) * os.sysconf("SC_PAGESIZE") / 2**20

    folder = model_folder("llama", max_position_embeddings=40001)
    with shardline.Trainer(folder, **SHAPE) as trainer:
        trainer.generate(PROMPTS, 2)
        before = sizes()
        trainer.generate([[5]] * 64, 40000, end_tokens=range(301))
        mapped, resident = sizes() - before
        assert mapped > 600 and resident < 200
        trainer.generate([[5]], 40000, end_tokens=range(301))
        assert (sizes() - before)[0] < 200


# Each case trains twice, and generates around each step of the second time.
ON_RANKS = """
import pickle, sys, pathlib, numpy, shardline
folder = pathlib.Path(sys.argv[1])
cases, prompts, rows = pickle.loads((folder / "cases").read_bytes())
records = {}
for name, options in cases.items():
    states = []
    for generates in (False, True):
        with shardline.Trainer(**options) as trainer:
            own = prompts[trainer.rank]
            names = trainer.parameter_names(trainable_only=True)
            for step in range(2):
                trainer.step(rows[trainer.rank + step :][:1])
                if generates:
                    records[name] = trainer.generate(own, 9), trainer.generate(own, 9, top_p=0.9)
            reads = trainer.parameter, trainer.gradient
            states.append([read(each).tobytes() for each in names for read in reads])
            if generates:
                trainer.export(folder / name)
    assert states[0] == states[1], name
with shardline.Trainer(**cases["full"]) as trainer:
    records["refusals"] = []
    for bad in ([[]], [["a"]]):
        try:
            trainer.generate(bad if trainer.rank == 1 else [[1]])
        except shardline.InputError as error:
            records["refusals"].append(str(error))
    records["equal"] = trainer.generate([[1]], 9, temperature=1)[0].tokens
(folder / f"rank-{trainer.rank}").write_bytes(pickle.dumps(records))
"""
LORA = {"lora_rank": 4, "lora_targets": ["q_proj", "v_proj", "down_proj"], "lora_dropout": 0.1}
LAYOUTS = {
    "full": {"paranoid": True},
    "none": {"sharding": "none", "offload": "all"},
    "gradients": {"sharding": "gradients", "optimizer": "muon", "lr": 0.01},
    "replicas": {"shard_group": 1, "wrap": "root"},
    "offloaded": {"offload": "all", "paranoid": True},
    "lora": LORA | {"lr": 3, "paranoid": True},
    "bf16": {"precision": "bf16", "offload": "optimizer"},
}


def test_three_ranks_generate_with_the_trained_weights_and_train_alike(
    models, model_folder, tmp_path
):
    given = SHAPE | {"model": model_folder("llama"), "export_precision": "fp32"}
    cases = {name: given | layout for name, layout in LAYOUTS.items()}
    prompts = [PROMPTS[:4], [], PROMPTS[4:]]
    (tmp_path / "cases").write_bytes(pickle.dumps((cases, prompts, draw(12, 12, 12, 12))))
    python("-c", ON_RANKS, tmp_path, ranks=3)
    records = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(3)]

    untrained = models.load_model(given["model"])
    for name in LAYOUTS:
        model = models.load_model(tmp_path / name)
        for own, record in zip(prompts, records, strict=True):
            assert [len(each) for each in record[name]] == [len(own)] * 2
        replies, samples = (
            [reply for record in records for reply in record[name][kind]] for kind in (0, 1)
        )
        if name == "bf16":  # where near ties may fall either way
            assert_follow_in_bf16(model, 2 * PROMPTS, replies + samples)
        else:
            assert_follow(model, PROMPTS, replies, greedy=True)
            assert_follow(model, PROMPTS, samples, greedy=False)
        with pytest.raises(AssertionError):
            assert_follow(untrained, prompts[0], records[0][name][1], greedy=False, tolerance=0.05)
    for record in records:
        assert "rank 1: prompt 0: it has no tokens" in record["refusals"][0]
    assert "must hold integers" in records[1]["refusals"][1]
    assert "rank 1: its prompts or settings were refused" in records[2]["refusals"][1]
    assert len({tuple(record["equal"]) for record in records}) == 3


ON_A_GPU = """
import json, sys, shardline
options, prompts, rows = json.loads(sys.argv[1])
with shardline.Trainer(**options, device="cuda", precision="fp32") as trainer:
    trainer.generate(prompts[:1], 1)
    trainer.step(rows)
    print(json.dumps(trainer.generate(prompts, 3)))
"""


@pytest.mark.skipif(not CUDA_STAND_IN.exists(), reason="the harness needs CUDA's headers")
def test_a_gpu_gives_the_cpus_replies(model_folder):
    options = SHAPE | {"model": str(model_folder("mistral", sliding_window=5))}
    prompts, rows = draw(1, 9, 2), draw(12)
    with shardline.Trainer(**options) as trainer:
        trainer.step(rows)
        expected = trainer.generate(prompts, 3)
    given = json.dumps([options | {"offload": "all", "paranoid": True}, prompts, rows])
    gpu = {"SHARDLINE_CUDA_MODULE": str(CUDA_STAND_IN), "CUDA_VISIBLE_DEVICES": "0"}
    replies = json.loads(python("-c", ON_A_GPU, given, env=gpu).stdout)
    for (tokens, logprobs, _), reply in zip(replies, expected, strict=True):
        assert tokens == reply.tokens
        assert logprobs == pytest.approx(reply.logprobs, abs=TOLERANCE)


def test_trained_rows_of_the_tables_are_used(models, tmp_path):
    base = adapters.make_base(tmp_path / "base")
    prompts = [[adapters.TURN_END, 7, adapters.TURN_END]]
    options = SHAPE | LORA | {"train_tokens": ["<|turn_end|>"], "lr": 3}
    with shardline.Trainer(base, **options) as trainer:
        for _ in range(3):
            trainer.step([[adapters.TURN_END] * 12])
        replies = trainer.generate(prompts, 4)
        trainer.export(tmp_path / "merged")
    assert replies[0].tokens[0] == adapters.TURN_END
    assert_follow(models.load_model(tmp_path / "merged"), prompts, replies, greedy=True)


# The limit leaves the trainer nothing to spare, and then what the refusal asks for.
AT_THE_LIMIT = """
import json, re, sys, shardline
options, prompts = json.loads(sys.argv[1])
options["memory_limit"] = shardline.plan(**options)["memory_bytes"]
with shardline.Trainer(**options) as trainer:
    own = prompts[: 3 - 2 * trainer.rank]
    found = [trainer.generate(own, 3)]
    try:
        trainer.generate(own, 10**6)
    except shardline.InputError as error:
        found.append(str(error))
    found.append(trainer.generate(own, 3))
options["memory_limit"] = re.search(r"\\d+MiB", found[1])[0]
with shardline.Trainer(**options) as trainer:
    found.append(trainer.generate(own, 10**6, end_tokens=[each.tokens[2] for each in found[0]]))
if trainer.rank == 0:
    print(json.dumps(found))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_cache_is_planned_within_the_memory_limit(models, model_folder, ranks):
    """With two ranks there is no room for whole weights either, so each token gathers them."""
    folder = model_folder("llama", max_position_embeddings=16384, num_hidden_layers=12)
    options = SHAPE | {"model": str(folder), "ranks": ranks, "batch_size": 2, "offload": "none"}
    script = python("-c", AT_THE_LIMIT, json.dumps([options, PROMPTS]), ranks=ranks)
    before, refusal, after, roomy = json.loads(script.stdout)
    assert re.search(r"a text of 16384 tokens does not fit .*memory_limit=\"\d+MiB\"", refusal)
    assert before == after
    for replies in (before, roomy):
        replies = [shardline.Reply(*each) for each in replies]
        assert_follow(models.load_model(folder), PROMPTS[:3], replies, greedy=True)


def test_bad_input_is_refused_by_name_and_changes_nothing(model_folder):
    with shardline.Trainer(model_folder(), **SHAPE) as trainer:
        expected = trainer.generate(PROMPTS, 4, temperature=1)
    with shardline.Trainer(model_folder(), **SHAPE) as trainer:
        for arguments, words in [
            ({"prompts": [[1], []]}, "prompt 1: it has no tokens"),
            ({"prompts": [[1, 211]]}, "token 211, at position 1, is outside the model's vocab"),
            ({"prompts": [[-1]]}, "token -1, at position 0"),
            ({"prompts": draw(64)}, "no room in the model's 64 positions"),
            ({"prompts": [1, 2]}, "put a single prompt in a list"),
            ({"prompts": ["Hello"]}, "not text; tokenize it first"),
            ({"prompts": [[0.5]]}, "must hold integers"),
            ({"prompts": {"input_ids": [[1]]}}, "give its input_ids"),
            ({"prompts": None}, "not NoneType"),
            ({"max_new_tokens": 0}, "max_new_tokens must be from 1"),
            ({"max_new_tokens": 1.5}, "max_new_tokens must be an integer"),
            ({"temperature": -1}, "temperature must be a finite number that is not negative"),
            ({"temperature": float("nan")}, "temperature must be finite"),
            ({"top_p": 1.5}, "top_p must be from 0 to 1, not 1.5"),
            ({"repetition_penalty": 0}, "repetition_penalty must be finite, and above 0"),
            ({"end_tokens": [3, 999]}, "end_tokens: token 999"),
            ({"seed": 2**63}, "seed must be an integer"),
        ]:
            with pytest.raises(shardline.InputError, match=re.escape(words)):
                trainer.generate(**{"prompts": PROMPTS, "temperature": 1} | arguments)
        assert trainer.generate([]) == []
        assert trainer.generate(PROMPTS, 4, temperature=1) == expected


def test_logits_that_are_not_finite_leave_the_trainer_usable(model_folder, tmp_path):
    with shardline.Trainer(model_folder(), **SHAPE) as trainer:
        expected = trainer.generate(PROMPTS, 4)
        trainer.save(tmp_path / "saved")
        trainer.step(draw(12), lr=1e38)
        with pytest.raises(shardline.RunError, match="are not finite"):
            trainer.generate(PROMPTS, 4)
        trainer.resume(tmp_path / "saved")
        assert trainer.generate(PROMPTS, 4) == expected
