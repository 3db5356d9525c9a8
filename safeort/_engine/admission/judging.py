"""Whether a device's results for one request are right. An honest device must never fail this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from safeort._base.control import Control
from safeort._devices import comparison
from safeort._devices.comparison import Comparison, Tolerance
from safeort._engine.admission.loader import Loader
from safeort._engine.admission.reference import Reference
from safeort._engine.calls import Run
from safeort._model import stability
from safeort._model.values import Feed


class Judge:
    """One model's. Its owner makes one call at a time."""

    def __init__(self, loader: Loader) -> None:
        self._verify = loader.plan.verify
        self._stability = stability.of(loader.recipe().snapshot)
        self.reference = Reference(loader)

    def judge(
        self, call: Run, got: Mapping[str, object], control: Control, *, half: bool
    ) -> Comparison:
        """The result's `detail` is a whole clause. A `half` device computes in 16 bits."""
        limit = self._tolerance(half)
        want = self.reference.run(call, control)
        found = self._compare(got, want, limit)
        if found.outcome == "wrong" and self.reference.change_optimiser():
            want = self.reference.run(call, control)
            second = self._compare(got, want, limit)
            found = second if second.outcome != "wrong" else found
        if found.outcome != "wrong" or self._verify is not True:
            return found
        if (found.error or 0) <= comparison.FOR_CONSTANT_INPUTS and not is_varied(call.feed):
            return Comparison("unsure")  # a later request will tell
        # A model that magnifies the last bit of its input will magnify rounding too.
        nudged = self.reference.run(call._replace(feed=_nudged(call.feed)), control)
        finer = limit._replace(relative=limit.relative / 2)
        if self._compare(dict(zip(got, nudged, strict=True)), want, finer).outcome == "wrong":
            return Comparison("unsure", None, "its results change with the least change of input")
        return found

    def _tolerance(self, half: bool) -> Tolerance:
        if isinstance(self._verify, float):
            return Tolerance(self._verify)
        arithmetic = self._stability.arithmetic
        return comparison.TOLERANCES["half" if half and arithmetic == "full" else arithmetic]

    def _compare(
        self, got: Mapping[str, object], want: Sequence[object], limit: Tolerance
    ) -> Comparison:
        each = []
        for (name, mine), theirs in zip(got.items(), want, strict=True):
            found = comparison.compare(mine, theirs, self._stability.of(name), limit)
            each.append(
                found._replace(detail=found.detail and f"the output {name!r} {found.detail}")
            )
        found = comparison.worst(each)
        if not callable(self._verify):
            return found
        if (agreed := self._verify(list(got.values()), list(want))) is None:
            raise TypeError("The verify function returned None. Have it return True or False.")
        if agreed:
            return Comparison("right", found.error)
        also = f", and {found.detail}" if found.outcome == "wrong" else ""
        error = math.inf if found.error is None else found.error
        detail = f"the verify function refused the outputs {list(got)}, whose error is {error:.3g}"
        return Comparison("wrong", error, detail + also)

    def doubt(self, outputs: Sequence[str]) -> str:
        """Why these outputs can never be compared, if that is so."""
        random = [name for name in outputs if self._stability.of(name) == "random"]
        return (
            f"the output {random[0]!r} is random" if random and not callable(self._verify) else ""
        )


def is_varied(feed: Feed) -> bool:
    """Whether it could be real data. A dummy feed is all zeros or all ones."""
    arrays = [array for value in feed.values() for array in comparison.arrays(value)]
    if all(array.size <= 1 for array in arrays):
        return True
    return any(array.size and (array != array.flat[0]).any() for array in arrays)


def has_nan(feed: Feed) -> bool:
    """Runtimes disagree on what becomes of a NaN in an operator such as Relu or Max."""
    arrays = (array for value in feed.values() for array in comparison.arrays(value))
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays)


def _nudged(feed: Feed) -> Feed:
    """With each float moved to one of its two neighbours."""
    nudged, random = dict(feed), np.random.default_rng(0)
    for name, value in feed.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            towards = np.where(random.random(value.shape) < 0.5, np.inf, -np.inf)
            # Whole numbers stay, since they are often scales, counts or masks.
            moved = np.nextafter(value, towards.astype(value.dtype))
            nudged[name] = np.where(value == np.round(value), value, moved)
    return nudged
