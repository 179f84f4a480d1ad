"""Runs Python programs that use the package, from the checkout, alone or under a launcher."""

import sys

from harness import programs
from harness.jobs import MPIEXEC_ALLOWANCES

ENVIRONMENT = MPIEXEC_ALLOWANCES | {
    "PYTHONPATH": str(programs.ROOT / "python"),
    "SHARDLINE_LIBRARY": str(programs.LIBRARY),
    "OMPI_MCA_pml": "ob1",  # shared memory, without probing for networks
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def launcher(ranks):
    return ["mpirun", "-n", ranks, "--bind-to", "none"] if ranks > 1 else []


def torchrun(workers, *options):
    """Without options, a job on this host alone. The script and its arguments follow."""
    options = options or ["--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}", *options]


def python(*words, ranks=1, env=None, **keywords):
    """Keywords are those of programs.run."""
    command = [*launcher(ranks), sys.executable, *words]
    return programs.run(command, env=ENVIRONMENT | (env or {}), **keywords)


def under_torchrun(workers, *words, env=None, **keywords):
    """Runs a script on this host. Keywords are those of programs.run."""
    env = ENVIRONMENT | LOOPBACK | (env or {})
    return programs.run([*torchrun(workers), *words], env=env, **keywords)
