"""One request on a lane: getting its values to the worker, and its results back."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from safeort._base.control import Companion, Control
from safeort._model import values
from safeort._model.raw_options import read_raw
from safeort._model.recipe import portable
from safeort._model.settings import Settings
from safeort._model.signature import DType
from safeort._model.values import Adapter, Array, Packed, Pointer
from safeort._runtimes import locality
from safeort._workers import interpreter
from safeort._workers.host import arena, turns
from safeort._workers.host.device_value import Resident
from safeort._workers.host.errand import Errand, Owner
from safeort._workers.host.lane import Lane
from safeort._workers.host.ledger import Entry
from safeort._workers.host.process import Process
from safeort._workers.protocol import messages, page, replies
from safeort._workers.protocol.codec import GarbageError
from safeort._workers.protocol.messages import Ref, Spot
from safeort.errors import DeadlineError, ModelLoadError, SafeOrtError, UnsupportedError

_FROZEN_START = 60.0  # an application that forgot freeze_support() may never answer


class Parcel:
    def __init__(self, lane: Lane, errand: Errand, control: Control | None) -> None:
        self._lane = lane
        self._errand = errand
        self._control = control
        self._ledger, self._arena = lane.process.ledger, lane.process.arena
        self._offset = page.REQUESTS
        self._newcomers: dict[int, messages.Newcomer] = {}
        self._unconfirmed: list[Entry] = []
        self._held: list[object] = []
        self._numbers: dict[arena.Segment, int] = {}
        self._for_results: list[arena.Slot] = []
        self.inputs: list[Array] = []  # the views of the request's tensors in the page
        self.outputs: list[Array] = []  # and of the reply's

    # Going out.

    def pack(self, value: Any) -> Any:
        """What to send for a checked input."""
        if type(value) is ndarray:
            return self._tensor(value)
        if type(value) is list:
            return list(map(self.pack, value))
        if type(value) is Packed:
            return value._replace(data=self.pack(values.bytes_of(value)))
        if type(value) is Pointer:
            return self.pack(view_of(value))
        if isinstance(value, Resident):
            return self.refer_to(value) or self.pack(value.numpy())
        if type(value).__module__.startswith("onnxruntime."):
            if locality.is_on_a_device(value):
                return self.pack(locality.use(value.numpy))
            raise UnsupportedError(
                f"A {type(value).__name__} can't cross to a worker: only dense tensors, sequences "
                "and maps can. Use an in-process session for it."
            )
        return value

    def _tensor(self, array: Array) -> Spot | Array:
        code, size = page.CODES.get(array.dtype), array.nbytes
        if code is None:
            return array
        offset, shared = self._offset, self._lane.page
        small = size <= page.SMALL and offset + size <= page.REPLIES
        found = arena.locate(array, thoroughly=not small)
        if found and (spot := self._spot(array, *found)):
            return spot
        if small and shared is not None:
            self._offset += page.padded(size)
            self.inputs.append(view := ndarray(array.shape, array.dtype, shared, offset))
            view[...] = array
            return 0, offset, array.shape, code
        staged = self.stage(array)
        return array if staged is None else staged[1]

    def find(self, array: Array) -> Spot | None:
        """The spot of an array that is in shared memory already."""
        found = arena.locate(array, thoroughly=True)
        return found and self._spot(array, *found)

    def stage(self, array: Array) -> tuple[Array, Spot] | None:
        """A copy in shared memory."""
        taken = self.reserve(array.shape, array.dtype)
        if taken is not None:
            arena.copy(array, taken[0], self._control)
        return taken

    def reserve(
        self, shape: tuple[int, ...], dtype: DType, *, result: bool = False
    ) -> tuple[Array, Spot] | None:
        while taken := self._arena.take(shape, dtype):
            array, slot = taken
            if spot := self._spot(array, slot.segment, slot.offset):
                if result:
                    self._for_results.append(slot)
                return array, spot
        return None

    def _spot(self, array: Array, segment: arena.Segment, offset: int) -> Spot | None:
        if (number := self._numbers.get(segment)) is None:
            try:
                number = self._numbers[segment] = self._introduce(segment, segment.describe)
            except OSError:
                return None
        self._held.append(array)
        return number, offset, array.shape, page.CODES[array.dtype]

    def refer_to(self, value: Resident) -> Ref | None:
        """None if it is in another worker."""
        value.check()
        self._held.append(value)
        return Ref(value.number) if value.process is self._lane.process else None

    def will_write(self, *, on_device: bool) -> None:
        """The worker is being given some of the caller's own memory for an output."""
        if self._errand.writes != "host":
            self._errand = self._errand._replace(writes="device" if on_device else "host")

    def companion(self) -> int:
        companion: Companion | None = self._control.companion if self._control else None
        if companion is None:
            return 0
        return self._introduce(companion, lambda: messages.NewCompanion(companion.own_state))

    def options(self) -> Settings | None:
        control = self._control
        if control is None or (control.options is None and control.raw is None):
            return None
        settings = portable(control.options or read_raw(control.raw, "RunOptions"), "to a worker")
        calls = tuple((method, (self._adapter(given[0]),)) for method, given in settings.calls)
        return settings._replace(calls=calls)

    def _adapter(self, adapter: object) -> Ref:
        if not isinstance(adapter, Adapter):
            raise UnsupportedError(
                "A raw onnxruntime.LoraAdapter can't reach a worker. Use safeort.LoraAdapter."
            )
        return Ref(self._introduce(adapter, lambda: messages.NewAdapter(adapter.data)))

    def _introduce(self, thing: object, describe: Callable[[], messages.Newcomer]) -> int:
        """Every request brings `thing` along, until one that did has been answered."""
        entry = self._ledger.entry(thing)
        if not entry.known and entry.number not in self._newcomers:
            self._newcomers[entry.number] = describe()
            self._unconfirmed.append(entry)
        return entry.number

    # Coming back.

    def send(self, body: messages.Body, places: Sequence[Any] | None = None) -> list[Any]:
        """The results. If `places` is given there is one for each, which it may be."""
        lane, data = self._lane, self._exchange(body)
        try:
            done = replies.parse(data)
        except SafeOrtError:
            lane.errand = lane.held = None
            raise
        reader = replies.Reader(lane.page, self._fetch(done.large), self._adopt)
        results = reader.read(done.values, places)
        self.outputs = reader.views
        for slot in self._for_results:
            slot.kept = True
        lane.errand = lane.held = None
        return results

    def _exchange(self, body: messages.Body) -> bytes:
        lane, request = self._lane, messages.Request(body, self._newcomers)
        lane.held = self._held
        try:
            data = lane.exchange(self._errand, request, self._control)
        except BaseException:
            if lane.errand is None:
                lane.held = None
            raise
        for entry in self._unconfirmed:
            entry.known = True
        self._newcomers, self._unconfirmed = {}, []
        return data

    def _fetch(self, wanted: list[tuple[str, tuple[int, ...]]]) -> list[Array]:
        if not wanted:
            return []
        kinds = [(shape, page.TYPES[code]) for code, shape in wanted]
        rooms = [self.reserve(*kind, result=True) for kind in kinds]
        data = memoryview(self._exchange(messages.Room([room and room[1] for room in rooms])))
        arrays = []
        for room, (shape, dtype) in zip(rooms, kinds, strict=True):
            size = 0 if room else math.prod(shape) * dtype.itemsize
            if size > len(data):
                raise GarbageError("a message of the wrong size")
            arrays.append(room[0] if room else ndarray(shape, dtype, data).copy())
            data = data[size:]
        return arrays

    def _adopt(self, number: int, *description: Any) -> Resident:
        if number >= 0:
            raise ValueError("not the worker's number")
        process, owner = self._lane.process, self._errand.owner

        def touch(body: Callable[[Callable[[Any], Any]], messages.Body]) -> list[Any]:
            payer = owner.bystander() if owner.closing.reason else owner  # it can outlive its model
            return ask(process, turns.DEVICE, Errand(payer, "run"), Control(owner.timeout), body)

        value = Resident(process, touch, number, *description)
        self._ledger.entry(value, number)
        return value


def ask(
    process: Process,
    claim: int,
    errand: Errand,
    control: Control | None,
    body: messages.Body | Callable[[Callable[[Any], Any]], messages.Body],
) -> list[Any]:
    """Make one request. If it has values to pack, `body` is a function of what packs them."""

    def act(lane: Lane, *_: object) -> list[Any]:
        parcel = Parcel(lane, errand, control)
        made = body(parcel.pack) if callable(body) else body
        if type(made) is messages.Invoke:
            made = made._replace(companion=parcel.companion())
        return parcel.send(made)

    return process.call(claim, errand.owner, control, act)


def await_start(process: Process, owner: Owner, control: Control) -> None:
    """Raises if the worker can't start, or its pool's initializer has failed."""
    if process.started:
        return
    limited = interpreter.frozen() and control.deadline is None
    try:
        limit = Control(_FROZEN_START, "load") if limited else control
        ask(process, turns.FREE, Errand(owner, "start"), limit, messages.Apply(os.getpid))
    except DeadlineError as error:
        error.args = (f"{error} {interpreter.advice()}".strip(),)
        raise
    except ModelLoadError:
        process.end()  # so that the next load tries the initializer again
        raise
    process.started = True


def view_of(pointer: Pointer) -> Array | Packed:
    if pointer.device_type != "cpu":
        raise UnsupportedError(
            f"A worker can't reach an address in this process's {pointer.device_type} memory. Bind "
            "an OrtValue that safeort made, or use an in-process session."
        )
    return values.at_address(pointer.address, pointer.element_type, pointer.shape)
