"""A wheel, installed outside the checkout, trains on two ranks by its command and from Python."""

import os
import signal
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest
from harness import programs, runs
from harness.python_jobs import ENVIRONMENT, launcher

# A compiler launcher that takes an object from the checkout's build, if it is there.
REUSE = f"""#!/bin/sh
for word; do
    case $previous in -o) object=$word ;; -MF) depends=$word ;; esac
    previous=$word
done
cp "{programs.BUILD}/$object" "$object" 2>/dev/null || exec "$@"
echo "$object:" >"${{depends:-/dev/null}}"
"""
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
BUILD_WHEEL = [*PIP, "wheel", "--no-build-isolation", "--no-deps", "--no-index"]
LOOP = """
import shardline, sys
assert shardline.__file__.startswith(sys.prefix)
with shardline.Trainer(model=sys.argv[1], lr=0.01) as trainer:
    losses = [trainer.step([[trainer.rank, 2, 3, 4]]).loss for _ in range(10)]
    assert trainer.ranks == 2 and losses[-1] < losses[0] / 2, losses
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    reuse = folder / "reuse"
    reuse.write_text(REUSE)
    reuse.chmod(0o755)
    settings = {"SHARDLINE_CUDA": "OFF", "CMAKE_C_COMPILER_LAUNCHER": reuse}
    defines = [f"-Ccmake.define.{name}={value}" for name, value in settings.items()]
    programs.run([*BUILD_WHEEL, *defines, "-w", folder, programs.ROOT])
    (made,) = folder.glob("*.whl")
    return made


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The bin/ of a new environment that has the wheel, and this one's NumPy."""
    folder = tmp_path_factory.mktemp("venv")
    programs.run([sys.executable, "-m", "venv", "--without-pip", folder])
    programs.run([*PIP, "--python", folder / "bin/python", "install", "--no-deps", wheel])
    (packages,) = folder.glob("lib/*/site-packages")
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    return folder / "bin"


def test_it_suits_any_python_and_holds_only_the_package(wheel):
    version = programs.run([programs.SHARDLINE, "--version"]).stdout.split()[1]
    platform = sysconfig.get_platform().replace("-", "_")
    assert wheel.name == f"shardline-{version}-py3-none-{platform}.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "shardline/py.typed" in names
    assert {name.split("/")[0] for name in names} == {"shardline", f"shardline-{version}.dist-info"}


def test_python_trains_on_two_ranks(installed, tmp_path):
    env = ENVIRONMENT | {"PYTHONPATH": "", "SHARDLINE_LIBRARY": ""}
    model = runs.tiny_job(tmp_path)["model"]
    programs.run([*launcher(2), installed / "python", "-c", LOOP, model], env=env)


def test_the_command_trains_on_two_ranks_and_saves_on_a_signal(installed, tmp_path):
    out = tmp_path / "run"
    options = runs.tiny_job(tmp_path) | {"ranks": 2, "out": out, "steps": 10**6}
    command = [installed / "shardline", "train", *programs.flags(options)]
    with runs.started(command) as process:
        runs.read_until(process, "step")
        os.kill(process.pid, signal.SIGINT)
        status, said = runs.finish(process)
    assert status == 75, said
    (saved,) = runs.saved_steps(out)
    programs.run([*command, "--resume", "auto", "--stop-after", saved + 1])
    assert runs.saved_steps(out)[-1] == saved + 1


def test_libraries_in_the_current_folder_are_not_loaded(installed, tmp_path, monkeypatch):
    (tmp_path / "libjansson.so.4").write_text("no library")
    monkeypatch.chdir(tmp_path)
    programs.run([installed / "shardline", "--version"])


def test_the_chat_command_says_that_it_needs_transformers(installed, tmp_path):
    options = {"model": "gpt2", "data": __file__, "out": tmp_path / "ids.jsonl"}
    ended = programs.run([installed / "shardline-chat", *programs.flags(options)], status=2)
    assert "pip install transformers" in ended.stderr


def test_a_build_without_a_library_says_what_to_install(tmp_path):
    hidden = {"PKG_CONFIG_LIBDIR": tmp_path, "PKG_CONFIG_PATH": tmp_path}

    ended = programs.run([*BUILD_WHEEL, "-w", tmp_path, programs.ROOT], env=hidden, status=1)
    assert "apt install" in ended.stdout + ended.stderr
