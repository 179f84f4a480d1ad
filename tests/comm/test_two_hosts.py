"""Two hosts with MPI over TCP between them give the bits of one, and notice a cut link."""

import os
import re

import pytest
from harness import programs
from harness.hosts import ADDRESSES
from harness.jobs import background, is_running, wait_until
from harness.programs import SHARDLINE, Run, flags
from harness.runs import PLACE, TIMEOUT, watched_job

# Stands in for ssh: drops the options and the host, and runs the rest on the second host.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec {enter} sh -c "$*"
"""


@pytest.fixture
def options(tmp_path):
    return watched_job(tmp_path)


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


def test_two_hosts_train_to_the_bits_of_two_local_ranks(hosts, options, tmp_path):
    settings = options | {"steps": 8, "timeout": None}
    with start(hosts, settings) as job:
        status, errors = job.finish()
    assert status == 0, errors
    apart = Run(settings["out"])
    together = programs.train(**settings | {"out": tmp_path / "local", "ranks": 2})
    assert apart.column("loss") == together.column("loss")
    weights = [(run.model / "model.safetensors").read_bytes() for run in (apart, together)]
    assert weights[0] == weights[1]


def test_both_ranks_exit_when_the_link_is_cut(hosts, options):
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
