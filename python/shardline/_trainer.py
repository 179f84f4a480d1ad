"""The Trainer: each method is one call of shardline.h, made on the trainer's own thread."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardline import _torchrun
from shardline._batch import Batch
from shardline._errors import Error, InputError, OutOfMemoryError, RunError, StateError
from shardline._generation import Generation, Reply
from shardline._library import c_text, library
from shardline._loss import LossFunction, differentiate
from shardline._options import c_options, learning_rate, parse_plan
from shardline._worker import Worker

NO_BATCH = (None, None, None, -1, -1)  # the library refuses this on all ranks
NO_BATCH_MESSAGE = re.compile(r"there cannot be -1 rows.*|batch is NULL")
NO_COMM_MESSAGE = (
    "comm needs mpirun or srun, since MPI cannot connect torchrun's workers; leave it out"
)


class Step(NamedTuple):
    """A step's result, which is the same on all ranks."""

    loss: float  # over all ranks, before the update; by default the targets' mean, with any z-loss
    grad_norm: float  # before clipping
    skipped: bool  # no weight changed: there was no target, or the gradient was not finite


class Evaluation(NamedTuple):
    """An evaluation's result, which is the same on all ranks."""

    loss: float  # the mean over all ranks' targets; NaN if there is none
    tokens: int  # the number of those targets


def address_of(comm: Any) -> int | None:
    if comm is None:
        return None
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not isinstance(comm, mpi.Comm):
        raise InputError(f"comm must be an mpi4py communicator, not {comm!r}")
    return int(mpi._addressof(comm))


class Trainer:
    """A model and its optimizer, sharded over the ranks of `comm`, or else of the launcher.

    `options` are those of `shardline train`, such as `sharding="full"` or `lora_rank=8`. A step may
    have `batch_size` rows over all ranks, divided evenly and rounded up, of `seq_len` tokens.

    Every method but `parameter_names` is collective: all ranks call it, in the same order. An
    InputError on one rank is raised on all, and changes nothing. After KeyboardInterrupt the call
    that was running still takes effect, and the trainer remains usable.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        lr: float | None = None,
        comm: Any = None,
        **options: Any,
    ) -> None:
        self._library = loaded = library()
        self._handle = handle = c_void_p()
        self._owned = owned = contextlib.ExitStack()

        def destroy() -> None:
            with owned:
                loaded.sl_trainer_destroy(handle)

        self._worker = Worker(destroy)
        try:
            self._worker.call(lambda: self._create(options | {"model": model}, lr, comm))
        except BaseException:
            self._worker.failed = True
            self._worker.stop()
            raise
        self._worker.has_state = True

    def _create(self, options: dict[str, Any], lr: float | None, comm: Any) -> None:
        place: tuple[Any, ...]
        if _torchrun.started_several():
            create = self._library.sl_trainer_create_connected
            place = self._owned.enter_context(_torchrun.connected())
        else:
            create, place = self._library.sl_trainer_create, (address_of(comm),)
        with contextlib.ExitStack() as stack:
            with self._telling_others(lambda: create(None, *place, None)):
                if comm is not None and _torchrun.started_several():
                    raise InputError(NO_COMM_MESSAGE)
                lr = None if lr is None else learning_rate(lr)
                given = stack.enter_context(c_options(options))
            create(given, *place, byref(self._handle))
        text = c_char_p()
        self._library.sl_trainer_plan_json(self._handle, byref(text))
        self._plan = parse_plan(text)
        self._lr = self._plan["options"]["lr"] if lr is None else lr
        self._plan["options"]["lr"] = self._lr
        self._rank, self._ranks = self._count("rank"), self._count("ranks")
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._trainable: list[str] = []
        for index in range(self._count("parameters")):
            rows, columns, trainable = c_int64(), c_int64(), c_int()
            outputs = map(byref, (text, rows, columns, trainable))
            self._library.sl_trainer_parameter(self._handle, index, *outputs)
            name = (text.value or b"").decode()
            slices = c_int64()
            self._library.sl_trainer_parameter_stack(self._handle, index, byref(slices))
            first = (slices.value, rows.value // slices.value) if slices else (rows.value,)
            self._shapes[name] = (*first, columns.value) if columns else first
            self._trainable += [name] * trainable.value

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def ranks(self) -> int:
        return self._ranks

    @property
    def steps(self) -> int:
        """Steps taken so far, skipped ones and those before `resume` included."""
        return self._worker.call(lambda: self._count("steps"))

    @property
    def plan(self) -> dict[str, Any]:
        """The plan that this trainer runs, in the form that `shardline.plan` returns."""
        return self._plan

    def step(
        self,
        input_ids: ArrayLike,
        labels: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        lr: float | None = None,
        weights: ArrayLike | None = None,
        loss: LossFunction | None = None,
    ) -> Step:
        """One optimizer step on all ranks' rows. These are this rank's, and may be none.

        The arrays have the shape (rows, length). As in transformers, `labels` line up with
        `input_ids`, which they default to, and -100 is not trained. `attention_mask` is 0 at
        padding, on either side. `lr` is for this step only, and must be the same on all ranks.

        With `weights`, the loss is -(weights * logprobs).sum() over all ranks. With `loss`, it is
        the sum over ranks of what that function makes of the `logprobs`, as a PyTorch tensor.
        """
        plain = weights is None and loss is None
        refuse = self._refuse_logprobs if loss is not None else lambda: self._refuse_step(plain)
        with self._telling_others(refuse):
            batch = Batch(input_ids, labels, attention_mask)
            lr = self._lr if lr is None else learning_rate(lr)
            if weights is not None and loss is not None:
                raise InputError("give weights or loss, not both")
            if loss is not None and not callable(loss):
                raise InputError(f"loss must be a function, not {type(loss).__name__}")
            if weights is not None:
                batch.set_weights(weights)
        if loss is not None:
            logprobs = self._logprobs(batch, dropout=True)
            with self._telling_others(lambda: self._refuse_step(plain), Exception):
                batch.loss, batch.weights = differentiate(loss, logprobs, batch)
        total, norm, skipped = c_double(), c_double(), c_int()
        outputs = (lr, byref(total), byref(norm), byref(skipped))
        if plain:
            self._run(self._library.sl_trainer_step, lambda: (*batch.arguments(), *outputs))
        else:
            function = self._library.sl_trainer_step_weighted
            self._run(function, lambda: (byref(batch.struct()), *outputs))
        return Step(total.value, norm.value, bool(skipped))

    def logprobs(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
    ) -> NDArray[np.float32]:
        """Each token's log-probability given those before it, without dropout.

        It has the shape of this rank's `input_ids`, and 0 at a row's first token, at padding, and
        where `labels` has -100.
        """
        with self._telling_others(self._refuse_logprobs):
            batch = Batch(input_ids, labels, attention_mask)
        return self._logprobs(batch, dropout=False)

    def evaluate(
        self,
        input_ids: ArrayLike,
        labels: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
    ) -> Evaluation:
        """The loss on all ranks' rows, without dropout. The arrays are as for `step`."""
        function = self._library.sl_trainer_evaluate
        with self._telling_others(lambda: self._call(function, *NO_BATCH, None, None)):
            batch = Batch(input_ids, labels, attention_mask)
        loss, tokens = c_double(), c_int64()
        self._run(function, lambda: (*batch.arguments(), byref(loss), byref(tokens)))
        return Evaluation(loss.value, tokens.value)

    def generate(
        self,
        prompts: Iterable[ArrayLike],
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        end_tokens: int | Iterable[int] | None = None,
        seed: int | None = None,
    ) -> list[Reply]:
        """A reply to each of this rank's prompts, which are lists of ids without padding.

        A setting that is None follows the model's generation_config.json. Temperature 0 takes the
        likeliest tokens. Without a `seed`, every prompt of every call gets samples of its own.
        """
        function = self._library.sl_trainer_generate
        with self._telling_others(lambda: self._call(function, None, None)):
            generation = Generation(
                prompts,
                end_tokens,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                repetition_penalty=repetition_penalty,
                seed=seed,
            )

        def work() -> list[Reply]:
            try:
                return generation.run(function, self._handle)
            except (RunError, OutOfMemoryError):
                self._worker.stranded = self._ranks > 1 and self._is_broken()
                raise

        replies = self._worker.call(work)
        if ignored := generation.ignored.value:
            problem = f"generation_config.json sets {ignored.decode()}, which Shardline lacks"
            warnings.warn(f"{problem}; the replies are made without", stacklevel=2)
        return replies

    def parameter_names(self, *, trainable_only: bool = False) -> list[str]:
        """The names that transformers uses, or for an adapter those in PEFT's files."""
        return list(self._trainable if trainable_only else self._shapes)

    def parameter(self, name: str) -> NDArray[np.float32]:
        """A copy of the whole parameter, on every rank."""
        return self._read(self._library.sl_trainer_read_parameter, name)

    def gradient(self, name: str) -> NDArray[np.float32]:
        """A copy of the whole gradient of the latest step's loss, before clipping."""
        return self._read(self._library.sl_trainer_read_gradient, name)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, atomically. Another run's is kept as <folder>.previous-N."""
        self._use_folder(self._library.sl_trainer_save, folder)

    def resume(self, folder: str | os.PathLike[str]) -> None:
        """Continues from a checkpoint of the same model, written on any number of ranks."""
        self._use_folder(self._library.sl_trainer_resume, folder)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes a Hugging Face model: with LoRA the merged one, or the adapter if not `merge`."""
        self._use_folder(self._library.sl_trainer_export, folder)

    def close(self) -> None:
        """Frees the trainer, once any call that is running has ended. It may be repeated."""
        self._worker.close(patient=True)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ends_well = error is None or (isinstance(error, SystemExit) and not error.code)
        self._worker.failed |= not ends_well
        self._worker.close(patient=ends_well)

    def __del__(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.abandon()

    def __reduce__(self) -> Any:
        raise TypeError("a Trainer cannot be pickled or copied; use save and resume")

    @staticmethod
    @contextlib.contextmanager
    def _telling_others(
        refused_call: Callable[[], object], kind: type[Exception] = InputError
    ) -> Iterator[None]:
        """If this rank refuses its arguments, it still makes a call, so that all ranks fail."""
        try:
            yield
        except kind:
            with contextlib.suppress(Error):
                refused_call()
            raise

    def _call(self, function: Any, *arguments: Any) -> None:
        self._worker.call(lambda: function(self._handle, *arguments))

    def _count(self, name: str) -> int:
        count = c_int64()
        self._library.sl_trainer_count(self._handle, name.encode(), byref(count))
        return count.value

    def _is_broken(self) -> bool:
        try:
            self._count("steps")
        except StateError:
            return True
        return False

    def _refuse_step(self, plain: bool) -> None:
        if plain:
            self._call(self._library.sl_trainer_step, *NO_BATCH, 0, None, None, None)
        else:
            self._call(self._library.sl_trainer_step_weighted, None, 0, None, None, None)

    def _refuse_logprobs(self) -> None:
        self._call(self._library.sl_trainer_logprobs, None, None)

    def _logprobs(self, batch: Batch, *, dropout: bool) -> NDArray[np.float32]:
        values = np.empty(batch.tokens.shape, np.float32)
        function = self._library.sl_trainer_logprobs
        self._run(function, lambda: (byref(batch.struct(dropout=dropout)), values.ctypes.data))
        return values

    def _run(self, function: Any, arguments: Callable[[], tuple[Any, ...]]) -> None:
        """`arguments` keeps alive what they point to, even if Ctrl-C interrupts this call."""

        def work() -> None:
            try:
                function(self._handle, *arguments())
            except InputError as error:
                problem = "its batch, lr or loss was refused, and its own error says why"
                raise InputError(NO_BATCH_MESSAGE.sub(problem, str(error))) from None
            except (RunError, OutOfMemoryError):
                self._worker.stranded = self._ranks > 1
                raise

        self._worker.call(work)

    def _read(self, function: Any, name: str) -> NDArray[np.float32]:
        with self._telling_others(lambda: self._call(function, None, None, 0)):
            text = c_text(name, "a parameter's name")
        values = np.empty(self._shapes.get(name, 1), np.float32)
        # The pointer keeps the array alive, even if Ctrl-C interrupts this call.
        self._call(function, text, values.ctypes.data_as(c_void_p), values.size)
        return values

    def _use_folder(self, function: Any, folder: str | os.PathLike[str]) -> None:
        with self._telling_others(lambda: self._call(function, None)):
            text = c_text(folder, "folder")
        try:
            self._call(function, text)
        except StateError as first:
            # A signal or an exception stops ranks at different places. Those that had gone on to
            # another call have now had a StateError, and may make this call too. So try again.
            try:
                self._call(function, text)
            except StateError:
                raise first from None
