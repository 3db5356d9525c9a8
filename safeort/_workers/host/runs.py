"""The plain path of an isolated run: any feed, any outputs, and a whole message each way."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from safeort._base.control import Control
from safeort._model import values
from safeort._model.settings import Settings
from safeort._model.signature import DTYPES, ELEMENT_NUMBERS, Signature, element_of
from safeort._model.values import Array, OnDevice, Pointer
from safeort._workers.host import abandoned, forecast, roaming
from safeort._workers.host.device_value import Resident
from safeort._workers.host.errand import Errand, Owner
from safeort._workers.host.fastpath import Routine
from safeort._workers.host.lane import Lane
from safeort._workers.host.request import Parcel, view_of
from safeort._workers.protocol import messages, page
from safeort._workers.protocol.messages import Spot
from safeort.errors import SafeOrtError


class Runs:
    """The runs of one model."""

    def __init__(self, model: int, owner: Owner, signature: Signature, guessing: bool) -> None:
        self._model = model
        self._owner = owner
        self._all = [port.name for port in signature.outputs]
        self._forecast = forecast.Forecast()
        # A binding takes only numeric tensors, and can't override an initializer.
        numeric = {name for name, dtype in DTYPES.items() if dtype in page.CODES}
        self._inputs, self._outputs = (
            {port.name for port in ports if guessing and element_of(port.type) in numeric}
            for ports in (signature.inputs, signature.outputs)
        )
        self._last: object = None  # the form of the last request

    def _guess(
        self, names: list[str], feed: dict[str, Any], options: Settings | None
    ) -> forecast.Guess | None:
        """None unless a binding serves this call exactly as `run` does."""
        if options and (options.entries or options.calls or forecast.is_verbose(options)):
            return None
        if not (self._inputs.issuperset(feed) and self._outputs.issuperset(names)):
            return None
        return self._forecast.guess(tuple(names), feed) if len({*names}) == len(names) else None

    def run(
        self, lane: Lane, names: list[str] | None, feed: dict[str, Any], control: Control | None
    ) -> list[Any]:
        parcel = Parcel(lane, Errand(self._owner, "run", feed), control)
        sent = {name: parcel.pack(value) for name, value in feed.items()}
        wanted = names or self._all
        places: list[Any] = [None] * len(wanted)
        spots = dict.fromkeys(wanted)
        options, companion = parcel.options(), parcel.companion()
        guess = self._guess(wanted, feed, options)
        bound = _offer(parcel, guess, spots, places)
        form = None
        if not (companion or (guess and guess.grown)) and len(sent) + len(bound) <= roaming.MOST:
            tensors = _without_addresses(sent)
            if tensors is not None and None not in sent.values():
                form = names, options, tensors, bound and _without_addresses(spots)
        again = form is not None and form == self._last and not (options and options.calls)
        self._last = form
        stoppable = control is not None
        into = spots if bound else None
        request = messages.Run(
            self._model,
            names,
            into,
            sent,
            options,
            companion,
            again,
            stoppable,
            "run" * bool(bound),
        )
        lane.routines.pop(self._model, None)
        results = parcel.send(request, places)
        self._succeeded(lane, guess, results, bound)
        if again and lane.words[page.KEPT] == lane.tag:
            large = roaming.among(sent), roaming.among(into)
            small = [name for name, spot in sent.items() if not spot[0]]
            inputs, views = dict(zip(small, parcel.inputs, strict=True)), iter(parcel.outputs)
            outputs = [next(views, None) if place is None else None for place in places]
            if sum(view is not None for view in outputs) + len(bound) == len(outputs):
                errand = Errand(self._owner, "run", feed).without_data()
                routine = Routine(self._model, errand, names, inputs, outputs, large, control)
                lane.routines[self._model] = routine
        return results

    def collect(self, lane: Lane, routine: Routine, control: Control | None) -> list[Any]:
        """The outcome of a routine that didn't go as usual."""
        held = lane.held  # which the worker reads its results from
        results = Parcel(lane, routine.errand, control).send(messages.Collect())
        del held
        if routine.forecasts:
            self._forecast.give_up()
            lane.routines.pop(self._model, None)
        return results

    def run_into(
        self, lane: Lane, outputs: dict[str, Any], feed: dict[str, Any], control: Control | None
    ) -> list[Any]:
        parcel = Parcel(lane, Errand(self._owner, "run", feed), control)
        # A run that may be left to finish after its deadline gets none of the caller's memory.
        direct = not (control and control.deadline and abandoned.is_excused(self._owner, lane))
        sent, spots, places = {}, {}, []
        together = _place_overlaps(parcel, outputs, feed, direct=direct)
        for name, place in outputs.items():
            spots[name], filled = together.get((name, True)) or _place(parcel, place, direct=direct)
            if filled is place is not None:
                parcel.will_write(on_device=isinstance(place, Resident))
            places.append(filled)
        for name, value in feed.items():
            sent[name] = (
                together[name, False][0] if (name, False) in together else parcel.pack(value)
            )
        # A wrong guess repeats the run, which must then have written to nothing of the caller's.
        free = all(place is None for place in outputs.values())
        options, companion = parcel.options(), parcel.companion()
        guess = self._guess(list(outputs), feed, options) if free else None
        bound = _offer(parcel, guess, spots, places)
        guessed = "run_into" if bound else ""
        request = messages.Run(
            self._model, None, spots, sent, options, companion, False, True, guessed
        )
        try:
            results = parcel.send(request, places)
        except SafeOrtError as error:
            if error._fault and lane.words[page.TAKEN] == lane.tag:
                written = [p for p, q in zip(outputs.values(), places, strict=True) if p is q]
                error._spent = values.overlap(feed.values(), written)
            raise
        self._succeeded(lane, guess, results, bound)
        return results

    def _succeeded(
        self, lane: Lane, guess: forecast.Guess | None, results: list[Any], bound: list[int]
    ) -> None:
        self._owner.served = True
        self._owner.cold.discard(lane.process.pid)
        lane.process.served = True
        if guess is not None:
            self._forecast.learn(guess, results, bound)


def _offer(
    parcel: Parcel, guess: forecast.Guess | None, spots: dict[str, Any], places: list[Any]
) -> list[int]:
    """Give each large output that has no place one of the expected shape. Returns which."""
    bound = []
    if guess is not None and guess.layout is not None:
        worth = {kind for kind in set(guess.layout) if forecast.worth_binding(*kind)}
        for index, (name, kind) in enumerate(zip(spots, guess.layout, strict=True)):
            if kind in worth and spots[name] is None:  # noqa: SIM102
                if room := parcel.reserve(*kind, result=True):
                    places[index], spots[name] = room
                    bound.append(index)
    return bound


def _without_addresses(spots: dict[str, Any]) -> list[object] | None:
    """None unless all are tensors in shared memory."""
    if not {tuple, type(None)}.issuperset(map(type, spots.values())):
        return None
    return [(name, spot and (not spot[0], spot[2], spot[3])) for name, spot in spots.items()]


def _place_overlaps(
    parcel: Parcel, outputs: dict[str, Any], feed: dict[str, Any], *, direct: bool
) -> dict[tuple[str, bool], tuple[Spot, Any]]:
    """Tensors that overlap an output in the caller's memory must overlap it in the worker too.

    Returns what `_place` does for each of them, by its name and whether it is an output.
    """
    tensors = [
        (extent[1], extent[2], (name, is_output), array)
        for named, is_output in ((outputs, True), (feed, False))
        if any(place is not None for place in outputs.values())
        for name, value in named.items()
        if (array := _as_array(value)) is not None and (extent := values.extent(array))
    ]
    groups: list[list[Any]] = []
    for tensor in sorted(tensors, key=lambda tensor: tensor[0]):
        if groups and tensor[0] < max(member[1] for member in groups[-1]):
            groups[-1].append(tensor)
        else:
            groups.append([tensor])
    placed = {}
    for group in groups:
        if len(group) == 1 or not any(is_output for _, _, (_, is_output), _ in group):
            continue
        first = group[0][0] // 64 * 64  # so that each stays aligned as it was
        size = max(member[1] for member in group) - first
        region: Any = values.at_address(first, ELEMENT_NUMBERS["uint8"], (size,))
        shared = parcel.find(region) if direct else None
        copy, spot = (None, shared) if shared else parcel.stage(region) or (None, None)
        for start, end, key, array in group if spot else ():
            assert spot is not None
            filled = outputs.get(key[0])
            if copy is not None:
                filled = copy[start - first : end - first].view(array.dtype).reshape(array.shape)
            offset = spot[1] + start - first
            placed[key] = (spot[0], offset, array.shape, page.CODES[array.dtype]), filled
    return placed


def _as_array(value: Any) -> Array | None:
    """A tensor in the caller's memory that the worker could use as it is."""
    array = view_of(value) if type(value) is Pointer else value
    if type(array) is not ndarray or array.dtype not in page.CODES:
        return None
    return array if array.size and array.flags.c_contiguous else None


def _place(parcel: Parcel, place: Any, *, direct: bool) -> tuple[Any, Any]:
    """What to send for an output's destination, and what the result is if it gets filled."""
    if isinstance(place, OnDevice):
        return place, None
    if isinstance(place, Resident):
        return parcel.refer_to(place), place
    if (array := _as_array(place)) is None:
        return None, None
    if direct and (spot := parcel.find(array)):
        return spot, place
    worth = forecast.worth_binding(array.shape, array.dtype)
    room = parcel.reserve(array.shape, array.dtype, result=True) if worth else None
    return (room[1], room[0]) if room else (None, None)
