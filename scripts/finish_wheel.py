"""Adds what auditwheel leaves out of an unpacked wheel: the dependency on MPI, the search paths
to other packages' libraries, and the licences of what is bundled. scripts/wheel runs it."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# Search paths, from PREFIX/lib/python3.N/site-packages/shardline/_native. That `lib` may be
# `lib64`, while the mpich package always installs into PREFIX/lib.
BUNDLED = "$ORIGIN/../../shardline.libs"
MPI = "$ORIGIN/../../../../../lib"
# Where NVIDIA's packages, which PyTorch depends on, put their libraries.
NVIDIA = [
    f"$ORIGIN/../../nvidia/{package}/lib"
    for package in ("cu13", "cublas", "cuda_nvrtc", "cudnn", "nccl")
]
SEARCH_PATHS = {
    "shardline": [BUNDLED, MPI],
    "libshardline.so": [BUNDLED, MPI],
    "libshardline_cuda.so": ["$ORIGIN", BUNDLED, *NVIDIA],
    "libshardline_cudnn.so": ["$ORIGIN", BUNDLED, *NVIDIA],
}


def require_mpich(info: Path) -> None:
    """Not in pyproject.toml: beside a source build, its mpirun would hide the system's."""
    built_with = version("mpich")
    next_major = int(built_with.partition(".")[0]) + 1
    metadata = info / "METADATA"
    head, first, rest = metadata.read_bytes().partition(b"Requires-Dist: ")
    line = f"Requires-Dist: mpich>={built_with},<{next_major}\n".encode()
    metadata.write_bytes(head + line + first + rest)


def set_search_paths(native: Path) -> None:
    for name, folders in SEARCH_PATHS.items():
        if (native / name).exists():
            patch = ["patchelf", "--force-rpath", "--set-rpath", ":".join(folders)]
            subprocess.run([*patch, native / name], check=True)


def ask_dpkg(*words: str) -> str:
    return subprocess.check_output(["dpkg-query", *words], text=True)


def bundled_packages(folder: Path) -> set[str]:
    """auditwheel's own list misses the packages that install into /lib."""
    names = [re.sub(r"-[0-9a-f]{8}\.", ".", path.name) for path in folder.glob("shardline.libs/*")]
    owners = ask_dpkg("--search", *(f"*-linux-gnu/{name}" for name in names))
    return {line.partition(": ")[0] for line in owners.splitlines()}


def add_licences(folder: Path, info: Path) -> None:
    """Each is named after the source package and its version, which say where the source is."""
    licences = info / "licenses"
    (licences / "common-licenses").mkdir(parents=True)
    for package in bundled_packages(folder) | {"librandom123-dev"}:  # which is all headers
        source = ask_dpkg("--show", "--showformat=${source:Package}_${source:Version}", package)
        text = Path("/usr/share/doc", package.partition(":")[0], "copyright").read_bytes()
        (licences / re.sub(r"_\d+:", "_", source)).write_bytes(text)  # without the epoch
        for name in re.findall(rb"/usr/share/common-licenses/([\w.-]*\w)", text):
            full_text = Path("/usr/share/common-licenses", name.decode())
            if full_text.exists():
                shutil.copy(full_text, licences / "common-licenses")
    if (folder / "shardline/_native/libshardline_cudnn.so").exists():
        for frontend in ROOT.glob(".cudnn-frontend/*.dist-info/licenses"):
            shutil.copytree(frontend, licences / "cudnn-frontend")


def main() -> None:
    folder = Path(sys.argv[1])
    (info,) = folder.glob("*.dist-info")
    require_mpich(info)
    set_search_paths(folder / "shardline/_native")
    add_licences(folder, info)


if __name__ == "__main__":
    main()
