"""Converts keywords into the library's options, and makes plans from them."""

import json
import math
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_void_p
from typing import Any

from shardline._errors import InputError
from shardline._library import c_text, library

REPEATED = {"freeze", "set", "train_tokens"}  # others take several values joined with commas


def spell(name: str, value: Any) -> list[bytes]:
    """The values to set, as they would be typed."""
    if value is None:
        return []
    if isinstance(value, bool):
        return [b"on" if value else b"off"]
    if isinstance(value, numbers.Real):
        return [str(value).encode()]
    if name == "set" and isinstance(value, dict):
        try:
            return [c_text(f"{field}={json.dumps(new)}", name) for field, new in value.items()]
        except TypeError as error:
            raise InputError(f"set takes values that JSON can hold: {error}") from None
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value)  # in one order
        texts = [c_text(item, f"each of {name}") for item in items]
        return texts if name in REPEATED else [b",".join(texts)]
    return [c_text(value, name)]


@contextmanager
def c_options(options: dict[str, Any]) -> Iterator[c_void_p]:
    handle = c_void_p()
    library().sl_options_create(byref(handle))
    try:
        for name, value in options.items():
            for text in spell(name, value):
                library().sl_options_set(handle, c_text(name, "an option's name"), text)
        yield handle
    finally:
        library().sl_options_destroy(handle)


def learning_rate(value: Any) -> float:
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"lr must be a number, 0 or more, not {value!r}")


def parse_plan(text: c_char_p) -> dict[str, Any]:
    return dict(json.loads(text.value or b""))


def plan(
    model: str | os.PathLike[str] | None = None, *, lr: float | None = None, **options: Any
) -> dict[str, Any]:
    """What `shardline plan --json` prints for a Trainer with these options, on `ranks` ranks.

    It needs no weights, MPI or GPU.
    """
    handle, text = c_void_p(), c_char_p()
    try:
        with c_options(options | {"model": model}) as given:
            library().sl_plan_create(given, byref(handle))
        library().sl_plan_json(handle, byref(text))
        found = parse_plan(text)
    finally:
        library().sl_plan_destroy(handle)
    if lr is not None:
        found["options"]["lr"] = learning_rate(lr)
    return found
