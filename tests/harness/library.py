"""Makes calls of libshardline.so in ranks that load neither PyTorch nor the Python package.

`drive` starts this file as each rank. A script is a list of [method of Caller, arguments...].
"""

import ctypes
import json
import locale
import os
import pickle
import resource
import signal
import sys
import tempfile
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from itertools import chain
from pathlib import Path


def drive(script, ranks=1, *, library=None, status=0, env=None):
    """Returns, for each rank, what its calls gave. The ranks must print nothing.

    With a `status` of None, anything may happen, and the finished process is returned.
    """
    from harness import programs
    from harness.jobs import MPIEXEC_ALLOWANCES

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script").write_text(json.dumps(script, default=str))
        library = library or programs.BUILD / "libshardline.so.0"
        command = [*(["mpiexec", "-n", ranks] if ranks > 1 else []), sys.executable, "-S", __file__]
        env = MPIEXEC_ALLOWANCES | (env or {})
        done = programs.run([*command, library, folder], status=status, env=env)
        if status is None:
            return done
        assert done.stdout + done.stderr == ""
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


class Caller:
    def __init__(self, path, rank):
        self.library = ctypes.CDLL(path)
        self.library.sl_message.restype = c_char_p
        self.rank = rank
        self.trainer = c_void_p()

    def call(self, name, *arguments):
        words = [word.encode() if isinstance(word, str) else word for word in arguments]
        if getattr(self.library, f"sl_{name}")(*words) != 0:
            raise RuntimeError(self.library.sl_message().decode())

    def options(self, values):
        options = c_void_p()
        self.call("options_create", byref(options))
        for name, value in values.items():
            self.call("options_set", options, name, str(value))
        return options

    def plan(self, values):
        plan, text = c_void_p(), c_char_p()
        self.call("plan_create", self.options(values), byref(plan))
        self.call("plan_json", plan, byref(text))
        return json.loads(text.value)

    def create(self, values):
        """Takes the place of the last trainer, and returns its plan."""
        self.library.sl_trainer_destroy(self.trainer)
        self.call("trainer_create", self.options(values), None, byref(self.trainer))
        text = c_char_p()
        self.call("trainer_plan_json", self.trainer, byref(text))
        return json.loads(text.value)

    def rows(self, batches):
        """`batches` has each rank's tokens, labels and mask."""
        tokens = batches[self.rank][0]
        rows, length = len(tokens), len(tokens[0]) if tokens else 0
        arrays = [
            (c_int64 * (rows * length))(*chain(*array)) if array else None
            for array in batches[self.rank]
        ]
        return self.trainer, *arrays, c_int64(rows), c_int64(length)

    def step(self, batches, lr):
        loss, norm = c_double(), c_double()
        outputs = byref(loss), byref(norm), None
        self.call("trainer_step", *self.rows(batches), c_double(lr), *outputs)
        return loss.value, norm.value

    def evaluate(self, batches):
        loss, targets = c_double(), c_int64()
        self.call("trainer_evaluate", *self.rows(batches), byref(loss), byref(targets))
        return loss.value, targets.value

    def read(self, what):
        """{name: (shape, bytes)} of each "parameter" or "gradient" that there is."""
        count, tensors = c_int64(), {}
        self.call("trainer_count", self.trainer, "parameters", byref(count))
        for index in range(count.value):
            name, rows, columns, trainable = c_char_p(), c_int64(), c_int64(), c_int()
            outputs = map(byref, (name, rows, columns, trainable))
            self.call("trainer_parameter", self.trainer, c_int64(index), *outputs)
            if what == "parameter" or trainable:
                values = (c_float * (rows.value * (columns.value or 1)))()
                self.call(f"trainer_read_{what}", self.trainer, name, values, c_int64(len(values)))
                shape = (rows.value, columns.value) if columns else (rows.value,)
                tensors[name.value.decode()] = shape, bytes(values)
        return tensors

    def folder(self, action, path):
        self.call(f"trainer_{action}", self.trainer, path)

    def decimal_point(self):
        return locale.localeconv()["decimal_point"]

    def fill_disk(self, rank):
        if rank == self.rank:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    def exit(self, rank, status):
        if rank == self.rank:
            sys.exit(status)


def main(library, folder):
    locale.setlocale(locale.LC_NUMERIC, os.environ.get("HOST_LOCALE", "C"))
    caller = Caller(library, int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)))
    script = json.loads(Path(folder, "script").read_text())
    try:
        results = [getattr(caller, method)(*arguments) for method, *arguments in script]
    except RuntimeError as failure:  # a host that reports a failure, but exits with 0
        print(failure, flush=True)
    else:
        Path(folder, str(caller.rank)).write_bytes(pickle.dumps(results))
    caller.library.sl_trainer_destroy(caller.trainer)


if __name__ == "__main__":
    main(*sys.argv[1:])
