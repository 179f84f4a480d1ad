"""Copies prompts and settings into an sl_generation, and the library's replies out."""

import ctypes
import numbers
from collections.abc import Iterable
from ctypes import POINTER, Structure, byref, c_double, c_float, c_int, c_int64, c_void_p
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline._errors import InputError

AUTO = -1
Stop = Literal["end_token", "max_new_tokens", "model_length"]
STOPS: dict[int, Stop] = {1: "end_token", 2: "max_new_tokens", 3: "model_length"}  # by sl_stop


class Reply(NamedTuple):
    """What follows one prompt."""

    tokens: list[int]  # the new ones, an end token included
    logprobs: list[float]  # of each, under the model's own softmax, whatever the settings
    stop: Stop


class CGeneration(Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("prompts", c_int64),
        ("tokens", c_void_p),
        ("lengths", c_void_p),
        ("max_new_tokens", c_int64),
        ("temperature", c_double),
        ("top_k", c_int64),
        ("top_p", c_double),
        ("min_p", c_double),
        ("repetition_penalty", c_double),
        ("end_token_count", c_int64),
        ("end_tokens", c_void_p),
        ("seed", c_int64),
        ("ignored", POINTER(ctypes.c_char_p)),
    )


class CReply(Structure):
    _fields_ = (
        ("count", c_int64),
        ("tokens", POINTER(c_int64)),
        ("logprobs", POINTER(c_float)),
        ("stop", c_int),
    )


def on_host(value: Any) -> Any:
    return value.detach().cpu() if hasattr(value, "detach") else value


def to_ids(value: Any, name: str) -> NDArray[np.int64]:
    if isinstance(value, str | bytes):
        raise InputError(f"{name} must be a list of token ids, not text; tokenize it first")
    try:
        array = np.asarray(on_host(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a list of token ids: {error}") from None
    if array.ndim != 1:
        hint = "; put a single prompt in a list" if name == "prompt 0" and not array.ndim else ""
        raise InputError(f"{name} must be a list of token ids, not of shape {array.shape}{hint}")
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must hold integers of 64 bits, not {array.dtype}")
    return array.astype(np.int64)


def to_prompts(prompts: Any) -> list[NDArray[np.int64]]:
    if hasattr(prompts, "keys"):
        raise InputError("prompts must be lists of token ids, not a mapping; give its input_ids")
    if isinstance(prompts, str | bytes):
        raise InputError("prompts must be lists of token ids, not text; tokenize it first")
    try:
        rows = list(on_host(prompts))
    except TypeError:
        found = type(prompts).__name__
        raise InputError(f"prompts must be lists of token ids, not {found}") from None
    return [to_ids(row, f"prompt {index}") for index, row in enumerate(rows)]


def to_setting(name: str, value: Any, whole: bool) -> float:
    """The library checks the ranges, but would take -1 for None."""
    if value is None:
        return AUTO
    kind = numbers.Integral if whole else numbers.Real
    number: Any = value
    limit = 2**63 if whole else 2**128
    if isinstance(value, bool) or not isinstance(value, kind) or number < 0 or number >= limit:
        wanted = "an integer" if whole else "a finite number"
        raise InputError(f"{name} must be {wanted} that is not negative, or None, not {value!r}")
    return int(number) if whole else float(number)


class Generation:
    """A copy of a call's arguments, because an interrupted call goes on reading them."""

    def __init__(
        self, prompts: Any, end_tokens: int | Iterable[int] | None, **settings: Any
    ) -> None:
        rows = to_prompts(prompts)
        self.tokens = np.concatenate([np.zeros(0, np.int64), *rows])
        self.lengths = np.array([len(row) for row in rows], np.int64)
        ends = [end_tokens] if isinstance(end_tokens, numbers.Integral) else end_tokens
        if (
            isinstance(ends, Iterable)
            and not isinstance(ends, str | bytes)
            and not hasattr(ends, "shape")
        ):
            ends = list(ends)
        self.end_tokens = to_ids([] if ends is None else ends, "end_tokens")
        types = {field[0]: field[1] for field in CGeneration._fields_}
        self.ignored = ctypes.c_char_p()
        self.struct = CGeneration(
            ignored=ctypes.pointer(self.ignored),
            size=ctypes.sizeof(CGeneration),
            prompts=len(rows),
            tokens=self.tokens.ctypes.data,
            lengths=self.lengths.ctypes.data,
            end_token_count=AUTO if ends is None else len(self.end_tokens),
            end_tokens=self.end_tokens.ctypes.data,
            **{
                name: to_setting(name, value, types[name] is c_int64)
                for name, value in settings.items()
            },
        )

    def run(self, function: Any, trainer: c_void_p) -> list[Reply]:
        replies = POINTER(CReply)()
        try:
            function(trainer, byref(self.struct), byref(replies))
        except InputError as error:
            problem = "its prompts or settings were refused, and its own error says why"
            raise InputError(str(error).replace("generation is NULL", problem)) from None
        return [
            Reply(reply.tokens[: reply.count], reply.logprobs[: reply.count], STOPS[reply.stop])
            for reply in replies[: len(self.lengths)]
        ]
