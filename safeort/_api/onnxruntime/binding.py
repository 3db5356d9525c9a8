"""IOBinding: a record of what to bind. The native binding is the backend's, wherever that is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeort._api.handle import Handle
from safeort._api.keywords import control_for
from safeort._api.onnxruntime.ortvalue import OrtValue, checked_shape, known_by
from safeort._base import arguments, sync, vendors
from safeort._base.control import Companion, Control, locked
from safeort._base.raw_errors import also, as_runtime_error
from safeort._engine.calls import Run
from safeort._engine.gate import SHUT
from safeort._engine.lease import Ending, Lease
from safeort._engine.slot import Slot
from safeort._model import values
from safeort._model.values import OnDevice, Packed, Place, Pointer, Value, WorkerTensor
from safeort._runtimes.feeds import Feeds
from safeort.errors import InferenceError, InvalidInputError, StaleHandleError

Destination = OrtValue | Pointer | OnDevice | None


class _Frozen(NamedTuple):
    """What is bound, as the backend takes it. While it stays the same, a run does no binding."""

    outputs: dict[str, Destination]
    call: Run  # which keeps every bound array alive, even if it is unbound during the run
    changes: int


class BindingRecord:
    """An IOBinding without its handle: what is bound, and the results of its latest run."""

    def __init__(self, slot: Slot, owner: object) -> None:
        self.slot = slot
        self.generation = slot.current  # not a hold: a binding doesn't keep its model
        self.feeds = Feeds(slot.read(Lease.signature))
        self.inputs: dict[str, object] = {}
        self.outputs: dict[str, Destination] = {}
        self.changes = 0  # to `inputs` and `outputs`, so that a run can tell if `_frozen` is stale
        self.lock = sync.Lock()
        self._plain = Control()  # for the runs that have no options and no deadline
        self._plain.plain, self._plain.companion = True, Companion()
        self._frozen: _Frozen | None = None
        self._latest: tuple[dict[str, Destination], Sequence[Value]] | None = None
        self._wrapped: dict[str, OrtValue] | None = {}
        self._owner = owner
        self._ending: Ending | None = None

    @property
    def ending(self) -> Ending | None:
        return self._ending or self.slot.ending

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        self._ending = self.ending or ending
        self.inputs, self._owner, self._plain.companion = {}, None, Companion()
        self.clear_outputs()

    def clear_outputs(self) -> None:
        self.outputs, self._wrapped, self._latest, self._frozen = {}, {}, None, None
        self.changes += 1

    def check_current(self) -> None:
        if self.slot.current is not self.generation:
            raise StaleHandleError(
                f"This IOBinding belongs to generation {self.generation.number}, and the session "
                f"has been swapped to {self.slot.current.number}. Call session.io_binding() again."
            )

    def run(self, run_options: object) -> None:
        model, control = self.generation.model, self._plain
        if run_options is not None or model.timeout is not None or control.alone:
            control = control_for(run_options, None, model.timeout)
            control.companion = self._plain.companion
        locked(self.lock, control.check, self._run, control)

    def _run(self, control: Control) -> None:
        self.check_current()
        frozen = self._frozen
        if frozen is None or frozen.changes != self.changes:
            frozen = self._frozen = self._freeze()
        try:
            results = self.generation.perform(frozen.call, control)
        except (InvalidInputError, InferenceError) as error:  # raw's binding has one class for all
            raise as_runtime_error(error) from error.__cause__
        if results is SHUT:
            self.check_current()
        if type(results) is list:  # any other sequence means that every place has been filled
            places = (frozen.call.places or {}).values()
            if not values.fill(places, results):
                _fill(frozen.outputs, places, results)
        self._latest, self._wrapped = (frozen.outputs, results), None

    def _freeze(self) -> _Frozen:
        changes, inputs, outputs = self.changes, dict(self.inputs), dict(self.outputs)
        if not outputs:
            message = "No output is bound. Call bind_output(name) first."
            raise also(InvalidInputError, message, "RuntimeError")
        places = {
            n: p._safeort_content if isinstance(p, OrtValue) else p for n, p in outputs.items()
        }
        return _Frozen(outputs, Run.into(places, inputs), changes)

    def results(self) -> dict[str, OrtValue]:
        """Those of the latest run, made when they are first asked for."""
        wrapped = self._wrapped
        if wrapped is None:
            with self.lock:
                outputs, results = self._latest or ({}, ())
                wrapped = self._wrapped = {
                    name: _wrap(place, result)
                    for (name, place), result in zip(outputs.items(), results, strict=True)
                }
        return wrapped


def _target(place: Destination) -> OrtValue | None:
    """What a result must be copied to, if the runtime didn't put it there."""
    if isinstance(place, Pointer) and place.device_type == "cpu":
        view = values.at_address(place.address, place.element_type, place.shape)
        return OrtValue._safeort_of(view)
    return place if isinstance(place, OrtValue) else None


def _wrap(place: Destination, result: Value) -> OrtValue:
    if not isinstance(place, Pointer):
        return place if isinstance(place, OrtValue) else OrtValue._safeort_of(result)
    if (view := _target(place)) is None:
        return OrtValue._safeort_of(None)  # it is where the caller asked for it
    copied = values.bytes_of(view._safeort_content).copy()  # the caller may free its buffer first
    return OrtValue._safeort_of(values.from_bytes(copied, place.element_type, place.shape))


def _fill(outputs: dict[str, Destination], places: Iterable[Place], results: list[Value]) -> None:
    """Copy the results that the runtime didn't put in their places, once all are known to fit."""
    copies = [
        (target, _fitted(name, target, result))
        for (name, bound), place, result in zip(outputs.items(), places, results, strict=True)
        if result is not place and (target := _target(bound)) is not None
    ]
    for target, source in copies:
        target.update_inplace(source)


def _fitted(name: str, place: OrtValue, result: Value) -> OrtValue:
    if isinstance(result, np.ndarray) and {*result.shape, *place.shape()} <= {1}:
        result = result.reshape(place.shape())  # onnxruntime ignores the rank of a single element
    got = OrtValue._safeort_of(result)
    if not got.is_tensor() or (got.shape(), got.data_type()) != (place.shape(), place.data_type()):
        message = f"The output {name!r} is {got!r}, which doesn't fit the {place!r} bound to it."
        raise also(InvalidInputError, message, "RuntimeError")
    return got


class IOBinding(Handle[BindingRecord]):
    """onnxruntime's IOBinding. It belongs to one session and one generation.

    It keeps what is bound alive, its runs go one at a time, and each run's results are new unless
    you bound the memory for them yourself. After a swap, any use raises StaleHandleError.
    """

    _safeort_noun = "IOBinding"

    def __init__(self, session: object) -> None:
        if not isinstance(session, Handle) or not isinstance(slot := session._safeort_live(), Slot):
            raise TypeError(f"IOBinding needs a safeort session, not {type(session).__name__}")
        self._safeort_own(BindingRecord(slot, session), quiet=session._safeort_birth is None)

    def _safeort_current(self) -> BindingRecord:
        bound = self._safeort_live()
        bound.check_current()
        return bound

    def _safeort_bind_input(self, name: str, value: object) -> None:
        bound = self._safeort_current()
        bound.feeds.check_one(name, value)
        bound.inputs[name] = value
        bound.changes += 1

    def _safeort_bind_output(self, name: str, place: Destination) -> None:
        bound = self._safeort_current()
        bound.feeds.check_output_names([name])
        bound.outputs[name] = place
        bound.changes += 1

    def _safeort_pointer(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: object,
        shape: Sequence[int] | None,
        address: int,
    ) -> Pointer | OrtValue:
        if element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` are to be provided with `buffer_ptr`")
        sizes = checked_shape(shape)
        address = arguments.integer("buffer_ptr", address, int(all(sizes)), 2**64 - 1)
        number = values.element_number(element_type)
        # The value's own device overrides `device_type`: after a fall back, a value that was made
        # for a GPU is on the CPU.
        value = known_by(address)
        if value is not None and {value.device_name(), device_type.lower()} != {"cpu"}:
            if (value.shape(), value.element_type()) == (list(sizes), number):
                return value
            device_type = value.device_name()
        if address >= WorkerTensor.FIRST_ADDRESS:
            message = (
                f"The address bound to {name!r} is that of a value in a worker. Keep that value "
                "alive, and bind the whole of it, with its own shape and type."
            )
            raise also(InvalidInputError, message, "RuntimeError")
        return Pointer(device_type.lower(), device_id, number, sizes, address)

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        """Bind an array to an input. Each run reads what the array then holds."""
        self._safeort_bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an OrtValue to an input. Each run reads what the value then holds."""
        self._safeort_bind_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: object,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind the memory at `buffer_ptr` to an input.

        Nothing can check an address. The memory must be large enough, and must outlive every run.
        """
        fields = device_type, device_id, element_type, shape, buffer_ptr
        self._safeort_bind_input(name, self._safeort_pointer(name, *fields))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: object = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output, on the device named or in the memory at `buffer_ptr`.

        `buffer_ptr` has the same rules as in `bind_input`.
        """
        place: Destination = None
        if buffer_ptr is not None:
            fields = device_type, device_id, element_type, shape, buffer_ptr
            place = self._safeort_pointer(name, *fields)
        elif device_type.lower() != "cpu":
            place = OnDevice(device_type.lower(), device_id)
        self._safeort_bind_output(name, place)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write an output into this OrtValue, which must have its shape and type."""
        if vendors.is_raw(ortvalue, "OrtValue"):
            ortvalue = OrtValue(ortvalue)
        if not isinstance(ortvalue, OrtValue):
            raise TypeError(f"Expected an OrtValue, not {type(ortvalue).__name__}")
        content = ortvalue._safeort_content
        array = content.data if isinstance(content, Packed) else content
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            message = f"The output {name!r} can't be bound to a read-only array."
            raise also(InvalidInputError, message, "RuntimeError")
        self._safeort_bind_output(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """The results of the latest run."""
        bound = self._safeort_current()
        results, nothing = bound.results(), OrtValue._safeort_of(None)
        return [
            place if isinstance(place, OrtValue) else results.get(name, nothing)
            for name, place in bound.outputs.copy().items()
        ]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        """The same as `get_outputs`."""
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the latest run's results, as arrays that are yours to keep."""

        def copied() -> list[object]:
            results = [value.numpy() for value in self.get_outputs()]
            return [r.copy() if isinstance(r, np.ndarray) else r for r in results]

        return locked(self._safeort_current().lock, self._safeort_current, copied)

    def clear_binding_inputs(self) -> None:
        """Unbind every input."""
        bound = self._safeort_current()
        bound.inputs = {}
        bound.changes += 1

    def clear_binding_outputs(self) -> None:
        """Unbind every output, and forget the latest results."""
        self._safeort_current().clear_outputs()

    def synchronize_inputs(self) -> None:
        """Only checks the binding: every run synchronizes its inputs."""
        self._safeort_current()

    def synchronize_outputs(self) -> None:
        """Only checks the binding: every run synchronizes its outputs."""
        self._safeort_current()

    def _safeort_describe(self, resource: BindingRecord) -> str:
        number = resource.generation.number
        return f"generation {number}, {list(resource.inputs)} -> {list(resource.outputs)}"
