"""Runs, as prepared calls: `run`, a binding and an OpenVINO request all come this way.

A call's first run sends a message that says where each value lies, and the worker keeps it. A call
that repeats sends no message. It copies its inputs to where they lay before, and names the call by
its number in the lane's page. Anything that is not as it was gets a message again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from numpy import ndarray

from safeort._base.control import Control
from safeort._model import values
from safeort._model.settings import Settings
from safeort._model.signature import DTYPES, DType, Signature, element_of
from safeort._model.values import Feed, Inputs, Places
from safeort._runtimes.companions import Companions
from safeort._runtimes.feeds import Feeds
from safeort._workers.host import abandoned
from safeort._workers.host.bound_outputs import BoundOutputs
from safeort._workers.host.call_info import CallInfo, Owner
from safeort._workers.host.lane import Lane
from safeort._workers.host.memory import arena, forecast
from safeort._workers.host.request import Request
from safeort._workers.protocol import messages, page
from safeort._workers.protocol.messages import Spot
from safeort.errors import SafeOrtError

_copy = ndarray.copy


class _Large(NamedTuple):
    """A tensor that lies somewhere else in the arena from one run to the next."""

    name: str
    shape: tuple[int, ...]
    dtype: DType


class _Prepared:
    """What the worker has kept of a call. `repeat` returns None, having sent nothing, if the call
    that it is given is not the same."""

    def __init__(self, lane: Lane, message: messages.Run, control: Control | None) -> None:
        self.lane_number, self.key = lane.number, message.companion or message.model
        self.current = True  # or else the worker's results no longer fit the pattern
        self._options = control and control.options

    def _read(
        self, lane: Lane, reply: bytes, places: Sequence[object], control: Control | None
    ) -> list[object]:
        assert lane.info is not None
        self.current = False
        return Request(lane, lane.info, control).read(reply, places)


class _SameShapes(_Prepared):
    """Repeats for any feed of arrays with the same types and shapes."""

    def __init__(
        self, lane: Lane, message: messages.Run, control: Control | None, request: Request
    ) -> None:
        super().__init__(lane, message, control)
        spots: dict[str, Any] = message.feed
        self._names, self._count = message.names, len(spots)
        self._small = [
            (name, view := ndarray(shape, page.TYPES[code], lane.page, offset), shape, view.dtype)
            for name, (number, offset, shape, code) in spots.items()
            if not number
        ]
        self._large_inputs, self._large_outputs = _large(spots), _large(message.places or {})
        self._moves = bool(self._large_inputs or self._large_outputs)
        views = iter(request.outputs)
        placed = message.places.values() if message.places else [None] * len(request.outputs)
        self._outputs: list[Any] = [None if spot else next(views) for spot in placed]
        described = {name: view for name, view, _, _ in self._small}
        self._info = CallInfo(
            request.info.owner, "run", described | {t.name: t for t in self._large_inputs}
        )
        self.misled = False  # the same input shapes have given other output shapes

    def repeat(
        self, lane: Lane, names: object, feed: object, control: Control | None
    ) -> list[object] | None:
        if names is not self._names and (type(names) is not list or names != self._names):
            return None
        if control is None:
            if self._options is not None:
                return None
        elif control.options is not self._options or control.raw is not None:
            return None
        if type(feed) is not dict or len(feed) != self._count or not self.current:
            return None
        for name, view, shape, dtype in self._small:
            value = feed.get(name)
            if type(value) is not ndarray or value.dtype is not dtype or value.shape != shape:
                return None
            view[...] = value
        if self._moves:
            return self._repeat_with_large_tensors(lane, feed, control)
        if reply := lane.repeat(self.key, self._info, control):
            return self._read(lane, reply, [None] * len(self._outputs), control)
        lane.info = None
        return list(map(_copy, self._outputs))

    def _repeat_with_large_tensors(
        self, lane: Lane, feed: dict[str, Any], control: Control | None
    ) -> list[object] | None:
        process, words, at, arrays = lane.process, lane.words, page.SPOTS, []
        for index, (name, shape, dtype) in enumerate(self._large_inputs + self._large_outputs):
            value = found = None
            if index < len(self._large_inputs):
                value = feed.get(name)
                if type(value) is not ndarray or value.dtype is not dtype or value.shape != shape:
                    return None
                array, found = value, arena.locate(value, thoroughly=True)
            if found is None:
                if (taken := process.arena.take(shape, dtype)) is None:
                    return None
                array, found = taken[0], (taken[1].segment, taken[1].offset)
            if not (number := process.ledger.known_as(found[0])):
                return None
            if value is not None and value is not array:
                arena.copy(value, array, control)
            words[at], words[at + 1], at = number, found[1], at + 2
            arrays.append(array)
        lane.held = arrays
        reply = lane.repeat(self.key, self._info, control)
        filled = map(arena.hand_over, arrays[len(self._large_inputs) :])
        if reply:
            places = [next(filled) if view is None else None for view in self._outputs]
            results = self._read(lane, reply, places, control)
            pairs = zip(places, results, strict=True)
            self.misled = any(place is not None and place is not got for place, got in pairs)
            return results
        lane.info = lane.held = None
        return [next(filled) if view is None else view.copy() for view in self._outputs]


class _SameMemory(_Prepared):
    """Repeats for as long as a binding passes the very same dicts, which it never changes."""

    def __init__(
        self,
        lane: Lane,
        message: messages.Run,
        control: Control | None,
        request: Request,
        call: tuple[Places, Feed, Inputs],
        bound: BoundOutputs,
    ) -> None:
        super().__init__(lane, message, control)
        self._places, self._feed, self._inputs = call
        self._info, self._held, self._forks = request.info, request.held, arena.Forks.count
        self._copies_in, self._copies_out = request.copies, list(bound.copies.values())
        self._large = any(view.nbytes > page.SMALL for view, _ in request.copies)
        self._filled, self._views = tuple(self._places.values()), request.outputs
        self._bound = bound

    def repeat(
        self, lane: Lane, places: object, feed: object, control: Control
    ) -> Sequence[object] | None:
        if places is not self._places or feed is not self._feed or not self.current:
            return None
        if control.options is not self._options or control.raw is not None:
            return None
        if self._forks != arena.Forks.count:
            return None
        if self._info.writes == "host" and not _may_write(lane, self._info.owner, control):
            return None
        for view, source in self._copies_in:
            if self._large:
                arena.copy(source, view, control)
            else:
                view[...] = source
        try:
            lane.held = self._held
            if reply := lane.repeat(self.key, self._info, control):
                return _copy_out(
                    self._read(lane, reply, self._filled, control), places, self._bound
                )
        except SafeOrtError as error:
            _note_if_spent(error, lane, places, self._inputs, self._bound)
            raise
        lane.info = lane.held = None
        for target, view in self._copies_out:
            target[...] = view
        if not self._views:
            return self._filled
        views = iter(self._views)
        return [next(views).copy() if place is None else place for place in self._filled]


class Runs:
    """The runs of one model. `guessing` says whether the shapes of its outputs may be forecast."""

    def __init__(self, model: int, owner: Owner, signature: Signature, guessing: bool) -> None:
        self._model, self._owner = model, owner
        self.feeds, self._forecast = Feeds(signature), forecast.Forecast()
        # A binding takes only numeric tensors, and can't override an initializer.
        numeric = {name for name, dtype in DTYPES.items() if dtype in page.CODES}
        self._bindable_inputs, self._bindable_outputs = (
            {port.name for port in ports if guessing and element_of(port.type) in numeric}
            for ports in (signature.inputs, signature.outputs)
        )
        self._shapes: object = None  # of the last call's inputs
        self.of_companions: Companions[list[object]] = (
            Companions()
        )  # each one's latest call, if kept

    def run(self, lane: Lane, names: Any, feed: Feed, control: Control | None) -> list[Any]:
        if control is None or control.companion is None:
            kept = lane.prepared.get(self._model)
        else:
            kept = self._kept(lane, control, _SameShapes)
        if kept is not None:
            if (results := kept.repeat(lane, names, feed, control)) is not None:
                return results  # type: ignore[no-any-return]
            if kept.misled:
                self._forecast.give_up()
        checked = self.feeds.check(feed)
        names = None if names is None else list(self.feeds.check_output_names(names))
        return self._prepare(lane, names, None, feed, checked, control)

    def run_into(
        self, lane: Lane, places: Places, feed: Feed, control: Control | None
    ) -> Sequence[Any]:
        kept = control and self._kept(lane, control, _SameMemory)
        if kept and (results := kept.repeat(lane, places, feed, control)) is not None:
            return results  # type: ignore[no-any-return]
        checked = self.feeds.check(feed)
        self.feeds.check_output_names(list(places))
        return self._prepare(lane, None, places, feed, checked, control)

    def _kept(self, lane: Lane, control: Control, kind: type[_Prepared]) -> Any:
        for kept in self.of_companions.of(control.companion, list) if control.companion else ():
            if type(kept) is kind and kept.lane_number == lane.number:
                return kept
        return None

    def _keep(self, lane: Lane, control: Control | None, call: _Prepared | None) -> None:
        if control is not None and control.companion is not None:
            self.of_companions.of(control.companion, list)[:] = [call] if call else []
        elif call is None:
            lane.prepared.pop(self._model, None)
        else:
            lane.prepared[self._model] = call

    def _prepare(
        self,
        lane: Lane,
        names: list[str] | None,
        places: Places | None,
        feed: Feed,
        inputs: Inputs,
        control: Control | None,
    ) -> list[object]:
        """Make a call by sending its message, and keep it if it can be repeated."""
        owner, wanted = self._owner, list(places or names or self.feeds.output_names)
        warming = control is not None and control.what == "load"
        request = Request(lane, CallInfo(owner, "load" if warming else "run", inputs), control)
        bound = BoundOutputs(request, places or {}, inputs, direct=_may_write(lane, owner, control))
        sent = {
            name: bound.inputs.get(name) or request.pack(value) for name, value in inputs.items()
        }
        options, companion = request.options(), request.companion()
        spots = bound.spots or dict.fromkeys(wanted)
        expected: list[object] = list(places.values()) if places else [None] * len(wanted)

        # A wrong guess repeats the run, which must then have written to nothing of the caller's.
        free = all(place is None for place in expected)
        guess = self._guess(wanted, inputs, options) if free else None
        guessed = _offer(request, guess, spots, expected)

        repeats: Literal["", "shapes", "memory"] = ""
        fixed = not (options and options.calls) and not (control and control.raw)
        if request.lasting and fixed and not (guess and guess.grown):
            if places is None and _fits_the_page(sent, len(guessed)):
                # Keeping a call has a cost, which is wasted on a model whose shapes always change.
                shapes = [cast(Spot, spot)[2] for spot in sent.values()]
                repeats, self._shapes = "shapes" if shapes == self._shapes else "", shapes
            elif places and companion and not guessed and _is_live(feed, inputs, places, bound):
                repeats = "memory"
        asked: Literal["run", "run_into"] = "run_into" if places else "run"
        into = spots if places or guessed else None
        message = messages.Run(
            self._model, names, into, sent, options, companion, asked if guessed else "", repeats
        )
        self._keep(lane, control, None)
        try:
            results = request.send(message, expected)
        except SafeOrtError as error:
            _note_if_spent(error, lane, places or {}, inputs, bound)
            raise

        owner.cold.discard(lane.process.pid)
        if not warming:
            owner.served = lane.process.served = True
        revised = guess is not None and self._forecast.learn(guess, results, guessed)
        if lane.words[page.KEPT] == lane.tag and not revised:
            if places is None:
                self._keep(lane, control, _SameShapes(lane, message, control, request))
            else:
                call = places, feed, inputs
                self._keep(lane, control, _SameMemory(lane, message, control, request, call, bound))
        return _copy_out(results, places, bound) if places else results

    def _guess(
        self, names: list[str], feed: Inputs, options: Settings | None
    ) -> forecast.Guess | None:
        """None unless a binding serves this call exactly as `run` does, and logs no less."""
        verbose = options and options.values.get("log_severity_level") in (0, 1)
        if (
            verbose
            or (options and (options.entries or options.calls))
            or len({*names}) < len(names)
        ):
            return None
        if self._bindable_inputs.issuperset(feed) and self._bindable_outputs.issuperset(names):
            return self._forecast.guess(tuple(names), feed)
        return None


def _offer(
    request: Request, guess: forecast.Guess | None, spots: dict[str, Any], places: list[object]
) -> list[int]:
    """Give each large output a place of the expected shape. Returns their positions."""
    offered = []
    if guess is not None and guess.layout is not None:
        worth = {kind for kind in set(guess.layout) if forecast.worth_binding(*kind)}
        for index, (name, kind) in enumerate(zip(spots, guess.layout, strict=True)):
            if kind in worth and (room := request.reserve(*kind, result=True)):
                places[index], spots[name] = room
                offered.append(index)
    return offered


def _large(spots: dict[str, Any]) -> list[_Large]:
    return [_Large(name, s[2], page.TYPES[s[3]]) for name, s in spots.items() if s and s[0]]


def _fits_the_page(sent: dict[str, Any], large_outputs: int) -> bool:
    """Whether all are tensors in shared memory, and the page has words for each large one."""
    if not {tuple}.issuperset(map(type, sent.values())):
        return False
    return sum(bool(spot[0]) for spot in sent.values()) + large_outputs <= page.MOST_SPOTS


def _is_live(feed: Feed, inputs: Inputs, places: Places, bound: BoundOutputs) -> bool:
    """Whether no input had to be converted, and the worker can fill every place."""
    given = (getattr(feed[name], "_safeort_content", feed[name]) for name in inputs)
    unconverted = all(
        value is checked for value, checked in zip(given, inputs.values(), strict=True)
    )
    return unconverted and all(
        bound.spots[name] for name, place in places.items() if place is not None
    )


def _may_write(lane: Lane, owner: Owner, control: Control | None) -> bool:
    """A run that may be left to finish after its deadline gets none of the caller's memory."""
    return not (control and control.deadline and abandoned.is_excused(owner, lane))


def _copy_out(results: list[object], places: Places, bound: BoundOutputs) -> list[object]:
    for result, (name, place) in zip(results, places.items(), strict=True):
        if result is place and name in bound.copies:
            target, stand_in = bound.copies[name]
            target[...] = stand_in
    return results


def _note_if_spent(
    error: SafeOrtError, lane: Lane, places: Places, inputs: Inputs, bound: BoundOutputs
) -> None:
    """A run that may have written over one of its own inputs can't be made again."""
    if error._fault and lane.words[page.TAKEN] == lane.tag:
        direct = [p for name, p in places.items() if bound.spots[name] and name not in bound.copies]
        error._spent = values.overlap(inputs.values(), direct)
