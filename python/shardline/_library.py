"""Loads libshardline, declares the functions of shardline.h, and turns statuses into exceptions."""

import contextlib
import ctypes
import functools
import os
import sys
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from shardline._errors import InputError, OutOfMemoryError, RunError, StateError

ERRORS = {1: InputError, 2: RunError, 3: OutOfMemoryError, 4: StateError}  # by sl_status
ROWS = [c_void_p, c_void_p, c_void_p, c_int64, c_int64]
ARGUMENTS: dict[str, list[Any]] = {
    "sl_options_create": [c_void_p],
    "sl_options_destroy": [c_void_p],
    "sl_options_set": [c_void_p, c_char_p, c_char_p],
    "sl_plan_create": [c_void_p, c_void_p],
    "sl_plan_destroy": [c_void_p],
    "sl_plan_json": [c_void_p, c_void_p],
    "sl_trainer_create": [c_void_p, c_void_p, c_void_p],
    "sl_trainer_create_connected": [c_void_p, c_int, c_int, c_void_p, c_void_p],
    "sl_trainer_destroy": [c_void_p],
    "sl_trainer_count": [c_void_p, c_char_p, c_void_p],
    "sl_trainer_plan_json": [c_void_p, c_void_p],
    "sl_trainer_step": [c_void_p, *ROWS, c_double, c_void_p, c_void_p, c_void_p],
    "sl_trainer_step_weighted": [c_void_p, c_void_p, c_double, c_void_p, c_void_p, c_void_p],
    "sl_trainer_logprobs": [c_void_p, c_void_p, c_void_p],
    "sl_trainer_evaluate": [c_void_p, *ROWS, c_void_p, c_void_p],
    "sl_trainer_generate": [c_void_p, c_void_p, c_void_p],
    "sl_trainer_parameter": [c_void_p, c_int64, c_void_p, c_void_p, c_void_p, c_void_p],
    "sl_trainer_parameter_stack": [c_void_p, c_int64, c_void_p],
    "sl_trainer_read_parameter": [c_void_p, c_char_p, c_void_p, c_int64],
    "sl_trainer_read_gradient": [c_void_p, c_char_p, c_void_p, c_int64],
    "sl_trainer_save": [c_void_p, c_char_p],
    "sl_trainer_resume": [c_void_p, c_char_p],
    "sl_trainer_export": [c_void_p, c_char_p],
}
DEBIAN_PACKAGES = {
    "libcrypto": "libssl-dev",
    "libcurl": "libcurl4-openssl-dev",
    "libdnnl": "libdnnl-dev",
    "libgomp": "libgomp1",
    "libjansson": "libjansson-dev",
    "libmpi": "openmpi-bin",
    "libmpich": "mpich",
    "libomp": "libomp-dev",
    "libopenblas": "libopenblas-openmp-dev",
    "libpcre2-8": "libpcre2-dev",
    "libutf8proc": "libutf8proc-dev",
    "libxxhash": "libxxhash-dev",
    "libyaml-0": "libyaml-dev",
    "libz": "zlib1g",
    "libzstd": "libzstd1",
}
SHARED_WITH_PYTHON = (
    "libgcc_s.so.1",
    "libstdc++.so.6",
    "libz.so.1",
    "libcrypto.so.3",
    "libssl.so.3",
)


def built_file(name: str) -> str:
    """After `pip install -e`, the package has two folders: the checkout's and the build's."""
    paths = [os.path.join(each, "_native", name) for each in sys.modules["shardline"].__path__]
    return next(filter(os.path.exists, paths), paths[0])


def explain(path: str, reason: str) -> str:
    """What to do about the dynamic linker's complaint, which begins with the file at fault."""
    if not os.path.exists(path):
        return (
            f"there is no {path}; install the package with `pip install .`, or name a built "
            "libshardline.so in SHARDLINE_LIBRARY"
        )
    culprit = Path(reason.partition(":")[0]).name.partition(".so")[0]
    if reason.startswith("libmpi.so.12: ") and "No such file" in reason:
        return f"{reason}; install MPICH in this environment, with `pip install mpich`"
    rebuild = "build the package on this machine, with `pip install .` in a checkout"
    if culprit in DEBIAN_PACKAGES and "No such file" in reason:
        return (
            f"{reason}; install it (on Debian or Ubuntu, `apt install {DEBIAN_PACKAGES[culprit]}`)"
            f", or if this system has another version of it, {rebuild}"
        )
    return f"{reason}; {rebuild}"


def load_environments_libraries() -> None:
    """A process can hold only one library of each name. conda's packages need conda's copies, which
    are newer than the system's and work for Shardline too, so those are loaded first."""
    if Path(sys.base_prefix, "conda-meta").is_dir():
        for name in SHARED_WITH_PYTHON:
            with contextlib.suppress(OSError):
                ctypes.CDLL(os.path.join(sys.base_prefix, "lib", name))


def load(path: str) -> ctypes.CDLL:
    load_environments_libraries()
    # Idle OpenMP threads would spin on cores that other ranks need. The runtime reads these when
    # it is loaded, so they do not affect one that PyTorch has loaded already.
    settings = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "1000"}
    if settings.keys() & os.environ.keys():
        settings = {}
    # MPICH loads UCX, which would take SIGHUP for its debugger, even under nohup.
    if "UCX_DEBUG_SIGNO" not in os.environ:
        settings["UCX_DEBUG_SIGNO"] = "0"
    os.environ.update(settings)
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"cannot load Shardline: {explain(path, str(error))}") from None
    finally:
        for name in settings:
            del os.environ[name]


@functools.cache
def library() -> ctypes.CDLL:
    """Loaded on first use: `shardline-chat` needs none of it, and other packages imported by then
    have loaded their own, often newer, copies of the libraries that both use."""
    loaded = load(os.environ.get("SHARDLINE_LIBRARY") or built_file("libshardline.so"))
    loaded.sl_message.restype = c_char_p

    def check(status: Any, _function: Any, _arguments: Any) -> Any:
        if status:
            raise ERRORS[status](loaded.sl_message().decode(errors="replace"))

    for name, arguments in ARGUMENTS.items():
        function = getattr(loaded, name)
        function.argtypes = arguments
        if name.endswith("_destroy"):
            function.restype = None
        else:
            function.errcheck = check
    return loaded


def c_text(text: Any, what: str) -> bytes:
    """Encodes a string or a path for C, where a null character would cut it short."""
    try:
        encoded = os.fsencode(text)
    except (TypeError, UnicodeError):
        found = repr(text) if isinstance(text, str) else type(text).__name__  # a repr may be huge
        raise InputError(f"{what} must be text or a path, not {found}") from None
    if b"\0" in encoded:
        raise InputError(f"{what} has a null character")
    return encoded
