"""The GPUs that the build compiles for follow what nvcc knows."""

import re

import pytest
from harness import programs

CUDA_11_7 = [35, 50, 75, 80, 86, 87]
CUDA_13 = [75, 80, 86, 89, 90, 100, 110, 103, 120]


def choose(folder, known, asked, status=0):
    nvcc, script = folder / "nvcc", folder / "choose.cmake"
    listing = "".join(f"echo sm_{number}\n" for number in known)
    nvcc.write_text("#!/bin/sh\n" + (listing or "exit 1\n"))
    nvcc.chmod(0o755)
    script.write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        f'include("{programs.ROOT}/cmake/cuda_architectures.cmake")\n'
        f'cuda_architecture_flags(flags "{nvcc}" "{asked}")\n'
        'message("${flags}")\n'
    )
    return programs.run(["cmake", "-P", script], status=status).stderr


@pytest.mark.parametrize(
    ("known", "asked", "codes"),
    [
        (CUDA_13, "", ["sm_80", "sm_90", "compute_90"]),
        (CUDA_11_7, "", ["sm_80", "compute_80"]),
        (CUDA_13, "120;89", ["sm_89", "sm_120", "compute_120"]),
        ([], "", []),
    ],
)
def test_the_highest_also_gets_ptx(tmp_path, known, asked, codes):
    assert re.findall(r",code=(\w+)", choose(tmp_path, known, asked)) == codes


@pytest.mark.parametrize("asked", ["90", "75", "native"])
def test_one_that_is_unknown_or_too_old_is_refused_by_name(tmp_path, asked):
    said = " ".join(choose(tmp_path, CUDA_11_7, asked, status=1).split())
    assert f"has {asked}, but" in said
    assert "knows only: 80, 86, 87" in said
