"""Unpacks gpu-check's programs, finds NVIDIA's software, and runs commands within time limits."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first match counts.
PEAK_TERAFLOPS = {"H100 PCIe": 756, "NVL": 835, "H100": 989, "H200": 989, "A100": 312}
TOOLKITS = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")), Path("/usr/local/cuda")]


class Failure(Exception):
    """A stage ran, and found a fault."""


class NotRun(Exception):
    """A stage lacks a tool or a GPU."""


def find_gpus() -> dict[str, str]:
    """The visible GPUs' names, by UUID."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not shutil.which("nvidia-smi") or visible == "":
        return {}
    query = ["nvidia-smi", "--query-gpu=uuid,name", "--format=csv,noheader"]
    query += [f"--id={visible}"] if visible else []
    answer = subprocess.run(query, capture_output=True, text=True, timeout=30)
    lines = answer.stdout.splitlines() if answer.returncode == 0 else []
    return {uuid: name for uuid, _, name in (line.partition(", ") for line in lines)}


def peak_teraflops(gpu: str) -> float | None:
    return next((peak for name, peak in PEAK_TERAFLOPS.items() if name in gpu), None)


def find_tool(name: str) -> str:
    folders = [os.environ.get("PATH", ""), *(str(toolkit / "bin") for toolkit in TOOLKITS)]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if not found:
        raise NotRun(f"{name} is not installed")
    return found


def cuda_library_folders() -> list[Path]:
    """Those of PyTorch's wheels come first, so that both trainers use the same libraries."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    folders = [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    return [*folders, *(toolkit / "lib64" for toolkit in TOOLKITS)]


def unpack(archive: Path, folder: Path) -> dict[str, str]:
    """Returns the environment that the programs need there."""
    subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", folder], check=True)
    libraries = [str(path) for path in (folder / "lib", *cuda_library_folders())]
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    places = {
        f"{prefix}_{place}": str(folder / "mpi")
        for prefix in ("OPAL", "PMIX")
        for place in ("PKGLIBDIR", "PKGDATADIR", "SYSCONFDIR")
    }
    return places | {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "HWLOC_PLUGINS_PATH": str(folder / "bin" / "none"),
        "OMPI_MCA_plm": "isolated",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "SHARDLINE_BUILD": str(folder / "bin"),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a command's process group. mpiexec needs a moment to end its ranks."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(3)


@dataclass(frozen=True)
class Shell:
    """Runs one stage's commands, which share a log and a deadline."""

    log: Path
    deadline: float

    def wait(self, process: subprocess.Popen[bytes], until: Callable[[], bool]) -> int:
        """Returns the exit status, or 0 for a process that has done enough and was killed."""
        while time.monotonic() < self.deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(0.1)
            if until():
                os.killpg(process.pid, signal.SIGKILL)  # a gentler signal would make it save
                process.wait()
                return 0
        raise Failure("stopped at its time limit")

    def run(
        self,
        command: list[str],
        environment: dict[str, str],
        until: Callable[[], bool] = lambda: False,
    ) -> str:
        """Returns what the command printed."""
        with self.log.open("ab") as log:
            log.write(f"$ {' '.join(command)}\n".encode())
            log.flush()
            start = log.tell()
            process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            status = self.wait(process, until)
        finally:
            stop(process)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if status != 0:
            last_line = output.strip().rpartition("\n")[2]
            raise Failure(f"exit status {status}: {last_line[:200]}")
        return output
