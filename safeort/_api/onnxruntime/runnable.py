"""What a session and a borrowed model have in common."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from time import perf_counter as clock
from typing import Any, Protocol, TypeVar

from safeort._api.handle import Handle, Resource, shadowable
from safeort._api.keywords import control_for
from safeort._api.onnxruntime.port_names import Names
from safeort._base import finalizers, forks, sync
from safeort._base.control import Control
from safeort._engine.calls import Call, Run
from safeort._engine.gate import SHUT
from safeort._engine.lease import Ending, Lease
from safeort._engine.slot import Slot, read_from
from safeort._model.signature import ModelMetadata, NodeArg, Signature
from safeort._model.values import Feed
from safeort.errors import InvalidInputError, SafeOrtError

T = TypeVar("T")


class Serving(Resource, Protocol):
    @property
    def current(self) -> Lease: ...

    def perform(self, call: Call, control: Control | None) -> Any: ...

    def read(self, get: Callable[[Lease], T | None]) -> T: ...


S = TypeVar("S", bound=Serving)


class Runnable(Handle[S]):
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: object = None,
        *,
        timeout: float | None = None,
    ) -> list[Any]:
        """Run the model, and return the outputs named, or all of them. They are yours to keep."""
        serving = self._safeort_resource
        generation = serving.current
        model = generation.model
        control = None
        if run_options is not None or timeout is not None or model.timeout is not None:
            forks.notice()
            control = control_for(run_options, timeout, model.timeout)
            due = control.deadline or math.inf
        if model.plain and generation.ending is None and type(output_names) is not Names:
            # The first turn of Lease.perform, spelled out: each call is 3% of a tiny run.
            gate = model.gate
            try:
                if control is not None and (run_options is not None or clock() >= due):
                    control.check()
                results: list[Any] = gate.run(output_names, input_feed, control)
                if results is not SHUT:
                    gate.runs += 1
                    if control is not None and clock() >= due:
                        control.check()  # a late result is still late, unless `verify` made it so
                    generation.reporter.runs += 1
            except SafeOrtError as error:
                results = generation.perform(Run(output_names, input_feed), control, (gate, error))
            if results is not SHUT:
                return results
        names = list(output_names) if type(output_names) is Names else output_names
        try:
            return list(serving.perform(Run(names, input_feed), control))
        except InvalidInputError:
            if type(output_names) is Names:
                len(output_names)  # if a swap came between the check and the run, they are stale
            raise

    def _safeort_signature(self) -> Signature:
        return self._safeort_resource.read(Lease.signature)

    def _safeort_names(self, kind: str) -> Names:
        # They hold the resource and not the handle, so they follow a move and don't delay a close.
        return Names(functools.partial(self._safeort_resource.read, Lease.signature), kind)

    @shadowable
    def input_names(self) -> Names:
        """The names of the model's inputs. They go stale if a swap changes them."""
        return self._safeort_names("input")

    @shadowable
    def output_names(self) -> Names:
        """The names of the model's outputs. They go stale if a swap changes them."""
        return self._safeort_names("output")

    @shadowable
    def generation(self) -> int:
        """1 for the first model, and one more for each swap."""
        return self._safeort_live().current.number

    @shadowable
    def device(self) -> str:
        """Where the model really runs, such as "cpu", "openvino:CPU" or "dml:0"."""
        return self._safeort_resource.read(Lease.placement).device

    def get_inputs(self) -> list[NodeArg]:
        """Describe the model's inputs."""
        return [NodeArg(*port) for port in self._safeort_signature().inputs]

    def get_outputs(self) -> list[NodeArg]:
        """Describe the model's outputs, in the order in which `run` returns them."""
        return [NodeArg(*port) for port in self._safeort_signature().outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """A copy of the model's metadata."""
        return ModelMetadata(**self._safeort_signature().metadata)

    def _safeort_describe(self, resource: S) -> str:
        current = resource.current
        model, snapshot = current.model, current.model.snapshot
        mode = "isolated" if model.in_worker else "in-process"
        label = snapshot.label if snapshot and snapshot.path else "from bytes"
        return f"{label}, generation {current.number}, {model.device or 'not loaded yet'}, {mode}"


class Borrow(finalizers.Finalized):
    """A hold on one generation of a session's model."""

    def __init__(self, slot: Slot, owner: object, held: Lease | None = None) -> None:
        self._slot = slot
        holds: list[Lease] = []  # armed first, so that no interrupt can leave the hold unowned
        finalizers.arm(self, functools.partial(_release_dropped, slot, holds))
        self.current = held or slot.borrow()
        holds.append(self.current)
        self.perform = self.current.perform  # a model is never retired under its holder
        self._owner = owner  # so that a borrow outlives the last other reference to its session

    @property
    def ending(self) -> Ending | None:
        return self.current.ending

    def read(self, get: Callable[[Lease], T | None]) -> T:
        return read_from(self, get)

    def close(self, ending: Ending, timeout: float | None = None, wait: bool = True) -> None:
        self.current.ending = self.current.ending or ending
        self._slot.release(self.current, wait, sync.deadline_in(timeout))
        self._owner = None


def _release_dropped(slot: Slot, holds: list[Lease]) -> None:
    """An interrupt may have come before a handle owned the Borrow, or in the middle of `close`."""
    for held in filter(slot.holds, holds):
        slot.release(held, wait=False)


class ModelRef(Runnable[Borrow]):
    """One generation of a session's model, from `session.borrow()`.

    Its names, metadata and runs all agree, whatever is swapped meanwhile. It never blocks a swap or
    a close; closing the session revokes it.
    """

    _safeort_noun = "ModelRef"

    def __init__(self) -> None:
        raise TypeError("A ModelRef comes from session.borrow().")


def model_ref(borrow: Borrow, *, quiet: bool = False) -> ModelRef:
    return ModelRef.__new__(ModelRef)._safeort_own(borrow, quiet=quiet)
