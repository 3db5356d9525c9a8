"""Guessing the shapes of a run's outputs, so that the runtime can write them into shared memory.

Inputs of the same shapes give outputs of the same shapes, and inputs that grow by the same step, as
a decoder's do, give outputs that do too. A wrong guess costs a second run, so guessing stops for a
model that proves either rule wrong, and never starts where a second run could be noticed.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

from numpy import ndarray

from safeort._model.signature import DType
from safeort._model.values import Feed
from safeort._workers.protocol import page

Shape = tuple[int, ...]
Layout = list[tuple[Shape, DType]]

_REMEMBERED = 64
_WORTH_BINDING = 16 << 10
_FORGIVEN = 2  # wrong guesses at growth


class Guess(NamedTuple):
    names: tuple[str, ...]
    sizes: Shape  # of all the inputs, end to end
    layout: Layout | None
    grown: bool


class Forecast:
    """Threads may race here: each step reads or replaces a whole value."""

    def __init__(self) -> None:
        self._seen: dict[tuple[tuple[str, ...], Shape], Layout] = {}
        self._recent: tuple[Guess, ...] = ()  # the last two runs, with the layouts that they had
        self._regular = True
        self._misses = 0

    def guess(self, names: tuple[str, ...], feed: Feed) -> Guess | None:
        """None unless a run has had large outputs, or this one might."""
        if not self._regular:
            return None
        shapes = [getattr(value, "shape", ()) for value in feed.values()]
        sizes = tuple(itertools.chain.from_iterable(s for s in shapes if type(s) is tuple))
        layout = self._seen.get((names, sizes))
        if layout is not None or len(recent := self._recent) < 2 or self._misses > _FORGIVEN:
            return Guess(names, sizes, layout, False)
        first, second = recent
        steady = first.names == second.names == names and sizes == _next(first.sizes, second.sizes)
        if not (steady and first.layout and second.layout):
            return Guess(names, sizes, None, False)
        grown: dict[tuple[Shape, Shape], Shape] = {}  # most of a decoder's outputs are alike
        layout = []
        for (before, _), (now, dtype) in zip(first.layout, second.layout, strict=True):
            if (shape := grown.get((before, now))) is None:
                shape = grown[before, now] = _next(before, now)
                if len(before) != len(now) or min(shape, default=0) < 0:
                    return Guess(names, sizes, None, False)
            layout.append((shape, dtype))
        return Guess(names, sizes, layout, True)

    def give_up(self) -> None:
        self._regular = False

    def learn(self, guess: Guess, results: list[Any], bound: list[int]) -> bool:
        """`bound` are the positions of the outputs for which the guess was used.

        Returns whether the same call would now get another guess.
        """
        if not all(type(result) is ndarray for result in results):
            return False
        layout = [(result.shape, result.dtype) for result in results]
        if guess.layout and layout != guess.layout:
            wrong = any(layout[index] != guess.layout[index] for index in bound)
            self._misses += wrong and guess.grown
            self._regular &= not wrong or guess.grown
        if not bound and sum(result.nbytes for result in results) <= page.SMALL:
            return False
        if len(self._seen) >= _REMEMBERED:
            self._seen = {}
        self._seen[guess.names, guess.sizes] = layout
        self._recent = (*self._recent[-1:], guess._replace(layout=layout))
        return guess.layout != layout


def worth_binding(shape: Shape, dtype: DType) -> bool:
    return dtype in page.CODES and math.prod(shape) * dtype.itemsize >= _WORTH_BINDING


def _next(before: Shape, now: Shape) -> Shape:
    return tuple(map(operator.sub, map(operator.add, now, now), before))
