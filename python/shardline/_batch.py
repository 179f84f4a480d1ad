"""Copies arrays, tensors or lists into the rows that the library takes."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline._errors import InputError

IGNORED_LABEL = -100


class CBatch(ctypes.Structure):
    """shardline.h's sl_batch."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("tokens", ctypes.c_void_p),
        ("labels", ctypes.c_void_p),
        ("mask", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("weights", ctypes.c_void_p),
        ("loss", ctypes.POINTER(ctypes.c_double)),
        ("dropout", ctypes.c_int),
    )


def to_integers(value: Any, name: str, kinds: str) -> NDArray[np.int64]:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be rows of integers, padded to one length: {error}"
        ) from None
    if array.shape == (0,):
        return np.zeros((0, 0), np.int64)
    if array.ndim != 2:
        hint = "; pass a batch with names as **batch" if hasattr(value, "keys") else ""
        raise InputError(f"{name} must have the shape (rows, length), not {array.shape}{hint}")
    if array.size and array.dtype.kind not in kinds:
        raise InputError(f"{name} must hold integers, not {array.dtype}")
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int64, order="C")
    if array.size and not np.array_equal(integers, array):
        raise InputError(f"{name} has a value that is no 64-bit integer")
    return integers


def is_binary(array: NDArray[np.int64] | None) -> bool:
    return array is not None and bool(((array == 0) | (array == 1)).all())


def numbers_segments(array: NDArray[np.int64] | None) -> bool:
    """Whether rows count up from 1 in runs, as a mask of packed examples does, or are padding."""
    if array is None or not array.size or array.min() < 0:
        return False
    rows = [row[row != 0] for row in array]
    rises = np.concatenate([np.diff(row, prepend=0) for row in rows])
    return bool(np.isin(rises, (0, 1)).all() and (rises == 0).sum() >= (rises == 1).sum() > 0)


class Batch:
    """A copy of a step's arrays, because an interrupted call goes on reading them."""

    def __init__(self, input_ids: Any, labels: Any, attention_mask: Any) -> None:
        self.tokens = to_integers(input_ids, "input_ids", "iu")
        self.device = input_ids.device if hasattr(input_ids, "detach") else "cpu"
        self.weights: NDArray[np.float32] | None = None
        self.loss: float | None = None  # this rank's term, if it is not the weighted sum
        self.labels = self.beside_tokens(labels, "labels", "iu")
        self.mask = self.beside_tokens(attention_mask, "attention_mask", "iubf")
        # transformers' models take the mask second. Taken for labels, it would train silently.
        if self.mask is None and is_binary(self.labels) and not is_binary(self.tokens):
            raise InputError(
                "labels has only 0 and 1; pass a mask as attention_mask=, or if these are the "
                "labels, give an attention_mask as well"
            )
        if (
            self.mask is None
            and numbers_segments(self.labels)
            and not numbers_segments(self.tokens)
        ):
            raise InputError(
                "labels looks like a mask that numbers packed examples; give each example a row, "
                "or if these are the labels, give an attention_mask as well"
            )

    def beside_tokens(self, value: Any, name: str, kinds: str) -> NDArray[np.int64] | None:
        if value is None:
            return None
        array = to_integers(value, name, kinds)
        if array.shape != self.tokens.shape:
            raise InputError(
                f"{name} has the shape {array.shape}, but input_ids has {self.tokens.shape}"
            )
        return array

    def set_weights(self, value: Any) -> None:
        try:
            array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"weights must be rows of numbers, of one length: {error}") from None
        if array.shape != self.tokens.shape and (array.size or self.tokens.size):
            raise InputError(
                f"weights has the shape {array.shape}, but input_ids has {self.tokens.shape}; "
                "a token's weight is at that token's own position"
            )
        if array.dtype.kind not in "biuf":
            raise InputError(f"weights must hold real numbers, not {array.dtype}")
        with np.errstate(over="ignore"):  # the library refuses what is not finite
            self.weights = array.astype(np.float32, order="C")

    def targets(self) -> NDArray[np.bool_]:
        """Where a token has a log-probability."""
        real = np.ones(self.tokens.shape, bool) if self.mask is None else self.mask != 0
        found = np.zeros_like(real)
        found[:, 1:] = real[:, 1:] & real[:, :-1]
        return found if self.labels is None else found & (self.labels != IGNORED_LABEL)

    def struct(self, *, dropout: bool = False) -> CBatch:
        """It points into this batch, which must outlive it."""
        weights = None if self.weights is None else self.weights.ctypes.data
        loss = None if self.loss is None else ctypes.pointer(ctypes.c_double(self.loss))
        return CBatch(ctypes.sizeof(CBatch), *self.arguments(), weights, loss, dropout)

    def arguments(self) -> list[int | None]:
        arrays = (self.tokens, self.labels, self.mask)
        return [
            *(None if each is None else each.ctypes.data for each in arrays),
            *self.tokens.shape,
        ]
