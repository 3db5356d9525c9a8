"""Whether a device's output is the CPU's, as nearly as an honest device's would be.

The measure is `max|got - want| / max|want|`. Cosine similarity misses an answer of the wrong size,
and an average hides a fault in one row. The tolerances lie between the worst honest result and the
least wrong one that were seen with MiniLM, ResNet-18, SmolLM2 and Piper.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from safeort._model import values
from safeort._model.signature import ELEMENT_NUMBERS
from safeort._model.stability import Arithmetic, Behaviour
from safeort._model.values import Array, Packed


class Tolerance(NamedTuple):
    relative: float
    absolute: float = 0.0  # a smaller difference is noise, even in an output that is about zero


TOLERANCES: dict[Arithmetic, Tolerance] = {
    "full": Tolerance(0.02, 1e-6),  # which leaves room for TF32
    "half": Tolerance(0.15, 1e-3),
    "quantised": Tolerance(0.6, 1e-3),
}
FOR_CONSTANT_INPUTS = 0.75  # honest devices have differed by 0.66 on a feed of zeros or ones
_NOT_BLANK = 32  # so many elements of an output can't all be zero by chance


class Comparison(NamedTuple):
    outcome: Literal["right", "unsure", "wrong"]
    error: float | None = None
    detail: str = ""  # completes "its output 'y' ..."


def compare(got: object, want: object, behaviour: Behaviour, limit: Tolerance) -> Comparison:
    """One output, which may be a sequence or a map."""
    mine, theirs = list(arrays(got)), list(arrays(want))
    if len(mine) != len(theirs):
        return _differs(behaviour, math.inf, f"has {len(mine)} items, not {len(theirs)}")
    found = [_compare(*pair, behaviour, limit) for pair in zip(mine, theirs, strict=True)]
    return worst(found)


def worst(found: list[Comparison]) -> Comparison:
    """The gravest outcome. If none is wrong, it has the largest error that could be judged."""
    order = ("right", "unsure", "wrong")
    gravest = max(
        found, key=lambda c: (order.index(c.outcome), c.error or 0), default=Comparison("right")
    )
    if gravest.outcome != "unsure":
        return gravest
    return gravest._replace(error=worst([c for c in found if c.outcome == "right"]).error)


def _compare(got: Array, want: Array, behaviour: Behaviour, limit: Tolerance) -> Comparison:
    if want.dtype.kind not in "fiubc" or got.dtype.kind not in "fiubc":
        same = got.shape == want.shape and _texts(got) == _texts(want)
        exact = behaviour if behaviour == "exact" else "unstable"
        return Comparison("right", 0.0) if same else _differs(exact, math.inf, "has other text")
    floats = want.dtype.kind in "fc"
    same_shape = got.shape == want.shape or got.size == want.size == 1
    # The most negative float often stands for minus infinity, and may become it.
    usable = np.abs(want) < np.finfo(want.dtype).max if floats else np.ones(want.shape, bool)
    if (usable.all() or same_shape) and not np.isfinite(
        got.reshape(want.shape)[usable] if same_shape else got
    ).all():
        return Comparison("wrong", math.inf, "has NaN or infinity where the CPU has numbers")
    if not floats and behaviour == "rounded":
        behaviour = "unstable"  # a float has led to these integers
    wide = np.result_type(got, want, np.float64)
    scale = float(np.abs(want[usable].astype(wide)).max(initial=0))
    if same_shape:
        got = got.reshape(want.shape)
        gap = float(np.abs(got[usable].astype(wide) - want[usable]).max(initial=0))
        error = gap / scale if scale else math.inf if gap else 0.0
        if np.array_equal(got, want) or (floats and error <= limit.relative):
            return Comparison("right", error)
        if floats and gap <= limit.absolute:
            return Comparison("right")
        amount = f"a relative error of {error:.3g}" if floats and scale else f"as much as {gap:g}"
        allowed = f"{limit.relative:g} is allowed" if floats else "it should be the same"
        detail = f"differs from the CPU's by {amount}, where {allowed if scale else 'that is zero'}"
    else:
        error, detail = math.inf, f"has the shape {list(got.shape)}, not {list(want.shape)}"
    filled = np.count_nonzero(want) >= max(_NOT_BLANK, want.size / 10) and scale > limit.absolute
    if got.size and filled and not got.any():
        return Comparison("wrong", 1.0, "is all zeros, which is a relative error of 1")
    return _differs(behaviour, error, detail)


def _differs(behaviour: Behaviour, error: float, detail: str) -> Comparison:
    if behaviour == "random":
        return Comparison("unsure", None, "is random")
    if behaviour == "unstable":
        return Comparison("unsure", None, "can be changed outright by a rounding error")
    return Comparison("wrong", error, detail)


def _texts(array: Array) -> list[str]:
    return [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]


def arrays(value: object) -> Iterator[Array]:
    """The arrays in a value that is in host memory. A type that numpy lacks gives its bytes."""
    if isinstance(value, Packed):
        data = values.bytes_of(value)
        if value.element_type == ELEMENT_NUMBERS["bfloat16"]:  # the upper half of a float
            data = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        yield data
    elif isinstance(value, dict):
        yield np.array([value[key] for key in sorted(value)])
    elif isinstance(value, list) and not any(np.isscalar(item) for item in value[:1]):
        for item in value:
            yield from arrays(item)
    elif value is not None:
        yield np.asarray(value)
