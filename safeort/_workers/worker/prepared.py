"""A prepared call, in the worker. The first run and its repeats are all made by `run`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from safeort._base.control import Companion, Control
from safeort._model.operators import is_pure
from safeort._model.recipe import Recipe, Target
from safeort._model.settings import Environment
from safeort._model.signature import Placement
from safeort._model.values import Array, Inputs, Places
from safeort._runtimes.protocol import Backend
from safeort._workers.protocol import messages, page, replies
from safeort._workers.worker import table
from safeort.errors import SafeOrtError

_MOST_ARRANGEMENTS = 4


class Arrangement(NamedTuple):
    """A call's values, for one choice of where its large tensors lie."""

    feed: Inputs
    places: Places | None
    # For a run that nobody will cancel. Its companion stands for the backend's binding to them.
    control: Control | None


class PreparedCall:
    def __init__(self, message: messages.Run, lane_page: memoryview | None) -> None:
        self.model, self.options = message.model, message.options
        self._message, self._page = message, lane_page
        self._names, self._guessed = message.names, message.guessed
        if self.options is not None and self.options.calls:
            calls = [
                (method, (table.unpack(given[0], None),)) for method, given in self.options.calls
            ]
            self.options = self.options._replace(calls=tuple(calls))
        self._small: list[tuple[int, Array, tuple[int, ...]]] = []  # results: index, view and shape
        self._spots_end = page.SPOTS
        self.fixed: Arrangement | None = None  # the values of every repeat, if none of them moves
        # Callers drop their results, so the same few places keep coming round.
        self._arrangements: dict[bytes, Arrangement] = {}

    def first(self) -> Arrangement:
        """The values as the message gave them. A binding isn't worth keeping for them yet."""
        return self._arrange(None, None)

    def current(self, words: memoryview) -> Arrangement:
        """The values of a repeat."""
        if self._spots_end == page.SPOTS:
            found = self.fixed = self._arrange(None, Companion())
            return found
        where = words[page.SPOTS : self._spots_end]
        kept, key = self._arrangements, where.tobytes()
        if key not in kept:
            if len(kept) >= _MOST_ARRANGEMENTS:
                kept.clear()
            kept[key] = self._arrange(iter(where.tolist()), Companion())
        return kept[key]

    def release(self) -> None:
        """Let go of what the table held, since the host has freed some of it. From any thread."""
        self._arrangements, self.fixed = {}, None

    def _arrange(self, numbers: Iterator[int] | None, companion: Companion | None) -> Arrangement:
        def moved(spot: Any, lane_page: memoryview | None) -> Any:
            if numbers is not None and spot is not None and spot[0]:
                spot = next(numbers), next(numbers), *spot[2:]
            return table.unpack(spot, lane_page)

        message, control, unpack = self._message, None, moved if numbers else table.unpack
        feed = {name: unpack(value, self._page) for name, value in message.feed.items()}
        places = {
            name: unpack(spot, self._page) for name, spot in (message.places or {}).items()
        } or None
        if message.companion or (places and companion):
            control = Control()
            control.plain = True
            control.companion = table.objects[message.companion] if message.companion else companion
        return Arrangement(feed, places, control)

    def run(
        self, backend: Backend, values: Arrangement, control: Control | None
    ) -> Sequence[object]:
        feed, places, standing = values
        if control is None:
            control = standing
        elif standing is not None:
            control.companion = standing.companion
        if places is None:
            return backend.run(self._names, feed, control)
        if not self._guessed or control is None:
            return backend.run_into(places, feed, control)
        try:
            control.quiet = True
            return backend.run_into(places, feed, control)
        except SafeOrtError:  # the guess may have been wrong, so make the call that was asked for
            control.check()
        finally:
            control.quiet = False
        if self._guessed == "run":
            return backend.run(list(places), feed, control)
        return backend.run_into(dict.fromkeys(places), feed, control)

    def learn(self, trees: list[Any], views: list[Array]) -> bool:
        """Note where the first reply put its results. Returns whether a repeat can do the same."""
        message = self._message
        if not message.repeats:
            return False
        small = [i for i, tree in enumerate(trees) if tree != replies.FILLED and tree[0] == "small"]
        placed = [spot for spot in (message.places or {}).values() if spot is not None]
        if not len(trees) - len(small) == len(placed) == trees.count(replies.FILLED):
            return False
        self._small = [(index, view, view.shape) for index, view in zip(small, views, strict=True)]
        if message.repeats == "shapes":
            spots: list[Any] = [*message.feed.values(), *placed]
            self._spots_end += 2 * sum(bool(spot[0]) for spot in spots)
        return True

    def deliver(self, results: Sequence[object], places: Places | None) -> bool:
        """Put a repeat's results where the first reply put its own, if they are like those."""
        if places is not None and type(results) is list:
            for result, place in zip(results, places.values(), strict=True):
                if place is not None and result is not place:
                    return False
        results = list(results) if self._small else results
        for index, view, shape in self._small:
            result = results[index]
            if type(result) is not ndarray or result.shape != shape:
                return False
            view[...] = result
        return True


def may_guess(recipe: Recipe, target: Target, placement: Placement) -> bool:
    """Whether nobody could tell that a guess at this model's output shapes had been wrong."""
    if target.runtime == "openvino":
        return True  # its results are copied to their places, so it never runs twice
    plan, options = recipe.plan, recipe.plan.options
    levels = {options.values.get("log_severity_level"), Environment.settings.log_severity_level}
    watched = levels & {0, 1} or options.values.get("enable_profiling") or plan.options_from_model
    if watched or placement.captures or options.arguments("register_custom_ops_library"):
        return False
    return is_pure(recipe.snapshot.operators())
