"""The command on the harness's pretend GPUs: whole runs, and what it says when it cannot run."""

import json

import pytest
from harness import adapters, programs
from harness.examples import write_rows
from harness.programs import CUDA_STAND_IN

GPUS = {"SHARDLINE_CUDA_MODULE": CUDA_STAND_IN, "CUDA_VISIBLE_DEVICES": "0,1"}

GPT2 = {"model_type": "gpt2", "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 2}
LLAMA = {
    "model_type": "llama",
    "max_position_embeddings": 16,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

pytestmark = pytest.mark.skipif(
    not CUDA_STAND_IN.exists(), reason="the harness is built only with the headers of CUDA and NCCL"
)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be, that is the question " * 9)

    def options(config=GPT2):
        (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 257}))
        inputs = {"model": tmp_path / "config.json", "data": tmp_path / "text.txt"}
        return inputs | {"tokenizer": "bytes", "batch_size": 4, "steps": 3, "precision": "fp32"}

    return options


@pytest.mark.parametrize(("config", "gpus"), [(GPT2, 2), (LLAMA, 1)])
def test_two_ranks_match_the_cpu(job, train, tmp_path, config, gpus):
    options = job(config) | {"optimizer": "sgd", "lr": 0.5, "clip": 0}
    expected = train(**options, device="cpu")
    options |= {"ranks": 2, "sharding": "full", "recompute": "non-reentrant", "offload": "all"}
    found = programs.Run(tmp_path / "gpu")
    said = programs.shardline(
        "train", out=found.folder, env=GPUS | {"HARNESS_GPUS": gpus}, **options
    )
    assert ("through host memory" in said.stdout + said.stderr) == (gpus == 1)
    assert expected.column("loss")[-1] < expected.column("loss")[0] - 0.1
    # As against PyTorch: only the order of fp32 sums differs.
    assert found.column("loss") == pytest.approx(expected.column("loss"), abs=1e-5)
    assert found.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)


def said_by(folder, machine=(), **options):
    env = GPUS | {"HARNESS_GPUS": 1} | dict(machine)
    said = programs.shardline("train", out=folder, device="cuda", env=env, **options)
    return said.stdout + said.stderr


@pytest.mark.parametrize(
    ("config", "precision", "reason"),
    [(LLAMA, "fp32", "as it is in fp32"), (GPT2, "bf16", "as the head size is 12")],
)
def test_a_run_says_once_why_it_tiles(job, tmp_path, config, precision, reason):
    said = said_by(tmp_path / "run", **job(config) | {"precision": precision})
    assert said.count("is tiled") == 1
    assert reason in said


@pytest.mark.parametrize("deterministic", ["on", "off"])
def test_packed_examples_are_fused_in_the_planned_memory(job, train, tmp_path, deterministic):
    rows = [{"input_ids": [7 * i % 11 for i in range(n)]} for n in (70, 2, 33, 9, 101, 64)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = job(LLAMA | {"max_position_embeddings": 150, "initializer_range": 0.2})
    options |= {"data": tmp_path / "rows.jsonl", "batch_size": 6, "steps": 2, "precision": "bf16"}
    options |= {"optimizer": "sgd", "lr": 0.1, "deterministic": deterministic}
    expected, found = train(**options, device="cpu"), programs.Run(tmp_path / "gpu")
    assert "is tiled" not in said_by(found.folder, **options, paranoid=True)
    # Each device rounds its activations to bf16 in its own way: four roundings' worth.
    assert found.column("loss") == pytest.approx(expected.column("loss"), rel=2**-6)
    assert found.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=2**-6)


def test_eval_fuses_a_row_that_a_deterministic_backward_pass_could_not(job):
    """These 128 query heads would keep 4 GiB for their one key head. The window only saves time."""
    heads = {"num_attention_heads": 128, "num_key_value_heads": 1, "head_dim": 8}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    config = LLAMA | heads | sizes | {"model_type": "mistral", "sliding_window": 2}
    options = {"model": job(config)["model"], "data": "random", "eval_rows": 1, "batch_size": 1}
    said = programs.shardline("eval", device="cuda", ranks=1, seq_len=4096, env=GPUS, **options)
    assert "loss" in said.stdout
    assert "is tiled" not in said.stdout + said.stderr


def test_the_limit_follows_free_memory_only_where_the_usual_one_could_run_out(job, tmp_path):
    """The GPU has 4 GiB. A resumed run measures again."""
    out, options = tmp_path / "run", job() | {"ranks": 1}
    said = said_by(out, {"HARNESS_TAKEN_MIB": 900}, **options, stop_after=1)
    assert "a rank has 3.00 GiB, not 3.80 GiB" in said
    assert "within a limit of 3.00 GiB" in said
    said = said_by(out, {"HARNESS_TAKEN_MIB": 200}, resume="auto")
    assert "is in use" not in said
    assert "within a limit of 3.80 GiB" in said
    said = said_by(tmp_path / "given", {"HARNESS_TAKEN_MIB": 900}, **options, memory_limit="3.5GiB")
    assert "is in use" not in said
    assert "within a limit of 3.50 GiB" in said


def test_lora_with_dropout_matches_the_cpu(job, train):
    options = job(LLAMA) | {"optimizer": "sgd", "lr": 0.5, "lora_rank": 4, "lora_dropout": 0.2}
    expected = train(**options, device="cpu")
    found = train(**options, device="cuda", ranks=1, env=GPUS | {"HARNESS_GPUS": 1})
    assert found.column("loss") == pytest.approx(expected.column("loss"), abs=1e-5)
    assert found.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)


def test_trained_tokens_match_the_cpu(shared, train):
    options = adapters.LOOP | {"model": shared(adapters.make_base), "lora_rank": 4}
    options |= {"data": shared(adapters.make_data, 64, 260), "train_tokens": ["a", "<new>"]}
    expected = train(**options, device="cpu")
    found = train(**options, device="cuda", precision="fp32", env=GPUS | {"HARNESS_GPUS": 1})
    assert found.column("loss") == pytest.approx(expected.column("loss"), abs=1e-5)
    assert found.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (
            {"SHARDLINE_CUDA_MODULE": CUDA_STAND_IN.with_name("absent.so")},
            "the CUDA module is missing",
        ),
        (
            {"SHARDLINE_CUDA_MODULE": CUDA_STAND_IN.with_name("libnccl.so.2")},
            "is not the CUDA module",
        ),
        ({"HARNESS_DRIVER": 0}, "driver is missing"),
        ({"HARNESS_DRIVER": 11080}, "driver is too old: it runs CUDA 11.8"),
        ({"HARNESS_GPUS": 0}, "a GPU is missing"),
        ({"HARNESS_CAPABILITY": 75}, "compute capability 7.5"),
    ],
)
def test_what_is_missing_is_named(job, tmp_path, machine, words):
    options = job() | {"device": "cuda", "ranks": 1, "out": tmp_path / "run"}
    assert words in programs.shardline("train", status=2, env=GPUS | machine, **options).stderr


def test_a_failure_of_nccl_on_one_rank_ends_the_job(job, tmp_path):
    machine = GPUS | {"HARNESS_NCCL_FAILS_AT": 9, "HARNESS_FOLDER": tmp_path}
    said = programs.shardline("train", status=1, env=machine, out=tmp_path / "run", **job())
    assert "NCCL cannot finish a collective: a pretend peer has gone" in said.stderr


def test_generated_tokens_match_the_cpus(job):
    options = {"model": job(LLAMA)["model"], "tokenizer": "bytes", "precision": "fp32"}
    options |= {"prompt": "to be", "max_new_tokens": 5, "temperature": 0.1, "json": True}
    expected = programs.shardline("generate", device="cpu", **options).stdout
    machine = GPUS | {"HARNESS_GPUS": 2}
    found = programs.shardline("generate", device="cuda", ranks=2, env=machine, **options).stdout
    assert json.loads(found) == json.loads(expected)


@pytest.mark.parametrize("objective", ["dpo", "reward", "classify"])
def test_objectives_match_the_cpu(job, train, tmp_path, objective):
    words = ["to", "be", "or", "not", "that", "is"]
    rows = [
        {"text": word, "label": at % 3}
        if objective == "classify"
        else {"prompt": "say ", "chosen": word, "rejected": words[at - 1] * 2}
        for at, word in enumerate(words)
    ]
    options = job(LLAMA) | {"data": write_rows(tmp_path / "rows.jsonl", rows)}
    options |= {"objective": objective, "optimizer": "sgd", "lr": 0.05, "clip": 0}
    expected = train(**options, device="cpu")
    found = train(**options, device="cuda", ranks=2, env=GPUS | {"HARNESS_GPUS": 2})
    assert found.column("loss") == pytest.approx(expected.column("loss"), abs=1e-5)
    assert found.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)
    assert found.column("accuracy") == expected.column("accuracy")
