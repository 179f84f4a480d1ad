"""`--device cuda` on a machine with no GPU: planning works, and training says what is missing."""

import json
import re

import pytest
from harness.programs import BUILD, ROOT, shardline

SMALL = ROOT / "examples/small-llama/config.json"
GIB = 1 << 30


def plan(model=SMALL, **options):
    result = shardline("plan", model=model, device="cuda", json=True, **options)
    return json.loads(result.stdout), result.stderr


def test_a_plan_assumes_a_gpu_and_says_so():
    report, notes = plan(ranks=8)
    assert "assumes 80.0 GiB" in notes
    assert report["options"]["precision"] == "bf16"
    assert report["fits"]
    assert report["offload_bytes"] == 0
    assert "assumes" not in plan(memory_limit="24GiB")[1]


def test_a_gpu_offloads_to_host_memory_without_being_given_a_limit(tmp_path):
    config = json.loads(SMALL.read_text()) | {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_hidden_layers": 24,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    report, _ = plan(tmp_path / "config.json")
    assert 18 * report["parameters"] > 80 * GIB
    assert report["fits"]
    assert report["memory_bytes"] < 80 * GIB
    assert report["offload_bytes"] > 0
    assert report["memory"]["offloaded"] == 0


CARDS = {  # GiB, and dense bf16 TFLOP/s
    "h100": (80, 989),
    "h200": (141, 989),
    "a100": (80, 312),
    "a100-40gb": (40, 312),
    "l40s": (45, 362),
    "rtx4090": (24, 165),
    "rtx3090": (24, 71),
}


@pytest.mark.parametrize("card", CARDS)
def test_a_named_card_gives_its_memory_and_its_rates(card):
    result = shardline("plan", model="gpt2-medium", gpu=card, micro_batch=8, json=True)
    report = json.loads(result.stdout)
    memory, peak = CARDS[card]
    assert result.stderr == ""
    assert report["options"]["device"] == "cuda"
    assert report["options"]["memory_limit"] == pytest.approx(0.95 * memory * GIB)
    # Matmuls are planned at 70% of the peak, and the ops that memory bounds take the rest.
    assert 0.25 < report["flops"] / report["step_seconds"] / (peak * 1e12) < 0.71


def test_the_text_gives_the_card_the_hosts_memory_and_the_runs_time():
    options = {"model": "gpt2", "device": "cuda", "memory_limit": "24GB", "ranks": 4}
    options |= {"offload": "optimizer", "steps": 10_000}
    report, _ = plan(**{name: options[name] for name in options.keys() - {"device"}})
    text = shardline("plan", **options).stdout
    assert "80.0 GiB" not in text
    assert "at the A100's rates" in text
    assert "give --gpu: h100, " in text
    held = report["offload_bytes"] + report["checkpoint_copy_bytes"]
    assert report["host_memory_bytes"] == GIB + held > GIB
    host = float(re.search(r"4 ranks +([\d.]+) GiB", text)[1])
    assert host == pytest.approx(4 * report["host_memory_bytes"] / GIB, abs=0.005)
    minutes, seconds = map(int, re.search(r"the run +(\d+)m(\d+)s  10,000 steps", text).groups())
    assert 60 * minutes + seconds == round(10_000 * report["step_seconds"])


def test_a_cpus_host_memory_is_its_memory_and_a_card_is_no_cpu():
    report = json.loads(shardline("plan", model=SMALL, device="cpu", json=True).stdout)
    assert report["host_memory_bytes"] == report["memory_bytes"]
    assert "not both" in shardline("plan", model=SMALL, device="cpu", gpu="h100", status=2).stderr


@pytest.mark.parametrize("ranks", [None, 2])
def test_training_names_what_is_missing(tmp_path, ranks):
    job = {"model": SMALL, "data": "random", "steps": 1, "out": tmp_path / "run", "ranks": ranks}
    absent = {"SHARDLINE_CUDA_MODULE": tmp_path / "absent.so"}
    said = shardline("train", device="cuda", env=absent, status=2, **job).stderr
    assert said.count("the CUDA module is missing") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not (BUILD / "libshardline_cuda.so").exists(), reason="needs nvcc")
def test_the_real_module_loads_and_finds_nothing_to_run_on():
    job = {"model": SMALL, "data": "random", "eval_rows": 1, "seq_len": 8}
    said = shardline("eval", device="cuda", status=2, **job).stderr
    assert "driver is missing" in said or "a GPU is missing" in said


def test_a_long_row_takes_less_memory_without_determinism(tmp_path):
    config = json.loads(SMALL.read_text()) | {"max_position_embeddings": 16384}
    config |= {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"seq_len": 16384, "batch_size": 1, "recompute": "none"}
    usual, _ = plan(tmp_path / "config.json", **options)
    quick, _ = plan(tmp_path / "config.json", **options, deterministic="off")
    assert usual["options"]["deterministic"] == "on"
    scores = 4 * 16384**2 * 2  # their gradients, for the heads that share a key head
    assert usual["memory_bytes"] - quick["memory_bytes"] > 0.8 * scores
