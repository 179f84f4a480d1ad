"""A run's cores, memory and folders, under OpenMP's variables, cgroups and full disks."""

import json
import os
import re
import stat
from pathlib import Path

import pytest
from harness import programs
from harness.jobs import background, has_open_mpi
from harness.programs import in_own_mounts
from harness.python_jobs import ENVIRONMENT, python
from harness.runs import tiny_job, watched_job

CORES = os.sched_getaffinity(0)
BINDINGS = [
    {"OMP_PROC_BIND": "true"},
    {"OMP_PLACES": "threads", "OMP_PROC_BIND": "spread", "OMP_WAIT_POLICY": "passive"},
    {"GOMP_CPU_AFFINITY": " ".join(map(str, sorted(CORES)))},
]
GIB = 2**30

several_cores = pytest.mark.skipif(len(CORES) < 2, reason="one core is all that any run can use")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return tiny_job(tmp_path) | {"threads": None, "out": tmp_path / "run"}


def threads_of(job, env=None, **options):
    output = programs.shardline("train", **job | options, overwrite=True, env=env).stdout
    return int(output.partition("CPU, with ")[2].split()[0])


@several_cores
@pytest.mark.parametrize("binding", BINDINGS, ids=lambda binding: next(iter(binding)))
def test_binding_threads_takes_no_core_from_the_command(job, binding):
    assert threads_of(job, binding) == threads_of(job)
    words = programs.flags(job | {"ranks": 2, "steps": 10**9, "out": job["out"] / "ranks"})
    with background([programs.SHARDLINE, "train", *words], job["out"] / "ranks", binding) as run:
        run.reach(1)
        threads = [
            path for rank in run.ranks.values() for path in Path(f"/proc/{rank}/task").iterdir()
        ]
        assert all(os.sched_getaffinity(int(thread.name)) == CORES for thread in threads)


LIBRARY = """
import json, os, sys, threading, shardline
with shardline.Trainer(model=sys.argv[1], seq_len=8, batch_size=2, lr=0.1) as trainer:
    trainer.step([[1, 2, 3]])
    [worker] = [thread for thread in threading.enumerate() if thread.name == "shardline"]
    cores = sorted(os.sched_getaffinity(worker.native_id))
    os.write(1, json.dumps([trainer.plan["options"]["threads"], cores]).encode() + b"\\n")
"""


@several_cores
def test_binding_threads_takes_no_core_from_the_library(job):
    def places(ranks, env):
        output = python("-c", LIBRARY, job["model"], ranks=ranks, env=env).stdout
        return [json.loads(line) for line in output.splitlines()]

    assert places(1, BINDINGS[0])[0][0] == threads_of(job)
    assert [cores for _, cores in places(2, BINDINGS[1])] == [sorted(CORES)] * 2


def test_omp_num_threads_is_obeyed_unless_threads_is_given(job):
    asked = {"OMP_NUM_THREADS": "3,1"}
    assert threads_of(job, asked, ranks=2) == 3
    assert threads_of(job, asked, threads=2) == 2
    assert json.loads(python("-c", LIBRARY, job["model"], env=asked).stdout)[0] == 3


def plan_in_cgroups(job, membership, files):
    """The plan of a process that finds these cgroups in place of its own."""
    root = job["out"].with_name("cgroups")
    for name, text in (files | {"membership": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    script = f"mount --bind {root} /sys/fs/cgroup; mount --bind {root}/membership /proc/$$/cgroup"
    words = [programs.SHARDLINE, "plan", "--json", "--model", job["model"]]
    return json.loads(in_own_mounts(script, *words).stdout)


@several_cores
@pytest.mark.parametrize("controllers", ["cpuacct,cpu", "cpu,cpuacct", "cpu"])
def test_the_cpu_quota_of_a_version_1_cgroup_or_its_parent_is_obeyed(job, controllers):
    files = {
        "cpu/job/cpu.cfs_quota_us": 100_000,
        "cpu/job/cpu.cfs_period_us": 100_000,
        "cpu/job/task/cpu.cfs_quota_us": -1,
        "cpu/job/task/cpu.cfs_period_us": 100_000,
    }
    plan = plan_in_cgroups(job, f"5:cpuset:/\n4:{controllers}:/job/task\n0::/", files)
    assert plan["options"]["threads"] == 1


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.high": GIB, "a/b/memory.max": 2 * GIB}),
        ("0::/a/b", {"a/b/memory.high": "max", "a/b/memory.max": "max", "a/memory.high": GIB}),
        ("0::/a/b", {"a/b/memory.high": 2 * GIB, "memory.max": GIB}),
        ("3:hugetlb,memory:/a/b", {"memory/a/memory.limit_in_bytes": GIB}),
    ],
    ids=["high", "parent's high", "root's max", "version 1"],
)
def test_the_least_memory_limit_of_any_cgroup_is_obeyed(job, membership, files):
    assert plan_in_cgroups(job, membership, files)["options"]["memory_limit"] == GIB - GIB // 10


def shrink(*folders):
    if "/dev/shm" in folders and not has_open_mpi():
        pytest.skip("only Open MPI can do without /dev/shm")
    return "\n".join(f"mount -t tmpfs -o size=64k none {folder}" for folder in folders)


@pytest.mark.parametrize("launcher", [[], ["mpirun", "-n", 2]], ids=["--ranks", "mpirun"])
def test_ranks_start_with_a_tiny_dev_shm(job, launcher):
    words = [*launcher, programs.SHARDLINE, "train", *programs.flags(job | {"ranks": 2})]
    assert in_own_mounts(shrink("/dev/shm"), *words, env=ENVIRONMENT).stderr == ""


def test_ranks_start_with_a_full_tmpdir(job, tmp_path):
    full = tmp_path / "full"
    full.mkdir()
    script = f"{shrink(full)}\nfallocate -l 64k {full}/filler"
    words = [programs.SHARDLINE, "train", *programs.flags(job | {"ranks": 2})]
    assert in_own_mounts(script, *words, env={"TMPDIR": full}).stderr == ""


def test_without_room_anywhere_one_line_says_so():
    """The program is opened first, as it may lie under /tmp."""
    script = f"exec 3<{programs.SHARDLINE}\n{shrink('/dev/shm', '/tmp', '/var/tmp')}"
    words = ["/proc/self/fd/3", "eval", "--ranks", 2, "--model", "none", "--data", "random"]
    result = in_own_mounts(script, *words, env={"TMPDIR": "/tmp"}, status=1)
    [line] = result.stderr.splitlines()
    assert "/dev/shm, TMPDIR, /tmp and /var/tmp are full" in line


def test_mpi_leaves_no_file_behind(job, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    words = [programs.SHARDLINE, "train", *programs.flags(job | {"ranks": 2})]
    in_own_mounts(shrink("/dev/shm"), *words, env={"TMPDIR": temporary})
    assert os.listdir(temporary) == []


def test_the_cache_folders_are_private(job, tmp_path):
    home = tmp_path / "home"
    programs.shardline("train", **job, env={"HOME": home, "XDG_CACHE_HOME": ""})
    for folder in (home / ".cache", home / ".cache/shardline"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize(("chosen", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "passive"}, "0")])
def test_one_rank_bounds_the_spinning_of_idle_threads(tmp_path, chosen, spins):
    env = {"OMP_DISPLAY_ENV": "verbose"} | chosen
    result = programs.shardline("train", **watched_job(tmp_path) | {"steps": 1}, env=env)
    settings = re.findall(r"GOMP_SPINCOUNT = '(\w+)'", result.stderr)
    if not settings:
        pytest.skip("only GNU OpenMP reports its spin count")
    assert settings[-1] == spins
