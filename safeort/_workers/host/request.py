"""One request on a lane: getting its values to the worker, and its results back."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from safeort._base import sync
from safeort._base.control import Control
from safeort._model import values
from safeort._model.raw_options import read_raw
from safeort._model.recipe import portable
from safeort._model.settings import Settings
from safeort._model.signature import DType
from safeort._model.values import Adapter, Array, Packed, Pointer, Value
from safeort._runtimes import locality
from safeort._workers import interpreter
from safeort._workers.host import turns
from safeort._workers.host.call_info import CallInfo, Owner
from safeort._workers.host.device_value import DeviceValue
from safeort._workers.host.lane import Lane
from safeort._workers.host.memory import arena
from safeort._workers.host.memory.ledger import Entry
from safeort._workers.host.worker import Worker
from safeort._workers.protocol import messages, page, replies
from safeort._workers.protocol.codec import GarbageError
from safeort._workers.protocol.messages import Body, Ref, Spot
from safeort.errors import DeadlineError, ModelLoadError, SafeOrtError, UnsupportedError

# An initializer may hang, and a frozen application that forgot freeze_support() may never answer.
_LONGEST_START = 60.0


class Request:
    def __init__(self, lane: Lane, info: CallInfo, control: Control | None) -> None:
        self._lane = lane
        self.info = info
        self._control = control
        self._ledger, self._arena = lane.process.ledger, lane.process.arena
        self._offset = page.REQUESTS
        self._attachments: dict[int, messages.Attachment] = {}
        self._unconfirmed: list[Entry] = []
        self.held: list[object] = []  # what the worker uses, which must not go meanwhile
        self._numbers: dict[arena.Segment, int] = {}
        self._for_results: list[arena.Slot] = []
        self.copies: list[tuple[Array, Array]] = []  # that the worker reads, each with its source
        self.lasting = True  # making those copies again brings all of its inputs up to date
        self.outputs: list[Array] = []  # the views of the reply's tensors in the page

    # Going out.

    def pack(self, value: Value) -> object:
        """What to send for a checked input."""
        if type(value) is Pointer:
            value = view_of(value)
        if type(value) is ndarray and (spot := self.share(value)):
            return spot
        if isinstance(value, DeviceValue) and (ref := self.refer_to(value)):
            return ref
        self.lasting = False
        if type(value) is list:
            return list(map(self.pack, value))
        if type(value) is Packed:
            return Packed._make((self.pack(values.bytes_of(value)), *value[1:]))
        if isinstance(value, DeviceValue) or locality.is_on_a_device(value):
            return self.pack(locality.localize("An input", value, locality.Reach()))
        if type(value).__module__.startswith("onnxruntime."):
            raise UnsupportedError(
                f"A {type(value).__name__} can't cross to a worker: only dense tensors, sequences "
                "and maps can. Use an in-process session for it."
            )
        return value

    def share(self, array: Array) -> Spot | None:
        """Where the worker can read an array, or a copy of it. None if it must be pickled."""
        if array.dtype not in page.CODES:
            return None
        if spot := self.find(array, thoroughly=array.nbytes > page.SMALL):
            return spot
        copied = self.copy(array)
        return copied and copied[1]

    def find(self, array: Array, *, thoroughly: bool = True) -> Spot | None:
        """The spot of an array that is in shared memory already."""
        found = arena.locate(array, thoroughly=thoroughly)
        return found and self._spot(array, *found)

    def copy(self, array: Array) -> tuple[Array, Spot] | None:
        room = self.room(array.shape, array.dtype, array.nbytes)
        if room is not None:
            if room[1][0]:
                arena.copy(array, room[0], self._control)
            else:
                room[0][...] = array
            self.copies.append((room[0], array))
        return room

    def room(self, shape: tuple[int, ...], dtype: DType, size: int) -> tuple[Array, Spot] | None:
        """Shared memory for this call alone: in the page if it fits, and else in the arena."""
        offset, shared = self._offset, self._lane.page
        if shared is None or size > page.SMALL or offset + size > page.REPLIES:
            return self.reserve(shape, dtype) if size else None
        self._offset += page.padded(size)
        return ndarray(shape, dtype, shared, offset), (0, offset, shape, page.CODES[dtype])

    def reserve(
        self, shape: tuple[int, ...], dtype: DType, *, result: bool = False
    ) -> tuple[Array, Spot] | None:
        """An array in the arena. A `result` becomes the caller's if the call succeeds."""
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
                number = self._numbers[segment] = self._attach(segment, segment.describe)
            except OSError as error:
                sync.pass_on_interrupt(error)
                return None
        self.held.append(array)
        return number, offset, array.shape, page.CODES[array.dtype]

    def refer_to(self, value: DeviceValue) -> Ref | None:
        """None if it is in another worker."""
        value.check()
        self.held.append(value)
        return Ref(value.number) if value.process is self._lane.process else None

    def will_write(self, *, on_device: bool) -> None:
        """The worker is being given some of the caller's own memory for an output."""
        if self.info.writes != "host":
            self.info = self.info._replace(writes="device" if on_device else "host")

    def companion(self) -> int:
        companion = self._control.companion if self._control else None
        if companion is None:
            return 0
        return self._attach(companion, lambda: messages.NewCompanion(companion.own_state))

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
        return Ref(self._attach(adapter, lambda: messages.NewAdapter(adapter.data)))

    def _attach(self, thing: object, describe: Callable[[], messages.Attachment]) -> int:
        """Every request brings `thing` along, until one that did has been answered."""
        entry = self._ledger.entry(thing)
        if not entry.known and entry.number not in self._attachments:
            self._attachments[entry.number] = describe()
            self._unconfirmed.append(entry)
        return entry.number

    # Coming back.

    def send(self, body: messages.Body, places: Sequence[object] | None = None) -> list[object]:
        """The results. If `places` is given there is one for each, which it may be."""
        return self.read(self.exchange(body), places)

    def read(self, data: bytes, places: Sequence[object] | None) -> list[object]:
        lane = self._lane
        if lane.held is not self.held:  # that of a repeat, whose results may still be read from it
            self.held.append(lane.held)
        try:
            done = replies.parse(data)
        except SafeOrtError:
            lane.info = lane.held = None
            raise
        reader = replies.Reader(lane.page, self.fetch(done.large), self._adopt)
        results = reader.read(done.values, places)
        self.outputs = reader.views
        self.keep_results()
        lane.info = lane.held = None
        return results

    def keep_results(self) -> None:
        for slot in self._for_results:
            slot.kept = True

    def exchange(self, body: messages.Body) -> bytes:
        lane, request = self._lane, messages.Envelope(body, self._attachments)
        lane.held = self.held
        try:
            data = lane.exchange(self.info, request, self._control)
        except BaseException:
            if lane.info is None:
                lane.held = None
            raise
        for entry in self._unconfirmed:
            entry.known = True
        self._attachments, self._unconfirmed = {}, []
        return data

    def exchange_note(self, note: bytes) -> bytes | None:
        """The reply. None if this request can't be a note, and so has not been sent."""
        lane, offset, shared = self._lane, self._offset, self._lane.page
        if shared is None or self._attachments or not page.write_note(shared, offset, note):
            return None
        lane.held = self.held
        return lane.repeat(-offset, self.info, self._control) or page.read_note(shared, offset)

    def fetch(self, wanted: list[tuple[str, tuple[int, ...]]]) -> list[Array]:
        if not wanted:
            return []
        kinds = [(shape, page.TYPES[code]) for code, shape in wanted]
        rooms = [self.reserve(*kind, result=True) for kind in kinds]
        data = memoryview(self.exchange(messages.Room([room and room[1] for room in rooms])))
        arrays = []
        for room, (shape, dtype) in zip(rooms, kinds, strict=True):
            size = 0 if room else math.prod(shape) * dtype.itemsize
            if size > len(data):
                raise GarbageError("a message of the wrong size")
            arrays.append(room[0] if room else ndarray(shape, dtype, data).copy())
            data = data[size:]
        return arrays

    def _adopt(self, number: int, *description: Any) -> DeviceValue:
        if number >= 0:
            raise ValueError("not the worker's number")
        worker, owner = self._lane.process, self.info.owner
        assert isinstance(worker, Worker)

        def touch(body: Body) -> list[object]:
            payer = (
                owner.after_close() if owner.closing.reason else owner
            )  # it can outlive its model
            return ask(worker, turns.DEVICE, CallInfo(payer, "run"), Control(owner.timeout), body)

        value = DeviceValue(worker, touch, number, *description)
        self._ledger.entry(value, number)
        return value


def ask(
    worker: Worker, claim: int, info: CallInfo, control: Control | None, body: Body
) -> list[Any]:
    """Make one request that is not a run."""

    def act(lane: Lane, *_: object) -> list[object]:
        request = Request(lane, info, control)
        if type(body) is messages.Invoke:
            return request.send(body._replace(companion=request.companion()))
        if type(body) is messages.Write:
            return request.send(body._replace(source=request.pack(body.source)))
        return request.send(body)

    return worker.call(claim, info.owner, control, act)


def await_start(worker: Worker, owner: Owner, control: Control) -> None:
    """Raises if the worker can't start, or its pool's initializer has failed or hung."""
    if worker.started:
        return
    limit = control.branch(_LONGEST_START if control.deadline is None else None)
    try:
        ask(worker, turns.FREE, CallInfo(owner, "start"), limit, messages.Apply(os.getpid))
    except DeadlineError as error:
        advice = interpreter.advice() or "If its pool has an initializer, that may have hung."
        error.args = (f"{error} The worker was still starting. {advice}",)
        raise
    except ModelLoadError:
        worker.end()  # so that the next load tries the initializer again
        raise
    worker.started = True


def view_of(pointer: Pointer) -> Array | Packed:
    if pointer.device_type != "cpu":
        raise UnsupportedError(
            f"A worker can't reach an address in this process's {pointer.device_type} memory. Bind "
            "an OrtValue that safeort made, or use an in-process session."
        )
    return values.at_address(pointer.address, pointer.element_type, pointer.shape)
