"""Runs Python programs that use the package, from the checkout, alone or under mpirun."""

import sys

from harness import programs
from harness.jobs import MPIEXEC_ALLOWANCES

ENVIRONMENT = MPIEXEC_ALLOWANCES | {
    "PYTHONPATH": str(programs.ROOT / "python"),
    "SHARDLINE_LIBRARY": str(programs.BUILD / "libshardline.so"),
    "OMPI_MCA_pml": "ob1",  # shared memory, without probing for networks
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}


def launcher(ranks):
    return ["mpirun", "-n", ranks, "--bind-to", "none"] if ranks > 1 else []


def python(*words, ranks=1, env=None, **keywords):
    """Keywords are those of programs.run."""
    command = [*launcher(ranks), sys.executable, *words]
    return programs.run(command, env=ENVIRONMENT | (env or {}), **keywords)
