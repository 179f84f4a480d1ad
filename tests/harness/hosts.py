"""Two hosts, made of network namespaces that a veth pair joins."""

import contextlib
import shutil
import subprocess
from dataclasses import dataclass

import pytest

from harness import programs

ADDRESSES = ["10.0.0.1", "10.0.0.2"]  # seen only inside the namespaces


@dataclass
class Host:
    """Its namespaces have no name, and last as long as a process is in them."""

    keeper: subprocess.Popen

    @property
    def enter(self):
        return ["nsenter", f"--target={self.keeper.pid}", "--net", "--uts"]

    def ip(self, words):
        programs.run([*self.enter, "ip", *words.split()])


@contextlib.contextmanager
def two_hosts():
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
