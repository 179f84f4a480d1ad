"""`--device cuda` on a machine with no GPU: planning works, and training says what is missing."""

import json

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
