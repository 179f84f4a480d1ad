"""bench/gpu-check, from its bundle, with the harness standing in for a GPU."""

import re
import shutil
import sys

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


def test_the_bundle_trains_on_two_ranks_and_times(gpu_check):
    said = gpu_check(CUDA_STAND_IN, "gpu: two ranks", "tiny: Shardline", status=0)
    assert "2 passed, 0 failed, 0 not run" in said
    assert "tokens/s" in said
    assert "Nothing ran on a GPU" in said


def test_the_bundle_times_a_packed_fine_tune(gpu_check):
    said = gpu_check(CUDA_STAND_IN, "packed LoRA", status=0)
    assert "3 passed, 0 failed, 0 not run" in said
    assert re.search(r"largest gap to cuDNN [1-9]e-", said)  # 0 would be tiles against tiles
    assert "attention" in said


def test_the_bundle_checks_shardline_torch_beside_fsdp2(gpu_check):
    said = gpu_check(CUDA_STAND_IN, "torch: two ranks", status=0)
    assert "1 passed, 0 failed, 0 not run" in said
    assert "FSDP2" in said


def test_stages_go_on_after_a_failure_and_are_counted(gpu_check, tmp_path):
    said = gpu_check(
        tmp_path / "missing.so", "gpu: one rank", "memcheck", "tiny: Shardline", status=1
    )
    assert "0 passed, 2 failed, 1 not run" in said
    assert "missing.so" in said
    assert "tokens/s" not in said
