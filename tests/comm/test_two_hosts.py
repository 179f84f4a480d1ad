"""Two hosts, made of network namespaces that a veth pair joins, with MPI over TCP between them."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

import pytest
from cli.test_watchdog import PLACE, TIMEOUT, options  # noqa: F401
from harness import programs
from harness.jobs import background, is_running, wait_until
from harness.programs import SHARDLINE, Run, flags

ADDRESSES = ["10.0.0.1", "10.0.0.2"]  # seen only inside the namespaces

# Stands in for ssh: drops the options and the host, and runs the rest on the second host.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec {enter} sh -c "$*"
"""


@dataclass
class Host:
    """Its namespaces have no name, and last as long as a process is in them."""

    keeper: subprocess.Popen

    @property
    def enter(self):
        return ["nsenter", f"--target={self.keeper.pid}", "--net", "--uts"]

    def ip(self, words):
        programs.run([*self.enter, "ip", *words.split()])


@pytest.fixture
def hosts():
    missing = [name for name in ("ip", "nsenter", "unshare") if not shutil.which(name)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    if "mpich" in (programs.run(["mpiexec", "--version"]).stdout.lower()):
        pytest.skip("the test knows only Open MPI's options")
    pair = "ip link add first type veth peer name second"
    trial = programs.run(["unshare", "--net", "--uts", *pair.split()], status=None)
    if trial.returncode != 0:
        pytest.skip(f"may not make network namespaces with a veth pair: {trial.stderr.strip()}")

    made = []
    try:
        for number in range(2):
            script = f"hostname host{number} && echo ready && exec cat"
            command = ["unshare", "--net", "--uts", "sh", "-c", script]
            keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            made.append(Host(keeper))
            assert keeper.stdout.readline() == b"ready\n"
        made[0].ip(f"link add wire type veth peer name wire netns {made[1].keeper.pid}")
        for host, address in zip(made, ADDRESSES, strict=True):
            host.ip(f"address add {address}/24 dev wire")
            host.ip("link set wire up")
            host.ip("link set lo up")
        yield made
    finally:
        for host in made:
            host.keeper.communicate()


def start(hosts, settings):
    """The launcher runs on the first host, so its own traffic crosses the link too."""
    folder = settings["out"].parent
    shell = folder / "remote-shell"
    shell.write_text(REMOTE_SHELL.format(enter=" ".join(hosts[1].enter)))
    shell.chmod(0o755)
    launcher = ["mpiexec", "-n", 2, "--host", ",".join(ADDRESSES), "--bind-to", "none"]
    env = {
        "OMPI_MCA_plm_rsh_agent": str(shell),
        "PRTE_MCA_plm_ssh_agent": str(shell),
        "OMPI_MCA_orte_leave_session_attached": "1",  # the daemon stays a descendant
        "PRTE_MCA_prte_leave_session_attached": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,tcp",
        "TMPDIR": str(folder),
    }
    command = [*hosts[0].enter, *launcher, SHARDLINE, "train", *flags(settings)]
    return background(command, settings["out"], env)


def test_two_hosts_train_to_the_bits_of_two_local_ranks(hosts, options, tmp_path):  # noqa: F811
    settings = options | {"steps": 8, "timeout": None}
    with start(hosts, settings) as job:
        status, errors = job.finish()
    assert status == 0, errors
    apart = Run(settings["out"])
    together = programs.train(**settings | {"out": tmp_path / "local", "ranks": 2})
    assert apart.column("loss") == together.column("loss")
    weights = [(run.model / "model.safetensors").read_bytes() for run in (apart, together)]
    assert weights[0] == weights[1]


def test_both_ranks_exit_when_the_link_is_cut(hosts, options):  # noqa: F811
    with start(hosts, options) as job:
        job.reach(5)
        networks = {os.readlink(f"/proc/{rank}/ns/net") for rank in job.ranks.values()}
        assert len(networks) == 2
        hosts[1].ip("link set wire down")
        wait_until(lambda: not any(map(is_running, job.ranks.values())), "a rank was left behind")
        hosts[1].ip("link set wire up")  # mpiexec waits for its daemon
        status, errors = job.finish()
    assert status == 1
    assert re.search(f"rank 0, {PLACE}: rank 1 has been silent for {TIMEOUT} seconds", errors)
