"""bench/gpu-check, from its bundle, with the harness standing in for a GPU."""

import copy
import importlib
import math
import re
import shutil
import sys
import time
from collections import Counter

import pytest
from harness import programs
from harness.programs import CUDA_STAND_IN

pytestmark = pytest.mark.skipif(
    not (CUDA_STAND_IN.exists() and (programs.BUILD / "libshardline_cuda.so").exists())
    or not shutil.which("ompi_info"),
    reason="the bundle needs nvcc and Open MPI",
)


@pytest.fixture(scope="module")
def gpu_check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    environment = {"SHARDLINE_BUILD": programs.BUILD, "PYTHON": sys.executable}
    programs.run([programs.ROOT / "bench/gpu-bundle", folder], env=environment)

    def run(stand_in, *stages, status):
        options = ["--logs", folder / "logs", "--stand-in", stand_in, "--only", *stages]
        return programs.run([folder / "gpu-check", *options], status=status, env=environment).stdout

    return run


def test_the_bundle_trains_on_two_ranks_generates_and_times(gpu_check):
    said = gpu_check(CUDA_STAND_IN, "gpu: two ranks", "generation", "tiny: Shardline", status=0)
    assert "4 passed, 0 failed, 0 not run" in said
    assert "tokens/s" in said
    assert "Nothing ran on a GPU" in said


def test_the_bundle_times_a_packed_fine_tune(gpu_check):
    said = gpu_check(CUDA_STAND_IN, "packed LoRA", status=0)
    assert "5 passed, 0 failed, 0 not run" in said
    assert re.search(r"largest gap to cuDNN [1-9]e-", said)  # 0 would be tiles against tiles
    assert "attention" in said


def test_the_bundle_checks_fused_attention_and_nccl(gpu_check):
    stages = ["examples", "gpu: not deterministic", "gpu: dropout", "lengths", "NCCL on one rank"]
    assert "8 passed, 0 failed, 0 not run" in gpu_check(CUDA_STAND_IN, *stages, status=0)


def test_the_bundle_checks_the_ops(gpu_check):
    assert "1 passed, 0 failed, 0 not run" in gpu_check(CUDA_STAND_IN, "gpu: ops", status=0)


def test_the_bundle_checks_experts_and_the_delta_net(gpu_check):
    stages = ["expert ops", "delta net ops", "hybrid: Shardline"]
    assert "3 passed, 0 failed, 0 not run" in gpu_check(CUDA_STAND_IN, *stages, status=0)


def test_the_bundle_checks_each_sparse_and_hybrid_family(gpu_check):
    assert "7 passed, 0 failed, 0 not run" in gpu_check(CUDA_STAND_IN, "gpu: family", status=0)


def test_a_run_that_tiles_fails_its_stage(gpu_check, tmp_path):
    """The module looks for cuDNN's beside itself."""
    alone = shutil.copy(CUDA_STAND_IN, tmp_path)
    assert "cuDNN cannot be used" in gpu_check(alone, "gpu: packed examples", status=1)


def test_every_round_fits_its_deadline(gpu_check):
    listed = re.findall(
        r"round (\d+) +(\d+) s  (.*)", gpu_check(CUDA_STAND_IN, "", "--list", status=0)
    )
    seconds = Counter()
    for number, limit, _ in listed:
        seconds[number] += int(limit)
    assert len(seconds) > 1
    assert max(seconds.values()) <= 8 * 60
    assert listed[0][2] == "gpu: ops"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(programs.ROOT / "bench")
    return importlib.import_module


@pytest.mark.parametrize("losses", [[5.5, math.nan], [5.5, 4.0], [9.0, 5.5], [5.5, 12.0]])
def test_a_timing_with_a_wrong_loss_fails(bench, losses):
    check = bench("gpu_speed").check_random_losses
    assert check([5.6, 5.5], 257) == "loss 5.600 to 5.500"
    with pytest.raises(bench("gpu_machine").Failure, match="should be near 5.55"):
        check(losses, 257)


def test_a_timed_run_is_ended_without_a_chance_to_save(bench, tmp_path):
    shell = bench("gpu_machine").Shell(tmp_path / "log", time.monotonic() + 600)
    script = f"trap 'echo saved' TERM; touch {tmp_path}/enough; sleep 900"
    assert shell.run(["sh", "-c", script], {}, until=(tmp_path / "enough").exists) == ""


def test_the_rivals_chunked_loss_is_transformers_loss(bench, monkeypatch):
    import torch
    import transformers

    monkeypatch.setattr(bench("chunked_loss"), "CHUNK_TOKENS", 5)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 31}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    usual = transformers.LlamaForCausalLM(config)
    chunked, rows = copy.deepcopy(usual), torch.randint(31, (2, 7))
    bench("chunked_loss").use_chunked_loss(chunked, compiled=False)
    results = []
    for model in (usual, chunked):
        loss = model(rows, labels=rows).loss
        results.append([loss, *torch.autograd.grad(3 * loss, list(model.parameters()))])
    torch.testing.assert_close(*results)


def test_the_bundle_checks_shardline_torch_beside_fsdp2(gpu_check):
    said = gpu_check(CUDA_STAND_IN, "torch: two ranks", status=0)
    assert "1 passed, 0 failed, 0 not run" in said
    assert "FSDP2" in said


def test_stages_go_on_after_a_failure_and_are_counted(gpu_check, tmp_path):
    said = gpu_check(
        tmp_path / "missing.so", "gpu: one rank", "racecheck", "tiny: Shardline", status=1
    )
    assert "0 passed, 3 failed, 1 not run" in said
    assert "missing.so" in said
    assert "tokens/s" not in said
